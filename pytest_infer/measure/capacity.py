"""Searches for the highest rate of random arrivals that keeps a bound on a percentile of the latency.

One rate takes hundreds of queries to judge, so there is time for few. A model of the queue says which to
try. Every rate that is reported was really sent.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pytest_infer.child.queries import Queries, QuerySeries
from pytest_infer.errors import LimitBreached, Unjudged
from pytest_infer.measure import timing
from pytest_infer.measure.arrivals import typical_arrivals, waits
from pytest_infer.wording import figure

# At the highest throughput a queue grows too slowly to show, so no rate above this share of it is tried.
_HIGHEST_LOAD, _LOWEST_LOAD = 0.97, 0.01
_STEP_S, _QUERIES_A_STREAM, _NOTABLE_GAIN = 0.3, 4, 1.1
_FEWEST_ALONE = 8
_PROBE_SHARE, _MOST_QUERIES = 0.05, 5000
_FIRST_MARGIN, _STEP_DOWN, _PRECISION = 0.96, 0.8, 1.04
_BUSY_CLIENT = 0.4


class Sends(Protocol):
    """What the search needs of a loaded engine whose batches are prepared."""

    def time_queries(self, queries: Queries) -> QuerySeries: ...


@dataclass(frozen=True)
class Bound:
    """The latency that a percentile of the queries must keep, and the count by which that is judged."""

    percent: float
    ms: float
    queries_needed: int
    judge: Callable[[int, int], str]
    """From the counts of all queries and of the slow ones, "ok", "breached" or "inconclusive"."""

    def __str__(self) -> str:
        return f"p{self.percent:g} within {self.ms:g} ms"


@dataclass(frozen=True)
class Queue:
    """A model of an engine: queries wait as for one worker of its highest throughput, and then run."""

    highest_per_s: float
    alone_ms: float
    """The latency of a query that does not wait."""

    def rate_for(self, bound: Bound, count: int, slow: int | None = None) -> float:
        """The rate at which `slow` of `count` queries would break the bound. By default, all that may."""
        slow = math.floor(count * (1 - bound.percent / 100) + 1e-9) if slow is None else slow
        arrivals, low, high = typical_arrivals(count, bound.percent), _LOWEST_LOAD, _HIGHEST_LOAD
        room = (bound.ms - self.alone_ms) / 1e3 * self.highest_per_s
        for _ in range(20):
            load = (low + high) / 2
            low, high = (load, high) if (waits(arrivals, load) / load > room).sum() <= slow else (low, load)
        return low * self.highest_per_s


@dataclass(frozen=True)
class Probe:
    """What one rate gave."""

    per_s: float
    p50_ms: float
    tail_ms: float
    """The percentile that the bound is on."""
    verdict: str
    """As a limit's. "kept" is a percentile within the bound, which the count leaves open."""
    busy_share: float


@dataclass(frozen=True)
class Capacity:
    """Rates are in queries a second."""

    kept_per_s: float
    low_per_s: float
    high_per_s: float
    probes: Sequence[Probe]
    saturating_streams: int
    queue: Queue
    is_client_busy: bool


@dataclass
class Search:
    """Call `run()` once. `streams` is the most queries that may be in flight."""

    engine: Sends
    bound: Bound
    batches: int
    streams: int
    max_s: float
    progress: Callable[[str], None] = lambda text: None

    def __post_init__(self) -> None:
        self._probes: list[Probe] = []
        self._spent_s = 0.0

    def run(self) -> Capacity:
        queue, saturating = self._saturate()
        bound, highest = self.bound, _HIGHEST_LOAD * queue.highest_per_s
        affordable = round(_PROBE_SHARE * self.max_s * queue.highest_per_s)
        count = max(bound.queries_needed, min(_MOST_QUERIES, affordable))
        shown_slow = max(slow for slow in range(count) if not slow or self._is_ok(count, slow))
        safe, edge = (queue.rate_for(bound, count, slow) for slow in (shown_slow, None))
        per_s = _FIRST_MARGIN * (safe if queue.alone_ms < bound.ms else 0.1 * highest)
        while not self._rates("ok", "kept"):
            self._require_time(count, per_s)
            self._probe(per_s, count)
            per_s *= _STEP_DOWN ** len(self._probes)
        guess = _FIRST_MARGIN**0.5 * edge
        while (rate := self._next_rate(guess, highest)) and self._spent_s + count / rate <= self.max_s:
            self._probe(rate, count)
            guess = rate * _PRECISION ** (1.01 * len(self._probes) - 1)
        kept = max(self._rates("ok", "kept"))
        return Capacity(
            kept,
            max(self._rates("ok"), default=0.0),
            min([each for each in self._rates("breached") if each > kept], default=queue.highest_per_s),
            sorted(self._probes, key=lambda each: each.per_s),
            saturating,
            queue,
            any(each.per_s == kept and each.busy_share > _BUSY_CLIENT for each in self._probes),
        )

    def _is_ok(self, count: int, slow: int) -> bool:
        return slow < count * (1 - self.bound.percent / 100) and self.bound.judge(count, slow) == "ok"

    def _next_rate(self, guess: float, highest: float) -> float | None:
        """Climbs from the guess until a rate fails, and then halves the gap. None once that is small."""
        kept = max(self._rates("ok", "kept"))
        if not self._rates("ok"):
            return math.sqrt(_STEP_DOWN) * min(each.per_s for each in self._probes)
        if failed := [each for each in self._rates("breached", "beyond") if each > kept]:
            return math.sqrt(kept * min(failed)) if min(failed) > _PRECISION * kept else None
        return min(highest, max(guess, _PRECISION * kept)) if highest > _PRECISION**0.5 * kept else None

    def _rates(self, *verdicts: str) -> list[float]:
        return [each.per_s for each in self._probes if each.verdict in verdicts]

    def _require_time(self, count: int, per_s: float) -> None:
        if self._spent_s + count / per_s <= self.max_s:
            return
        if self._probes and all(each.verdict == "breached" for each in self._probes):
            last = self._probes[-1]
            raise LimitBreached(
                f"No rate that was tried keeps {self.bound}: at {figure(last.per_s)} queries a second, it is "
                f"{figure(last.tail_ms)} ms. Raise the bound, or --infer-max-duration to try lower rates."
            )
        tried = "".join(
            f" At {figure(e.per_s)} a second, it was {figure(e.tail_ms)} ms." for e in self._probes[-1:]
        )
        raise Unjudged(
            f"No capacity was found.{tried} {self.bound} takes {count} queries to judge, which is "
            f"{count / per_s:.0f} s at {figure(per_s)} a second. Raise --infer-max-duration to "
            f"{math.ceil(self._spent_s + 3 * count / per_s)}, or loosen the bound."
        )

    def _saturate(self) -> tuple[Queue, int]:
        """Doubles the streams until that has twice gained nothing. Also gives the last count of them."""
        alone = self._send(Queries(self._order(_FEWEST_ALONE), 1))
        alone_ms = float(np.median(alone["latencies_ns"])) / 1e6
        if (fastest_ms := int(alone["latencies_ns"].min()) / 1e6) > self.bound.ms:
            raise LimitBreached(
                f"No rate keeps {self.bound}: even a lone query takes at least {figure(fastest_ms)} ms."
            )
        best_per_s, streams, in_vain = 0.0, 1, 0
        while True:
            count = max(_QUERIES_A_STREAM * streams, round(_STEP_S * (best_per_s or 1e3 / alone_ms)))
            self.progress(f"looking for the highest throughput, with {streams} at once")
            series = self._send(Queries(self._order(max(count, min(self.batches, 16))), streams))
            per_s = len(series["latencies_ns"]) / series["wall_s"]
            in_vain = 0 if per_s > _NOTABLE_GAIN * best_per_s else in_vain + 1
            best_per_s = max(best_per_s, per_s)
            if in_vain == 2 or streams == self.streams:
                return Queue(best_per_s, alone_ms), streams
            streams = min(2 * streams, self.streams)

    def _probe(self, per_s: float, count: int) -> None:
        bound = self.bound
        self.progress(f"sending {figure(per_s)} queries a second")
        most_slow = next(
            slow for slow in range(count + 1) if slow == count or bound.judge(count, slow + 1) == "breached"
        )
        arrivals_s = (typical_arrivals(count, bound.percent) / per_s).tolist()
        series = self._send(Queries(self._order(count), self.streams, arrivals_s, bound.ms, most_slow))
        latencies_ns = series["latencies_ns"]
        p50_ms, tail_ms = (timing.percentile(latencies_ns, percent) / 1e6 for percent in (50, bound.percent))
        verdict = bound.judge(count, int((latencies_ns > bound.ms * 1e6).sum()))
        # A backlog at the end means that the queue grew, or that the client fell behind.
        if (
            timing.keeps_rising(latencies_ns)
            or series["wall_s"] > _PRECISION * arrivals_s[-1] + bound.ms / 1e3
        ):
            verdict = "breached" if verdict == "breached" else "beyond"
        elif verdict == "inconclusive":
            verdict = "kept" if tail_ms <= bound.ms else "beyond"
        self._probes.append(Probe(per_s, p50_ms, tail_ms, verdict, series["busy_share"]))

    def _order(self, count: int) -> list[int]:
        return [query % self.batches for query in range(count)]

    def _send(self, queries: Queries) -> QuerySeries:
        series = self.engine.time_queries(queries)
        self._spent_s += series["wall_s"]
        return series
