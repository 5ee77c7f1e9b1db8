"""Summarises an ONNX file without reading its weights.

`onnx.load` reads every weight into memory, which takes seconds for a large model and shows in its peak
memory, and the engine's child process may lack onnx. So this module walks the protobuf fields itself.
"""

from __future__ import annotations

import mmap
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from pytest_infer.errors import InputError
from pytest_infer.models.onnx.protobuf import fields
from pytest_infer.models.onnx.weighted_layers import WeightedLayers, count_weighted_layers
from pytest_infer.storage.file_version import version_of

NOTE_KEY = "pytest_infer.note"
"""The key of the metadata that marks a model as derived by this plugin."""

# For each message, these are the numbers of the fields that lead to a node, a tensor or a type.
_NESTED = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 11: "value", 13: "value", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "value": {2: "type"},
    "type": {1: "tensor_type"},
    "tensor_type": {},
}
_IR_VERSION, _GRAPH, _METADATA = 1, 7, 14
_OP_TYPE, _ELEM_TYPE, _SCALAR_LISTS = 4, 1, (7, 8, 9)
_DIMS, _DATA_TYPE, _EXTERNAL_DATA, _KEY, _VALUE = 1, 2, 13, 1, 2
PRECISIONS_BY_TYPE = {1: "fp32", 2: "int8", 3: "int8", 10: "fp16", 16: "bf16", 21: "int4", 22: "int4"}
PRECISIONS_BY_TYPE |= dict.fromkeys(range(17, 21), "fp8")
_INT8_OPERATORS = ("QLinear", "QGemm", "QAttention", "QOrdered", "MatMulInteger", "ConvInteger")
_INT8_OPERATORS_FUSED = {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QEmbedLayerNormalization"}


@dataclass
class OnnxOutline:
    """A summary of an ONNX model, including its nested graphs and functions. `read_outline` makes one."""

    operators: set[str] = field(default_factory=set)
    outer_operators: set[str] = field(default_factory=set)
    """Those that are in no branch or loop."""
    has_functions: bool = False
    weight_precisions: set[str] = field(default_factory=set)
    """The precisions of the constants that are not scalars."""
    value_precisions: set[str] = field(default_factory=set)
    """The precisions of the inputs, and of the intermediate values that declare a type."""
    external_data: list[str] = field(default_factory=list)
    """The paths of the external weight files, which are all relative to the model's folder and inside it."""
    metadata: dict[str, str] = field(default_factory=dict)
    layers: WeightedLayers = field(default_factory=WeightedLayers)
    """They are counted only in a model that has int8 operators or quantise nodes."""

    @property
    def has_only_float_layers(self) -> bool:
        """True for a user's model that quantises something, such as its input, but no weighted layer."""
        return self.layers.total > 0 and not self.layers.quantised and NOTE_KEY not in self.metadata

    def quantised_share(self, precision: str) -> float | None:
        """The share of the weighted layers that are quantised, for an int8 case of a model that has some."""
        return (
            self.layers.quantised / self.layers.total if precision == "int8" and self.layers.total else None
        )

    def precision_for(self, asked: str) -> str:
        """The precision to report for a case that has loaded this model."""
        # A build refuses a model with only float layers as int8, but a baseline may have kept one.
        is_kept = asked == "int8" and self.has_only_float_layers
        return asked if asked in self.precisions or is_kept else self.precisions[0]

    @property
    def has_int8_operators(self) -> bool:
        return any(
            name.startswith(_INT8_OPERATORS) or name in _INT8_OPERATORS_FUSED for name in self.operators
        )

    @property
    def precisions(self) -> list[str]:
        """The precisions that the model is stored in, narrowest first; fp32 only if there is no other."""
        found = self.weight_precisions - {"fp32", "int8"}
        if self.operators & {"MatMulNBits", "MatMulBnb4"}:
            found.add("int4")
        # int8 weights alone may be a lookup table, and a lone DequantizeLinear may only scale an input.
        quantises = "QuantizeLinear" in self.operators and not found & {"int4", "fp8"}
        dequantises = "DequantizeLinear" in self.operators and (quantises or "int8" in self.weight_precisions)
        if (self.has_int8_operators or dequantises) and not self.has_only_float_layers:
            found.add("int8")
        if not self.weight_precisions:
            found |= self.value_precisions & {"fp16", "bf16"}
        return [name for name in ("int4", "int8", "fp8", "fp16", "bf16") if name in found] or ["fp32"]


def read_outline(path: Path) -> OnnxOutline | None:
    """The file's outline, or None if it is not a complete ONNX model. Callers share it, and only read it."""
    with suppress(OSError):
        if version := version_of(path):
            return _remembered(path, version)
    return _read(path)


@lru_cache(maxsize=32)
def _remembered(path: Path, version: tuple[int, ...]) -> OnnxOutline | None:
    return _read(path)


def _read(path: Path) -> OnnxOutline | None:
    outline = OnnxOutline()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            whole = slice(0, len(data))
            if not {_IR_VERSION, _GRAPH} <= {number for number, _ in fields(data, whole)}:
                return None
            _visit(data, whole, "model", outline)
            if "int8" in outline.precisions:
                outline.layers = count_weighted_layers(data)
    except (ValueError, IndexError, RecursionError):
        return None
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from error
    outline.external_data = sorted({_inside(location, path) for location in outline.external_data})
    return outline


def _inside(location: str, model: Path) -> str:
    as_windows = PureWindowsPath(location)  # A Windows path understands both separators, and drives.
    if as_windows.anchor or ".." in as_windows.parts or "\0" in location:
        raise InputError(
            f"{model} keeps weights in {location!r}, outside its own folder. "
            "Save the model again with its external data beside it."
        )
    return posixpath.normpath(location)


def _visit(data: mmap.mmap, span: slice, message: str, outline: OnnxOutline, nested: bool = False) -> None:
    outline.has_functions |= message == "function"
    if message == "tensor":
        return _visit_tensor(data, span, outline)
    for number, value in fields(data, span):
        if message == "attribute" and number in _SCALAR_LISTS:
            return None  # A tree ensemble has millions of these, and no tensor follows them.
        if isinstance(value, int):
            if message == "tensor_type" and number == _ELEM_TYPE and value in PRECISIONS_BY_TYPE:
                outline.value_precisions.add(PRECISIONS_BY_TYPE[value])
        elif message == "node" and number == _OP_TYPE:
            outline.operators.add(operator := data[value].decode())
            outline.outer_operators.update(() if nested else [operator])
        elif message == "model" and number == _METADATA:
            outline.metadata.update([_key_and_value(data, value)])
        elif number in _NESTED[message]:
            _visit(data, value, _NESTED[message][number], outline, nested or message == "attribute")
    return None


def _visit_tensor(data: mmap.mmap, span: slice, outline: OnnxOutline) -> None:
    precision, is_scalar = None, True
    for number, value in fields(data, span):
        if number == _DIMS and value != 1:
            is_scalar = False
        elif number == _DATA_TYPE and isinstance(value, int):
            precision = PRECISIONS_BY_TYPE.get(value)
        elif number == _EXTERNAL_DATA and isinstance(value, slice):
            key, text = _key_and_value(data, value)
            if key == "location":
                outline.external_data.append(text)
    if precision and not is_scalar:
        outline.weight_precisions.add(precision)


def _key_and_value(data: mmap.mmap, span: slice) -> tuple[str, str]:
    texts = {n: data[at].decode(errors="replace") for n, at in fields(data, span) if isinstance(at, slice)}
    return texts.get(_KEY, ""), texts.get(_VALUE, "")
