"""Wraps an engine in the user's own code, for `Model(pipeline=)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_infer.backends.abilities import SupportsDeviceMemory, SupportsTotals, has
from pytest_infer.backends.fitting import bind_batch
from pytest_infer.backends.protocol import Arrays, Engine
from pytest_infer.errors import InputError
from pytest_infer.models.factory import Factory

if TYPE_CHECKING:
    # JetPack 5 has numpy 1.17, which lacks this module.
    from numpy.typing import NDArray

_UNNAMED = "input"


class _Inputs(dict[str, Any]):
    """A batch's arrays. A dataset's only array also answers to the name of the model's only input."""

    alias: str | None = None

    def __missing__(self, name: str) -> Any:
        if name != self.alias or _UNNAMED not in self:
            raise KeyError(f"The pipeline's inputs are {list(self)}, and it asked for {name!r}.")
        return self[_UNNAMED]


class PipelineEngine:
    """An engine whose call is `pipeline(inputs, run)`. It times the stages around `run`."""

    def __init__(self, engine: Engine, address: str) -> None:
        self.engine, self.info = engine, engine.info
        self._address, self._function = address, Factory(address).imported("the pipeline")
        self.last_ms: dict[str, float] = {}
        """The last call's time before its first `run`, inside all of them, and in the rest."""
        self._totals_ms = dict.fromkeys(("pre", "model", "post"), 0.0)
        self._runs_ns: list[tuple[int, int]] = []
        self._recorded: list[Arrays] | None = None

    def run(self, inputs: Arrays) -> Arrays:
        given, tensors = _Inputs(inputs), self.info.inputs or ()
        given.alias = tensors[0].name if len(tensors) == 1 else None
        self._runs_ns = []
        start_ns = perf_counter_ns()
        outputs = self._function(given, self._run_model)
        if not isinstance(outputs, Mapping) or not outputs or any(each is None for each in outputs.values()):
            raise InputError(
                f"The pipeline {self._address} returned {type(outputs).__name__}, which lacks an output. "
                'Return a dict of arrays, such as {"boxes": boxes}.'
            )
        arrays = {str(name): _on_the_host(value) for name, value in outputs.items()}
        whole_ns = perf_counter_ns() - start_ns
        pre_ns = min(self._runs_ns)[0] - start_ns if self._runs_ns else whole_ns
        model_ns = _covered_ns(self._runs_ns)
        self.last_ms = {
            "pre": pre_ns / 1e6,
            "model": model_ns / 1e6,
            "post": (whole_ns - pre_ns - model_ns) / 1e6,
        }
        for stage, ms in self.last_ms.items():
            self._totals_ms[stage] += ms
        return arrays

    def _run_model(self, inputs: object) -> Arrays:
        start_ns = perf_counter_ns()
        try:
            bound = bind_batch(inputs, self.info.inputs)
            if self._recorded is not None:
                self._recorded.append({name: values.copy() for name, values in bound.items()})
            return {name: np.asarray(value) for name, value in self.engine.run(bound).items()}
        finally:
            self._runs_ns.append((start_ns, perf_counter_ns()))

    def inputs_of_runs(self, inputs: Arrays) -> list[Arrays]:
        """Makes one call, and gives what the pipeline passed to `run`."""
        recorded: list[Arrays] = []
        self._recorded = recorded
        try:
            self.run(inputs)
        finally:
            self._recorded = None
        return recorded

    def totals_ms(self) -> Mapping[str, float]:
        return {**(self.engine.totals_ms() if has(self.engine, SupportsTotals) else {}), **self._totals_ms}

    def peak_device_mb(self) -> float | None:
        return self.engine.peak_device_mb() if has(self.engine, SupportsDeviceMemory) else None

    def close(self) -> None:
        self.engine.close()


def _covered_ns(spans_ns: Sequence[tuple[int, int]]) -> int:
    """The time inside any of these, which overlap if the pipeline calls `run` from threads."""
    total_ns = until_ns = 0
    for start_ns, end_ns in sorted(spans_ns):
        total_ns += max(0, end_ns - max(start_ns, until_ns))
        until_ns = max(until_ns, end_ns)
    return total_ns


def _on_the_host(value: Any) -> NDArray[Any]:
    """An output as an array. A list of arrays may give each sample a shape of its own, as with its boxes."""
    if not (isinstance(value, Sequence) and value and all(hasattr(each, "shape") for each in value)):
        return np.asarray(value)
    parts = [np.asarray(each) for each in value]
    if len({each.shape for each in parts}) == 1:
        return np.asarray(parts)
    ragged = np.empty(len(parts), object)
    for sample, part in enumerate(parts):
        ragged[sample] = part
    return ragged
