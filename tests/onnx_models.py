"""Tiny seeded ONNX models. Each builder writes `path` and returns it as a Path.

`batch` is a name for a dynamic batch axis, or a number for a fixed one.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node


def tensor(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def save(path, nodes, inputs, outputs, weights=None, opset=17):
    """Writes a graph. `weights` maps names to arrays."""
    initializers = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    # The defaults of make_model are newer than ONNX Runtime accepts.
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def parsed(path, text, opset=17, domains="", **weights):
    """Writes a graph from ONNX's text syntax. A weight is an array, or the shape of a seeded random one."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}{domains}]>{text}')
    for name, value in weights.items():
        array = (
            _random(rng, *value, fan_in=np.prod(value) / value[0])
            if type(value) is tuple
            else np.asarray(value)
        )
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return Path(path)


def detector(path, seed=0):
    """x (N, 3, 16, 16) -> y (N, 6, 16): four rows of pixels up to 640, and two of scores up to 1."""
    rng = np.random.default_rng(seed)
    text = """g (float[N,3,16,16] x) => (float[N,6,16] y) {
        [stem] features = Conv<strides=[4,4]>(x, stem)
        [relu] active = Relu(features)
        [boxes] raw_boxes = Conv(active, boxes)
        [scores] raw_scores = Conv(active, scores)
        shares = Sigmoid(raw_boxes)
        pixels = Mul(shares, side)
        chances = Sigmoid(raw_scores)
        joined = Concat<axis=1>(pixels, chances)
        y = Reshape(joined, rows)
    }"""
    shapes = {"stem": (8, 3, 4, 4), "boxes": (4, 8, 1, 1), "scores": (2, 8, 1, 1)}
    weights = {name: _random(rng, *shape, fan_in=np.prod(shape[1:])) for name, shape in shapes.items()}
    return parsed(path, text, side=np.float32(640), rows=[0, 6, 16], **weights)


def scale_last_layer(path, factor):
    """Multiplies the outputs of a saved `mlp` with two layers."""
    model = onnx.load(path)
    for weight in (each for each in model.graph.initializer if each.name.endswith("1")):
        weight.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), weight.name)
        )
    onnx.save(model, path)


def with_external_data(path, location=None):
    """Moves the weights of a saved model to `location`, by default its own name plus ".data"."""
    path = Path(path)
    location = location or f"{path.name}.data"
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    # Small tensors stay inline, because ONNX Runtime cannot read a shape from external data.
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=location, size_threshold=100)
    return path


def _random(rng, *shape, fan_in):
    return (rng.standard_normal(shape) * np.sqrt(2 / fan_in)).astype(np.float32)


def identity(path, width=4, batch="N"):
    """y = x, both (batch, width), so that the inputs are the class scores."""
    nodes = [make_node("Identity", ["x"], ["y"], "identity")]
    return save(path, nodes, [tensor("x", [batch, width])], [tensor("y", [batch, width])])


def mlp(path, seed=0, width=16, hidden=32, layers=2, classes=10, batch="N"):
    """x (batch, width) -> y (batch, classes). Raise `hidden` or `layers` for a slower model."""
    rng = np.random.default_rng(seed)
    nodes, weights, last = [], {}, "x"
    for i, (rows, columns) in enumerate(pairwise([width, *[hidden] * (layers - 1), classes])):
        weights[f"w{i}"] = _random(rng, rows, columns, fan_in=rows)
        weights[f"b{i}"] = _random(rng, columns, fan_in=200)
        is_last = i == layers - 1
        nodes.append(make_node("MatMul", [last, f"w{i}"], [f"m{i}"], f"matmul{i}"))
        nodes.append(make_node("Add", [f"m{i}", f"b{i}"], ["y" if is_last else f"a{i}"], f"add{i}"))
        if not is_last:
            last = f"r{i}"
            nodes.append(make_node("Relu", [f"a{i}"], [last], f"relu{i}"))
    return save(path, nodes, [tensor("x", [batch, width])], [tensor("y", [batch, classes])], weights)


def small_cnn(path, seed=0, size=8, channels=8, classes=10, batch="N", opset=17):
    """x (batch, 3, size, size) -> y (batch, classes), through two convolutions and a Gemm."""
    rng = np.random.default_rng(seed)
    weights = {
        "w0": _random(rng, channels, 3, 3, 3, fan_in=27),
        "b0": _random(rng, channels, fan_in=200),
        "w1": _random(rng, channels, channels, 3, 3, fan_in=9 * channels),
        "b1": _random(rng, channels, fan_in=200),
        "w2": _random(rng, channels, classes, fan_in=channels),
        "b2": _random(rng, classes, fan_in=200),
    }
    nodes = [
        make_node("Conv", ["x", "w0", "b0"], ["c0"], "conv0", kernel_shape=[3, 3], pads=[1] * 4),
        make_node("Relu", ["c0"], ["r0"], "relu0"),
        make_node("Conv", ["r0", "w1", "b1"], ["c1"], "conv1", kernel_shape=[3, 3], pads=[1] * 4),
        make_node("Relu", ["c1"], ["r1"], "relu1"),
        make_node("GlobalAveragePool", ["r1"], ["pooled"], "pool"),
        make_node("Flatten", ["pooled"], ["flat"], "flatten"),
        make_node("Gemm", ["flat", "w2", "b2"], ["y"], "gemm"),
    ]
    inputs, outputs = [tensor("x", [batch, 3, size, size])], [tensor("y", [batch, classes])]
    return save(path, nodes, inputs, outputs, weights, opset)


def two_by_two(path, width=4, batch="N"):
    """Inputs a and b; outputs sum = a + b and difference = a - b. All are (batch, width)."""
    nodes = [
        make_node("Add", ["a", "b"], ["sum"], "add"),
        make_node("Sub", ["a", "b"], ["difference"], "sub"),
    ]
    inputs = [tensor(name, [batch, width]) for name in ("a", "b")]
    return save(path, nodes, inputs, [tensor(name, [batch, width]) for name in ("sum", "difference")])


def baked_batch(path, width=4):
    """y = x. The input looks dynamic, but a Reshape to (1, width) fails at any other batch size."""
    nodes = [make_node("Reshape", ["x", "shape"], ["y"], "reshape")]
    weights = {"shape": np.array([1, width], np.int64)}
    return save(path, nodes, [tensor("x", ["N", width])], [tensor("y", ["N", width])], weights)


def embedding(path, seed=0, vocabulary=50, classes=4):
    """ids (N, length) of int64 -> y (N, classes): the mean of the ids' rows in a table."""
    weights = {"table": _random(np.random.default_rng(seed), vocabulary, classes, fan_in=2)}
    nodes = [
        make_node("Gather", ["table", "ids"], ["rows"], "gather"),
        make_node("ReduceMean", ["rows"], ["y"], "mean", axes=[1], keepdims=0),
    ]
    inputs = [tensor("ids", ["N", "length"], TensorProto.INT64)]
    return save(path, nodes, inputs, [tensor("y", ["N", classes])], weights)
