"""Rewrites an ONNX model so that every layer's result is an output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto

from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.graph import activations, name_nodes

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class Tap:
    """One layer's result, and the added output that exposes it."""

    layer: str
    type: str
    tensor: str
    """The result's name. In a quantised model, this is the name that it had in the float model."""
    output: str | None
    """The output that holds the result after any rounding to int8, or None if the result is not a float."""
    sources: Sequence[str]
    """The `tensor` of each layer that feeds this one."""


def write_tapped(source: Path, target: Path) -> list[Tap]:
    """Returns the taps in execution order."""
    model = files.load(source)
    given = [node.name for node in model.graph.node]
    name_nodes(model)
    files.save(model, target)
    onnx.shape_inference.infer_shapes_path(str(target))
    model = onnx.load(target, load_external_data=False)
    graph, live = model.graph, activations(model)
    declared = {value.name: value for value in (*graph.value_info, *graph.output)}
    floats = {name for name, value in declared.items() if value.type.tensor_type.elem_type in _FLOATS}
    consumers = defaultdict(list)
    for node in graph.node:
        consumers[node.input[0] if node.input else ""].append(node)
    taps = []
    origins: dict[str, str] = {}
    for node, name in zip(graph.node, given, strict=True):
        sources = [origins[each] for each in node.input if each in origins]
        for result in filter(live.__contains__, node.output):
            if node.op_type in (_QUANTISE, _DEQUANTISE):
                origins.update({result: sources[0]} if sources else {})
                continue
            origins[result] = result.removesuffix(f"_{_QUANTISE}_Input")
            shown = _rounded(result, consumers)
            taps.append(
                Tap(
                    name or node.name,
                    node.op_type,
                    origins[result],
                    shown if shown in floats else None,
                    sources,
                )
            )
    existing = {value.name for value in graph.output}
    graph.output.extend(declared[tap.output] for tap in taps if tap.output and tap.output not in existing)
    onnx.save(model, target)
    return taps


def _rounded(tensor: str, consumers: defaultdict[str, list[NodeProto]]) -> str:
    """The tensor after its quantise and dequantise pair, if it has one.

    A tap there reveals a bad scale, and lets the runtime keep its integer kernels.
    """
    for quantise in consumers[tensor]:
        for dequantise in consumers[quantise.output[0]] if quantise.op_type == _QUANTISE else ():
            if dequantise.op_type == _DEQUANTISE:
                return str(dequantise.output[0])
    return tensor
