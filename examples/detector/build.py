"""Writes tiles.onnx. One layer picks out each colour, and one matches squares of each size in it."""

from pathlib import Path

import numpy as np
import onnx
from detect import HEIGHT, SIDES, STRIDE, WIDTH
from onnx import TensorProto, helper, numpy_helper

KERNEL = 33


def square(side):
    """The mean inside a square, less the mean of a ring around it."""
    distances = np.abs(np.indices((KERNEL, KERNEL)) - KERNEL // 2).max(axis=0)
    inside, ring = distances <= side // 2, (distances > side // 2) & (distances <= side // 2 + 3)
    return inside / inside.sum() - ring / ring.sum()


def main():
    weights = {
        "colours": (1.5 * np.eye(3) - 0.5).reshape(3, 3, 1, 1),
        "squares": np.array([[square(side)] for _ in range(3) for side in SIDES]),
    }
    padding, strides = [KERNEL // 2] * 4, [STRIDE] * 2
    nodes = [
        helper.make_node("Conv", ["image", "colours"], ["mixed"], "colour"),
        helper.make_node("Relu", ["mixed"], ["pure"], "pure_colour"),
        helper.make_node(
            "Conv", ["pure", "squares"], ["scores"], "match", group=3, pads=padding, strides=strides
        ),
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape])]
        for name, shape in (("image", (3, HEIGHT, WIDTH)), ("scores", (9, HEIGHT // STRIDE, WIDTH // STRIDE)))
    ]
    constants = [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "tiles", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, Path(__file__).with_name("tiles.onnx"))


if __name__ == "__main__":
    main()
