"""Backend `qnn` and plugin providers, on Qualcomm's own compiler and simulator."""

import shutil
from importlib import import_module

import onnx_models
import pytest
from command import command
from locations import ROOT
from prerequisites import require_module

from pytest_infer.models.onnx.graph import make_static
from pytest_infer.tiny_models import models

require_module("onnxruntime_qnn")

HEADER = """
    images = Dataset.from_arrays(np.random.default_rng(0).random((4, 3, 16, 16), np.float32), labels=[0] * 4)
    pytestmark = pytest.mark.infer(model="model.onnx", dataset=images, calibration=images)
"""
AGREES = (
    HEADER
    + """
    def test_it(infer):
        infer.agreement()
"""
)


def test_the_conformance_kit(suite):
    run = suite.run_kit("--infer-backend=qnn")
    # The simulator has no timings, which two of the kit's tests need.
    run.assert_outcomes(passed=11, skipped=8)
    assert run.rows["test_a_layer_that_falls_back_is_named[qnn-int8-b4]"]["fallbacks"] == {
        "rare": "Erf runs on the CPU"
    }


def test_the_example_keeps_its_accuracy_in_int8(suite):
    shutil.copytree(ROOT / "example_suite", suite.path, dirs_exist_ok=True)
    run = suite.run("--infer-backend=qnn", "--infer-batches=8", "-k", "test_classifier and int8")
    run.assert_outcomes(passed=1)
    (row,) = run.results
    assert row["metrics"]["top1"] >= 0.92
    assert (row["source"], row["metrics"]["coverage"]) == ("emulated", 1)
    verdicts = {check["metric"]: check["verdict"] for check in row["checks"]}
    assert verdicts == {"top1": "ok", "coverage": "ok", "qps": "unjudged", "p99_ms": "unjudged"}


def test_placement_and_scores_are_gated_against_a_baseline_and_timings_are_not(suite, workers):
    models.stack(suite.path / "model.onnx", width=8)
    suite.test(
        HEADER
        + """
    def test_it(infer):
        infer.agreement()
        infer.benchmark()
    """
    )
    suite.arguments += ["--infer-backend=qnn", workers]
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    assert '"qps"' not in (suite.path / "base/results.json").read_text()
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(passed=1)
    assert "ok" in {check["verdict"] for check in run.results[0]["checks"]}
    assert not run.missing
    models.stack(suite.path / "model.onnx", width=8, rare=True)
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(failed=1)
    assert "coverage regressed" in run.text
    assert "rare (Erf runs on the CPU)" in run.text


def test_layers_that_are_kept_in_float_stay_on_the_npu(suite):
    models.stack(suite.path / "model.onnx", width=8)
    suite.test(
        HEADER.replace('model="model.onnx", ', "")
        + """
    @pytest.mark.infer(models=["model.onnx", Model("model.onnx", name="kept", keep_float=["conv2", "y"])])
    def test_it(infer):
        infer.agreement()
    """
    )
    plain, kept = sorted(suite.run("--infer-backend=qnn").results, key=lambda row: row["model"] == "kept")
    assert (plain["metrics"]["quantised_share"], kept["metrics"]["quantised_share"]) == (1, 0.5)
    assert kept["metrics"]["sqnr_db"] > plain["metrics"]["sqnr_db"]
    assert kept["metrics"]["coverage"] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["--infer-backend=onnxruntime", "--infer-option=provider=qnn"],
        ["--infer-backend=qnn", "--infer-option=provider.backend_path=libQnnHpt.so"],
    ],
    ids=["dynamic batch", "wrong library"],
)
def test_a_silent_fallback_fails(suite, arguments):
    models.stack(suite.path / "model.onnx", width=8)
    suite.test(AGREES)
    run = suite.run(*arguments)
    run.assert_outcomes(failed=1)
    assert "QNN took no layer" in run.text
    assert run.results[0]["metrics"] == {}


def test_a_plugin_is_found_by_its_package_or_by_its_library(suite):
    make_static(models.stack(suite.path / "any.onnx", width=8), suite.path / "model.onnx", 1, {})
    suite.test(AGREES)
    suite.arguments += ["--infer-backend=onnxruntime", "--infer-option=provider=QNNExecutionProvider"]
    library = import_module("onnxruntime_qnn").get_library_path()
    for arguments in ([], [f"--infer-option=provider_library={library}"]):
        run = suite.run(*arguments)
        run.assert_outcomes(passed=1)
        assert (run.results[0]["source"], run.results[0]["metrics"]["coverage"]) == ("emulated", 1)
    assert "which is no file" in suite.run("--infer-option=provider_library=absent.so").text
    assert "as a plugin" in suite.run("--infer-option=provider_library=model.onnx").text


def test_coverage_counts_the_models_own_layers_and_an_architecture_serves_for_int8(suite):
    text = "g (float[N,3,16,16] x) => (float[N,2] y) { c = Conv(x, w)  y = Det(c) }"
    onnx_models.parsed(suite.path / "model.onnx", text, w=(2, 3, 15, 15))
    suite.test(AGREES)
    run = suite.run("--infer-backend=qnn", "--infer-option=provider.htp_arch=75")
    assert run.results[0]["metrics"]["coverage"] == 0.5


def test_init_keeps_a_dynamic_batch(suite):
    said = command("init", str(models.stack(suite.path / "net.onnx", width=8)), "--backend=qnn")
    assert (said.status, "fixed at" in said.text) == (0, False)


def test_doctor_says_that_it_is_the_simulator():
    said = command("doctor", "qnn")
    assert said.status == 0
    assert "on its simulator" in said.text
