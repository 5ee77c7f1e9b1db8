"""Lists an ONNX model's layers, with their shapes and multiply-accumulates at given input shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import ModelProto, NodeProto, helper

from pytest_infer.models.onnx.graph import activations, name_nodes

Shape = tuple[int, ...]

# Each operator that multiplies maps to its float equivalent and to the input that holds its weights.
_ARITHMETIC = {
    "Conv": ("Conv", 1),
    "ConvInteger": ("Conv", 1),
    "QLinearConv": ("Conv", 3),
    "ConvTranspose": ("ConvTranspose", 1),
    "Gemm": ("Gemm", 1),
    "MatMul": ("MatMul", 1),
    "MatMulInteger": ("MatMul", 1),
    "QLinearMatMul": ("MatMul", 3),
}
# Shape inference reads the values of small constants only.
_MAX_KEPT_VALUES = 64
_WEIGHT = "pytest_infer.weight"


@dataclass(frozen=True)
class Node:
    """One layer of the model, with the shapes that its multiply-accumulates are counted from."""

    name: str
    type: str
    aliases: Sequence[str]
    """The names that runtimes give this layer in a profile."""
    inputs: Sequence[str]
    """The tensors that the layer reads, without its weights."""
    outputs: Sequence[str]
    input_shape: Shape | None
    output_shape: Shape | None
    weight_shape: Shape | None
    transposed: bool

    @property
    def multiplies(self) -> bool:
        return self.type in _ARITHMETIC

    def macs(self, seen_input: Shape | None = None, seen_output: Shape | None = None) -> int | None:
        """Counts multiply-accumulates. The shapes seen at run time replace any that the graph lacks."""
        source, result = self.input_shape or seen_input, self.output_shape or seen_output
        weights = self.weight_shape
        if self.type == "ConvTranspose":
            return math.prod(source) * math.prod(weights[1:]) if source and weights else None
        if not self.multiplies or not result:
            return None
        if self.type == "Conv":
            return math.prod(result) * math.prod(weights[1:]) if weights else None
        if weights:
            return math.prod(result) * weights[-1 if self.transposed or len(weights) == 1 else -2]
        return math.prod(result) * source[-1] if source else None


def read_nodes(path: Path, input_shapes: Mapping[str, Shape]) -> list[Node]:
    """The model's layers, in execution order."""
    model = _sized(onnx.load(path, format="protobuf", load_external_data=False), input_shapes)
    graph = model.graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        sizes = tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        if sizes and min(sizes) > 0:
            shapes[value.name] = sizes
    stand_ins = [value for value in graph.input if value.doc_string == _WEIGHT]
    for value in stand_ins:
        graph.input.remove(value)
    live = activations(model)
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    given = [node.name for node in nodes]
    name_nodes(model)
    return [
        _node(node, name, position, shapes, live)
        for position, (node, name) in enumerate(zip(nodes, given, strict=True))
    ]


def _node(node: NodeProto, given: str, position: int, shapes: Mapping[str, Shape], live: set[str]) -> Node:
    kind, weights_at = _ARITHMETIC.get(node.op_type, (node.op_type, None))
    return Node(
        # The quantiser marks the layers that it rewrote.
        name=(given or node.name).removesuffix("_quant"),
        type=kind,
        aliases=[given or f"{node.op_type}_{position}", node.name],
        inputs=[name for name in node.input if name in live],
        outputs=[name for name in node.output if name],
        input_shape=shapes.get(node.input[0]) if node.input else None,
        output_shape=shapes.get(node.output[0]),
        weight_shape=shapes.get(node.input[weights_at]) if weights_at else None,
        transposed=any(attribute.name == "transB" and attribute.i for attribute in node.attribute),
    )


def _sized(model: ModelProto, input_shapes: Mapping[str, Shape]) -> ModelProto:
    """Infers every shape. Large weights are replaced by inputs, so that shape inference copies none."""
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    for value in inputs:
        if value.name in input_shapes:
            kind = value.type.tensor_type.elem_type
            value.CopyFrom(helper.make_tensor_value_info(value.name, kind, input_shapes[value.name]))
    small = []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _MAX_KEPT_VALUES or tensor.external_data:
            inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims, _WEIGHT))
        else:
            small.append(tensor)
    outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.output]
    light = helper.make_model(
        helper.make_graph(graph.node, "sized", inputs, outputs, small),
        opset_imports=model.opset_import,
        ir_version=max(model.ir_version, 4),
        functions=model.functions,
    )
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return onnx.shape_inference.infer_shapes(light, data_prop=True)
    return light
