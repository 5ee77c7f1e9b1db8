"""Looks up the samples that a failure names. Their content is read only under `--infer-show-samples`."""

from __future__ import annotations

from functools import cache

from pytest_infer.comparison import data
from pytest_infer.datasets.thumbnails import thumbnail
from pytest_infer.engine.runner import Runner
from pytest_infer.measure.scores.answers import AnswerLog
from pytest_infer.verdicts.scores.lost_samples import SampleFacts

_MAX_CHARACTERS = 1000


def facts_of(runner: Runner, log: AnswerLog | None) -> SampleFacts:
    if (samples := runner.samples()) is None:
        return SampleFacts()
    indices = cache(lambda: data.scored_indices(runner))

    def content_of(position: int) -> tuple[str, str]:
        if not runner.settings.show_samples:
            return "", ""
        sample, text = samples.decoded(indices()[position])
        return (text or "")[:_MAX_CHARACTERS], thumbnail(sample)

    return SampleFacts(lambda position: samples.ids([indices()[position]])[0], log, content_of)
