"""A case's result, as reports, baselines and hooks share it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from pytest_infer.results import json_keys, sample_texts
from pytest_infer.results.by_label import Measurements
from pytest_infer.results.json_keys import known_fields
from pytest_infer.results.layers import Layer
from pytest_infer.results.measurement import Measurement, ModelIdentity, Score, Scores, Timings
from pytest_infer.results.metrics import info_of
from pytest_infer.settings import secrets

SCHEMA = 2

Verdict = Literal["ok", "breached", "regressed", "improved", "new", "inconclusive", "unjudged"]
Key = tuple[str, str | None, str | None, str | None, int | None, str | None, str]
SHA256 = re.compile(r"[0-9a-f]{64}")
FAILING = ("breached", "regressed")


class GroupChange(TypedDict):
    """How one class or slice changed. `low` and `high` are around the change."""

    title: str
    size: str
    verdict: Verdict
    baseline: float
    value: float
    low: float
    high: float


class LostSample(TypedDict):
    """A sample on which the candidate lost, in words. Its content is there only if the user asked for it."""

    id: str
    label: str
    baseline: str
    candidate: str
    text: str
    picture: str
    """A small JPEG file in base64."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """One judgement of one metric."""

    metric: str
    kind: Literal["limit", "paired", "stored"]
    verdict: Verdict
    value: float | None = None
    bound: Literal["min", "max"] | None = None
    limit: float | None = None
    baseline: float | None = None
    change: float | None = None
    """From the baseline: absolute for a score, relative for a timing, with `low` and `high` around it."""
    low: float | None = None
    high: float | None = None
    tolerance: float | None = None
    p_value: float | None = None
    """For a score: how often chance alone would give a change this large in this direction."""
    groups: list[GroupChange] | None = None
    """For classes or slices: those that changed most, from the worst on. The first gives the values above."""
    lost: list[LostSample] | None = None
    pairs: int | None = None
    baseline_ms: float | None = None
    value_ms: float | None = None
    """For a paired timing: each side's time in the same pairs, whose ratio is the change."""
    where: list[str] | None = None
    """For a slowdown: the stages and layers that explain it, largest first."""
    calls: int | None = None
    """For a paired check of the tail: how many of the candidate's calls were looked at for stalls."""
    unchanged: bool | None = None
    """True if both sides are known to have the same model, options and runtime, so that a change is noise."""
    passing: str | None = None
    """For a regression: the amount that a commit accepts it with."""
    excused: bool | None = None
    """True if it is `unjudged` and fails nothing, as when another check judged its metric."""
    message: str | None = None

    @property
    def fails(self) -> bool:
        return self.verdict in FAILING or (self.verdict == "unjudged" and not self.excused)


@dataclass(kw_only=True)
class Result:
    """What one case measured, and the checks on it. During a test, only its `Recorder` writes to it."""

    id: str
    test: str | None = None
    """The id, in a form that does not depend on where pytest was started."""
    renamed_from: str | None = None
    """The `test` of the baseline's entry that stands for this case, where that is not its own."""
    outcome: str = "passed"
    model: str | None = None
    backend: str | None = None
    device: str | None = None
    host: str | None = None
    worker: str | None = None
    """Only under `--dist each`, which runs a case on every worker."""
    attempt: int | None = None
    """From the second on, where a plugin reruns tests."""
    precision: str | None = None
    computed_in: str | None = None
    batch: int | None = None
    threads: int | None = None
    target: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """With a placeholder for each secret."""
    swept: list[str] = field(default_factory=list)
    """The parts of the id that name its threads and options, which are there only if those are swept."""
    accepted: dict[str, str] = field(default_factory=dict)
    """What commits accepted for this case, by metric: a tolerance, or a verdict such as "unjudged"."""
    to_accept: str | None = None
    """For a case that failed or is missing, the line of a commit that would accept that."""
    compared_with: str | None = None
    """The baseline in words, such as "main (1a2b3c4d5e)"."""
    baseline_commit: str | None = None
    saved_at: str | None = None
    """In a baseline, the commit at which the entry was last saved. Only later ones can accept a change."""
    source: str = "measured"
    machine: dict[str, str] = field(default_factory=dict)
    model_sha256: str | None = None
    """The digest of the timed model as it ran, after any quantising."""
    source_sha256: str | None = None
    """The digest of the user's own file, from which that was built."""
    pipeline: str | None = None
    """The user's function that its calls went through. No digest shows a change in that."""
    recipe: int | None = None
    """The revision of the recipes that derived its precision."""
    rebatched_from: int | None = None
    """The batch size that the user's file is fixed at, if that axis was freed."""
    supersedes: bool | None = None
    """True if another method or recipe made the baseline's entry, so that saving replaces that entry."""
    runtime: dict[str, str] = field(default_factory=dict)
    measurements: Measurements = field(default_factory=Measurements)
    fallbacks: dict[str, str] = field(default_factory=dict)
    """The layers that run on another device, each with the reason."""
    layers: list[Layer] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    message: str | None = None
    """Why the case failed or skipped."""

    def __post_init__(self) -> None:
        self.options = secrets.masked(self.options)

    @property
    def key(self) -> Key:
        """What names this case in a baseline. The source comes last: only like is compared with like."""
        return (
            self.test or self.id,
            self.model,
            self.backend,
            self.precision,
            self.batch,
            self.target,
            self.source,
        )

    @property
    def sweeps_threads(self) -> bool:
        return f"t{self.threads}" in self.swept

    def sweeps_option(self, key: str) -> bool:
        return any(label.partition("=")[0] == key for label in self.swept)

    @property
    def metrics(self) -> Mapping[str, float]:
        """Every value, by its name with its label."""
        return self.measurements.metrics

    @property
    def scores(self) -> Mapping[str, Score]:
        """The metrics that have a direction, by their names with their labels."""
        return self.measurements.scores

    @property
    def timings(self) -> Mapping[str, Timings]:
        """By label."""
        return self.measurements.timings

    @property
    def comparable_timings(self) -> dict[str, Timings]:
        """The timings whose conditions are known, by label. An emulator's have none."""
        return {label: each for label, each in self.timings.items() if each.timed_on is not None}

    @property
    def gated_scores(self) -> list[str]:
        """The scores that are compared with a baseline as a whole, and not by class or by slice."""
        return [name for each in self.measurements if isinstance(each, Scores) for name in each.gated]

    @property
    def benchmarks(self) -> list[Timings]:
        """The timings that have a speed."""
        return [each for each in self.timings.values() if each.speed_metric]

    @property
    def differences(self) -> dict[str, Mapping[str, Any]]:
        """As in `Scores`, by each output's name with its label."""
        scored = (each for each in self.measurements if isinstance(each, Scores))
        return {each.name(output): found for each in scored for output, found in each.differences.items()}

    @property
    def timed_model(self) -> ModelIdentity:
        return ModelIdentity(model=self.model_sha256, source=self.source_sha256, options=self.options)

    @property
    def has_incomplete_estimate(self) -> bool:
        """True if its timings leave out layers on the CPU."""
        return self.source == "estimated" and bool(self.fallbacks)

    @property
    def failure_text(self) -> str:
        reasons = (check.message for check in self.checks if check.fails and check.message)
        return self.message or "\n".join(reasons)

    @property
    def kept_models(self) -> set[str]:
        """The digests of the models that a baseline keeps for this entry."""
        scored = (sha256 for each in self.scores.values() for sha256 in (each.by.model, each.by.reference))
        return {sha256 for sha256 in (self.model_sha256, *scored) if sha256}

    def quantiles_of(self, prefix: str) -> Sequence[float]:
        """The quantiles behind the percentiles whose names start with this, such as "cold_" or "ttft_"."""
        for timings in self.timings.values():
            for series, quantiles_ms in timings.quantiles_ms.items():
                if json_keys.series_key(timings.prefix, series) == prefix:
                    return quantiles_ms
        return ()

    def kind_of(self, metric: str) -> str:
        """Whether a metric is a "score", "timing", "resource" or "count".

        What `accuracy()` gives is a score whatever its name. A recorded metric goes by its name.
        """
        score = self.scores.get(metric)
        info = None if score and score.on.samples else info_of(metric)
        if score and (info is None or info.kind == "count"):
            return "score"
        return info.kind if info else "timing"

    def is_emulator_timing(self, metric: str) -> bool:
        """True for an emulated row's timings and resources, which say nothing about the device."""
        if self.source != "emulated":
            return False
        if metric in self.scores:
            return self.kind_of(metric) == "timing"
        return (info := info_of(metric)) is None or info.depends_on_device

    def add(self, measured: Measurement) -> None:
        self.measurements = self.measurements.plus(measured)
        self.note(*measured.notes)

    def note(self, *notes: str) -> None:
        self.notes.extend(note for note in dict.fromkeys(notes) if note not in self.notes)

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for name, value in vars(self).items():
            if name == "measurements":
                data |= json_keys.write(value)
            elif name in ("checks", "layers"):
                data[name] = [{k: v for k, v in vars(row).items() if v is not None} for row in value]
            else:
                data[name] = value
        for holder in (data, *data["checks"]):
            holder.update({key: secrets.struck(holder[key]) for key in _FREE_TEXT if key in holder})
        return deepcopy(
            {k: value for k, value in data.items() if k in _ALWAYS or value not in (None, {}, [])}
        )

    def to_brief_json(self) -> dict[str, Any]:
        """As `to_json`, without the hashes and values of single samples, which only a comparison needs."""
        sample_texts.leave_out(row := self.to_json())
        return row

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Result:
        """The reverse of `to_json`. A file's rows go through `migrate.upgraded` first."""
        parts: dict[str, Any] = {
            "checks": [Check(**known_fields(Check, check)) for check in data.get("checks", [])],
            "layers": [Layer(**known_fields(Layer, layer)) for layer in data.get("layers", [])],
            "measurements": json_keys.read(data),
        }
        return cls(**known_fields(cls, data) | parts)


_FREE_TEXT = ("message", "lost", "notes", "runtime", "fallbacks")
_ALWAYS = ("model", "backend", "device", "precision", "batch", "metrics", "checks")
