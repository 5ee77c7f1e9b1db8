"""How often a regression names the right layer first, when one layer of 30 gets a 5x5 kernel for its 3x3.

    python benchmarks/layers.py [--runs 10] [--backend openvino]

Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import random
import re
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


def named_first(folder, backend, wide_layer, flag):
    write_model(folder / "model.onnx", wide_layer)
    command = [sys.executable, "-m", "pytest", f"--infer-backend={backend}", "--infer-report=r.json", flag]
    subprocess.run(command, cwd=folder, capture_output=True)
    (result,) = json.loads((folder / "r.json").read_text())["results"]
    named = re.search(r"largest first:\s+layer(\d+) ", result.get("message", ""))
    return int(named[1]) if named else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=10, choices=range(1, LAYERS + 1), metavar="N")
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    slowed = random.Random(0).sample(range(LAYERS), arguments.runs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_speed.py").write_text(SUITE)
        named_first(folder, arguments.backend, None, "--infer-save-baseline=base")
        named = [named_first(folder, arguments.backend, layer, "--infer-baseline=base") for layer in slowed]
    right = sum(layer == name for layer, name in zip(slowed, named, strict=True))
    print(f"Slowed {slowed}, named first {named}: right in {right} runs of {arguments.runs}.")


if __name__ == "__main__":
    main()
