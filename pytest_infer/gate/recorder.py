"""One test's result as it fills, and the verdict on it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from pytest_infer.errors import BreachedAndRegressed, InputError, LimitBreached, Regressed, suggest
from pytest_infer.gate.regression import Regression
from pytest_infer.results.schema import FAILING, UNSETTLED, Check, Result
from pytest_infer.verdicts import limits
from pytest_infer.verdicts.limits import Limit, LimitSet

_DIRECTIONS = ("higher", "lower", "neither")


def prefix_of(label: str | None) -> str:
    if label is not None and not (isinstance(label, str) and label.isidentifier()):
        raise InputError(
            f"label= cannot be {label!r}: it starts metrics' names, so use letters, digits and _."
        )
    return f"{label}_" if label else ""


class Ledger:
    def __init__(
        self, result: Result, marked: Mapping[str, LimitSet], regression: Regression | None, *, strict: bool
    ) -> None:
        self.regression = regression
        self.result = result
        self.ingested = False
        self._marked = marked
        self._strict = strict
        self._judged: dict[Limit, Check] = {}

    @property
    def covering(self) -> list[str]:
        """The descriptions of the limit markers that apply. A log can change what the case is."""
        return [text for text, each in self._marked.items() if each.covers(vars(self.result))]

    @property
    def limits(self) -> tuple[Limit, ...]:
        return tuple(dict.fromkeys(limit for text in self.covering for limit in self._marked[text].limits))

    def fails(self, metrics: Iterable[str]) -> bool:
        """True if one of these scores will fail the test."""
        values = {name: self.result.metrics[name] for name in metrics}
        checks = [limits.judge(each, values[each.metric]) for each in self.limits if each.metric in values]
        return any(each.verdict in FAILING and each.metric in values for each in checks + self.result.checks)

    def require_new(self, names: Iterable[str]) -> None:
        if repeated := [name for name in names if name in self.result.metrics]:
            raise InputError(
                f"This test has measured {repeated[0]} already. Pass label= to measure it again under "
                "another name, or give record() another name."
            )

    def enter(
        self, values: Mapping[str, Any], prefix: str = "", better: Mapping[str, str] = {}
    ) -> dict[str, float]:
        """Adds metrics, and returns them as plain numbers. `better` is for those that are scores."""
        plain = {name: _number(name, value) for name, value in values.items()}
        self.require_new(prefix + name for name in plain)
        for direction in better.values():
            if direction not in _DIRECTIONS:
                raise InputError(f"better= cannot be {direction!r}. {suggest(str(direction), _DIRECTIONS)}")
        self.result.metrics.update({prefix + name: value for name, value in plain.items()})
        self.result.better.update({prefix + name: better[name] for name in plain if name in better})
        return plain

    def settle(self, checks: Mapping[Limit, Check]) -> None:
        """Takes the verdicts on limits that needed more than a look at the value."""
        self._judged.update(checks)

    def close(self, *, completed: bool) -> None:
        """A test that ended early has its own failure, so what it never measured is not held against it."""
        metrics = self.result.metrics
        checks = []
        for limit in self.limits:
            if limit.metric in metrics and self.result.is_hosts_own(limit.metric):
                checks.append(limit.check("unjudged", None, "limits on timings need the real device"))
            elif limit in self._judged:
                checks.append(self._judged[limit])
            elif limit.metric in metrics:
                checks.append(limits.judge_reported(limit, metrics))
            elif completed and limit.metric == "coverage" and self.result.source == "emulated":
                checks.append(limit.check("unjudged", None, "limits on coverage need the real device"))
            elif completed:
                checks.append(limits.unmeasured(limit, metrics))
        self.result.checks[:0] = checks
        if self.regression and completed:
            self.regression.finish()

    def raise_failures(self) -> None:
        failing = FAILING + UNSETTLED if self._strict else FAILING
        failed = [check for check in self.result.checks if check.verdict in failing]
        if not failed:
            return
        lines = [
            f"{check.message}" + ("" if check.verdict in FAILING else " (--infer-strict fails this)")
            for check in failed
        ]
        are_limits = {check.kind == "limit" for check in failed}
        failure = (
            BreachedAndRegressed
            if len(are_limits) > 1
            else LimitBreached
            if True in are_limits
            else Regressed
        )
        raise failure("\n".join([*lines, *(f"Note: {note}" for note in self.result.notes)]))


def _number(name: object, value: Any) -> float:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise InputError(f"A metric cannot be named {name!r}: use printable text.")
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(
            f"Metric {name} is {value!r:.60}, and must be one finite number. Check what computes it."
        )
    return int(value) if isinstance(value, numbers.Integral) else float(value)
