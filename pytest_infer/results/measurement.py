"""What one call such as `infer.benchmark()` measured: `Scores`, `Timings`, or a plain `Measurement`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytest_infer.results.metrics import TOKEN_MEDIANS
from pytest_infer.settings import secrets

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

METHODS = {
    "load": 1,
    "accuracy": 1,
    "agreement": 3,
    "record": 1,
    "drop": 1,
    "benchmark": 1,
    "capacity": 1,
    "generate": 1,
    "compare": 1,
    "ingest": 1,
}
"""The present version of each operation's method. Raise one when an unchanged model would read otherwise."""
FINGERPRINT = 2
"""The present version of the hash of a dataset's samples."""
HASH_BYTES = 5
"""The length of one sample's own hash. Two sets of 50,000 samples have a false match once in 400 times."""
RIGHT = "right"
"""The formula of a share of right answers, whose values are a bit for each sample."""

BatchShapes = Sequence[Sequence[int]]
"""The shape of each input of one batch."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The metrics of one operation under one label, each by its plain name.

    `Timings(operation="benchmark", label="cold", metrics={"qps": 90.0})` is `cold_qps` in a result.
    """

    operation: str
    label: str = ""
    method: int = 0
    """The version of the operation's method that made it. By default, the present one."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    commit: str | None = field(default=None, compare=False)
    """In a baseline, the commit whose code made it, if the tree was clean."""
    notes: Sequence[str] = field(default=(), compare=False)
    """What a reader should know about it. A result moves these to its own notes."""

    def __post_init__(self) -> None:
        if not self.method:
            object.__setattr__(self, "method", METHODS[self.operation])

    @property
    def prefix(self) -> str:
        return f"{self.label}_" if self.label else ""

    def name(self, metric: str) -> str:
        """The metric's name in results, limits and messages."""
        return self.prefix + metric


@dataclass(frozen=True, kw_only=True)
class ScoredOn:
    """The data behind a score."""

    dataset: str | None = None
    """The fingerprint of the samples and their labels."""
    fingerprint: int = FINGERPRINT
    """The oldest version of the fingerprint that `dataset` may be."""
    alias: str | None = None
    """The same data's fingerprint of an earlier version, where a stored file has both."""
    samples: int | None = None
    """How many samples the score is over. A recorded metric has no count."""
    hashes: str | None = field(default=None, repr=False)
    """Each sample's own hash, in the order that they were scored, in base64."""

    def is_same(self, other: ScoredOn) -> bool:
        shared = self.dataset in (other.dataset, other.alias or other.dataset) or other.dataset == (
            self.alias or ""
        )
        return shared and self.samples == other.samples


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    """The model behind a score or a timing, by the digests of its files. Code has none."""

    model: str | None = None
    """The model as it ran, which a baseline keeps."""
    source: str | None = None
    """The user's own file, from which that was built."""
    reference: str | None = None
    """What `agreement()` compared it with by default, which a baseline keeps too."""
    options: Mapping[str, Any] = field(default_factory=dict)
    keep_float: Sequence[str] = field(default_factory=list)
    calibrator: str | None = None
    """None for the default."""

    def is_derived_like(self, other: ModelIdentity) -> bool:
        return (list(self.keep_float), self.calibrator) == (list(other.keep_float), other.calibrator)

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", secrets.masked(self.options))


@dataclass(frozen=True)
class PackedValues:
    """What a score keeps of each sample, as a file has it. `SampleValues` packs and unpacks it."""

    formula: str
    text: str = field(repr=False)
    answers: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Rescored:
    """What scoring again gave, which a baseline stores in place of the first pass."""

    mean: float | None = None
    """Over all of the candidate's passes, if its answers vary."""
    baseline: float | None = None
    """The baseline's value on the candidate's data: its model's, or that of its stored answers."""
    per_sample: PackedValues | None = None
    """The values behind `baseline`."""
    stays: bool | None = None
    """True if the stored score is to stay on its own samples, because moving it would lower the bar."""


@dataclass(frozen=True, kw_only=True)
class Score:
    """A metric that has a direction, with the data and the model behind it.

    A baseline updates each score by itself, so the scores of one entry may come from different models.
    """

    value: float
    better: str = "higher"
    """"higher", "lower", or "neither" for one that no baseline compares."""
    per_sample: PackedValues | None = None
    on: ScoredOn = ScoredOn()
    by: ModelIdentity = field(default_factory=ModelIdentity)
    rescored: Rescored = Rescored()
    worst_of: str | None = None
    """For `worst_class` or a `worst_slice_` score: the score, without its label, that it is taken from.

    A baseline compares each class or slice of such a score, and not its one value.
    """
    slices: str | None = field(default=None, repr=False)
    """For a `worst_slice_` score, the packed table of each sample's slices."""

    @property
    def right(self) -> PackedValues | None:
        """Which samples were right, if it is a share of right answers."""
        return self.per_sample if self.per_sample and self.per_sample.formula == RIGHT else None


@dataclass(frozen=True, kw_only=True)
class Scores(Measurement):
    """What `accuracy()`, `agreement()` or `record()` gave. `metrics` gets each score's value by itself."""

    scores: Mapping[str, Score] = field(default_factory=dict)
    differences: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each output compared with a reference: its `metrics`, and `counts` of its values by their error.

    A key of `counts` is the upper end of a decade, such as "0.001", or "0" for the values that are equal.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        values = {name: score.value for name, score in self.scores.items()}
        object.__setattr__(self, "metrics", {**self.metrics, **values})

    @property
    def gated(self) -> dict[str, Score]:
        """The scores that a baseline compares as a whole, by their names in a result."""
        scores = self.scores.items()
        return {
            self.name(name): each for name, each in scores if each.better != "neither" and not each.worst_of
        }

    @property
    def by_group(self) -> dict[str, Score]:
        """The scores that a baseline compares by class or by slice, by their names in a result."""
        return {self.name(name): score for name, score in self.scores.items() if score.worst_of}


@dataclass(frozen=True, kw_only=True)
class RawTimings:
    """The single times behind `Timings`. They serve the test's own checks, and no result stores them."""

    series_ns: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """The time of each call under "", or each value of a generation's series, such as "ttft"."""
    net_latencies_ns: Sequence[int] = ()
    """Each call's time less waits for other processes, where calls are long enough to watch one by one."""
    without_waits: Timings | None = None
    """The same timings less their waits for other processes, where those are known. Limits go by these."""
    cycle: tuple[int, int] | None = None
    """For calls that were made one after another: the batch of the first, and the count of batches."""
    texts: Sequence[str] = ()
    """What was generated from each prompt."""
    queue_grows: bool = False
    """True if queries arrived faster than they were answered."""
    has_fallen: bool = False
    """True if the speed fell during a long benchmark, and stayed down."""
    saturated: tuple[int, float] | None = None
    """For a capacity: the streams that gave its highest throughput, and that in queries a second."""


@dataclass(frozen=True, kw_only=True)
class Timings(Measurement):
    """What `benchmark()`, `capacity()` or `generate()` gave, or the timings in a log."""

    timed_on: str | None = None
    """Its inputs and load in words, such as "4x3x224x224, 2 streams". Only equal ones are compared."""
    shapes: Sequence[BatchShapes] = field(default_factory=list)
    """The shapes of the first timed batches, or of one if all are alike."""
    scenario: str | None = None
    timed_data: str | None = None
    """Where its inputs came from: "given", "random", or a fingerprint of a dataset's samples."""
    quantiles_ms: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For each series: the fastest value, then percentiles 1 to 100."""
    curve: Sequence[Sequence[float]] = field(default_factory=list)
    """For a capacity, each rate that was tried: its QPS, and the ms of p50 and of the bound's percentile."""
    qps_over_time: Sequence[Sequence[float]] = field(default_factory=list)
    """For a long benchmark, each part of it: the second at which it ended, and its QPS."""
    history: Sequence[float] = field(default_factory=list)
    """In a baseline: the `rate_metric` of recent passing runs."""
    raw: RawTimings = field(default_factory=RawTimings, compare=False, repr=False)

    @property
    def speed_metrics(self) -> list[str]:
        """The metrics that stand for its speed. Some tools' logs give a mean time and no throughput."""
        if (self.operation, self.scenario) == ("benchmark", "server") and "p50_ms" in self.metrics:
            # Its QPS is only the rate at which queries came.
            return ["p50_ms"]
        of_calls = [name for name in ("qps", "mean_ms") if name in self.metrics]
        return of_calls[:1] + [name for name in TOKEN_MEDIANS if name in self.metrics]

    @property
    def speed_metric(self) -> str | None:
        return next(iter(self.speed_metrics), None)

    @property
    def rate_metric(self) -> str:
        """The throughput that a baseline keeps a history of."""
        return "tokens_per_s" if self.speed_metric in TOKEN_MEDIANS else "qps"

    def calls_slower_than(self, limit_ms: float) -> int | None:
        """The exact count where each call's time is at hand, else the fewest that the quantiles allow."""
        if (latencies_ns := self.raw.series_ns.get("")) is not None:
            return int((latencies_ns > limit_ms * 1e6).sum())
        calls, quantiles_ms = int(self.metrics.get("calls", 0)), self.quantiles_ms.get("")
        if not (quantiles_ms and calls):
            return None
        above = sum(quantile_ms > limit_ms for quantile_ms in quantiles_ms)
        return max(0, above - 1) * calls // max(1, len(quantiles_ms) - 1)


def quantile_ranks(calls: int) -> list[int]:
    """Where each of `Timings.quantiles_ms` stands among this many sorted latencies."""
    return [max(1, -(-percent * calls // 100)) - 1 for percent in range(101)]
