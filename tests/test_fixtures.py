import onnx_models
import pytest


def test_the_seven_fixtures_describe_the_case(suite):
    onnx_models.identity(suite.path / "m.onnx")
    suite.test("""
        DATA = Dataset.from_arrays(np.eye(4, dtype="f"), [0, 1, 2, 3])

        @pytest.mark.infer(model="m.onnx", dataset=DATA, batches=[2])
        def test_all(
            infer, infer_backend, infer_device, infer_model, infer_dataset, infer_batch, infer_precision
        ):
            assert isinstance(infer, Infer) and isinstance(infer_dataset, Dataset)
            assert (infer_backend, infer_precision, infer_batch) == ("cpu", "fp32", 2)
            assert infer_model.name == "m" and infer_model.path.is_file()
            assert infer.accuracy().top1 == 1
            infer.record("device", int(infer_device))

        @pytest.mark.infer(batches=[2, 4])
        def test_axis_alone(infer_batch, infer_model, infer_dataset):
            assert infer_batch in (2, 4) and infer_model is None and infer_dataset is None
    """)
    run = suite.run()
    run.assert_outcomes(passed=3)
    (row,) = run.results
    assert row["device"] == str(row["metrics"]["device"])


def test_overrides_of_model_and_dataset_are_what_is_measured(suite):
    for name in ("exported", "a", "b"):
        onnx_models.identity(suite.path / f"{name}.onnx")
    suite.write(
        "conftest.py",
        """
        import numpy as np
        import pytest
        from pytest_infer import Dataset

        @pytest.fixture(scope="session")
        def infer_model():
            return "exported.onnx"

        @pytest.fixture(scope="session")
        def infer_dataset():
            return Dataset.from_arrays(np.eye(4, dtype="f"), [0, 1, 2, 0])
        """,
    )
    suite.test("""
        def test_unmarked(infer): infer.accuracy()

        @pytest.mark.infer(model="absent.onnx", dataset="absent.npz", batches=[3])
        def test_marked(infer): infer.accuracy()

        class TestParams:
            @pytest.fixture(params=["a", "b"])
            def infer_model(self, request):
                return Model(f"{request.param}.onnx")

            def test_each(self, infer): infer.accuracy()
    """)
    run = suite.run()
    run.assert_outcomes(passed=4)
    assert {name: row["model"] for name, row in run.rows.items()} == {
        "test_unmarked[cpu-fp32-b1]": "exported",
        "test_marked[cpu-fp32-b3]": "exported",
        "TestParams::test_each[cpu-fp32-b1-a]": "a",
        "TestParams::test_each[cpu-fp32-b1-b]": "b",
    }
    assert {row["metrics"]["top1"] for row in run.results} == {0.75}


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="older pytest hides what an override builds on")
def test_an_override_is_not_run_under_the_names_of_the_zoo_it_replaces(suite):
    suite.test("""
        pytestmark = pytest.mark.infer(models=["a.onnx", "b.py"])

        class TestReplaces:
            @pytest.fixture
            def infer_model(self): return "own.onnx"

            def test_it(self, infer): pass

        class TestWraps:
            @pytest.fixture
            def infer_model(self, infer_model): return Model(infer_model.path, name=infer_model.name + "2")

            def test_it(self, infer): pass
    """)
    assert {name: row["model"] for name, row in suite.run().rows.items()} == {
        "TestReplaces::test_it[cpu-fp32-b1]": "own",
        "TestWraps::test_it[a-cpu-fp32-b1]": "a2",
        "TestWraps::test_it[b-python-fp32-b1]": "b2",
    }


def test_a_test_with_no_model_has_no_axes_but_keeps_its_marker(suite):
    suite.test("""
        @pytest.mark.infer_limits(max_size_mb=5)
        def test_records(infer): infer.record("size_mb", np.float32(4), better="lower")

        @pytest.mark.infer(dataset=Dataset.from_arrays(np.eye(4), [0, 1, 2, 3]))
        @pytest.mark.parametrize("x", [1])
        def test_dataset(infer, infer_dataset, x): assert isinstance(infer_dataset, Dataset)

        def test_measures(infer): infer.benchmark()

        @pytest.mark.infer(model="m.onnx")
        def test_late(request): request.getfixturevalue("infer")
    """)
    run = suite.run("--infer-batches=4,8")
    assert {name: row["outcome"] for name, row in run.rows.items()} == {
        "test_records": "passed",
        "test_dataset[1]": "passed",
        "test_measures": "failed",
    }
    row = run.rows["test_records"]
    assert (row["model"], row["batch"], row["metrics"]) == (None, None, {"size_mb": 4})
    assert "This test has no model" in run.rows["test_measures"]["message"]
    assert "must be arguments of a plain test function" in run.text
