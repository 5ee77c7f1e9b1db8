"""Counts an ONNX model's weighted layers, and those whose weights are quantised, without reading a weight."""

from __future__ import annotations

import mmap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pytest_infer.models.onnx.protobuf import fields

# For each kind of layer, these are the positions of the inputs that are its weights, if they are constant.
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "NhwcConv", "ConvInteger"), (1,)),
    **dict.fromkeys(("MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm", "MatMulInteger"), (0, 1)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4"), (1,)),
    **dict.fromkeys(("Attention", "QAttention"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"), (1, 2)),
    **dict.fromkeys(("QLinearConv", "QLinearConvTranspose"), (3,)),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), (0, 3)),
    "QOrderedMatMul": (2,),
}
_EMBEDDINGS = ("Gather", "GatherBlockQuantized")
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear")
# These keep the values of their first input, and their other inputs need not be constant.
_REARRANGERS = ("Reshape", "Expand", "Slice", "Squeeze", "Unsqueeze", "Tile", "CastLike")
_NARROW_TYPES = (2, 3, 21, 22)  # These are uint8, int8, uint4 and int4.
_FLOAT_TYPES = (1, 10, 11, 16)
# No exporter puts this many operators between a stored weight and its layer.
_MAX_STEPS = 16

_Message = Mapping[int, list[slice]]


@dataclass(frozen=True)
class WeightedLayers:
    """How many layers of a model have weights, and how many of those have them quantised."""

    total: int = 0
    quantised: int = 0


@dataclass(frozen=True)
class _Constant:
    quantised: bool
    is_table: bool = False
    """True for a tensor that could be an embedding: it has two axes or more, and holds no indices."""


@dataclass(frozen=True)
class _Node:
    type: str
    inputs: list[str]


@dataclass
class _Scope:
    """The tensors that one graph or function defines. A nested graph also sees those of `outer`."""

    outer: _Scope | None = None
    sources: dict[str, _Constant | _Node | None] = field(default_factory=dict)

    def constant(self, name: str, steps: int = 0) -> _Constant | None:
        """What a tensor holds, or None if it depends on the model's inputs."""
        if name not in self.sources:
            return self.outer.constant(name, steps) if self.outer else None
        source = self.sources[name]
        if not isinstance(source, _Node):
            return source
        operands: list[_Constant] = []
        for each in filter(None, source.inputs[:1] if source.type in _REARRANGERS else source.inputs):
            if steps == _MAX_STEPS or (operand := self.constant(each, steps + 1)) is None:
                return None
            operands.append(operand)
        if not operands:
            return None
        quantised = source.type in _QUANTISERS or any(each.quantised for each in operands)
        return _Constant(quantised, any(each.is_table for each in operands))


def count_weighted_layers(data: mmap.mmap) -> WeightedLayers:
    """Embeddings count only in a model with no other weights, since quantisers often leave them alone."""
    found = list(_Reader(data).layers())
    layers = [each for each in found if not each[0]] or found
    return WeightedLayers(len(layers), sum(quantised for _, quantised in layers))


class _Reader:
    """Reads a model's graphs. The numbers are those of the fields in onnx.proto."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._model = self._message(slice(0, len(data)))
        functions = map(self._message, self._model[25])
        self._functions = {(*self._texts(each[10]), *self._texts(each[1])): each for each in functions}

    def layers(self) -> Iterator[tuple[bool, bool]]:
        """For each weighted layer: whether it is an embedding, and whether it is quantised."""
        return self._graph(self._model[7][0], None)

    def _graph(self, span: slice, outer: _Scope | None) -> Iterator[tuple[bool, bool]]:
        graph, scope = self._message(span), _Scope(outer)
        for tensor in graph[5]:
            scope.sources |= dict.fromkeys(self._texts(self._message(tensor)[8]), self._tensor(tensor))
        return self._nodes(graph[1], scope)

    def _nodes(self, spans: list[slice], scope: _Scope) -> Iterator[tuple[bool, bool]]:
        messages = list(map(self._message, spans))
        nodes = [_Node("".join(self._texts(each[4])), self._texts(each[1])) for each in messages]
        for node, message in zip(nodes, messages, strict=True):
            held = self._attributes(message, 5) if node.type == "Constant" else []
            source = self._tensor(held[0]) if held else _Constant(False) if node.type == "Constant" else node
            scope.sources |= dict.fromkeys(self._texts(message[2]), source)
        for node, message in zip(nodes, messages, strict=True):
            if function := self._functions.get((*self._texts(message[7]), node.type)):
                arguments = zip(self._texts(function[4]), map(scope.constant, node.inputs), strict=False)
                yield from self._nodes(function[7], _Scope(None, dict(arguments)))
            elif node.type in _WEIGHTS:
                names = [node.inputs[at] for at in _WEIGHTS[node.type] if at < len(node.inputs)]
                if weights := list(filter(None, map(scope.constant, names))):
                    yield False, any(each.quantised for each in weights)
            elif node.type in _EMBEDDINGS and len(node.inputs) > 1:
                table, indices = map(scope.constant, node.inputs[:2])
                if table and table.is_table and not indices:
                    yield True, table.quantised
            elif node.type in ("If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch"):
                for graph in self._attributes(message, 6):
                    yield from self._graph(graph, scope)

    def _tensor(self, span: slice) -> _Constant:
        found = list(fields(self._data, span))
        kind = next((value for number, value in found if number == 2), None)
        # The sizes are either a field each, or packed into one field.
        axes = [value for number, value in found if number == 1]
        has_rows = len(axes) > 1 or any(isinstance(each, slice) for each in axes)
        return _Constant(
            bool(axes) and kind in _NARROW_TYPES, has_rows and kind in _NARROW_TYPES + _FLOAT_TYPES
        )

    def _attributes(self, node: _Message, number: int) -> list[slice]:
        return [span for attribute in node[5] for span in self._message(attribute)[number]]

    def _message(self, span: slice) -> _Message:
        message = defaultdict(list)
        for number, value in fields(self._data, span):
            if isinstance(value, slice):
                message[number].append(value)
        return message

    def _texts(self, spans: list[slice]) -> list[str]:
        return [self._data[span].decode(errors="replace") for span in spans]
