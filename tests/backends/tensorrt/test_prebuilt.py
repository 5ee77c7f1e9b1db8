"""An engine that the user has built runs as it is, on doubles of TensorRT and trtexec."""

import json
import runpy

import onnx
import pytest
from locations import DOUBLES

from pytest_infer.tiny_models import models

TEST = """
    images = Dataset.from_arrays(np.random.default_rng(0).random((4, 3, 16, 16), np.float32))

    @pytest.mark.infer(model={}, dataset=images)
    def test_it(infer):
        assert infer.agreement("model.onnx").cosine > 0.999
        infer.benchmark()
"""
BOARD = "fake_board:Board"


@pytest.fixture
def run(doubles):
    compiler = runpy.run_path(str(DOUBLES / "fake_compiler.py"))

    def with_engine(backend, *arguments, model='"net.engine"', header=b"", detail=b"D", **build):
        graph = onnx.load(models.stack(doubles.path / "model.onnx", width=8))
        build = {"precision": "fp16", "dla": backend in ("dla", BOARD), "batches": [1, 2, 4], **build}
        plan = compiler["compile_model"](graph, fallback=True, peaks={}, **build)
        (doubles.path / "net.engine").write_bytes(
            header + (detail if backend in ("dla", "tensorrt") else b"") + plan
        )
        doubles.test(TEST.format(model))
        return doubles.run(f"--infer-backend={backend}", "--infer-option=gpu_fallback=true", *arguments)

    return with_engine


@pytest.mark.parametrize("backend", ["tensorrt", "dla", "trtexec", BOARD])
def test_it_runs_within_its_profile(run, backend):
    ran = run(backend, "--infer-precisions=fp16", "--infer-batches=3,8")
    assert [row["outcome"] == "passed" for row in ran.results] == [True, False]
    assert ("dla_segments" in ran.results[0]["metrics"]) == (backend in ("dla", BOARD))


def test_a_variant_with_ultralytics_header(run):
    header = json.dumps({"task": "detect"}).encode()
    model = 'Model("model.onnx", variants={"fp16": "net.engine"})'
    ran = run(
        "tensorrt",
        "--infer-precisions=fp32,fp16",
        model=model,
        header=len(header).to_bytes(4, "little") + header,
    )
    ran.assert_outcomes(passed=2)


@pytest.mark.parametrize("backend", ["tensorrt", "trtexec"])
def test_one_of_another_release_says_so(run, monkeypatch, backend):
    monkeypatch.setenv("FAKE_TRT", "10.7.0")
    assert "TensorRT 10.7.0 cannot load net.engine" in run(backend, "--infer-precisions=fp16").text


@pytest.mark.parametrize(
    ("backend", "precisions", "build", "said"),
    [
        ("tensorrt", "fp32", {}, "is an fp16 engine"),
        ("tensorrt", "fp16,int8", {"detail": b"-"}, "cannot be both fp16 and int8"),
        ("dla", "fp16", {"dla": False}, "was built for the GPU"),
        ("dla", "fp16", {"detail": b"-"}, "does not show which of its layers"),
    ],
)
def test_what_it_is_not_is_refused(run, backend, precisions, build, said):
    assert said in run(backend, f"--infer-precisions={precisions}", **build).text


def test_exclusive_process_mode_is_explained(run, monkeypatch):
    monkeypatch.setenv("FAKE_COMPUTE_MODE", "3")
    assert "exclusive-process mode" in str(run("tensorrt", "--infer-precisions=fp16").results[0]["notes"])
