"""Each result as a row of a report: its name, its verdict and its place in the order."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_infer.results.run import Run
from pytest_infer.results.schema import FAILING, Result
from pytest_infer.verdicts import strength
from pytest_infer.wording import listed, printable

_LISTED_NAMES = 2


@dataclass(frozen=True)
class CaseRow:
    """A result with the short name that a report gives it. `cases_of` makes one for each result."""

    name: str
    result: Result

    @property
    def failed(self) -> bool:
        return self.result.outcome == "failed"

    @property
    def test(self) -> str:
        return self.without_batch(self.result.id.partition("[")[0])

    def without_batch(self, text: str) -> str:
        """Removes the batch size, which follows a hyphen in a test's id and a space in a log's."""
        return re.sub(rf"(^|[- ])b{self.result.batch}\b", "", text)

    def without_threads(self, text: str) -> str:
        return re.sub(rf"-t{self.result.threads}\b", "", text) if self.result.sweeps_threads else text

    @property
    def label(self) -> str:
        """The name with a source such as "(imported)", for places that show no verdict to say so."""
        return with_source(self.name, self.result)


def table_rows(run: Run) -> list[Result]:
    """The results, then the missing entries. A case that is missing because it skipped gets one row."""
    missing = {entry.key for entry in run.missing}
    return [*(row for row in run.results if row.outcome != "skipped" or row.key not in missing), *run.missing]


def cases_of(results: Sequence[Result]) -> list[CaseRow]:
    return failures_first(map(CaseRow, case_names(results), results))


def failures_first(cases: Iterable[CaseRow]) -> list[CaseRow]:
    """Missing entries come next, so that they stay in a table that is cut short."""
    return sorted(cases, key=lambda case: (not case.failed, case.result.outcome != "missing"))


def case_names(results: Sequence[Result]) -> list[str]:
    """Each test's id, without its file if the ids stay distinct."""
    short = [result.id.partition("::")[2] or result.id for result in results]
    unique = len(set(short)) == len({result.id for result in results})
    return [
        printable(name if unique else result.id)
        + (f" {result.worker}" if result.worker else "")
        + (f" #{result.attempt}" if result.attempt else "")
        for name, result in zip(short, results, strict=True)
    ]


def verdict_of(result: Result) -> str:
    """The row's verdict. It names the source of a result that was not measured, even if that passed."""
    verdict = _verdict(result)
    if result.source == "measured":
        return verdict
    # No timing of an emulated row is judged, so its source says that already.
    in_doubt = result.source != "emulated" and verdict in (
        *strength.UNSETTLED,
        strength.LOOSE,
        strength.ACCEPTED,
    )
    return result.source if result.outcome == "passed" and not in_doubt else f"{result.source}, {verdict}"


def _verdict(result: Result) -> str:
    if result.outcome == "failed":
        verdicts = {check.verdict for check in result.checks if check.fails}
        return next((verdict.upper() for verdict in (*FAILING, "unjudged") if verdict in verdicts), "FAILED")
    if result.outcome == "missing" and result.accepted:
        return "missing, accepted"
    return strength.of_case(result) if result.outcome == "passed" else result.outcome


def with_source(text: str, result: Result) -> str:
    return text if result.source == "measured" else f"{text} ({result.source})"


def shortened(text: str, length: int) -> str:
    """Cuts the start of a long text, since the names of cases and layers differ at the end."""
    return text if len(text) <= length else "..." + text[3 - length :]


def first_names(names: Sequence[str]) -> str:
    """The first few names and a count of the rest, short enough for a cell or a footnote."""
    return listed(names, _LISTED_NAMES)
