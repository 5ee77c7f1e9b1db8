"""ResNet-50 and DistilBERT as ONNX graphs. Their weights are random, which does not change their speed."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

TOKENS = 128


class Graph:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self):
        self.nodes, self.weights = [], []
        self._generator = np.random.default_rng(0)

    def constant(self, values):
        self.weights.append(numpy_helper.from_array(values, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape, spread):
        return self.constant(self._generator.standard_normal(shape, np.float32) * np.float32(spread))

    def add(self, operator, *inputs, **attributes):
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolution(self, source, channels, width, size, stride=1):
        kernel = self.random(width, channels, size, size, spread=(channels * size * size) ** -0.5)
        bias = self.random(width, spread=0.1)
        return self.add("Conv", source, kernel, bias, pads=[size // 2] * 4, strides=[stride] * 2)

    def dense(self, source, size, width):
        product = self.add("MatMul", source, self.random(size, width, spread=size**-0.5))
        return self.add("Add", product, self.random(width, spread=0.1))

    def normalised(self, source, size):
        return self.add(
            "LayerNormalization", source, self.random(size, spread=1), self.random(size, spread=0.1)
        )

    def model(self, inputs, output):
        ends = [helper.make_tensor_value_info(*end) for end in (*inputs, (output, TensorProto.FLOAT, None))]
        graph = helper.make_graph(self.nodes, "network", ends[:-1], ends[-1:], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet50():
    graph, channels = Graph(), 64
    stem = graph.add("Relu", graph.convolution("x", 3, channels, 7, 2))
    source = graph.add("MaxPool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            narrow = graph.add("Relu", graph.convolution(source, channels, width, 1))
            narrow = graph.add("Relu", graph.convolution(narrow, width, width, 3, stride))
            wide = graph.convolution(narrow, width, 4 * width, 1)
            shortcut = source if block else graph.convolution(source, channels, 4 * width, 1, stride)
            source, channels = graph.add("Relu", graph.add("Add", wide, shortcut)), 4 * width
    pooled = graph.add("Flatten", graph.add("GlobalAveragePool", source))
    return graph.model([("x", TensorProto.FLOAT, ["N", 3, 224, 224])], graph.dense(pooled, channels, 1000))


def distilbert(size=768, heads=12, tokens=TOKENS, detour=None):
    """`tokens` may be a name, for any length. `detour` has the last arguments of `_detour`."""
    graph = Graph()
    words = graph.add("Gather", graph.random(30522, size, spread=1), "x")
    source = graph.normalised(
        graph.add("Add", words, graph.random(tokens if tokens == TOKENS else 1, size, spread=1)), size
    )
    by_head, joined = (graph.constant(np.int64(shape)) for shape in ([0, 0, heads, -1], [0, 0, -1]))
    for _ in range(6):
        queries, keys, values = (
            graph.add("Transpose", graph.add("Reshape", graph.dense(source, size, size), by_head), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = graph.add("Div", graph.add("MatMul", queries, keys), graph.constant(np.array(8, np.float32)))
        mixed = graph.add(
            "Transpose", graph.add("MatMul", graph.add("Softmax", scores), values), perm=[0, 2, 1, 3]
        )
        attended = graph.dense(graph.add("Reshape", mixed, joined), size, size)
        source = graph.normalised(graph.add("Add", attended, source), size)
        inner = graph.dense(source, size, 4 * size)
        root, one, half = (graph.constant(np.array(value, np.float32)) for value in (2**0.5, 1, 0.5))
        gate = graph.add("Add", graph.add("Erf", graph.add("Div", inner, root)), one)
        outer = graph.dense(graph.add("Mul", graph.add("Mul", inner, gate), half), 4 * size, size)
        source = graph.normalised(graph.add("Add", outer, source), size)
    first = graph.add("Gather", source, graph.constant(np.array(0)), axis=1)
    logits = graph.dense(graph.add("Relu", graph.dense(first, size, size)), size, 2)
    if detour:
        logits = graph.add("Add", logits, _detour(graph, first, size, *detour))
    return graph.model([("x", TensorProto.INT64, ["N", tokens])], logits)


def _detour(graph, vector, size, length, rows):
    """Multiplies that many copies of the vector by a matrix if the text is longer, and otherwise one."""
    is_long = graph.add("Greater", graph.add("Shape", "x", start=1), graph.constant(np.int64([length])))
    repeats = graph.add(
        "Where", is_long, graph.constant(np.int64([rows, 1])), graph.constant(np.int64([1, 1]))
    )
    product = graph.add("MatMul", graph.add("Tile", vector, repeats), graph.random(size, size, spread=0.01))
    return graph.add("ReduceMean", product)


def lookups(table_mb, count, repeats, products):
    """Looks `count` values up in a table, `repeats` times, and then multiplies small matrices.

    The table's size changes the memory that it touches, and none of its arithmetic.
    """
    graph, generator, line = Graph(), np.random.default_rng(0), 16
    lines = int(table_mb * 2**20) // (4 * line)
    table = graph.constant(generator.random(lines * line, np.float32) / 2)
    places = graph.constant(generator.integers(0, lines, count) * line)
    largest = graph.add(
        "Div", graph.add("ReduceMax", "x", keepdims=0), graph.constant(np.array(2, np.float32))
    )
    for _ in range(repeats):
        # This adds 0, and keeps the runtime from doing the lookups once for all calls.
        shifted = graph.add("Add", places, graph.add("Cast", largest, to=TensorProto.INT64))
        largest = graph.add("ReduceMax", graph.add("Gather", table, shifted), keepdims=0)
    source, matrix = graph.add("Add", "x", largest), graph.constant(np.eye(128, dtype=np.float32))
    for _ in range(products):
        source = graph.add("MatMul", source, matrix)
    return graph.model([("x", TensorProto.FLOAT, ["N", 512, 128])], source)
