"""The TensorFlow backends. Its import is slow, so most cases share one run, inside pytest's process."""

import pytest
from prerequisites import require_module

from pytest_infer.backends.tensorflow.backend import TensorFlowGpuBackend

MODELS = """
import shutil
import numpy as np
import pytest
from pytest_infer.backends.tensorflow.engine import import_runtime

tf = import_runtime()

WEIGHTS = np.random.default_rng(0).standard_normal((64, 8)).astype(np.float32)

def save(folder, dtype=tf.float32):
    module = tf.Module()
    module.w = tf.Variable(tf.cast(WEIGHTS, dtype))
    rows = [tf.TensorSpec([None, 64], name="rows")]
    score = lambda rows: {"scores": tf.cast(tf.cast(rows, dtype) @ module.w, tf.float32)}
    signatures = {
        "serving_default": tf.function(score, input_signature=rows),
        "negate": tf.function(lambda rows: {"minus": -rows}, input_signature=rows),
        "upper": tf.function(
            lambda text: {"text": tf.strings.upper(text)}, input_signature=[tf.TensorSpec([None], tf.string)]
        ),
    }
    tf.saved_model.save(module, str(folder), signatures)

def pytest_sessionstart():
    save("dense/1")
    save("half", tf.float16)
    shutil.copytree("dense/1", "bare", ignore=shutil.ignore_patterns("variables"))
    open("net.keras", "w").write("zip")
    rows = np.random.default_rng(1).standard_normal((20, 64)).astype(np.float32)
    np.savez("data.npz", rows=rows, labels=(rows @ WEIGHTS).argmax(1))
"""


def test_the_real_runtime_passes_the_kit(suite):
    require_module("tensorflow")
    # Whether 16 bits run depends on the CPU, and each skip costs an import.
    run = suite.run_kit("--infer-backend=tensorflow", "-k", "not fp16 and not bf16")
    run.assert_outcomes(passed=10, skipped=3)
    assert {row["source"] for row in run.results} == {"measured"}


def test_a_users_saved_models(laptop, monkeypatch):
    require_module("tensorflow")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    laptop.write("conftest.py", MODELS)
    laptop.test("""
        from pytest_infer.backends import registry

        pytestmark = pytest.mark.infer(model="dense/1", dataset="data.npz", backends=["tensorflow"])

        @pytest.mark.infer(batches=[8])
        def test_scores(infer):
            assert infer.accuracy().top1 == 1
            assert infer.agreement().cosine == 1
            assert infer.benchmark().calls > 0

        @pytest.mark.infer(precisions=["bf16", "fp16"])
        def test_lowered(infer):
            assert 25 < infer.agreement().sqnr_db < 90

        @pytest.mark.infer(model=Model("dense/1", variants={"fp16": "half"}), precisions=["fp16"])
        def test_variant(infer):
            assert 35 < infer.agreement().sqnr_db < 90

        @pytest.mark.infer(options={"signature": "upper"})
        def test_text(infer):
            assert infer.run(np.array(["ab"]))["text"].tolist() == [b"AB"]

        @pytest.mark.infer(backends=["tensorflow-gpu", "tftrt"], precisions=["fp32", "fp16", "int8"])
        def test_emulated(infer, infer_precision):
            assert (45 < infer.agreement().sqnr_db < 90) == (infer_precision == "fp16")

        @pytest.mark.infer(backends=["tftrt"], options={"signature": "negate"})
        def test_the_reference_runs_the_same_signature(infer):
            assert infer.agreement().max_abs_diff == 0

        @pytest.mark.infer(options={"signature": "negat"})
        def test_mistyped_signature(infer):
            infer.benchmark()

        @pytest.mark.infer(options={"num_threads": 2})
        def test_mistyped_option(infer):
            infer.benchmark()

        @pytest.mark.infer(model=Model("dense/1", variants={"fp16": "dense/1"}), precisions=["fp16"])
        def test_false_variant(infer):
            infer.benchmark()

        @pytest.mark.infer(models=["dense", "dense/1/saved_model.pb", "net.keras", "half", "bare"])
        def test_wrong(infer):
            infer.benchmark()

        def test_absent():
            with pytest.raises(Unavailable, match="without TensorRT. The last release that has it is 2.17"):
                registry.create("tftrt").devices()
            with pytest.raises(Unavailable, match="for the CPU alone|finds no GPU"):
                registry.create("tensorflow-gpu").devices()

        def test_threads():
            from pathlib import Path

            def started(threads):
                before = set(Path("/proc/self/task").glob("*"))
                case = Case(batch=1, precision="fp32", device="0", threads=threads, options={})
                engine = registry.create("tensorflow").load(Path("dense/1"), case)
                count = len(set(Path("/proc/self/task").glob("*")) - before)
                engine.close()
                return count

            assert started(4) - started(2) == 2 * Path("/proc").is_dir()
    """)
    run = laptop.run("--infer-in-process", "--infer-missing=emulate")
    advice = {
        "test_mistyped_signature[tensorflow-fp32-b1]": "Did you mean 'negate'?",
        "test_mistyped_option[tensorflow-fp32-b1]": "--infer-threads=N",
        "test_false_variant[tensorflow-fp16-b1]": "is given as the fp16 variant, but it is stored in fp32",
        "test_wrong[dense-tensorflow-fp32-b1]": "dense/1?",
        "test_wrong[saved_model-tensorflow-fp32-b1]": "Name its folder",
        "test_wrong[net-tensorflow-fp32-b1]": "model.export(folder)",
        "test_wrong[bare-tensorflow-fp32-b1]": "Copy the whole SavedModel again",
        "test_wrong[half-tensorflow-fp32-b1]": 'Set precisions=["fp16"]',
    }
    assert run.parseoutcomes()["failed"] == len(advice)
    assert "errors" not in run.parseoutcomes()
    for name, text in advice.items():
        assert text in run.rows[name]["message"]
    skipped = {name: row["message"] for name, row in run.rows.items() if row["outcome"] == "skipped"}
    assert "int8 cannot be emulated" in skipped.pop("test_emulated[tftrt-int8-b1]")
    assert "has no int8" in skipped.pop("test_emulated[tensorflow-gpu-int8-b1]")
    assert all("test_lowered" in name and "does not lower" in why for name, why in skipped.items())
    assert {row["source"] for name, row in run.rows.items() if "test_emulated" in name} == {"emulated"}


def test_the_gpu_backends_against_doubles(doubles):
    require_module("tensorflow")
    doubles.test("""
        from pytest_infer.backends import registry
        from pytest_infer.tiny_models import models, to_tensorflow

        GPU, TRT = "fake_tensorflow:Gpu", "fake_tensorflow:TfTrt"

        @pytest.fixture
        def infer_model(tmp_path):
            return to_tensorflow.convert(models.stack(tmp_path / "net.onnx", width=4, rare=True))

        @pytest.mark.infer(backends=[GPU, TRT], precisions=["fp16"])
        def test_placed(infer):
            assert 45 < infer.agreement().sqnr_db < 90

        @pytest.mark.infer(backends=[GPU, TRT], precisions=["fp16"], batches=[2])
        def test_precision_is_ignored(infer, monkeypatch):
            monkeypatch.setenv("FAKE_TF_FAULT", "fp32")
            with pytest.raises(EngineError, match="asked for precision fp16 and got fp32"):
                infer.benchmark()

        @pytest.mark.infer(backends=[GPU])
        def test_all_on_the_cpu(infer, monkeypatch):
            monkeypatch.setenv("FAKE_TF_FAULT", "cpu")
            with pytest.raises(EngineError, match="asked for device 1 and got cpu"):
                infer.benchmark()

        @pytest.mark.infer(backends=[TRT], options={"min_segment_size": 50, "workspace_mb": 64})
        def test_no_engine(infer):
            with pytest.raises(EngineError, match="made no TensorRT engine"):
                infer.benchmark()

        @pytest.mark.infer(backends=[TRT])
        def test_no_library(infer_backend, monkeypatch):
            monkeypatch.setenv("FAKE_TF_FAULT", "library")
            with pytest.raises(Unavailable, match="Install TensorRT 8.6.1"):
                registry.create(infer_backend).devices()

        @pytest.mark.infer(backends=[TRT], batches=[2])
        def test_no_engine_is_built_during_a_call(infer):
            with pytest.raises(InputError, match=r"expects 'x': float32 .2, 3, 16, 16"):
                infer.run(np.zeros((3, 3, 16, 16), np.float32))

        @pytest.mark.infer(backends=[TRT], precisions=["fp16"], max_duration=0.1)
        def test_already_converted(infer):
            converted = infer._context.runner.own_build.path
            assert infer.compare(converted).speedup > 0
            with pytest.raises(InputError, match="already converted, to fp16"):
                infer.compare(converted, precision="fp32", label="other")
            with pytest.raises(InputError, match="only backend tftrt runs it"):
                infer.agreement(converted)
    """)
    backends = "--infer-backend=fake_tensorflow:Gpu,fake_tensorflow:TfTrt"
    run = doubles.run_kit("test_model.py", backends, "--infer-in-process", "--infer-devices=1")
    run.assert_outcomes(passed=13 + 16 + 9, skipped=6 + 3)
    placed = [row for name, row in run.rows.items() if name.startswith("test_placed")]
    assert [list(row["fallbacks"]) for row in placed] == [["rare"], ["rare"]]
    assert [row["machine"]["device"] for row in placed] == ["Double 1", "Double 1"]
    # Four convolutions, three activations and two transposes are in engines.
    assert placed[1]["metrics"]["coverage"] == pytest.approx(0.9)
    assert placed[1]["runtime"]["tensorrt"] == "8.6.1"


@pytest.mark.parametrize(("files", "kind"), [([], "gpu"), (["kfd"], "dcu"), (["kfd", "nvidiactl"], "gpu")])
def test_a_dcu_is_leased_as_backend_dcu_leases_it(tmp_path, monkeypatch, files, kind):
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(TensorFlowGpuBackend, "device_files", tmp_path)
    backend = TensorFlowGpuBackend()
    assert backend.device_kind == kind
    assert ("ROCR_VISIBLE_DEVICES" in backend.visibility_variables) == (kind == "dcu")


def test_a_missing_runtime_names_its_extra(laptop):
    for module in ("tensorflow", "ai_edge_litert"):
        laptop.write(f"absent/{module}.py", "raise ImportError('not installed')")
    laptop.test("""
        @pytest.mark.infer(model="model", backends=["tensorflow", "litert"])
        def test_it(infer):
            infer.benchmark()
    """)
    run = laptop.run()
    run.assert_outcomes(errors=2)
    assert "the extra `tensorflow`" in run.text
    assert "the extra `litert`" in run.text
