"""Gives a runtime's kernels the names, types and arithmetic of the model's own layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_infer.results.layers import Layer, merged, shapes_text

if TYPE_CHECKING:
    from pytest_infer.models.onnx.layers import Node, Shape

_PREFIX = re.compile(r"^(fused |InsertedPrecisionFreeCast_)")
_SUFFIX = re.compile(
    r"(_token_\d+|_nchwc|_bn|_mul|_activation|/\w*Fusion/?|/WithoutBiases|/Dequantization\w+)$"
)
# TensorRT joins the names of fused layers, and names a region after its first and last.
_JOINTS = re.compile(r" \+ | \|\| |PWN\(|[()]|, ")
_REGION = re.compile(r"\[(.+)\.\.\.(.+)\]")
_LONE_REGION = re.compile(r"^\{ForeignNode\[(.+)\]\}$")
_MULTIPLIES = re.compile(r"Conv|Gemm|MatMul|FullyConnected")
# They prepare data for other layers, and their names change with every edit of the model.
_DATA_MOVEMENT = re.compile(r"Reorder\w*|Reformat\w*|Memcpy\w*|Convert|\w*uantizeLinear")
_MAX_FUSED_LAYERS = 4


def attributed(kernels: Sequence[Layer], nodes: Sequence[Node]) -> list[Layer]:
    """Kernels that stand for no layer are grouped by type, under a name such as "(ReorderInput)"."""
    index = _Index(nodes)
    return merged([index.layer_of(kernel) for kernel in kernels])


class _Index:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = list(nodes)
        self._by_name = {alias: node for node in nodes for alias in node.aliases}
        self._by_output = {tensor: node for node in nodes for tensor in node.outputs}
        self._counted: set[str] = set()

    def layer_of(self, kernel: Layer) -> Layer:
        if region := self._region(kernel.name):
            return replace(kernel, macs=self._macs(region, None, None))
        fused = [] if _DATA_MOVEMENT.fullmatch(kernel.type) else self._fused(kernel)
        if not fused:
            return replace(kernel, name=f"({kernel.type})", shapes=None) if kernel.type else kernel
        node = next((each for each in fused if each.multiplies), fused[0])
        seen = _seen_shapes(kernel.shapes) if len(fused) == 1 else (None, None)
        known = node.input_shape and node.output_shape
        return replace(
            kernel,
            name=node.name,
            type=node.type,
            macs=self._macs(fused, *seen),
            shapes=shapes_text([node.input_shape or ()], [node.output_shape or ()])
            if known
            else kernel.shapes,
        )

    def _macs(self, nodes: Sequence[Node], seen_input: Shape | None, seen_output: Shape | None) -> int | None:
        """Each layer counts once, however many kernels it became."""
        fresh = {node.name: node for node in nodes if node.name not in self._counted}
        self._counted.update(fresh)
        return sum(node.macs(seen_input, seen_output) or 0 for node in fresh.values()) or None

    def _region(self, name: str) -> list[Node]:
        ends = _REGION.search(name)
        found = [self._by_name[end] for end in ends.groups() if end in self._by_name] if ends else []
        if len(found) < 2:
            return []
        first, last = sorted(map(self._nodes.index, found))
        return self._nodes[first : last + 1]

    def _fused(self, kernel: Layer) -> list[Node]:
        whole = self._find(kernel.name)
        parts = [whole] if whole else [self._find(part) for part in _JOINTS.split(kernel.name) if part]
        found = [node for node in parts if node and not _DATA_MOVEMENT.fullmatch(node.type)]
        if found and _MULTIPLIES.search(kernel.type) and not any(node.multiplies for node in found):
            # It is named after the activation or the scaling that was fused into it.
            return [next((node for node in self._upstream(found[0]) if node.multiplies), found[0])]
        return found

    def _find(self, kernel: str) -> Node | None:
        name = _LONE_REGION.sub(r"\1", _PREFIX.sub("", kernel))
        tables = (self._by_output, self._by_name) if "_nchwc" in name else (self._by_name, self._by_output)
        while not (node := tables[0].get(name) or tables[1].get(name)) and _SUFFIX.search(name):
            name = _SUFFIX.sub("", name)
        return node

    def _upstream(self, node: Node) -> Iterator[Node]:
        for _ in range(_MAX_FUSED_LAYERS):
            if not node.inputs or node.inputs[0] not in self._by_output:
                return
            node = self._by_output[node.inputs[0]]
            yield node


def _seen_shapes(text: str | None) -> tuple[Shape | None, Shape | None]:
    source, _, result = (text or "").partition(" -> ")
    first = [tuple(map(int, re.findall(r"\d+", side.partition(",")[0]))) for side in (source, result)]
    return first[0] or None, first[1] or None
