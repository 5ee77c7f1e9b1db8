"""Times generations, and sums them up by the definitions of vLLM."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pytest_infer.child.generation import TokenSeries
from pytest_infer.measure.timing import Latencies, percentile, quantiles_ms

# Streams that start together queue less than they will later, so each makes this many requests at least.
_MIN_REQUESTS_A_STREAM = 4
_MIN_REQUESTS = 5


class Generates(Protocol):
    """What timing needs of a loaded engine whose prompts are prepared."""

    def time_tokens(self, prompts: Sequence[int], streams: int, *, net: bool = False) -> TokenSeries: ...


def by_request(series: TokenSeries, max_tokens: int) -> dict[str, Latencies]:
    """Each request's `ttft` and `tpot` in ns. A request for one token has no `tpot`."""
    first_ns = series["first_ns"]
    later = {"tpot": (series["latencies_ns"] - first_ns) // (max_tokens - 1)} if max_tokens > 1 else {}
    return {"ttft": first_ns, **later}


class TokenTiming:
    """The requests of one load. It can be extended."""

    def __init__(
        self, engine: Generates, prompts: int, max_tokens: int, streams: int, *, net: bool = False
    ) -> None:
        self.is_net = net
        """True if waits for other processes are left out."""
        self._engine, self._max_tokens, self._streams = engine, max_tokens, streams
        self._prompts = prompts
        self._upcoming = itertools.cycle(range(prompts))
        self._series_ns: dict[str, Latencies] = {}
        self.texts: dict[int, str] = {}
        self.notes: list[str] = []
        self.requests, self.seconds, self._busy_s = 0, 0.0, 0.0
        self._requests_in_bursts = 0

    def extend(self, requests: int) -> None:
        """Makes at least this many: as many on each stream, and about as many of each prompt."""
        least = max(
            self._streams * _MIN_REQUESTS_A_STREAM * (self._streams > 1), _MIN_REQUESTS - self.requests
        )
        count = _rounded_up(_rounded_up(max(requests, least, 1), self._prompts), self._streams)
        series = self._engine.time_tokens(
            list(itertools.islice(self._upcoming, count)), self._streams, net=self.is_net
        )
        gaps = {"itl": series["gaps_ns"]} if len(series["gaps_ns"]) else {}
        for name, values_ns in (by_request(series, self._max_tokens) | gaps).items():
            self._series_ns[name] = np.concatenate([self._series_ns.get(name, values_ns[:0]), values_ns])
        self.texts = dict(series["texts"]) | self.texts
        self.notes = series["notes"]
        self.requests += count
        self._requests_in_bursts += count * series["in_bursts"]
        self.seconds += series["wall_s"]
        self._busy_s += int(series["latencies_ns"].sum()) / 1e9 if self.is_net else series["wall_s"]

    @property
    def in_bursts(self) -> bool:
        """True if the time between tokens is that of a buffer that empties, and not the model's."""
        return 2 * self._requests_in_bursts > self.requests

    @property
    def series_ns(self) -> dict[str, Latencies]:
        """`ttft` and `tpot` for each request, and `itl` for each gap. Bursts give only `ttft`."""
        return {"ttft": self._series_ns["ttft"]} if self.in_bursts else self._series_ns

    def percentile_ms(self, series: str, percent: float) -> float:
        return percentile(self.series_ns[series], percent) / 1e6

    def quantiles_ms(self) -> dict[str, list[float]]:
        return {name: quantiles_ms(values_ns) for name, values_ns in self.series_ns.items() if name != "itl"}

    def metrics(self) -> dict[str, float]:
        of_requests = [name for name in self.series_ns if name != "itl"]
        metrics = {f"{name}_ms": self.percentile_ms(name, 50) for name in of_requests}
        metrics["tokens_per_s"] = self.requests * self._max_tokens / self._busy_s
        metrics |= {
            f"{name}_p99_ms": self.percentile_ms(name, 99) for name in self.series_ns if name != "tpot"
        }
        metrics |= {f"{name}_min_ms": int(self.series_ns[name].min()) / 1e6 for name in of_requests}
        return metrics | {"requests": self.requests, "token_gaps": len(self.series_ns.get("itl", ()))}


def _rounded_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step
