import numpy as np
import onnx_models
import pytest

RECORDS = "def test_ran(infer): open('ran', 'w').close()\n"


def cases(run):
    return [line.partition("::")[2] for line in run.outlines if line.startswith("test_model.py::")]


def assert_refused(suite, run):
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert "INTERNALERROR" not in run.text
    assert "Traceback" not in run.text
    assert not (suite.path / "ran").exists()
    assert not (suite.path / "last-report.json").exists()


def test_the_closest_marker_wins_key_by_key(suite):
    suite.test("""
        pytestmark = pytest.mark.infer(model="m.onnx", batches=[2], precisions=["int8"], options={"a": 1})

        def test_module(infer): pass

        @pytest.mark.infer(batches=[3], precisions=["fp16"], options={"b": 2})
        class Base:
            def test_inherited(self, infer): pass

        @pytest.mark.infer(batches=[4])
        class TestClass(Base):
            @pytest.mark.infer(batches=[5], options={"a": 3})
            def test_method(self, infer): pass

        @pytest.mark.infer(batches=[6], precisions=["fp32"])
        @pytest.mark.infer(batches=[7])
        def test_two(infer): pass

        @pytest.mark.infer(batches=None, precisions=None)
        def test_reset(infer): pass

        def test_plain(): pass
    """)
    run = suite.run()
    run.assert_outcomes(passed=6)
    assert {name: row["options"] for name, row in run.rows.items()} == {
        "test_module[cpu-int8-b2]": {"a": 1},
        "TestClass::test_inherited[cpu-fp16-b4]": {"a": 1, "b": 2},
        "TestClass::test_method[cpu-fp16-b5]": {"a": 3, "b": 2},
        "test_two[cpu-fp32-b7]": {"a": 1},
        "test_reset[cpu-fp32-b1]": {"a": 1},
    }


def test_zoos_and_parametrize_shape_the_ids(suite):
    suite.test("""
        pytestmark = pytest.mark.infer(model="m.onnx")

        @pytest.mark.infer(models=["a.onnx", Model("x.onnx", name="b", batches=[2, 4]), "c.py"])
        def test_zoo(infer): pass

        @pytest.mark.infer(models=["a.onnx"])
        class TestZoo:
            @pytest.mark.infer(model="one.onnx")
            def test_one(self, infer): pass

        @pytest.mark.parametrize("size", ["s", "l"])
        def test_own(infer, size): pass

        @pytest.mark.infer(batches=[8, 16])
        @pytest.mark.parametrize("infer_batch", [3, 5])
        def test_batch(infer, infer_batch): pass

        @pytest.mark.parametrize("infer_precision, infer_batch", [("int8", 2)])
        def test_pairs(infer): pass

        @pytest.mark.parametrize("infer_model", ["p.onnx"])
        def test_models(infer): pass
    """)
    run = suite.run()
    run.assert_outcomes(passed=11)
    assert {name: (row["model"], row["precision"], row["batch"]) for name, row in run.rows.items()} == {
        "test_zoo[a-cpu-fp32-b1]": ("a", "fp32", 1),
        "test_zoo[b-cpu-fp32-b2]": ("b", "fp32", 2),
        "test_zoo[b-cpu-fp32-b4]": ("b", "fp32", 4),
        "test_zoo[c-python-fp32-b1]": ("c", "fp32", 1),
        "TestZoo::test_one[cpu-fp32-b1]": ("one", "fp32", 1),
        "test_own[cpu-fp32-b1-s]": ("m", "fp32", 1),
        "test_own[cpu-fp32-b1-l]": ("m", "fp32", 1),
        "test_batch[cpu-fp32-3]": ("m", "fp32", 3),
        "test_batch[cpu-fp32-5]": ("m", "fp32", 5),
        "test_pairs[cpu-int8-2]": ("m", "int8", 2),
        "test_models[cpu-fp32-b1-p.onnx]": ("p", "fp32", 1),
    }


def test_relative_paths_start_at_the_test_file_from_any_folder(suite, monkeypatch):
    onnx_models.identity(suite.path / "deep/models/m.onnx")
    np.savez(suite.path / "deep/d.npz", x=np.eye(4, dtype="f"), labels=[0, 1, 2, 0])
    suite.test(
        """
        @pytest.mark.infer(model="models/m.onnx", dataset="d.npz")
        def test_paths(infer): infer.accuracy()

        @pytest.mark.infer(models=[Model("models/m.onnx", dataset=Dataset.from_npz("d.npz"))])
        def test_objects(infer): infer.accuracy()
        """,
        "deep/test_model.py",
    )
    monkeypatch.chdir(suite.pytester.mkdir("elsewhere"))
    run = suite.run("../deep")
    run.assert_outcomes(passed=2)
    assert [row["metrics"]["top1"] for row in run.results] == [0.75, 0.75]


def test_flags_select_from_a_markers_backends_and_precisions(suite):
    suite.test("""
        pytestmark = pytest.mark.infer(model="m.onnx")

        @pytest.mark.infer(backends=["cpu", "python"], precisions=["fp32", "int8"])
        def test_listed(infer): pass

        @pytest.mark.infer(precisions=["fp32"])
        def test_other_precision(infer): pass

        @pytest.mark.infer(backends=["python"])
        def test_other_backend(infer): pass

        def test_open(infer): pass
    """)
    run = suite.run("--collect-only", "-q", "--infer-backends=cpu", "--infer-precisions=int8,fp16")
    assert cases(run) == ["test_listed[cpu-int8-b1]", "test_open[cpu-int8-b1]", "test_open[cpu-fp16-b1]"]
    assert "2 deselected" in run.text


WRONG_INFER = {
    "infer(bathces=[1])": "no argument 'bathces'. Did you mean 'batches'?",
    "infer('m.onnx')": "infer takes keyword arguments only",
    "infer(min_top1=0.5)": "Limits go in the infer_limits marker",
    "infer(batches=[0])": "infer(batches=) cannot be [0]",
    "infer(precisions=['in8'])": "no precision 'in8'. Did you mean 'int8'?",
    "infer(backends=['cppu'])": "no backend 'cppu'. Did you mean 'cpu'?",
    "infer(model='a.onnx', models=['b.onnx'])": "not both",
    "infer(models=['a/m.onnx', 'b/m.onnx'])": "two models named 'm'",
    "infer(model='a.onnx', dataset=3)": "A dataset is a path or a Dataset",
    "parametrize('x', [pytest.param(1, marks=pytest.mark.infer(batches=[2]))])": "cannot carry the infer",
}
WRONG_LIMITS = {
    "infer_limits(bakend='cpu', min_qps=1)": "Did you mean 'backend'?",
    "infer_limits(0.5)": "infer_limits takes keyword arguments only",
    "infer_limits(batch=4)": "sets no limit",
    "infer_limits(min_top1=76)": "top1 is a fraction",
    "infer_limits(min_qps=float('nan'))": "give a finite number",
    "infer_limit(min_qps=1)": "no marker 'infer_limit'. Did you mean 'infer_limits'?",
    "infer_limits(min_qps=1)\ndef test_no_fixture(): pass\n@pytest.mark.skip": "does not take the infer",
}


@pytest.mark.parametrize("wrong", [WRONG_INFER, WRONG_LIMITS], ids=["infer", "limits"])
def test_wrong_markers_are_all_explained_before_anything_runs(suite, workers, wrong):
    tests = [
        f"@pytest.mark.{mark}\ndef test_{i}(infer{', x' * ('param(' in mark)}): pass\n"
        for i, mark in enumerate(wrong)
    ]
    suite.test(RECORDS + "".join(tests))
    run = suite.run(workers)
    assert_refused(suite, run)
    assert [text for text in wrong.values() if run.text.count(text) != 1] == []


@pytest.mark.parametrize(
    ("flag", "explanation"),
    [
        ("--infer-missing=skp", "Did you mean 'skip'?"),
        ("--infer-backend=cppu", "Did you mean 'cpu'?"),
        ("--infer-backend=cpu,python", "No selected test runs on backend python"),
    ],
)
def test_a_wrong_flag_is_explained_before_anything_runs(suite, workers, flag, explanation):
    suite.test("@pytest.mark.infer(model='m.onnx')\n" + RECORDS)
    run = suite.run(workers, flag)
    assert_refused(suite, run)
    assert explanation in run.text
