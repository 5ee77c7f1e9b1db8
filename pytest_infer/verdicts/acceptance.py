"""Accepting a change for one case alone: the line that a commit says it with, and a failure's advice."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_infer import settings
from pytest_infer.errors import InputError
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts.renames import Named
from pytest_infer.verdicts.tolerances import require_sensible

_TRAILER = "Infer-Accept:"
_LINE = re.compile(rf"(?im)^[ \t*-]*{_TRAILER}(.*)$")
_VALUES_THEN_TEST = re.compile(r"((?:[^\s=:]+=\S+ +)+)([^=]+::.+)")
# A change is written with its sign, as a report shows it. Only that of a percentage's fall has a meaning.
_SIGN = re.compile(r"=(\+|-(?!.*%))")


@dataclass(frozen=True)
class Acceptances:
    """What the commits of a change accept. Get one from `Acceptances.in_messages`."""

    lines: Sequence[tuple[str, Mapping[str, str]]]
    """From the earliest on: a case's id or a whole test's, and its tolerances by metric."""
    problems: Sequence[str]

    @classmethod
    def in_messages(cls, messages: str) -> Acceptances:
        """A faulty line is no error, since only rewriting the history could take it back."""
        lines, problems = [], []
        for line in map(str.strip, _LINE.findall(messages)):
            try:
                if not (match := _VALUES_THEN_TEST.fullmatch(line)):
                    raise InputError(
                        f"Write it as in `{_TRAILER} qps=-20% test_net.py::test_net[cpu-fp32-b1]`."
                    )
                values = dict(_SIGN.sub("=", word).split("=", 1) for word in match[1].split())
                require_sensible(settings.checked(settings.tolerances, values, "Its tolerance"))
                lines.append((match[2], values))
            except InputError as error:
                problems.append(f"a commit's line `{_TRAILER} {line:.200}` accepts nothing. {error}")
        return cls(lines, problems)

    def of(self, test: str) -> dict[str, str]:
        ids = (test, test.partition("[")[0])
        return {name: value for named, values in self.lines if named in ids for name, value in values.items()}

    def notes_for(self, test: str) -> list[str]:
        """pytest prints ids from its own root, which may lie below the repository's."""
        ids = (test, test.partition("[")[0])
        short = [named for named, _ in self.lines if any(each.endswith(f"/{named}") for each in ids)]
        advice = f"accepts nothing. Name the test from the repository's root, as in {ids[1]}"
        return [*self.problems, *(f"a commit's `{_TRAILER}` line for {named} {advice}" for named in short)]


def by_commit(result: Result, regressions: Sequence[Check]) -> str:
    """The advice in a run against a revision. Once the change is merged, its commits accept nothing more."""
    values = {check.metric: _signed(check) for check in regressions}
    if not all(value and not re.search(r"[\s=:]", metric) for metric, value in values.items()):
        return "If that is intended, deselect this case for this one change, and merge it."
    line = " ".join([_TRAILER, *(f"{metric}={value}" for metric, value in values.items()), str(result.test)])
    return (
        "To accept the regression for this case alone, and only in this change, add a commit that says so:\n"
        f"  git commit --allow-empty -m {shlex.quote(line)}"
    )


def _signed(check: Check) -> str | None:
    text = check.passing
    if not text or text.startswith("-") or check.value is None or check.baseline is None:
        return text
    return f"+{text}" if check.value > check.baseline else text if text.endswith("%") else f"-{text}"


def by_saving(command: Sequence[str]) -> str:
    """The advice in a run against a saved baseline."""
    return f"To accept the regression for this case alone, save it again:\n  {shlex.join(command)}"


def by_limit(result: Result, markers: Sequence[str]) -> str:
    """The advice for a breach. `markers` describe those that hold the limits."""
    places = " and ".join(dict.fromkeys(text.rpartition(" on ")[2] for text in markers))
    axes: dict[str, object] = {
        "backend": result.backend,
        "precision": result.precision,
        "batch": result.batch,
    }
    axes |= {"threads": result.threads} if result.sweeps_threads else {}
    axes |= {"options": {key: value for key, value in result.options.items() if result.sweeps_option(key)}}
    axes |= {"model": result.model} if Named.of(result).family.zoo_model else {}
    own = ", ".join(f"{name}={value!r}" for name, value in axes.items() if value).replace("'", '"')
    alone = f" For this case alone, split that marker by its selectors: {own}." if own else ""
    return f"To accept the breach, change the limit in the infer_limits marker on {places}.{alone}"
