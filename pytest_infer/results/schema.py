"""The results format, which reports and hooks share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from pytest_infer.results.layers import Layer

SCHEMA = 1

Verdict = Literal["ok", "breached", "regressed", "improved", "new", "inconclusive", "unjudged"]
Key = tuple[str, str | None, str | None, str | None, int | None, str | None, str]
_ANY_DEVICE = re.compile(
    r"(\w+_)?(samples|coverage|cosine|sqnr_db|max_abs_diff|mean_abs_diff|max_score_diff)"
)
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
    message: str | None = None


@dataclass(kw_only=True)
class Result:
    """What one case measured, and the checks on it."""

    id: str
    test: str | None = None
    """The id, in a form that does not depend on where pytest was started."""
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
    source: str = "measured"
    machine: dict[str, str] = field(default_factory=dict)
    model_sha256: str | None = None
    runtime: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    better: dict[str, str] = field(default_factory=dict)
    """For each score, as opposed to a timing or a count: "higher", "lower" or "neither"."""
    scored_on: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each score: the `dataset`'s fingerprint, the count of `samples`, and which were `right`."""
    timed_on: dict[str, str] = field(default_factory=dict)
    """For each benchmark, by the prefix of its metrics: the shapes of its inputs."""
    history: dict[str, list[float]] = field(default_factory=dict)
    """In a baseline: the QPS of recent passing runs."""
    fallbacks: dict[str, str] = field(default_factory=dict)
    """The layers that run on another device, each with the reason."""
    layers: list[Layer] = field(default_factory=list)
    quantiles_ms: dict[str, list[float]] = field(default_factory=dict)
    """For each benchmark, by the prefix of its metrics: the fastest call, then percentiles 1 to 100."""
    differences: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each output held against a reference: its `metrics`, and `counts` of its values by their error.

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
    def gated_scores(self) -> list[str]:
        """The scores that have a direction, which a baseline holds."""
        return [name for name, better in self.better.items() if better != "neither"]

    @property
    def failure_text(self) -> str:
        reasons = (check.message for check in self.checks if check.verdict in FAILING and check.message)
        return self.message or "\n".join(reasons)

    def is_hosts_own(self, metric: str) -> bool:
        """True for an emulated row's timings and costs, which say nothing of the device."""
        return self.source == "emulated" and metric not in self.better and not _ANY_DEVICE.fullmatch(metric)

    def timings(self, prefix: str) -> dict[str, float]:
        """The metrics with this prefix, without it."""
        return {n.removeprefix(prefix): value for n, value in self.metrics.items() if n.startswith(prefix)}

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


def _known(kind: type, data: Mapping[str, Any]) -> dict[str, Any]:
    return {item.name: data[item.name] for item in fields(kind) if item.name in data}


def quantile_ranks(calls: int) -> list[int]:
    """Where each of `Result.quantiles_ms` stands among this many sorted latencies."""
    return [max(1, -(-percent * calls // 100)) - 1 for percent in range(101)]
