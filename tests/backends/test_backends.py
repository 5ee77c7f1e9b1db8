import os

import numpy as np
import onnx_models
import pytest

BACKENDS = """
    from pytest_infer.backends.protocol import EngineInfo
    from pytest_infer.errors import Unavailable

    class Doubler:
        def __init__(self, info):
            self.info = info

        def run(self, inputs):
            return {"y": inputs["input"] * 2}

        def close(self):
            pass

    class Npu:
        precisions = ("int8", "fp16")
        device_kind = "npu"

        def devices(self):
            return ["npu0"]

        def build(self, job):
            return job.model

        def load(self, built, case):
            active = {"device": case.device, "precision": case.precision, **case.options}
            if case.options:
                print("libnpu.so not found")
            return Doubler(EngineInfo(**active, runtime={"npu": "1.2"}))

    class NoSdk(Npu):
        def devices(self):
            raise Unavailable("Install the NPU SDK.")

    class NoDevice(Npu):
        def devices(self):
            return []
"""


@pytest.fixture
def npu(suite):
    suite.write("vendor.py", BACKENDS)
    suite.write("model.bin", "weights")
    return suite


def outcomes(run, key="message"):
    return {name.partition("[")[0]: row.get(key) for name, row in run.rows.items()}


def test_a_python_model_gets_its_case_and_hears_of_a_broken_contract(suite):
    suite.write("models/helper.py", "SCALE = 3")
    suite.write(
        "models/echo.py",
        """
        from helper import SCALE
        def load(case):
            return lambda inputs: {**vars(case), "options": repr(case.options), "y": inputs["x"] * SCALE}
        """,
    )
    suite.write("no_load.py", "def main(): pass")
    suite.write("no_callable.py", "def load(case): pass")
    suite.write("no_dict.py", "def load(case): return lambda inputs: [1]")
    suite.write("no_import.py", "import absent_library")
    suite.test("""
        @pytest.mark.infer(model="models/echo.py", batches=[3], precisions=["bf16"], options={"beam": 2})
        def test_case(infer, infer_device):
            got = {name: value.tolist() for name, value in infer.run({"x": [2]}).items()}
            assert got == dict(
                batch=3, precision="bf16", device=infer_device, threads=1, options="{'beam': 2}", y=[6]
            )

        @pytest.mark.infer(models=["no_load.py", "no_callable.py", "no_dict.py", "no_import.py"])
        def test_broken(infer):
            infer.run([1])
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=4)
    messages = {row["model"]: row.get("message") for row in run.results}
    assert "has no function `load`" in messages["no_load"]
    assert "returned NoneType" in messages["no_callable"]
    assert "Return a dict of arrays" in messages["no_dict"]
    assert "No module named 'absent_library'" in messages["no_import"]
    assert "pytest_infer/" not in run.text


def test_a_users_backend_runs_at_its_own_precision_and_skips_those_it_lacks(npu):
    npu.test("""
        pytestmark = pytest.mark.infer(model="model.bin")

        def test_default(infer):
            assert infer.run([2])["y"] == [4]
            infer.benchmark([2])

        @pytest.mark.infer(precisions=["fp32"])
        def test_lacking(infer):
            infer.run([2])
    """)
    run = npu.run("--infer-backend=vendor:Npu", "-o", "pythonpath=.", "-rs")
    run.assert_outcomes(passed=1, skipped=1)
    row = next(row for row in run.results if row["outcome"] == "passed")
    assert (row["device"], row["precision"], row["runtime"]) == ("npu0", "int8", {"npu": "1.2"})
    assert "has no fp32; it has int8, fp16" in run.text


def test_a_quiet_fallback_fails_and_nothing_is_measured(npu):
    npu.test("""
        pytestmark = pytest.mark.infer(model="model.bin")

        @pytest.mark.infer(options={"device": "cpu"})
        def test_device(infer):
            infer.benchmark([2])

        @pytest.mark.infer(options={"precision": "fp16"})
        def test_precision(infer):
            infer.benchmark([2])
    """)
    run = npu.run("--infer-backend=vendor:Npu", "-o", "pythonpath=.")
    run.assert_outcomes(failed=2)
    messages = outcomes(run)
    assert "asked for device npu0 and got cpu" in messages["test_device"]
    assert "libnpu.so not found" in messages["test_device"]
    assert "asked for precision int8 and got fp16" in messages["test_precision"]
    assert [row["metrics"] for row in run.results] == [{}, {}]


@pytest.mark.parametrize(("flags", "outcome"), [([], "errors"), (["--infer-missing=skip"], "skipped")])
def test_an_absent_device_is_an_error_unless_told_to_skip(npu, flags, outcome):
    npu.test("""
        @pytest.mark.infer(model="model.bin", backends=["vendor:NoSdk", "vendor:NoDevice", "vendor:Npu"])
        def test_it(infer):
            infer.run([2])
    """)
    run = npu.run("-o", "pythonpath=.", "-rs", "--infer-devices=npu7", *flags)
    run.assert_outcomes(**{outcome: 3})
    for cause in ("Install the NPU SDK.", "It found no device.", "has no device npu7"):
        assert cause in run.text
    assert "pytest_infer/" not in run.text


def test_a_fixed_batch_size_skips_the_others(suite):
    onnx_models.identity(suite.path / "fixed.onnx", batch=4)
    suite.test("""
        @pytest.mark.infer(model="fixed.onnx", batches=[1, 4])
        @pytest.mark.infer_limits(min_top1=1)
        @pytest.mark.infer(dataset=Dataset.from_arrays(np.eye(4)[:3], range(3)))
        def test_it(infer):
            infer.accuracy()
    """)
    run = suite.run("-rs")
    run.assert_outcomes(passed=1, skipped=1)
    assert "batch size fixed at 4, so it cannot run at 1" in run.text


def test_fp16_that_is_computed_in_fp32_is_labelled(suite):
    onnx_models.small_cnn(suite.path / "cnn.onnx")
    suite.test("""
        @pytest.mark.infer(model="cnn.onnx", precisions=["fp32", "fp16"])
        def test_it(infer):
            infer.run(np.ones((1, 3, 8, 8)))
    """)
    run = suite.run()
    run.assert_outcomes(passed=2)
    assert "computed_in" not in run.rows["test_it[cpu-fp32-b1]"]
    if "computed_in" not in run.rows["test_it[cpu-fp16-b1]"] and os.uname().machine != "x86_64":
        pytest.skip("this CPU computes in fp16")
    assert run.rows["test_it[cpu-fp16-b1]"]["computed_in"] == "fp32"
    assert "fp16 is computed in fp32" in run.text


def test_a_batch_size_baked_into_a_reshape_fails_only_the_other_sizes(suite):
    onnx_models.baked_batch(suite.path / "baked.onnx")
    suite.test("""
        @pytest.mark.infer(model="baked.onnx", batches=[2, 1])
        def test_it(infer):
            infer.benchmark()
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=1)
    message = run.rows["test_it[cpu-fp32-b2]"]["message"]
    assert "baked (cpu, fp32, batch 2)" in message
    assert "Reshape" in message


def test_external_weights_load_by_path_and_a_change_to_them_derives_anew(suite):
    onnx_models.with_external_data(onnx_models.mlp(suite.path / "models/big.onnx"))
    suite.test("""
        @pytest.mark.infer(model="models/big.onnx", precisions=["fp32", "fp16"])
        def test_it(infer):
            infer.record("size", np.abs(infer.run(np.ones((1, 16)))["y"]).sum())
    """)

    def sizes():
        return [row["metrics"]["size"] for row in suite.run().results]

    before = sizes()
    weights = suite.path / "models/big.onnx.data"
    (np.fromfile(weights, np.float32) * 2).tofile(weights)
    after = sizes()
    assert after[0] > 2 * before[0]
    assert before[1] == pytest.approx(before[0], rel=0.01)
    assert after[1] == pytest.approx(after[0], rel=0.01)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_under_a_cpuset_threads_are_explicit_and_stay_inside_it(suite):
    cpu = max(os.sched_getaffinity(0))
    onnx_models.identity(suite.path / "identity.onnx")
    suite.write("conftest.py", f"import os\nos.sched_setaffinity(0, [{cpu}])")
    suite.write(
        "where.py",
        """
        import os
        def load(case):
            return lambda _: {"cpus": list(os.sched_getaffinity(0)), "omp": os.environ["OMP_NUM_THREADS"]}
        """,
    )
    suite.test(f"""
        @pytest.mark.infer(model="where.py")
        def test_pinned(infer):
            assert {{k: v.tolist() for k, v in infer.run([1]).items()}} == dict(cpus=[{cpu}], omp="1")

        @pytest.mark.infer(model="identity.onnx")
        def test_onnx(infer):
            infer.benchmark()

        @pytest.mark.infer(model="identity.onnx", threads=2)
        def test_too_many(infer):
            infer.benchmark()
    """)
    run = suite.run()
    run.assert_outcomes(passed=2, errors=1)
    assert outcomes(run, "threads")["test_onnx"] == 1
    assert "needs 2 cores, and this run may use 1" in run.text
