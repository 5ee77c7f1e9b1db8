"""Reads the declared shapes of an ONNX model's inputs and outputs, with the names of their axes."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path

from pytest_infer.models.batch_axes import Shape, Signature
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.models.onnx.protobuf import fields

# These are the numbers of the fields in onnx.proto.
_GRAPH, _INITIALIZER, _INPUT, _OUTPUT, _TENSOR_NAME = 7, 5, 11, 12, 8
_NAME, _TYPE, _TENSOR_TYPE, _SHAPE, _DIM = 1, 2, 1, 2, 1
_SIZE, _SIZE_NAME = 1, 2
# Some exporters write -1 for a dynamic axis, which reads as an unsigned number above this.
_MAX_SIZE = 2**62
_SELECTING = {"NonMaxSuppression", "NonZero", "Compress", "Unique"}


def read_signature(path: Path) -> Signature | None:
    """None if the file is not an ONNX model."""
    if not path.is_file() or (outline := read_outline(path)) is None:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        graph = next(_spans(data, slice(0, len(data)), _GRAPH))
        parts = [(number, span) for number, span in fields(data, graph) if isinstance(span, slice)]
        inputs, outputs = (
            {_text(data, span, _NAME): _shape(data, span) for number, span in parts if number == role}
            for role in (_INPUT, _OUTPUT)
        )
        # Old exporters list the weights as inputs too.
        for number, span in parts if len(inputs) > 1 else ():
            if number == _INITIALIZER:
                inputs.pop(_text(data, span, _TENSOR_NAME), None)
    return Signature(inputs, outputs, bool(outline.operators & _SELECTING))


def _spans(data: mmap.mmap, message: slice, wanted: int) -> Iterator[slice]:
    return (span for number, span in fields(data, message) if number == wanted and isinstance(span, slice))


def _text(data: mmap.mmap, message: slice, number: int) -> str:
    return "".join(data[span].decode(errors="replace") for span in _spans(data, message, number))


def _shape(data: mmap.mmap, value: slice) -> Shape:
    span: slice | None = value
    for number in (_TYPE, _TENSOR_TYPE, _SHAPE):
        span = span and next(_spans(data, span, number), None)
    return span and tuple(_size(data, dim) for dim in _spans(data, span, _DIM))


def _size(data: mmap.mmap, dim: slice) -> int | str | None:
    size = dict(fields(data, dim)).get(_SIZE)
    return size if isinstance(size, int) and size < _MAX_SIZE else _text(data, dim, _SIZE_NAME) or None
