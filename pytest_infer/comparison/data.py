"""Works out how today's dataset relates to the one behind a baseline's entry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_infer.engine.runner import Runner
from pytest_infer.measure.batches import timed_indices
from pytest_infer.verdicts.scores import Score, same_data


def scored_indices(runner: Runner) -> list[int]:
    samples = runner.samples()
    return [] if samples is None else samples.subset(runner.settings.samples)


def sample_ids(runner: Runner, indices: Sequence[int] | None = None) -> list[str]:
    samples = runner.samples()
    return [] if samples is None else samples.ids(scored_indices(runner) if indices is None else indices)


def saved_indices(runner: Runner, saved: Mapping[str, Any]) -> Sequence[int] | None:
    """Where an entry's samples are in today's dataset, if they are its seeded subset or its start."""
    samples, count = runner.samples(), saved.get("samples")
    if samples is None or not count or count > len(samples):
        return None
    candidates = (samples.subset(count), list(range(count)))
    return next(
        (each for each in candidates if same_data({**samples.fingerprints(each), "samples": count}, saved)),
        None,
    )


def shared_samples(
    runner: Runner, ours: Score, theirs: Score, saved: Mapping[str, Any]
) -> tuple[list[int], Score, Score] | None:
    """The samples that both sides scored, and each side's share of right answers among them."""
    if not (ours.right and theirs.right) or (old := saved_indices(runner, saved)) is None:
        return None
    position = {index: at for at, index in enumerate(old)}
    if not (indices := [index for index in scored_indices(runner) if index in position]):
        return None
    return indices, among(runner, ours, indices), theirs.among([position[index] for index in indices])


def among(runner: Runner, score: Score, indices: Sequence[int] | None) -> Score:
    """Today's score on some of its samples, or on all of them."""
    if indices is None:
        return score
    position = {index: at for at, index in enumerate(scored_indices(runner))}
    return score.among([position[index] for index in indices])


def timed_data(runner: Runner, given: object, count: int | None = None) -> str:
    """Says where a benchmark's inputs come from, as `Result.timed_data` has it."""
    if given is not None:
        return "given"
    if (samples := runner.samples()) is None:
        return "random"
    indices = (
        timed_indices(len(samples), runner.spec.batch) if count is None else range(min(count, len(samples)))
    )
    return f"{len(indices)}:{samples.fingerprints(list(indices))['dataset']}"


def timed_count(text: str | None) -> int | None:
    """How many of a dataset's samples were timed."""
    count = (text or "").partition(":")[0]
    return int(count) if count.isdecimal() else None
