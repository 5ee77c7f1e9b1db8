"""NVIDIA's own parser and builder take each kind of file that is derived for TensorRT.

TensorRT for RTX needs no GPU to build. It is strongly typed, as TensorRT 11 is.
"""

import subprocess
import sys

import numpy as np
import onnx_models
from build_job import Job
from locations import ROOT
from onnx import helper
from prerequisites import require_module

from pytest_infer.backends.onnxruntime.build import model_for
from pytest_infer.models.derive.recipes import SYMMETRIC_INT8
from pytest_infer.models.onnx.graph import make_static

require_module("tensorrt_rtx_bindings")

ATTENTION = """
text (int64[N,L] ids) => (float[N,L,8] y) {
    rows = Gather(table, ids)
    queries = MatMul(rows, w)
    keys = Transpose<perm=[0,2,1]>(rows)
    scores = MatMul(queries, keys)
    weights = Softmax(scores)
    y = MatMul(weights, rows)
}
"""
BUILD = """
import sys
import tensorrt_rtx_libs, tensorrt_rtx_bindings as trt

logger = trt.Logger(trt.Logger.ERROR)
for path in sys.argv[1:]:
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    config = builder.create_builder_config()
    built = parser.parse_from_file(path) and builder.build_serialized_network(network, config)
    print("built" if built else "refused", path)
"""


def floats(*shape):
    return np.random.default_rng(0).random((8, *shape), np.float32)


def test_each_derived_file_builds(tmp_path):
    sources = {
        "example": (ROOT / "example_suite/models/fashion_cnn.onnx", floats(1, 28, 28), ()),
        "dense": (onnx_models.mlp(tmp_path / "dense.onnx"), floats(16), ()),
        "detector": (onnx_models.detector(tmp_path / "detector.onnx"), floats(3, 16, 16), ()),
        "kept": (onnx_models.small_cnn(tmp_path / "cnn.onnx"), floats(3, 8, 8), ("Gemm",)),
        "text": (
            onnx_models.parsed(tmp_path / "text.onnx", ATTENTION, table=(50, 8), w=(8, 8)),
            np.arange(40).reshape(8, 5),
            (),
        ),
    }
    files = []
    for name, (source, samples, keep_float) in sources.items():
        for precision in ("fp32", "fp16", "int8"):
            job = Job(source, tmp_path / "cache", samples, precision=precision, keep_float=keep_float)
            derived = model_for(job, int8=SYMMETRIC_INT8)
            files.append(tmp_path / f"{name}-{precision}.onnx")
            make_static(derived, files[-1], 4, {"ids": (5,)})
    # This one shows that the builder does refuse a file.
    square = [onnx_models.tensor("x", [1, 4, 4])], [onnx_models.tensor("y", [1])]
    odd = onnx_models.save(tmp_path / "odd.onnx", [helper.make_node("Det", ["x"], ["y"])], *square)
    run = subprocess.run([sys.executable, "-c", BUILD, *files, odd], capture_output=True, text=True)
    verdicts = [line for line in run.stdout.splitlines() if line.startswith(("built", "refused"))]
    assert verdicts == [*(f"built {file}" for file in files), f"refused {odd}"], run.stderr
