"""The load that a benchmark puts on a model, beyond one call after another."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from pytest_infer import settings
from pytest_infer.errors import InputError, suggest
from pytest_infer.results.timed_on import describe_load

_SCENARIOS = ("single-stream", "multi-stream", "server", "offline")
_MULTI_STREAM_SAMPLES = 8
_MAX_STREAMS = 256
CONNECTIONS = 64
"""How many random arrivals a server may have in flight, so that they queue there and not in its client."""


@dataclass(frozen=True)
class Traffic:
    """How many streams call at once, and which of MLPerf's scenarios, if any, sends their queries."""

    streams: int = 1
    scenario: str | None = None
    queries_per_s: float | None = None

    @classmethod
    def parse(cls, concurrency: object, scenario: object, queries_per_s: object) -> Traffic | None:
        """Checks the arguments of `benchmark()`. Returns None for plain calls."""
        streams = checked_streams(concurrency, "benchmark")
        name = None if scenario is None else _scenario(str(scenario))
        if (name == "server") != (queries_per_s is not None):
            raise InputError(
                'scenario="server" and queries_per_s= go together, as in '
                'benchmark(scenario="server", queries_per_s=200).'
            )
        if queries_per_s is None:
            return cls(streams, name) if name or streams > 1 else None
        if not isinstance(queries_per_s, numbers.Real) or not 0 < float(queries_per_s) < math.inf:
            raise InputError(f"benchmark(queries_per_s=) cannot be {queries_per_s!r}: give a number above 0.")
        return cls(streams, name, float(queries_per_s))

    def calls_per_query(self, batch: int) -> int:
        return math.ceil(_MULTI_STREAM_SAMPLES / batch) if self.scenario == "multi-stream" else 1

    def __str__(self) -> str:
        return describe_load(self.streams, self.scenario, self.queries_per_s)


def checked_streams(concurrency: object, method: str) -> int:
    streams: int = settings.checked(settings.count, concurrency, f"{method}(concurrency=)")
    if streams > _MAX_STREAMS:
        raise InputError(f"{method}(concurrency=) cannot be {streams}: give at most {_MAX_STREAMS}.")
    return streams


def _scenario(word: str) -> str:
    spellings = {name.replace("-", ""): name for name in _SCENARIOS}
    if name := spellings.get("".join(filter(str.isalpha, word.lower()))):
        return name
    raise InputError(f"There is no scenario {word!r}. {suggest(word, _SCENARIOS)}")
