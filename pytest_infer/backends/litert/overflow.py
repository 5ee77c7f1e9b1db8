"""Runs a LiteRT model with fp16 weights, and fails a call in which a layer's result would overflow fp16."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pytest_infer.backends.litert import model
from pytest_infer.backends.litert.backend import LiteRtBackend
from pytest_infer.backends.litert.engine import LiteRtEngine, LiteRtOptions
from pytest_infer.backends.overflow import FP16_OVERFLOW, Peak, require_no_overflow
from pytest_infer.backends.protocol import Arrays, Case, EngineInfo
from pytest_infer.models.masks import MASK_FILL, Node, masked_tensors


class LiteRtOverflowCheck(LiteRtBackend):
    """Loads the model in an interpreter that keeps every layer's result."""

    def load(self, built: Path, case: Case) -> LiteRtEngine:
        options = LiteRtOptions(delegate="none", signature=LiteRtOptions.parse(case.options).signature)
        engine = _ProbedEngine(built, model.read(built, options.signature), options, case)
        engine.info = EngineInfo(device=case.device, precision=case.precision)
        return engine


class _ProbedEngine(LiteRtEngine):
    keeps_tensors = True
    _watched: list[tuple[Node, str, bool]] | None = None

    def run(self, inputs: Arrays) -> Arrays:
        super().run(inputs)
        if self._watched is None:
            self._watched = list(self._to_watch())
        peaks = []
        for node, tensor, is_masked in self._watched:
            values = self._values(tensor)
            peak = float((values if is_masked else np.abs(values)).max(initial=0))
            peaks.append(Peak(f"layer {node.name} ({node.type})", peak, [node.name]))
        require_no_overflow(peaks)
        return {}

    def _to_watch(self) -> Iterator[tuple[Node, str, bool]]:
        """Each layer's results, and whether they carry a mask. A tensor is named by its index."""
        nodes = [
            Node(each.output, each.type, [str(at) for at in each.inputs], [str(at) for at in each.outputs])
            for each in model.operators_of(self._path)[self._subgraph.index]
        ]
        live = {str(port.index) for port in self._subgraph.inputs}
        for node in nodes:
            live.update(node.outputs if live.intersection(node.inputs) else ())
        constants = {name for node in nodes for name in node.inputs} - live
        fills = {name for name in constants if self._values(name).min(initial=0) <= MASK_FILL}
        # A constant that fp16 cannot hold is stored in fp32, and so is what a layer makes of it.
        wide = {name for name in constants if self._values(name).max(initial=0) >= FP16_OVERFLOW}
        masked = masked_tensors(nodes, fills)
        for node in (node for node in nodes if wide.isdisjoint(node.inputs)):
            yield from ((node, name, name in masked) for name in node.outputs if name in live)

    def _values(self, tensor: str) -> np.typing.NDArray[np.float32]:
        """The tensor's values, or none if they are not floats."""
        try:
            values = np.asarray(self._interpreter._interpreter.GetTensor(int(tensor), self._subgraph.index))
        except ValueError:  # A resource, or an empty tensor, has no values to read.
            return np.zeros(0, np.float32)
        return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else np.zeros(0, np.float32)
