"""A case's result, as reports, baselines and hooks share it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, TypeVar

from pytest_infer.results.layers import Layer
from pytest_infer.results.measurement import Measurement
from pytest_infer.results.metrics import info_of, split_label

SCHEMA = 1

_T = TypeVar("_T")
Verdict = Literal["ok", "breached", "regressed", "improved", "new", "inconclusive", "unjudged"]
Key = tuple[str, str | None, str | None, str | None, int | None, str | None, str]
SHA256 = re.compile(r"[0-9a-f]{64}")
FAILING = ("breached", "regressed")
UNSETTLED = ("inconclusive", "unjudged")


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
    pairs: int | None = None
    calls: int | None = None
    """For a paired check of the tail: how many of today's calls were looked at for stalls."""
    unchanged: bool | None = None
    """True if both sides are known to have the same model, options and runtime, so that a change is noise."""
    passing: str | None = None
    """For a regression: a value for the marker's `tolerances=` that would pass it."""
    message: str | None = None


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
    swept: list[str] = field(default_factory=list)
    """The parts of the id that name its threads and options, which are there only if those are swept."""
    accepted: dict[str, str] = field(default_factory=dict)
    """The tolerances, by metric, that a commit of the change under review gave this case."""
    source: str = "measured"
    machine: dict[str, str] = field(default_factory=dict)
    model_sha256: str | None = None
    """The digest of the timed model as it ran, after any quantising."""
    source_sha256: str | None = None
    """The digest of the user's own file, from which that was built."""
    recipe: int | None = None
    """The revision of the recipes that derived its precision. The first release did not record one."""
    supersedes: bool | None = None
    """True if its values are not of the same kind as the baseline's, so that saving replaces that entry."""
    runtime: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    better: dict[str, str] = field(default_factory=dict)
    """For each score, as opposed to a timing or a count: "higher", "lower" or "neither"."""
    scored_on: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each score: the `dataset`'s fingerprint, the count of `samples`, and which were `right`."""
    scored_by: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each score: the digests of the kept `model`, its `source` and any `reference`, and the `options`.

    A baseline updates each score by itself, so its scores may come from different models.
    """
    rescored: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a score that was taken again: the `mean` of today's passes, or what the baseline's model gave.

    That is its `baseline` value on today's data, and which samples it got `right`.
    """
    timed_on: dict[str, str] = field(default_factory=dict)
    """For each benchmark, by the prefix of its metrics: the shapes of its inputs."""
    timed_data: dict[str, str] = field(default_factory=dict)
    """For each benchmark, its inputs: "given", "random", or "COUNT:FINGERPRINT" of samples."""
    history: dict[str, list[float]] = field(default_factory=dict)
    """In a baseline: the QPS of recent passing runs."""
    fallbacks: dict[str, str] = field(default_factory=dict)
    """The layers that run on another device, each with the reason."""
    layers: list[Layer] = field(default_factory=list)
    quantiles_ms: dict[str, list[float]] = field(default_factory=dict)
    """For each benchmark, by the prefix of its metrics: the fastest call, then percentiles 1 to 100."""
    differences: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each output compared with a reference: its `metrics`, and `counts` of its values by their error.

    A key of `counts` is the upper end of a decade, such as "0.001", or "0" for the values that are equal.
    """
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    message: str | None = None
    """Why the case failed or skipped."""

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
    def gated_scores(self) -> list[str]:
        """The scores that have a direction, which are compared with a baseline."""
        return [name for name, better in self.better.items() if better != "neither"]

    @property
    def has_incomplete_estimate(self) -> bool:
        """True if its timings leave out layers on the CPU. Kneron's were released as the NPU's alone."""
        return self.source == "estimated" and bool(self.fallbacks) and self.backend != "kneron"

    @property
    def failure_text(self) -> str:
        reasons = (check.message for check in self.checks if check.verdict in FAILING and check.message)
        return self.message or "\n".join(reasons)

    @property
    def kept_models(self) -> set[str]:
        """The digests of the models that a baseline keeps for this entry."""
        scored = (each.get(role) for each in self.scored_by.values() for role in ("model", "reference"))
        return {sha256 for sha256 in (self.model_sha256, *scored) if sha256}

    def kind_of(self, metric: str) -> str:
        """Whether a metric is a "score", "timing", "resource" or "count".

        What `accuracy()` gives is a score whatever its name. A recorded metric goes by its name.
        """
        info = None if "samples" in self.scored_on.get(metric, ()) else info_of(metric)
        if metric in self.better and (info is None or info.kind == "count"):
            return "score"
        return info.kind if info else "timing"

    def is_emulator_timing(self, metric: str) -> bool:
        """True for an emulated row's timings and resources, which say nothing about the device."""
        if self.source != "emulated":
            return False
        if metric in self.better:
            return self.kind_of(metric) == "timing"
        return (info := info_of(metric)) is None or info.depends_on_device

    def add(self, measured: Measurement) -> None:
        """Stores a measurement, with its label before each metric's name."""
        prefix = measured.prefix
        self.metrics |= _labelled(prefix, measured.metrics)
        self.better |= _labelled(prefix, measured.better)
        self.scored_on |= {prefix + name: dict(data) for name, data in measured.scored_on.items()}
        self.scored_by |= {prefix + name: dict(data) for name, data in measured.scored_by.items()}
        self.differences |= {prefix + name: dict(data) for name, data in measured.differences.items()}
        if measured.timed_on is not None:
            self.timed_on[prefix] = measured.timed_on
        if measured.timed_data is not None:
            self.timed_data[prefix] = measured.timed_data
        if measured.quantiles_ms:
            self.quantiles_ms[prefix] = list(measured.quantiles_ms)
        for series, quantiles_ms in measured.token_quantiles_ms.items():
            self.quantiles_ms[f"{prefix}{series}_"] = list(quantiles_ms)
        self.model_sha256 = measured.model_sha256 or self.model_sha256
        self.layers = list(measured.layers) or self.layers
        self.fallbacks |= measured.fallbacks
        self.note(*measured.notes)

    def measurement(self, prefix: str = "") -> Measurement:
        """Everything stored under a label's prefix, without that prefix."""
        return Measurement(
            prefix=prefix,
            metrics=_unlabelled(prefix, self.metrics),
            better=_unlabelled(prefix, self.better),
            scored_on=_unlabelled(prefix, self.scored_on),
            differences=_unlabelled(prefix, self.differences),
            scored_by=_unlabelled(prefix, self.scored_by),
            timed_on=self.timed_on.get(prefix),
            timed_data=self.timed_data.get(prefix),
            quantiles_ms=self.quantiles_ms.get(prefix, ()),
            model_sha256=self.model_sha256,
            layers=self.layers,
            fallbacks=self.fallbacks,
        )

    def benchmarks(self) -> list[Measurement]:
        """A measurement for each label that has a speed."""
        names = (split_label(name) for name in self.metrics if name not in self.better)
        # Beside `ttft_ms`, a log's `ttft_mean_ms` is no benchmark with the label "ttft".
        prefixes = dict.fromkeys(
            prefix
            for prefix, metric in names
            if metric in ("qps", "ttft_ms") or (metric == "mean_ms" and prefix + "ms" not in self.metrics)
        )
        return [self.measurement(prefix) for prefix in prefixes]

    def note(self, *notes: str) -> None:
        self.notes.extend(note for note in dict.fromkeys(notes) if note not in self.notes)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for key in ("checks", "layers"):
            data[key] = [{k: v for k, v in row.items() if v is not None} for row in data[key]]
        return {key: value for key, value in data.items() if key in _ALWAYS or value not in (None, {}, [])}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Result:
        checks = [Check(**_known(Check, check)) for check in data.get("checks", [])]
        layers = [Layer(**_known(Layer, layer)) for layer in data.get("layers", [])]
        return cls(**{**_known(cls, data), "checks": checks, "layers": layers})


_ALWAYS = ("model", "backend", "device", "precision", "batch", "metrics", "checks")


def _labelled(prefix: str, values: Mapping[str, _T]) -> dict[str, _T]:
    return {prefix + name: value for name, value in values.items()}


def _unlabelled(prefix: str, values: Mapping[str, _T]) -> dict[str, _T]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def _known(kind: type, data: Mapping[str, Any]) -> dict[str, Any]:
    return {item.name: data[item.name] for item in fields(kind) if item.name in data}


def quantile_ranks(calls: int) -> list[int]:
    """Where each of `Result.quantiles_ms` stands among this many sorted latencies."""
    return [max(1, -(-percent * calls // 100)) - 1 for percent in range(101)]
