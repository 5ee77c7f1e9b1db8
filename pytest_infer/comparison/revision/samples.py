"""Hands the candidate's raw samples to the other side, which prepares them with its own `preprocess`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_infer.comparison.revision.sample_files import SampleFiles
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.fingerprint import digest
from pytest_infer.datasets.samples import Samples
from pytest_infer.engine.calibration import CALIBRATION_SAMPLES
from pytest_infer.storage import frames

# The other arguments, such as the order of the classes, describe the model, and so stay the other side's own.
_DATA_ARGUMENTS = ("path", "labels", "inputs", "sequence", "columns", "pairs", "encoding", "is_guess")


def identity(samples: Samples, count: int | None, batch: int) -> str:
    """Equal for two datasets if a case would score and time the same raw samples of each."""
    return f"{len(samples)}:{samples.fingerprint(_used(samples, count, batch))}"


def offer(dataset: Dataset, samples: Samples, count: int | None, batch: int) -> dict[str, Any]:
    """What the candidate tells the other side of its samples. `problem` says why they are not in it."""
    facts: dict[str, Any] = {"labels": _labels(samples, count, batch), "libraries": _libraries()}
    facts["timing_order"] = np.array(samples.timing_order(batch, count).batches)
    try:
        return facts | _export(dataset, samples, count, batch)
    except TypeError as error:
        problem = f"the samples changed, and the new ones cannot be sent to the other side: {error}"
        return facts | {"problem": problem}


def differ_by_code(
    own: Dataset,
    samples: Samples,
    count: int | None,
    batch: int,
    offered: Mapping[str, Any],
    files: SampleFiles,
) -> bool:
    """True if code alone made the candidate's samples differ from these, as a step before `from_arrays` does.

    They then have the same labels in the same order, and come from the same files. Samples that differ under
    the same code are random, and scoring each side on its own would only add noise.
    """
    path = own._arguments.get("path")
    return (
        (path is None or files.was_written(path))
        and offered["labels"] == _labels(samples, count, batch)
        and not files.has_other_data()
        and (files.has_other_code() or offered["libraries"] != _libraries())
    )


def _used(samples: Samples, count: int | None, batch: int) -> list[int]:
    return sorted({*samples.subset(count), *samples.timing_pool(batch, count)})


def _labels(samples: Samples, count: int | None, batch: int) -> str:
    return f"{len(samples)}:{digest(samples.raw_labels(_used(samples, count, batch))).hex()}"


def _libraries() -> list[str]:
    """The folders of installed packages, which differ if the other side has versions of its own."""
    return sorted({entry for entry in map(str, sys.path) if entry.endswith("-packages")})


def _export(dataset: Dataset, samples: Samples, count: int | None, batch: int) -> dict[str, Any]:
    """Raises TypeError for samples that have no encoding. Files are named, and not sent."""
    arguments = dict(dataset._arguments)
    if "sequence" in arguments:
        if dataset._kind == "frame":
            arguments["columns"] = arguments["sequence"].columns
        needed = {
            0,
            *samples.subset(count),
            *samples.timing_pool(batch, count),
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
