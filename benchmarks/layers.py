"""How often a regression names the right layer first, when one layer of 30 gets a 5x5 kernel for its 3x3.

    python benchmarks/layers.py [--runs 20] [--backend openvino]

Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LAYERS = 30
SUITE = """
import pytest

@pytest.mark.infer(model="model.onnx", tolerance="2%")
def test_speed(infer):
    infer.benchmark()
"""


def write_model(path, wide_layer):
    generator, nodes, weights, source = np.random.default_rng(0), [], [], "x"
    for index in range(LAYERS):
        size = 5 if index == wide_layer else 3
        kernel = generator.standard_normal((32, 32, size, size), np.float32) / (4 * size)
        weights.append(numpy_helper.from_array(kernel, f"w{index}"))
        pads = [size // 2] * 4
        nodes.append(
            helper.make_node("Conv", [source, f"w{index}"], [f"c{index}"], f"layer{index}", pads=pads)
        )
        nodes.append(helper.make_node("Relu", [f"c{index}"], [source := f"r{index}"]))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 32, 24, 24])] for name in ("x", source)
    ]
    graph = helper.make_graph(nodes, "deep", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def named(folder, backend, wide_layer, flag):
    write_model(folder / "model.onnx", wide_layer)
    command = [sys.executable, "-m", "pytest", f"--infer-backend={backend}", "--infer-report=r.json", flag]
    subprocess.run(command, cwd=folder, capture_output=True)
    (result,) = json.loads((folder / "r.json").read_text())["results"]
    return [place.removeprefix("layer ") for check in result["checks"] for place in check.get("where", [])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20, choices=range(1, LAYERS + 1), metavar="N")
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    slowed = random.Random(0).sample(range(LAYERS), arguments.runs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_speed.py").write_text(SUITE)
        named(folder, arguments.backend, None, "--infer-save-baseline=base")
        found = [named(folder, arguments.backend, layer, "--infer-baseline=base") for layer in slowed]
    truths = [[f"layer{layer}"] for layer in slowed]
    right = sum(names[:1] == truth for truth, names in zip(truths, found, strict=True))
    others = sum(bool(set(names) - set(truth)) for truth, names in zip(truths, found, strict=True))
    print(f"Slowed {slowed}, and named {found}.")
    print(f"Of {arguments.runs} runs, {right} named the true layer first, and {others} named another.")


if __name__ == "__main__":
    main()
