"""Fixes an ONNX model's shapes, and lists the operators that a compiler would have to support."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models.onnx import files

# A compiler removes these operators.
_TRANSPARENT = {"Identity", "Dropout", "QuantizeLinear", "DequantizeLinear"}
_RESHAPES = {"Flatten", "Reshape", "Squeeze"}
_MAX_KEPT_VALUES = 8


@dataclass(frozen=True)
class Value:
    """A tensor in a graph: an input, a weight or an operator's result."""

    name: str
    dtype: str | None
    shape: tuple[int, ...] | None
    """The shape is None unless every axis is known."""
    constant: bool
    values: list[float] | None = None
    """The elements of a small constant, and None for any other tensor."""


@dataclass(frozen=True)
class Operator:
    """One node of a graph, with the tensors that it reads and writes."""

    name: str
    type: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """A model at fixed shapes, as `make_static` returns it."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    operators: Sequence[Operator]
    """The operators that depend on the inputs, except a reshape that only feeds a dense layer."""


def plain_name(node: NodeProto) -> str:
    return re.sub(r"[^\w/.-]|\.{3}", "_", node.name or f"{node.op_type}_{node.output[0]}")


def name_nodes(model: ModelProto) -> None:
    """Gives each node a unique name that a compiler's log prints unchanged. A plain name is kept."""
    taken: set[str] = set()
    for node in model.graph.node:
        name = plain_name(node)
        while name in taken:
            name += "_"
        taken.add(name)
        node.name = name


def activations(model: ModelProto) -> set[str]:
    """The tensors that depend on the values of the model's inputs, and not only on their shapes."""
    live = {value.name for value in model.graph.input}
    for node in model.graph.node:
        nested = any(attribute.HasField("g") for attribute in node.attribute)
        if node.op_type not in ("Shape", "Size") and (nested or live.intersection(node.input)):
            live.update(filter(None, node.output))
    return live


def has_dynamic_batch(path: Path, inputs: Set[str]) -> bool:
    """True if the model has all of these inputs, and leaves the first axis of each open."""
    declared = onnx.load(path, format="protobuf", load_external_data=False).graph.input
    axes = [value.type.tensor_type.shape.dim[:1] for value in declared if value.name in inputs]
    return len(axes) == len(inputs) and all(dims and dims[0].dim_value <= 0 for dims in axes)


def make_static(
    source: Path,
    target: Path,
    batch: int,
    shapes: Mapping[str, Sequence[int]],
    batch_axes: Mapping[str, int | None] = {},
) -> Graph:
    """Writes the model with every input's shape fixed. `batch_axes` is as in `BuildJob`."""
    model = files.load(source)
    name_nodes(model)
    axes = {value.name: batch_axes.get(value.name, 0) for value in model.graph.input}
    fixed = [
        dim.dim_value
        for value in model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if axis == axes[value.name]
    ]
    if set(axes.values()) == {None} and batch != 1:
        raise Unsupported(
            f"The model has no batch axis, so a call is one sample, and it cannot run at {batch}."
        )
    if fixed and all(size > 0 and size != batch for size in fixed):
        raise Unsupported(
            f"The model's batch size is fixed at {fixed[0]}, so it cannot run at {batch}. "
            "Export it with a dynamic batch axis, or give --infer-rebatch."
        )
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        sizes = list(shapes.get(value.name, ()))
        if (batch_axis := axes[value.name]) is None:
            # A fixed first axis may be left out of a sample's shape.
            sizes = [0] * (len(sizes) == len(dims) - 1) + sizes
        else:
            sizes += [0] * (batch_axis - len(sizes))
            sizes.insert(batch_axis, batch)
        for axis, dim in enumerate(dims):
            if dim.dim_value <= 0 and not any(sizes[axis : axis + 1]):
                raise InputError(
                    f"Input {value.name!r} has a dynamic axis {axis}, and this backend builds for "
                    f"fixed shapes. Size one sample with Model(shapes={{{value.name!r}: (...)}}), and pad "
                    "the data to that."
                )
            dim.dim_value = dim.dim_value if dim.dim_value > 0 else sizes[axis]
    # Shapes that the exporter wrote may hold another batch size.
    del model.graph.value_info[:]
    for value in model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    files.save(model, target)
    onnx.shape_inference.infer_shapes_path(str(target), data_prop=True)
    return _graph_of(onnx.load(target, load_external_data=False))


def _graph_of(model: ModelProto) -> Graph:
    graph, live = model.graph, activations(model)
    values = {info.name: _declared(info, live) for info in (*graph.input, *graph.value_info, *graph.output)}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].HasField("t")
    }
    values |= {name: _stored(name, tensor) for name, tensor in stored.items()}
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node.op_type)

    def value(name: str) -> Value:
        return values.get(name) or Value(name, None, None, name not in live)

    def computes(node: NodeProto) -> bool:
        feeds = set(consumers[node.output[0]])
        folds = node.op_type in _RESHAPES and bool(feeds) and feeds <= {"Gemm", "MatMul"}
        folds = folds and len(value(node.output[0]).shape or ()) == 2
        return node.output[0] in live and node.op_type not in _TRANSPARENT and not folds

    operators = [
        Operator(
            node.name,
            node.op_type,
            [value(name) if name else None for name in node.input],
            [value(name) for name in node.output if name],
            {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
        )
        for node in filter(computes, graph.node)
    ]
    return Graph([value(v.name) for v in graph.input], [value(v.name) for v in graph.output], operators)


def _declared(info: onnx.ValueInfoProto, live: set[str]) -> Value:
    tensor = info.type.tensor_type
    sizes = tuple(dim.dim_value for dim in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else None
    known = tensor.HasField("shape") and all(size > 0 for size in sizes)
    return Value(info.name, dtype, sizes if known else None, info.name not in live)


def _stored(name: str, tensor: onnx.TensorProto) -> Value:
    small = len(tensor.dims) < 2 and sum(tensor.dims) <= _MAX_KEPT_VALUES and not tensor.external_data
    values = numpy_helper.to_array(tensor).ravel().tolist() if small else None
    return Value(
        name, helper.tensor_dtype_to_np_dtype(tensor.data_type).name, tuple(tensor.dims), True, values
    )
