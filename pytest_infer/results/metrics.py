"""What a metric's name means. To add a metric, add a row to `_BUILT_IN`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Direction = Literal["higher", "lower", "neither"]


@dataclass(frozen=True)
class MetricInfo:
    """A metric's kind, unit and direction. Get one from `built_in`, as in `built_in("cold_qps").unit`."""

    kind: Literal["score", "timing", "resource", "count"]
    unit: str
    better: Direction
    measured_by: str | None = None
    """The method of `infer` that gives it."""
    counted: bool = False
    """True for a score that is a ratio of counts, which moves in steps of about one sample."""
    in_table: bool = False
    """True for a timing that the table shows even when it has no limit."""
    tracked: bool = False
    """True if dashboards keep its history. Counts and single calls would only raise false alerts."""

    @property
    def depends_on_device(self) -> bool:
        """True if a value from an emulator says nothing about the device."""
        return self.kind in ("timing", "resource") or (self.kind == "count" and self.is_timed)

    @property
    def is_timed(self) -> bool:
        """True if it comes from a timing loop."""
        return self.measured_by in ("benchmark", "capacity", "generate")


WORST_CLASS, WORST_SLICE = "worst_class", "worst_slice_"
"""The name of the worst class's score, and the start of the name of a score's value on its worst slice."""
_PERCENTILE = r"p([0-9]{1,2})(?:_([0-9]{1,4}))?_ms"
_AVERAGED = r"(f1|precision|recall)(_(macro|micro|weighted))?"

# The first pattern that matches wins.
_BUILT_IN = {
    r"top[1-9][0-9]*|exact_match|squad_f1|recall@[1-9][0-9]*|" + _AVERAGED: MetricInfo(
        "score", "share", "higher", "accuracy", counted=True
    ),
    r"auc|miou|mrr|ma[pr]([0-9]+|_small|_medium|_large)?": MetricInfo("score", "share", "higher", "accuracy"),
    WORST_CLASS: MetricInfo("score", "share", "higher", "accuracy"),
    "mae|rmse|wer|cer": MetricInfo("score", "error", "lower", "accuracy"),
    "perplexity": MetricInfo("score", "perplexity", "lower", "accuracy"),
    "samples": MetricInfo("count", "samples", "neither", "accuracy"),
    "top1_agreement|box_(f1|precision|recall)": MetricInfo(
        "score", "share", "higher", "agreement", counted=True
    ),
    "cosine|worst_sample_cosine|equal_share|box_iou": MetricInfo("score", "share", "higher", "agreement"),
    "sqnr_db": MetricInfo("score", "dB", "higher", "agreement", tracked=True),
    "(max|mean)_abs_diff": MetricInfo("score", "difference", "lower", "agreement", tracked=True),
    "max_score_diff": MetricInfo("score", "difference", "lower", "agreement"),
    "kl_divergence": MetricInfo("score", "nats", "lower", "agreement"),
    "qps": MetricInfo("timing", "samples/s", "higher", "benchmark", in_table=True, tracked=True),
    "energy_mj": MetricInfo("resource", "mJ", "lower", "benchmark", in_table=True, tracked=True),
    "power_w": MetricInfo("resource", "W", "lower", "benchmark", in_table=True, tracked=True),
    "max_temp_c": MetricInfo("resource", "°C", "lower", "benchmark"),
    "throttled": MetricInfo("count", "count", "lower", "benchmark"),
    "qps_(low|high)": MetricInfo("timing", "samples/s", "higher", "capacity"),
    "(mean|p99|compute|pre|model|post)_ms": MetricInfo(
        "timing", "ms", "lower", "benchmark", in_table=True, tracked=True
    ),
    _PERCENTILE: MetricInfo("timing", "ms", "lower", "benchmark", tracked=True),
    "(min|max|enqueue)_ms": MetricInfo("timing", "ms", "lower", "benchmark"),
    "relative_time": MetricInfo("timing", "x", "lower", "benchmark"),
    "cpu_wait": MetricInfo("timing", "share", "neither", "benchmark"),
    "calls": MetricInfo("count", "calls", "neither", "benchmark"),
    "(ttft|tpot)_ms": MetricInfo("timing", "ms", "lower", "generate", in_table=True, tracked=True),
    "tokens_per_s": MetricInfo("timing", "tokens/s", "higher", "generate", in_table=True, tracked=True),
    "requests|token_gaps": MetricInfo("count", "count", "neither", "generate"),
    "(load|import|first)_ms": MetricInfo("resource", "ms", "lower", "benchmark"),
    "peak_(rss|device)_mb": MetricInfo("resource", "MB", "lower", "benchmark", tracked=True),
    "rss_growth_mb": MetricInfo("resource", "MB", "lower", "benchmark"),
    "(sram|flash|dram)_kib": MetricInfo("resource", "KiB", "lower", "benchmark", in_table=True, tracked=True),
    "model_mb": MetricInfo("resource", "MB", "lower", tracked=True),
    "speedup": MetricInfo("timing", "x", "higher", "compare", in_table=True, tracked=True),
    "speedup_(low|high)": MetricInfo("timing", "x", "higher", "compare"),
    "build_ms": MetricInfo("resource", "ms", "lower"),
    "dla_segments": MetricInfo("count", "count", "lower"),
    "coverage|quantised_share": MetricInfo("count", "share", "higher", tracked=True),
}

# The medians that stand for a generation's speed: the first token, and each later one.
TOKEN_MEDIANS = ("ttft_ms", "tpot_ms")

# What a device's sensors give. `energy_mj` comes from the first.
SENSED = ("power_w", "max_temp_c", "throttled")

# The QPS of a long benchmark's last third. To `split_label`, it is `qps` with a label.
SUSTAINED = "sustained_qps"

# The parts of a call through a pipeline: before its first `run`, inside `run`, and the rest.
STAGES = ("pre_ms", "model_ms", "post_ms")

# The metrics that `agreement()` also keeps for each output, in the order that reports show them.
PER_OUTPUT = ("cosine", "sqnr_db", "max_abs_diff", "mean_abs_diff", "top1_agreement")

# What the unit at the end of a user's own name says about the metric.
_BY_UNIT = {
    r"per_(s|sec|second)|fps|hz": MetricInfo("timing", "1/s", "higher"),
    r"[mun]?s|secs?|seconds|latency": MetricInfo("timing", "time", "lower"),
    r"[kmg]i?b|bytes": MetricInfo("resource", "size", "lower"),
}


@lru_cache(maxsize=4096)
def _parse(name: str) -> tuple[str, MetricInfo | None]:
    # The shortest label is tried first, so that box_f1 is not taken for f1 with the label "box".
    for start in [0, *(match.end() for match in re.finditer("(?<=.)_", name))]:
        for pattern, info in _BUILT_IN.items():
            if re.fullmatch(pattern, name[start:]):
                return name[:start], info
    return "", None


def built_in(name: str) -> MetricInfo | None:
    """The meaning of a built-in metric's name, with or without a label. None for any other name."""
    return _parse(name)[1]


def info_of(name: str) -> MetricInfo | None:
    """As `built_in`, but a user's own name that ends in a unit, such as `prepare_ms`, is known too."""
    by_unit = (info for unit, info in _BY_UNIT.items() if re.fullmatch(rf"(?i)(.+_)?({unit})", name))
    return built_in(name) or next(by_unit, None)


def direction_of(name: str) -> Direction:
    """Which way a built-in metric is better. It is "neither" for any other name."""
    info = built_in(name)
    return info.better if info else "neither"


def split_label(name: str) -> tuple[str, str]:
    """A built-in metric's label prefix and the rest of its name: `cold_qps` gives `cold_` and `qps`."""
    prefix = _parse(name)[0]
    return prefix, name.removeprefix(prefix)


def percentile_of(name: str) -> tuple[str, float] | None:
    """The label prefix and the percent of a name such as `p99_ms`, `p99_9_ms` or `cold_p50_ms`."""
    prefix, rest = split_label(name)
    match = re.fullmatch(_PERCENTILE, rest)
    percent = float(f"{match[1]}.{match[2] or 0}") if match else 0
    return (prefix, percent) if percent else None


def token_series_of(name: str) -> tuple[str, str] | None:
    """The label prefix and the series of a name such as `cold_ttft_p99_ms`, which gives `cold_` and `ttft`.

    To `split_label` the series is part of the label, since a benchmark may be labelled "ttft" too.
    """
    match = re.fullmatch("(.+_|)(ttft|tpot|itl)_", split_label(name)[0])
    return (match[1], match[2]) if match else None


def count_behind(name: str, metrics: Mapping[str, float]) -> tuple[float, str] | None:
    """How many values a percentile was taken from, and what they are, such as "calls"."""
    counts = [(split_label(name)[0], "calls")]
    if series := token_series_of(name):
        counts += [(series[0], "token_gaps" if series[1] == "itl" else "requests"), (series[0], "calls")]
    found = ((metrics[at + count], count.replace("_", " ")) for at, count in counts if at + count in metrics)
    return next(found, None)


def with_at_sign(name: str) -> str:
    """Turns `recall_at_5`, which Python allows as a keyword or an attribute, into `recall@5`."""
    return re.sub(r"(?<![^_])recall_at_(?=[0-9])", "recall@", name)
