"""Works out how the candidate's dataset relates to the one behind a baseline's entry."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pytest_infer.comparison.timed_data import SavedSamples
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InferError
from pytest_infer.models import model_files
from pytest_infer.models.model import is_address
from pytest_infer.results.measurement import ScoredOn
from pytest_infer.results.schema import Result


def scored_indices(runner: Runner) -> list[int]:
    samples = runner.samples()
    return [] if samples is None else samples.subset(runner.settings.samples)


def is_same_data(runner: Runner, ours: ScoredOn, saved: ScoredOn) -> bool:
    """True if an entry's score is on the very samples that the candidate scored."""
    return ours.is_same(saved) or (
        ours.samples == saved.samples and _are(runner, scored_indices(runner), saved)
    )


def saved_indices(runner: Runner, saved: ScoredOn) -> Sequence[int] | None:
    """Where an entry's samples are in the candidate's dataset, if they are its seeded subset or its start."""
    samples, count = runner.samples(), saved.samples
    if samples is None or not count or count > len(samples):
        return None
    return next((each for each in (samples.subset(count), range(count)) if _are(runner, each, saved)), None)


def _are(runner: Runner, indices: Sequence[int], saved: ScoredOn) -> bool:
    """True if the samples at these positions have an entry's fingerprint."""
    samples = runner.samples()
    return samples is not None and samples.has_fingerprint(indices, saved.dataset, saved.fingerprint)


def with_hashes(runner: Runner, saved: ScoredOn) -> ScoredOn:
    """An entry's data with its samples' hashes. One that stored none gets them if its samples are found."""
    if saved.hashes or (indices := saved_indices(runner, saved)) is None:
        return saved
    samples = runner.samples()
    assert samples is not None
    return replace(saved, hashes=samples.hashes(indices))


def shares_model_or_data(runner: Runner, entry: Result) -> bool:
    """True if a test's model or data shows that it succeeds an entry, where their names do not."""
    if not runner.has_model:
        # Only metrics of the same name will be compared, and that is evidence enough.
        return entry.model is None or entry.source in ("imported", "estimated")
    with suppress(InferError):
        timed = (SavedSamples.of(runner, each, entry.batch or 1) for each in entry.timings.values())
        scored = (saved_indices(runner, each.on) is not None for each in entry.scores.values())
        return is_same_model(runner, entry) or any(timed) or any(scored)
    return False


def is_same_model(runner: Runner, entry: Result) -> bool:
    """True if the user's model file is one that the entry was made from."""
    known = {entry.model_sha256, entry.source_sha256, *(each.by.source for each in entry.scores.values())}
    path = runner.exported(runner.spec)[0].model_file()
    return not is_address(path) and model_files.sha256_of(path) in known
