"""Hands the candidate's raw samples to the other side, which prepares them with its own `preprocess`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import Samples
from pytest_infer.engine.calibration import CALIBRATION_SAMPLES
from pytest_infer.measure.batches import timed_indices
from pytest_infer.storage import frames

# The other arguments, such as the order of the classes, describe the model, and so stay the other side's own.
_DATA_ARGUMENTS = ("path", "labels", "inputs", "sequence", "pairs", "encoding", "is_guess")


def identity(samples: Samples, count: int | None, batch: int) -> str:
    """Equal for two datasets if a case would score and time the same raw samples of each."""
    indices = sorted({*samples.subset(count), *timed_indices(len(samples), batch)})
    return f"{len(samples)}:{samples.fingerprint(indices)}"


def export(dataset: Dataset, samples: Samples, count: int | None, batch: int) -> dict[str, Any]:
    """Raises TypeError for samples that have no encoding. Files are named, and not sent."""
    arguments = dict(dataset._arguments)
    if "sequence" in arguments:
        needed = {
            *samples.subset(count),
            *timed_indices(len(samples), batch),
            *samples.subset(CALIBRATION_SAMPLES),
        }
        arguments["sequence"] = {index: arguments["sequence"][index] for index in needed}
    return {"kind": dataset._kind, "length": len(samples), "arguments": frames.exact(arguments)}


def adopt(own: Dataset, exported: Mapping[str, Any]) -> Dataset:
    """The other side's dataset, with the candidate's samples in it."""
    arguments = dict(exported["arguments"])
    if "sequence" in arguments:
        arguments["sequence"] = _SomeOf(arguments["sequence"], exported["length"])
    if exported["kind"] == own._kind:
        arguments |= {name: value for name, value in own._arguments.items() if name not in _DATA_ARGUMENTS}
    return Dataset._make(exported["kind"], own._preprocess, own._collate, own._label_offset, **arguments)


class _SomeOf:
    """A sequence of which only the items that a case needs were sent."""

    def __init__(self, items: Mapping[int, Any], length: int) -> None:
        self._items, self._length = items, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._items[index]
