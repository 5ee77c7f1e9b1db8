"""Converts a model to fp16, and leaves in fp32 the layers whose weights fp16 cannot hold."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from pytest_infer.errors import EngineError
from pytest_infer.models.derive import weights
from pytest_infer.models.derive.float_layers import named_by_user
from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.dataflow import WEIGHTED, all_nodes, name_of, range_of, stored_tensors
from pytest_infer.models.onnx.graph import activations

_LARGEST, _SMALLEST_NORMAL = 65504.0, 6.1e-5
# A constant from here on stands for infinity, as a bound of a Clip does.
_UNBOUNDED = 1e30


def convert(path: Path, keep_float: Sequence[str]) -> tuple[ModelProto, list[str]]:
    """Also names the layers that stay in fp32 for their weights."""
    # Above 2 GiB, shape inference works only on a path.
    onnx.shape_inference.infer_shapes_path(str(path))
    model = files.load(path)
    beyond = _beyond_fp16(model)
    blocked = _with_constant_sources(model, named_by_user(model, keep_float), beyond)
    live = activations(model)
    for node in blocked:
        node.name = name_of(node)
    names = {node.name for node in blocked}
    outer = {node.name for node in model.graph.node}
    for node in (node for node in blocked if node.name not in outer):
        held = [name for name in node.input if name in beyond]
        cause = f"its weight {held[0]!r} is beyond the range of fp16" if held else "keep_float needs it"
        raise EngineError(
            f"Layer {node.name} must stay in fp32, since {cause}, and the converter cannot do that inside a "
            "branch or a loop. Give a file of your own with Model(..., variants={'fp16': PATH})."
        )
    unfit = [
        node.name for node in _with_constant_sources(model, [], beyond) if live.intersection(node.output)
    ]
    model = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=list(names)
    )
    if names:
        _skip_casts(model, names)
    OnnxModel(model).topological_sort()  # The converter appends its casts, which onnx.checker refuses.
    return model, unfit


def _beyond_fp16(model: ModelProto) -> set[str]:
    """The constants that fp16 would clamp or flush to zero. A mask does its work just as well clamped."""
    of_layers = {node.input[1] for node in all_nodes(model) if node.op_type in WEIGHTED}
    beyond = set()
    for name, tensor in stored_tensors(model).items():
        peak = max(map(abs, range_of(tensor)))
        if peak > _LARGEST:
            values = numpy_helper.to_array(tensor)
            large = np.unique(values[np.abs(values) > _LARGEST])
            is_mask = (np.abs(large) >= _UNBOUNDED).all() or (len(large) == 1 and large[0] < 0)
            beyond |= {name} if name in of_layers or not is_mask else set()
        elif 0 < peak < _SMALLEST_NORMAL and name in of_layers:
            beyond.add(name)
    return beyond


def _with_constant_sources(model: ModelProto, kept: Sequence[NodeProto], beyond: set[str]) -> list[NodeProto]:
    """`kept` and the layers that read one of `beyond`, with the operators that prepare their weights."""
    nodes, live = all_nodes(model), activations(model)
    outer = {name for node in model.graph.node for name in node.output}
    tainted, chosen = set(beyond), {node.output[0] for node in kept}
    for node in nodes:
        if tainted.intersection(node.input):
            chosen.add(node.output[0])
            tainted.update(outer.intersection(node.output) - live)
    needed: set[str] = set()
    for node in reversed(nodes):
        if node.output[0] in chosen or needed.intersection(node.output):
            chosen.add(node.output[0])
            needed.update(set(node.input) - live if node.op_type != "Shape" else ())
    return [node for node in nodes if node.output[0] in chosen]


def _skip_casts(model: ModelProto, blocked: set[str]) -> None:
    """The converter casts to fp16 and back between two fp32 layers, where the value may overflow."""
    producers = {name: node for node in model.graph.node for name in node.output}

    def cast_from(name: str, kind: int) -> str:
        node = producers.get(name)
        return str(node.input[0]) if node and node.op_type == "Cast" and node.attribute[0].i == kind else ""

    inputs = {value.name for value in model.graph.input}
    skipped = set()
    for node in model.graph.node:
        for at, name in enumerate(node.input if node.name in blocked else ()):
            original = cast_from(cast_from(name, TensorProto.FLOAT), TensorProto.FLOAT16)
            is_exact = original in producers and producers[original].name in blocked
            is_input = original in inputs and producers[cast_from(name, TensorProto.FLOAT)].name.startswith(
                "graph_input"
            )
            if is_exact or is_input:
                node.input[at] = original
                skipped.add(name)
    weights.remove_unused(model, skipped)
