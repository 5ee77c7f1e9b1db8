"""Makes rows from test reports: one for each case, worker of `--dist each`, and attempt."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping

import pytest

from pytest_infer.hooks.ending import CRASH_PHASE
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import evidence
from pytest_infer.verdicts.evidence import UnsupportedCase


class Rows:
    """The results that have reached the controller so far.

    `on_row` gets each row as it is added or replaced, and whether each of its test's limits covered it.
    """

    def __init__(
        self, on_row: Callable[[Result, Mapping[str, bool]], None] | None, *, each_worker: bool
    ) -> None:
        self._on_row = on_row
        self._each_worker = each_worker
        self._attempts: Counter[tuple[str, str | None]] = Counter()
        self._rows: dict[tuple[str, str | None, int], Result] = {}
        self._running: dict[str, Result] = {}
        self._limits: dict[str, bool] = {}
        self._unsupported: dict[str, UnsupportedCase] = {}

    def add(self, report: pytest.TestReport, payload: str | None) -> None:
        worker = getattr(getattr(getattr(report, "node", None), "gateway", None), "id", "")
        limits: dict[str, bool] = {}
        if payload is not None:
            sent = json.loads(payload)
            result = self._running[worker] = Result.from_json(sent["result"])
            result.worker = worker if self._each_worker else None
            self._attempts[result.id, result.worker] += report.when == "setup"
            if report.when == "setup" and report.passed:
                return
            limits = sent["limits"]
            if sent["unsupported"]:
                self._unsupported[result.id] = UnsupportedCase(**sent["unsupported"])
            for text, covered in limits.items():
                self._limits[text] = self._limits.get(text, False) or covered
        elif report.when == CRASH_PHASE and worker in self._running:
            result = self._running[worker]
            result.outcome, result.message = "failed", str(report.longrepr)
        else:
            result = None
        if result:
            attempt = max(1, self._attempts[result.id, result.worker])
            result.attempt = attempt if attempt > 1 else None
            result.outcome = "rerun" if str(report.outcome) == "rerun" else result.outcome
            self._rows[result.id, result.worker, attempt] = result
            if self._on_row:
                self._on_row(result, limits)
        if report.when in ("teardown", CRASH_PHASE):
            self._running.pop(worker, None)

    def results(self) -> list[Result]:
        return sorted(
            self._rows.values(),
            key=lambda row: (_natural(row.id), _natural(row.worker or ""), row.attempt or 1),
        )

    def never_measured(self) -> list[str]:
        return evidence.never_measured(self.results(), self._unsupported, self.limits(used=True))

    def limits(self, *, used: bool) -> list[str]:
        return sorted(text for text, covered in self._limits.items() if covered == used)


def _natural(text: str) -> list[str]:
    """A sort key that puts b8 before b16."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"([0-9]+)", text)]
