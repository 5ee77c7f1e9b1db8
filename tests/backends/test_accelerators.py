"""The vendors' backends, against doubles."""

import json
import sys

import numpy as np
import onnx_models
import pytest
from onnx import helper

from pytest_infer.backends.tensorrt import placement
from pytest_infer.importers.trtexec import queries
from pytest_infer.tiny_models import models

BOARD = "fake_board:Board"
BENCHMARK = """
    @pytest.mark.infer(model="model.onnx")
    def test_it(infer):
        infer.benchmark()
"""


@pytest.fixture
def plain(doubles):
    models.stack(doubles.path / "model.onnx")
    doubles.test(BENCHMARK)
    return doubles


@pytest.fixture
def rare(plain):
    models.stack(plain.path / "model.onnx", rare=True)
    return plain


def test_each_batch_size_gets_one_static_engine_that_both_cores_share(plain):
    arguments = ("--infer-backend=dla", "--infer-batches=4,8,16", "--infer-cache=cache")
    run = plain.run(*arguments, "-n", "auto")
    run.assert_outcomes(passed=3)
    assert "created: 2/2 workers" in run.text
    for row in plain.run(*arguments, "--infer-devices=1").results:
        metrics = row["metrics"]
        assert (row["device"], row["precision"], metrics["coverage"]) == ("1", "fp16", 1)
        assert (row["machine"]["device"], row["machine"]["power_mode"]) == ("Double DLA", "MAXN")
        assert row["runtime"] == {"tensorrt": "10.3.0", "cuda_driver": "12060"}
        assert metrics["enqueue_ms"] > 0
        assert 0 < metrics["compute_ms"] <= metrics["max_ms"]
    assert len(list((plain.path / "cache").rglob("engine.plan"))) == 3


@pytest.mark.parametrize("backend", ["dla", BOARD])
def test_with_no_dla_core_nothing_runs_on_the_gpu(plain, monkeypatch, backend):
    monkeypatch.setenv("FAKE_DLA_CORES", "0")
    run = plain.run(f"--infer-backend={backend}")
    assert run.ret == 1
    assert "DLA core" in run.text
    assert "--infer-missing=emulate" in run.text
    assert run.results[0]["metrics"] == {}


@pytest.mark.parametrize("backend", ["dla", BOARD])
def test_gpu_fallback_is_opt_in_recorded_and_gated(rare, backend):
    run = rare.run(f"--infer-backend={backend}")
    run.assert_outcomes(failed=1)
    assert "cannot run on the DLA: rare (the DLA has no Erf)" in run.text
    rare.test(BENCHMARK.replace("    def", "    @pytest.mark.infer_limits(min_coverage=0.9)\n    def"))
    run = rare.run(f"--infer-backend={backend}", "--infer-option=gpu_fallback=true")
    assert "coverage is 0.8750, below the limit min_coverage=0.9" in run.text
    assert run.results[0]["fallbacks"] == {"rare": "the DLA has no Erf"}


@pytest.mark.parametrize("backend", ["tensorrt", "trtexec"])
def test_an_engine_that_ignored_the_precision_fails(plain, monkeypatch, backend):
    monkeypatch.setenv("FAKE_IGNORES_PRECISION", "1")
    run = plain.run(f"--infer-backend={backend}", "--infer-precisions=fp16")
    run.assert_outcomes(failed=1)
    assert "asked for precision fp16 and got fp32" in run.text


@pytest.mark.parametrize("backend", ["tensorrt", "trtexec"])
def test_shapes_types_and_operators_that_need_care(doubles, monkeypatch, backend):
    monkeypatch.setenv("FAKE_TRT", "8.6.1")
    onnx_models.embedding(doubles.path / "text.onnx")
    onnx_models.identity(doubles.path / "fixed.onnx", batch=2)
    nodes = [helper.make_node("NonZero", ["x"], ["y"])]
    tensors = [onnx_models.tensor("x", ["N", 4])], [onnx_models.tensor("y", [2, None], 7)]
    onnx_models.save(doubles.path / "odd.onnx", nodes, *tensors)
    doubles.test("""
        import onnxruntime
        NAME = onnxruntime.InferenceSession("text.onnx").get_inputs()[0].name
        tokens = Dataset.from_arrays(np.arange(20).reshape(4, 5))
        sized = Model("text.onnx", name="sized", shapes={NAME: (5,)}, dataset=tokens)
        zoo = [sized, "text.onnx", "fixed.onnx", "odd.onnx"]

        @pytest.mark.infer(models=zoo)
        def test_it(infer):
            assert infer.agreement().max_abs_diff < 1e-5
    """)
    run = doubles.run(f"--infer-backend={backend}")
    run.assert_outcomes(passed=1, failed=2, skipped=1)
    assert "has a dynamic axis 1, and this backend builds for fixed shapes" in run.text
    assert "No importer registered for op: NonZero" in run.text


@pytest.mark.parametrize("version", ["7.1.3", "10.3.0"])
def test_trtexecs_batches_a_second_become_samples_a_second(plain, monkeypatch, version):
    monkeypatch.setenv("FAKE_TRT", version)
    metrics = plain.run("--infer-backend=trtexec", "--infer-batches=4").results[0]["metrics"]
    assert metrics["mean_ms"] == pytest.approx(2 * metrics["compute_ms"], rel=1e-3)
    assert metrics["max_ms"] == pytest.approx(metrics["min_ms"], rel=1e-3)
    assert metrics["qps"] == pytest.approx(4000 / metrics["compute_ms"], rel=0.2)
    assert "peak_rss_mb" not in metrics


def test_the_baselines_engine_is_paired_until_tensorrt_cannot_load_it(plain, monkeypatch):
    wide = ["--infer-backend=tensorrt", "--infer-tolerance=900%", "--infer-stored-tolerance=9000%"]
    plain.run(*wide, "--infer-save-baseline=base").assert_outcomes(passed=1)
    models.stack(plain.path / "model.onnx", width=48)
    assert plain.run(*wide, "--infer-baseline=base").results[0]["checks"][0]["pairs"] >= 3
    monkeypatch.setenv("FAKE_TRT", "10.7.0")
    run = plain.run(*wide, "--infer-baseline=base")
    assert run.results[0]["checks"][0]["verdict"] == "unjudged"
    assert "TensorRT 10.7.0 cannot load the engine" in run.text


def test_layers_on_the_cpu_are_listed_and_can_be_forbidden(rare, monkeypatch):
    monkeypatch.setenv("FAKE_PROVIDER", "ROCMExecutionProvider")
    row = rare.run("--infer-backend=rocm").rows["test_it[dcu-fp32-b1]"]
    assert (row["metrics"]["coverage"], row["fallbacks"]) == (7 / 8, {"rare": "Erf runs on the CPU"})
    rare.run("--infer-backend=dcu", "--infer-option=cpu_fallback=false").assert_outcomes(failed=1)


def test_a_provider_that_did_not_become_active_gives_no_figure(plain, monkeypatch):
    monkeypatch.setenv("FAKE_PROVIDER", "CUDAExecutionProvider")
    monkeypatch.setenv("FAKE_PROVIDER_BROKEN", "1")
    run = plain.run("--infer-backend=cuda", "--infer-missing=emulate")
    run.assert_outcomes(failed=1)
    assert "fell back from CUDAExecutionProvider to CPUExecutionProvider" in run.text
    assert "libcudnn.so.9: cannot open" in run.text
    assert run.results[0]["metrics"] == {}


def test_the_clash_between_builds_of_onnxruntime_is_explained(plain):
    assert (
        "`pip uninstall onnxruntime`, then install onnxruntime-gpu" in plain.run("--infer-backend=cuda").text
    )
    plain.write("onnxruntime_gpu-1.dist-info/METADATA", "Name: onnxruntime-gpu\nVersion: 1")
    run = plain.run("--infer-backend=cuda")
    assert "onnxruntime and onnxruntime-gpu are installed in the same folder" in run.text


@pytest.mark.skipif(sys.platform != "linux", reason="the provider is in the Linux build")
def test_a_real_provider_that_takes_no_layer_fails(suite):
    models.stack(suite.path / "model.onnx")
    suite.test(BENCHMARK)
    # It is in the CPU build, and has no kernel for any standard operator.
    run = suite.run("--infer-backend=onnxruntime", "--infer-option=provider=azure")
    assert "asked for device 0 and got cpu" in run.text
    run = suite.run("--infer-backend=onnxruntime", "--infer-option=provider=cudda")
    assert "Did you mean 'CUDAExecutionProvider'?" in run.text


def test_real_logs_of_trtexec(shared):
    old, new = (
        (shared / "logs" / f"trtexec-{name}.log").read_text()
        for name in ("7.1-dla-googlenet", "8.x-dla-placement")
    )
    on_dla, on_gpu = queries.placement_of(old)
    assert (len(on_dla), on_gpu, queries.version_of(old), queries.failure_of(old)) == (
        140,
        ["prob"],
        "7",
        None,
    )
    operators = ["Conv_0", "Relu_7", "GlobalAveragePool_8", "Gemm_15"]
    coverage, fallbacks = placement.placement(operators, queries.placement_of(new)[1], {})
    assert (coverage, list(fallbacks)) == (0.75, ["GlobalAveragePool_8"])
    assert queries.version_of((shared / "logs/trtexec-10.16-batch4.log").read_text()) == "10.16.1"
    text = (shared / "logs/trtexec-exportTimes.json").read_text()
    times = queries.times_of(text, 0)
    assert times.latencies_ms == [call["latencyMs"] for call in json.loads(text)]
    assert times.wall_ms == pytest.approx(np.sum(times.latencies_ms), rel=0.05)
    layers = placement.layers_of((shared / "logs/trtexec-10.16-exportLayerInfo.json").read_text())
    assert [placement.precision_of(layers, asked)[0] for asked in ("fp32", "fp16")] == ["fp32", "fp32"]


def test_a_fused_region_on_the_gpu_counts_every_operator_in_it():
    coverage, fallbacks = placement.placement(
        list("abcde"), ["{ForeignNode[b...d]}", "__myl_Fused"], {"c": "why"}
    )
    assert coverage == 2 / 6
    assert (list(fallbacks), fallbacks["c"]) == (["b", "c", "d", "__myl_Fused"], "why")
