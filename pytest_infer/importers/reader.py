"""The base class of every tool's reader, and the functions that turn a run into a result."""

from __future__ import annotations

import re
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pytest_infer.importers.log_text import OPEN_END
from pytest_infer.results.by_label import Measurements
from pytest_infer.results.measurement import Measurement, Score, ScoredOn, Scores, Timings
from pytest_infer.results.metrics import built_in
from pytest_infer.results.schema import Result

CALLS_PER_S = "calls_per_s"
"""A reader's metric that becomes `qps` once the batch size is known."""

PYTHON_LINE_STARTS = r"Traceback \(most recent|Exception ignored in"

_UNKNOWN_DATA = ScoredOn()
_QUOTED_LINES = 8
_QUOTED_CHARS = 400
_EXCEPTION = re.compile(r"(?<!\S)[\w.]{0,200}(?:Error|Exception|Interrupt)(?::.*|$)")


class Reader(ABC):
    """Collects a result for each run in one tool's log. It reads line by line, so any size fits."""

    mark: ClassVar[re.Pattern[str]]
    """Matches text that only this tool prints, which is how a log's format is recognised."""
    line_start: ClassVar[re.Pattern[str]]
    """Matches where one of the tool's lines begins, so that lost line breaks can be restored."""

    def __init__(self) -> None:
        self.results: list[Result] = []

    @abstractmethod
    def take(self, line: str) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Adds the open run, if there is one, to `results`."""


class LogExcerpt:
    """The lines to quote when a run fails: its first errors, or its last lines if it logged none."""

    def __init__(self) -> None:
        self.errors: list[str] = []
        self.raised = False
        self._lines: deque[str] = deque(maxlen=_QUOTED_LINES)
        self._ignored = self._in_traceback = False

    def add(self, line: str) -> None:
        if line := line.removesuffix(OPEN_END):
            self._lines.append(line[-_QUOTED_CHARS:])

    def add_error(self, line: str) -> None:
        line = line.removesuffix(OPEN_END)[:_QUOTED_CHARS]
        if line and len(self.errors) < _QUOTED_LINES and line not in self.errors:
            self.errors.append(line)

    def add_from_python(self, line: str) -> None:
        """Adds a line, and records a traceback's exception as an error, unless Python ignored it at exit."""
        self.add(line)
        if line.startswith("Exception ignored in"):
            self._ignored = True
        elif line.startswith("Traceback (most recent"):
            self._in_traceback, self._ignored = not self._ignored, False
            self.raised |= self._in_traceback
        if self._in_traceback and (exception := _EXCEPTION.search(line)):
            self.add_error(exception[0])
            self._in_traceback = False

    def after(self, sentence: str) -> str:
        return "\n  ".join([sentence, *(self.errors or self._lines)])

    def unfinished(self, tool: str) -> str:
        return self.after(f"{tool} did not finish: it crashed, or the log is cut off. It last said:")


def new_run(tool: str, *name: object, **facts: Any) -> Result:
    words = [str(word) for word in name if word]
    return Result(id=" ".join(words) or tool, backend=tool, **{"source": "imported", **facts})


def failed(run: Result, message: str) -> Result:
    """A copy of the run that is marked as failed and has no metrics."""
    return replace(
        run, outcome="failed", message=message, measurements=Measurements(), fallbacks={}, layers=[], notes=[]
    )


def damaged(run: Result, fault: str) -> Result:
    return failed(run, f"The log is cut off or damaged: {fault}. Save the tool's whole output again.")


def add_metrics(run: Result, metrics: Mapping[str, float], scored_on: ScoredOn = _UNKNOWN_DATA) -> None:
    """Adds a log's values, each to the measurement of its kind. Only shares from 0 to 1 count as scores."""
    for name, value in metrics.items():
        info = built_in(name)
        if info and (info.kind, info.unit) == ("score", "share"):
            run.add(
                Scores(
                    operation="ingest", scores={name: Score(value=value, better=info.better, on=scored_on)}
                )
            )
        elif info and info.measured_by in ("accuracy", "agreement"):
            run.add(Scores(operation="ingest", metrics={name: value}))
        elif info and info.measured_by is None:
            run.add(Measurement(operation="load", metrics={name: value}))
        else:
            run.add(Timings(operation="ingest", metrics={name: value}))


def percentile_name(percent: str) -> str | None:
    """A percentile's metric, such as `p99_9_ms` for "99.90". None if no metric can name it."""
    return f"p{round(float(percent), 4):g}_ms".replace(".", "_") if 1 <= float(percent) < 99.99995 else None


def scaled(value: float, factor: float) -> float:
    """The product, rounded to remove floating-point noise."""
    return float(f"{value * factor:.12g}")


def known(facts: Mapping[str, str | None]) -> dict[str, str]:
    return {key: value for key, value in facts.items() if value}


def json_number(record: Mapping[str, Any], key: str) -> float:
    """A number of at least 0. Anything else raises ValueError, to which `logs` adds the file's name."""
    value = record.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < sys.maxsize:
        raise ValueError(f"{key!r} is {'missing' if value is None else format(repr(value), '.40')}")
    return float(value)


def json_records(value: object, what: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(record, dict) for record in value):
        raise ValueError(f"its {what} are not a list of objects")
    return value
