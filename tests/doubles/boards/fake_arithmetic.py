"""Runs small ONNX graphs with numpy alone, for the doubles of Kneron's and MACE's tools."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def _conv(x, w, bias=0, pads=None, auto_pad="NOTSET", strides=(1, 1), group=1, **_):
    assert (group, *strides) == (1, 1, 1)
    top, left, bottom, right = [w.shape[2] // 2] * 4 if auto_pad.startswith("SAME") else pads or [0] * 4
    windows = sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)]), w.shape[2:], (2, 3)
    )
    return (np.tensordot(windows, w, [(1, 4, 5), (1, 2, 3)]) + bias).transpose(0, 3, 1, 2)


def _pool(reduce):
    def pool(x, kernel_shape, strides, **_):
        return reduce(
            sliding_window_view(x, kernel_shape, (2, 3))[:, :, :: strides[0], :: strides[1]], (4, 5)
        )

    return pool


OPERATORS = {
    "Add": np.add,
    "AveragePool": _pool(np.mean),
    "Conv": _conv,
    "Erf": np.vectorize(math.erf, "f"),
    "Flatten": lambda x, **_: x.reshape(len(x), -1),
    "MatMul": np.matmul,
    "MaxPool": _pool(np.max),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": np.reshape,
    "Sub": np.subtract,
}


def parse(model):
    """A model as a graph that JSON can hold, and its weights. Its shapes must be fixed."""
    from onnx import helper, numpy_helper

    weights = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        if node.op_type not in OPERATORS:
            raise NotImplementedError(f"undefined op [{node.op_type}] of node [{node.name}]")
        values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        values = {key: value.decode() if isinstance(value, bytes) else value for key, value in values.items()}
        nodes.append([node.name, node.op_type, list(node.input), node.output[0], values])
    inputs = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in model.graph.input
        if value.name not in weights
    }
    assert all(min(shape) > 0 for shape in inputs.values()), "an input has a dynamic axis"
    return {
        "nodes": nodes,
        "inputs": inputs,
        "outputs": [value.name for value in model.graph.output],
    }, weights


def run(graph, weights, inputs, narrow=lambda name, values: values):
    """Every tensor that flows. `narrow` rounds each one."""
    assert {name: list(values.shape) for name, values in inputs.items()} == graph["inputs"]
    flowing = {name: narrow(name, values) for name, values in inputs.items()}
    for _, kind, sources, output, attributes in graph["nodes"]:
        values = OPERATORS[kind](*({**weights, **flowing}[name] for name in sources), **attributes)
        flowing[output] = narrow(output, values).astype(np.float32)
    return flowing


def macs(node, weights, output_shape):
    return int(np.prod(output_shape)) * weights[node[2][1]][0].size if node[1] == "Conv" else 0


def fixed_point(values, low, high, bits=8):
    step = max(high - low, 1e-9) / (2**bits - 1)
    return (np.round(np.clip(values, low, high) / step) * step).astype(np.float32)


def narrowed(weights, narrow):
    return {name: narrow(w) if w.dtype == np.float32 else w for name, w in weights.items()}
