"""Finds the tensors of a graph that carry a mask, which may reach minus infinity in fp16 and do no harm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

MASK_FILL = -65000.0
"""A constant from here down is taken for the fill of a mask."""

# These are the names of ONNX and of LiteRT, in lower case and with no underscore.
_SOFTMAXES = {"softmax", "logsoftmax"}
_CARRIERS = {
    *("add", "sub", "sum", "mul", "div", "log", "where", "select", "selectv2", "trilu"),
    *("max", "maximum", "min", "minimum", "clip", "cast", "dequantize", "identity", "dropout"),
    *("reshape", "flatten", "squeeze", "unsqueeze", "expanddims", "transpose", "concat", "concatenation"),
    *("expand", "broadcastto", "tile", "fill", "slice", "stridedslice", "split", "gather", "pad", "padv2"),
}
_PRODUCTS = {"matmul", "gemm", "conv", "convtranspose", "fullyconnected", "batchmatmul", "conv2d"}


@dataclass(frozen=True)
class Node:
    """One layer of a graph in any format, with the names of the tensors that it reads and writes."""

    name: str
    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]

    @property
    def kind(self) -> str:
        return self.type.lower().replace("_", "")


def masked_tensors(nodes: Sequence[Node], fills: Set[str]) -> set[str]:
    """The tensors in which only a positive value can overflow.

    Those are the ones on their way to a softmax, and the ones that take in one of the constants `fills` and
    reach no matrix product. `nodes` are in execution order.
    """
    filled, computed = set(fills), set[str]()
    readers = defaultdict(list)
    for node in nodes:
        if node.kind not in _CARRIERS | _SOFTMAXES:
            computed.update(node.outputs)
        elif node.kind != "softmax" and filled.intersection(node.inputs):
            filled.update(node.outputs)
        for name in node.inputs if node.kind != "shape" else ():
            readers[name].append(node)
    to_softmax: set[str] = set()
    multiplied: set[str] = set()
    for name in (name for node in reversed(nodes) for name in node.inputs if readers[name]):
        carriers = [node for node in readers[name] if node.kind in _CARRIERS]
        others = {node.kind for node in readers[name] if node.kind not in _CARRIERS}
        onward = {output for node in carriers for output in node.outputs}
        # A layer that computes a value of its own is excused only where a softmax reads that directly.
        if others <= _SOFTMAXES and onward <= to_softmax and not (carriers and name in computed):
            to_softmax.add(name)
        if others & _PRODUCTS or onward & multiplied:
            multiplied.add(name)
    return to_softmax | (filled - multiplied)
