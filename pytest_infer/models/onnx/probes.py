"""Rewrites an ONNX model to report each activation's peak, and to round as fp16 hardware does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.graph import activations, name_nodes

FP16_MAX = 65504.0
_PREFIX = "pytest_infer."
# The float constants of these operators are sizes, which hardware does not round.
_EXACT_CONSTANTS = ("Resize", "Upsample", "Range")

Probes = dict[str, tuple[str, str]]
"""For each added output, in execution order: the tensor that it watches, and that tensor's layer."""


def write_probed(source: Path, target: Path, *, round_to_fp16: bool) -> Probes:
    """Writes the model with an output for each peak. In a nested graph, only the results are probed."""
    model = files.load(source)
    name_nodes(model)
    _widen(model.graph)
    files.save(model, target)
    onnx.shape_inference.infer_shapes_path(str(target))
    model = onnx.load(target)
    for file in target.parent.glob(f"{target.name}*"):
        file.unlink()
    live = activations(model)
    if round_to_fp16:
        _round_weights(model.graph, live)
    probes = _instrument(model, live, round_to_fp16)
    files.save(model, target)
    return probes


def _tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        yield from ((node.output[0], attribute.t) for attribute in node.attribute if attribute.HasField("t"))


def _widen(graph: GraphProto) -> None:
    """Changes fp16 types to fp32, because the CPU provider would compute them in fp32 without rounding."""
    for _, tensor in _tensors(graph):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("g"):
            _widen(attribute.g)


def _round_weights(graph: GraphProto, live: set[str]) -> None:
    exact = {
        name
        for node in graph.node
        if node.op_type in _EXACT_CONSTANTS or live.isdisjoint(node.output)
        for name in node.input
    }
    for name, tensor in _tensors(graph):
        if tensor.data_type == TensorProto.FLOAT and name not in exact:
            # Compilers clamp constants, such as the huge one of an attention mask.
            values = np.asarray(np.clip(numpy_helper.to_array(tensor), -FP16_MAX, FP16_MAX))
            tensor.CopyFrom(
                numpy_helper.from_array(values.astype(np.float16).astype(np.float32), tensor.name)
            )


def _instrument(model: ModelProto, live: set[str], rounding: bool) -> Probes:
    graph = model.graph
    declared = (*graph.input, *graph.value_info, *graph.output)
    floats = {
        value.name for value in declared if value.type.tensor_type.elem_type == TensorProto.FLOAT
    } & live
    consumers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            consumers[name].add(node.op_type)
    probes: Probes = {}
    nodes: list[NodeProto] = []

    def watch(tensor: str, layer: str, exact: str, rounded: str) -> None:
        peak = f"{_PREFIX}peak.{len(probes)}"
        probes[peak] = (tensor, layer)
        # Minus infinity is a valid input to a softmax, and attention masks rely on that.
        signed = rounding and consumers[tensor] == {"Softmax"}
        nodes.append(helper.make_node("Identity" if signed else "Abs", [exact], [f"{peak}.size"]))
        nodes.append(helper.make_node("ReduceMax", [f"{peak}.size"], [peak], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(peak, TensorProto.FLOAT, []))
        if rounding:
            nodes.append(helper.make_node("Cast", [exact], [f"{peak}.half"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{peak}.half"], [rounded], to=TensorProto.FLOAT))

    inputs = {value.name: value.name for value in graph.input if value.name in floats}
    for name in inputs:
        inputs[name] = f"{_PREFIX}rounded.{name}" if rounding else name
        watch(name, f"input {name}", name, inputs[name])
    for node in graph.node:
        node.input[:] = [inputs.get(name, name) for name in node.input]
        watched = [name for name in node.output if name in floats]
        exact = {name: f"{_PREFIX}exact.{name}" if rounding else name for name in watched}
        node.output[:] = [exact.get(name, name) for name in node.output]
        nodes.append(NodeProto())
        nodes[-1].CopyFrom(node)
        for name in watched:
            watch(name, f"layer {node.name} ({node.op_type})", exact[name], name)
    del graph.node[:]
    graph.node.extend(nodes)
    return probes
