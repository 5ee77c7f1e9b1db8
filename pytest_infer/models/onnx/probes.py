"""Rewrites an ONNX model to report each activation's peak, and to round as fp16 hardware does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner, numpy_helper

from pytest_infer.models import masks
from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.dataflow import range_of, stored_tensors
from pytest_infer.models.onnx.graph import activations, name_nodes

FP16_MAX = 65504.0
_PREFIX = "pytest_infer."
# The float constants of these operators are sizes, which hardware does not round.
_EXACT_CONSTANTS = ("Resize", "Upsample", "Range")

Probes = dict[str, tuple[str, str]]
"""For each added output, in execution order: the tensor that it watches, and that tensor's layer."""


@dataclass(frozen=True)
class Probe:
    """An added output, which gives the peak of one fp16 tensor."""

    output: str
    place: str
    layers: Sequence[str]
    """The layers that write or read the tensor, apart from casts."""
    can_keep_float: bool
    """True if `keep_float` can make it fp32. The converter takes every output through fp16."""


def write_probed(source: Path, target: Path, *, round_to_fp16: bool) -> Probes:
    """Writes the model with an output for each peak. In a nested graph, only the results are probed."""
    model = _typed(files.load(source), target)
    _widen(model.graph)
    live = activations(model)
    masked = _masked(model) if round_to_fp16 else set()
    if round_to_fp16:
        _round_weights(model.graph, live)
    floats = {name for name, kind in _types(model.graph).items() if kind == TensorProto.FLOAT}
    probes = _instrument(model, floats & live, masked, round_to_fp16)
    files.save(model, target)
    return probes


def write_fp16_probed(source: Path, target: Path, *, is_derived: bool) -> list[Probe]:
    """Writes an fp16 model in fp32, with an output for the peak of each tensor that was fp16.

    Nothing is rounded, so the layers after an overflow still show their own peaks.
    """
    model = files.load(source)
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    if is_derived:
        _name_as_in_source(model.graph)
    model = _typed(model, target)
    watched = _halves(model.graph) & activations(model)
    _widen(model.graph)
    nodes, outputs = _nodes(model.graph), {value.name for value in model.graph.output}
    writers = {name: node for node in nodes for name in node.outputs}
    readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)

    def layers_after(tensor: str) -> Iterator[str]:
        for node in readers[tensor]:
            yield from layers_after(node.outputs[0]) if node.type == "Cast" else [node.name]

    def probe(output: str, tensor: str) -> Probe:
        origin = tensor
        while origin in writers and writers[origin].type == "Cast":
            origin = writers[origin].inputs[0]
        is_output = any(node.type == "Cast" and node.outputs[0] in outputs for node in readers[tensor])
        can_keep = is_derived and not is_output
        if (node := writers.get(origin)) is None:
            return Probe(output, f"input {origin}", [*layers_after(tensor)], can_keep)
        return Probe(output, f"layer {node.name} ({node.type})", [node.name, *layers_after(tensor)], can_keep)

    probes = _instrument(model, watched, _masked(model), rounding=False)
    files.save(model, target)
    return [probe(output, tensor) for output, (tensor, _) in probes.items()]


def _name_as_in_source(graph: GraphProto) -> None:
    """Names a last layer that has no name after its output, which the converter has moved to a cast."""
    outputs = {value.name for value in graph.output}
    moved = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "Cast"}
    for node in graph.node:
        if not node.name and moved.get(node.output[0]) in outputs:
            node.name = f"{node.op_type}_{moved[node.output[0]]}"


def _typed(model: ModelProto, scratch: Path) -> ModelProto:
    """The model with names for its nodes and types for its tensors. Above 2 GiB, that takes a file."""
    name_nodes(model)
    files.save(model, scratch)
    onnx.shape_inference.infer_shapes_path(str(scratch))
    model = onnx.load(scratch)
    for file in scratch.parent.glob(f"{scratch.name}*"):
        file.unlink()
    return model


def _types(graph: GraphProto) -> dict[str, int]:
    declared = (value for value in (*graph.input, *graph.value_info, *graph.output) if value.HasField("type"))
    return {value.name: value.type.tensor_type.elem_type for value in declared}


def _halves(graph: GraphProto) -> set[str]:
    """The fp16 tensors. onnx infers no type after a runtime's own operator, so there the inputs tell."""
    types = _types(graph) | {name: tensor.data_type for name, tensor in _tensors(graph)}
    halves = {name for name, kind in types.items() if kind == TensorProto.FLOAT16}
    for node in (node for node in graph.node if node.output and node.output[0] not in types):
        if node.op_type == "Cast":
            is_half = helper.get_node_attr_value(node, "to") == TensorProto.FLOAT16
        elif onnx.defs.has(node.op_type, node.domain):
            result = onnx.defs.get_schema(node.op_type, node.domain).outputs[0]
            is_half = "tensor(float16)" in result.types and not halves.isdisjoint(node.input)
        else:
            is_half = not halves.isdisjoint(node.input)
        if is_half:
            halves.add(node.output[0])
    return halves


def _nodes(graph: GraphProto) -> list[masks.Node]:
    return [masks.Node(node.name, node.op_type, list(node.input), list(node.output)) for node in graph.node]


def _masked(model: ModelProto) -> set[str]:
    """The tensors that carry a mask, in a model whose constants are fp32."""
    fills = {name for name, held in stored_tensors(model).items() if range_of(held)[0] <= masks.MASK_FILL}
    return masks.masked_tensors(_nodes(model.graph), fills)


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
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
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


def _instrument(model: ModelProto, floats: set[str], masked: set[str], rounding: bool) -> Probes:
    graph = model.graph
    probes: Probes = {}
    nodes: list[NodeProto] = []

    def watch(tensor: str, layer: str, exact: str, rounded: str) -> None:
        peak = f"{_PREFIX}peak.{len(probes)}"
        probes[peak] = (tensor, layer)
        nodes.append(helper.make_node("Identity" if tensor in masked else "Abs", [exact], [f"{peak}.size"]))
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
