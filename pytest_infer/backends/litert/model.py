"""Reads a LiteRT model's inputs, outputs and precision from its file."""

from __future__ import annotations

import math
import mmap
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_infer.errors import InputError, suggest
from pytest_infer.extras import import_optional

IDENTIFIER = b"TFL3"
_DEFAULT_SIGNATURE = "serving_default"
_FLOATS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_QUANTISED = {"int8": "int8", "uint8": "int8", "int16": "int16", "int4": "int4", "uint4": "int4"}
# Each of these operators takes its weights as its second input.
_WEIGHTED = ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


@dataclass(frozen=True)
class LiteRtTensor:
    """An input or an output of a subgraph, with its quantisation."""

    name: str
    index: int
    dtype: str
    shape: Sequence[int | None] | None
    scale: float
    """0 if the tensor is not quantised."""
    zero_point: int


@dataclass(frozen=True)
class LiteRtOperator:
    type: str
    output: str
    """The name of its first result, since an operator has none of its own."""
    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()


@dataclass(frozen=True)
class Subgraph:
    """The part of a model that one signature runs. Inputs and outputs are in the subgraph's order."""

    signature: str | None
    index: int
    inputs: Sequence[LiteRtTensor]
    outputs: Sequence[LiteRtTensor]
    precision: str
    widened: bool
    """True if the weights are turned into fp32 before they are used."""
    float_activations: bool
    stateful: bool
    has_resources: bool
    """True if it assigns to resource variables, which the interpreter has no call to reset."""
    quantised_share: float | None
    """The share of the model's weighted layers that are quantised, or None if it shows none."""


def import_part(name: str) -> Any:
    return import_optional(f"ai_edge_litert.{name}", "LiteRT", extra="litert")


def import_schema() -> Any:
    return import_part("schema_py_generated")


def items(table: Any, field: str) -> Iterator[Any]:
    """The elements of a vector in a flatbuffer."""
    return map(getattr(table, field), range(getattr(table, field + "Length")()))


def read(path: Path, signature: str | None) -> Subgraph:
    content = None
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if content is None or content[4:8] != IDENTIFIER:
        advice = {
            ".tflite": "Export or download it again.",
            ".onnx": "Run it on backend cpu.",
            ".py": "Run it on backend python.",
        }.get(path.suffix.lower(), "Convert it to .tflite; a SavedModel runs on backend tensorflow.")
        raise InputError(f"{path} is not a LiteRT model, which this backend needs. {advice}")
    try:
        return _subgraph(import_schema().Model.GetRootAs(content, 0), signature, path)
    except (struct.error, TypeError, ValueError, LookupError, AttributeError):
        raise InputError(f"{path} is cut short or damaged. Export or download it again.") from None


def operators_of(path: Path) -> list[list[LiteRtOperator]]:
    """For each subgraph of a model that `read` has accepted."""
    schema = import_schema()
    model = schema.Model.GetRootAs(path.read_bytes(), 0)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    types = [
        (entry.CustomCode() or b"").decode(errors="replace") or names.get(code, str(code))
        for entry, code in zip(items(model, "OperatorCodes"), _operator_codes(model), strict=True)
    ]

    def described(graph: Any, operator: Any) -> LiteRtOperator:
        output = graph.Tensors(operator.Outputs(0)).Name() if operator.OutputsLength() else None
        # An optional tensor that is left out has the index -1.
        inputs, outputs = ([at for at in items(operator, side) if at >= 0] for side in ("Inputs", "Outputs"))
        name = (output or b"").decode(errors="replace")
        return LiteRtOperator(types[operator.OpcodeIndex()], name, inputs, outputs)

    return [
        [described(graph, each) for each in items(graph, "Operators")] for graph in items(model, "Subgraphs")
    ]


def _subgraph(model: Any, wanted: str | None, path: Path) -> Subgraph:
    signatures = {each.SignatureKey().decode(): each for each in items(model, "SignatureDefs")}
    key = wanted
    if key is None and signatures:
        key = _DEFAULT_SIGNATURE if len(signatures) > 1 else next(iter(signatures))
    if key is not None and key not in signatures:
        advice = f"Name one with the option signature. {suggest(key, signatures)}"
        raise InputError(f"{path} has no signature {key!r}. {advice if signatures else 'Drop the option.'}")
    signature = None if key is None else signatures[key]
    index = signature.SubgraphIndex() if signature else 0
    graphs = list(items(model, "Subgraphs"))
    tensors = list(items(graphs[index], "Tensors"))
    types = {n: name.lower() for name, n in vars(import_schema().TensorType).items() if name.isupper()}

    def ports(side: str) -> list[LiteRtTensor]:
        order = list(items(graphs[index], side))
        named = [(each.Name(), each.TensorIndex()) for each in items(signature, side)] if signature else []
        if not named or not {at for _, at in named} <= set(order):
            # A quantiser may leave the signature pointing at the tensors that it has wrapped.
            is_lone = len(named) == len(order) == 1
            named = [(named[0][0] if is_lone else tensors[at].Name() or b"%d" % at, at) for at in order]
        named.sort(key=lambda pair: order.index(pair[1]))
        return [_port(name.decode(), at, tensors[at], types[tensors[at].Type()]) for name, at in named]

    return Subgraph(
        key,
        index,
        ports("Inputs"),
        ports("Outputs"),
        *_precision(model, graphs, types),
        stateful=any(tensor.IsVariable() for tensor in tensors),
        has_resources=import_schema().BuiltinOperator.ASSIGN_VARIABLE in _operator_codes(model),
        quantised_share=_quantised_share(model, graphs, types),
    )


def _port(name: str, index: int, tensor: Any, dtype: str) -> LiteRtTensor:
    sizes = list(items(tensor, "ShapeSignature")) or list(items(tensor, "Shape"))
    scale, zero_point = 0.0, 0
    if dtype in _QUANTISED and _is_scaled(tensor):
        scale = tensor.Quantization().Scale(0)
        zero_point = next(items(tensor.Quantization(), "ZeroPoint"), 0)
    shape = [size if size >= 0 else None for size in sizes]
    return LiteRtTensor(
        name, index, "object" if dtype == "string" else dtype, shape or None, scale, zero_point
    )


def _is_scaled(tensor: Any) -> bool:
    return bool(tensor.Quantization() and tensor.Quantization().ScaleLength())


def _operator_codes(model: Any) -> list[int]:
    return [max(code.BuiltinCode(), code.DeprecatedBuiltinCode()) for code in items(model, "OperatorCodes")]


def _filled_buffers(model: Any) -> list[bool]:
    return [buffer.DataLength() > 0 or buffer.Offset() > 1 for buffer in items(model, "Buffers")]


def _quantised_share(model: Any, graphs: Sequence[Any], types: dict[int, str]) -> float | None:
    builtin = import_schema().BuiltinOperator
    weighted = {getattr(builtin, name) for name in _WEIGHTED}
    codes, filled = _operator_codes(model), _filled_buffers(model)
    quantised = []
    for graph in graphs:
        operators = [(codes[op.OpcodeIndex()], op) for op in items(graph, "Operators")]
        stored = {op.Outputs(0): op.Inputs(0) for code, op in operators if code == builtin.DEQUANTIZE}
        indices = [op.Inputs(1) for code, op in operators if code in weighted]
        weights = [graph.Tensors(stored.get(index, index)) for index in indices]
        quantised += [types.get(each.Type()) in _QUANTISED for each in weights if filled[each.Buffer()]]
    return sum(quantised) / len(quantised) if quantised else None


def _precision(model: Any, graphs: Sequence[Any], types: dict[int, str]) -> tuple[str, bool, bool]:
    """The precision of most weights, whether they are widened to fp32, and whether activations are float.

    A model that is compiled into one operator shows no weights, so its activations decide.
    """
    dequantise = import_schema().BuiltinOperator.DEQUANTIZE
    codes, filled = _operator_codes(model), _filled_buffers(model)
    weights: Counter[tuple[str, bool]] = Counter()
    activations: Counter[str] = Counter()
    for graph in graphs:
        widened = {op.Inputs(0) for op in items(graph, "Operators") if codes[op.OpcodeIndex()] == dequantise}
        for index, tensor in enumerate(items(graph, "Tensors")):
            dtype = types.get(tensor.Type(), "")
            if precision := _FLOATS.get(dtype) or (_is_scaled(tensor) and _QUANTISED.get(dtype)):
                if filled[tensor.Buffer()]:
                    weights[precision, index in widened] += math.prod(items(tensor, "Shape"))
                else:
                    activations[precision] += 1
    usual = max(activations, key=lambda name: (activations[name], name != "fp32"), default="fp32")
    stored, is_widened = max(weights, key=lambda kind: weights[kind], default=(usual, False))
    return "int16" if usual == "int16" else stored, is_widened, activations.keys() <= {"fp32"}
