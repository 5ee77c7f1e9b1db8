"""Groups a run's failures by their cause, so that a report tells each cause once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_infer.reports import changes
from pytest_infer.reports.rows import CaseRow, case_names, cases_of, verdict_of
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import acceptance
from pytest_infer.wording import counted, listed

_LISTED_CASES, _LISTED_PLACES = 8, 3
_COMMANDS = ("  pytest ", "  env ", "  git ")


@dataclass(frozen=True)
class Cause:
    """One thing that failed a run, and the cases that share it."""

    verdict: str
    title: str
    """What got worse, by how much, and where."""
    cases: Sequence[str]
    lines: Sequence[str]
    """The details of each metric, from its worst case, and then how to accept the cause for all of them."""
    is_error: bool = False
    """True if no check failed, so that the lines are the rest of an error's message."""

    @property
    def named_cases(self) -> str:
        return f"{counted(len(self.cases), 'case')}: {listed(self.cases, _LISTED_CASES)}"


@dataclass(frozen=True)
class _Part:
    """The checks of one case that fail for one cause."""

    case: CaseRow
    checks: Sequence[Check]

    @property
    def places(self) -> list[str]:
        groups = (group for check in self.checks for group in check.groups or ())
        fallen = [group["title"] for group in groups if group["verdict"] == "regressed"]
        # Where the whole score fell in many classes, those are details.
        is_local = len(fallen) < _LISTED_PLACES or all(check.groups for check in self.checks)
        return [place for check in self.checks for place in check.where or ()] or (fallen if is_local else [])


def causes_of(run: Run) -> list[Cause]:
    """Regressions come first, then breaches, what could not be judged, errors, and what is missing."""
    by_subject: defaultdict[tuple[int, str, str, str], list[_Part]] = defaultdict(list)
    errors: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for case in (case for case in cases_of(run.results) if case.failed):
        result = case.result
        subjects: defaultdict[tuple[int, str, str], list[Check]] = defaultdict(list)
        for check in (check for check in result.checks if check.fails):
            subjects[_subject(check, result)].append(check)
        model = result.model or case.test.partition("::")[2] or case.name
        for (rank, what, detail), checks in subjects.items():
            by_subject[rank, model, what, detail].append(_Part(case, checks))
        if not is_told_by_its_checks(result):
            errors["FAILED" if subjects else verdict_of(result), result.failure_text].append(case.name)
    found = [
        _cause(f"{model} {what}", parts)
        for (_, model, what, _), every in sorted(by_subject.items(), key=lambda item: item[0][0])
        for parts in _by_place(every)
    ]
    for (verdict, text), names in errors.items():
        title, *lines = text.strip().split("\n")
        found.append(Cause(verdict, title.rstrip(), names, lines, is_error=True))
    return [*found, *_missing(run)]


def is_told_by_its_checks(result: Result) -> bool:
    """True if a case failed for its checks, and not for an error or an assertion of its own."""
    messages = [check.message or "" for check in result.checks if check.fails]
    return bool(messages) and all(each in result.failure_text for each in messages)


def in_brief(result: Result) -> list[str]:
    """The first line of each failing check."""
    firsts = (str(check.message).partition("\n")[0] for check in result.checks if check.fails)
    # A last sentence that ends in a colon belongs to the lines after it.
    return list(dict.fromkeys(re.sub(r"(?<=\.) [A-Z][^.]*:$", "", line) for line in firsts))


def compared_with(run: Run) -> str:
    """The baselines of the run's cases, in words."""
    titles = dict.fromkeys(result.compared_with for result in run.results if result.compared_with)
    return listed(list(titles), _LISTED_PLACES)


def _subject(check: Check, result: Result) -> tuple[int, str, str]:
    """A failing check's rank, what it says of the model, and whatever else sets its cause apart."""
    if check.verdict == "unjudged":
        # The same reason may name each case's own batch size or precision.
        reasons = sorted(
            {str(each.message) for each in result.checks if each.fails and each.verdict == "unjudged"}
        )
        return 2, "cannot be judged", re.sub(r"\[.*?\]|\d+", "", str(reasons)[1:-1])
    if check.kind == "limit":
        return 1, f"breaches a limit on {check.metric}", ""
    if check.metric in result.scores:
        return 0, "scores worse", ""
    if check.metric == acceptance.CASE:
        return 0, "got worse", str(check.message)
    is_speed = result.kind_of(check.metric) == "timing" and not check.metric.endswith("energy_mj")
    return 0, "is slower" if is_speed else f"is worse in {check.metric}", ""


def _by_place(parts: Sequence[_Part]) -> list[list[_Part]]:
    """Splits cases that name different places. One that names none joins the first."""
    groups: list[list[_Part]] = []
    for part in sorted(parts, key=lambda part: (not part.places, -abs(part.checks[0].change or 0))):
        shared = (each for each in groups if not part.places or set(part.places) & set(each[0].places))
        if (group := next(shared, None)) is None:
            groups.append(group := [])
        group.append(part)
    return groups


def _cause(title: str, parts: Sequence[_Part]) -> Cause:
    first = parts[0]
    result, check = first.case.result, first.checks[0]
    if first.places:
        title += f" in {listed(first.places, _LISTED_PLACES)}"
    amounts = [
        changes.amount(each, part.case.result)
        for part in sorted(parts, key=lambda part: abs(part.checks[0].change or 0))
        for each in part.checks[:1]
        if each.metric == check.metric and each.change is not None
    ]
    if amounts:
        title += f": {check.metric} {' to '.join(dict.fromkeys([amounts[0], amounts[-1]]))}"
    lines: list[str] = []
    told: set[str] = set()
    for part in parts:
        if untold := [each for each in part.checks if each.metric not in told]:
            told |= {each.metric for each in untold}
            details = (line for each in untold for line in (each.message or "").split("\n") if line)
            lines += [f"In {part.case.name}:"] if len(parts) > 1 else []
            lines += dict.fromkeys([*details, *_notes(part)])
    verdict = check.verdict.upper()
    return Cause(
        verdict if result.source == "measured" else f"{result.source}, {verdict}",
        title,
        [part.case.name for part in parts],
        [*lines, *_advice(parts)],
    )


def _beside_the_checks(result: Result) -> list[str]:
    """The lines of a case's message that no check wrote, which are notes and advice."""
    if not is_told_by_its_checks(result):
        return []
    own = {line for check in result.checks for line in (check.message or "").split("\n")}
    return [line for line in result.failure_text.split("\n") if line not in own]


def _notes(part: _Part) -> list[str]:
    """A case's notes go with its first cause."""
    result = part.case.result
    failing = [check for check in result.checks if check.fails]
    if min(failing, key=lambda check: _subject(check, result)[0]) is not part.checks[0]:
        return []
    lines = _beside_the_checks(result)
    return lines[: next((at for at, line in enumerate(lines) if line.startswith(acceptance.ADVICE)), None)]


def _advice(parts: Sequence[_Part]) -> Iterator[str]:
    lines = [line for part in parts for line in _beside_the_checks(part.case.result)]
    if parts[0].checks[0].kind == "limit":
        breaches = [line for line in lines if line.startswith(acceptance.BREACH_ADVICE)]
        # The selectors that follow are for one case alone.
        yield from dict.fromkeys(
            each.partition(" For this case")[0] if len(parts) > 1 else each for each in breaches
        )
        return
    results = [(part.case.result, part.checks) for part in parts]
    accepting = [acceptance.line_for(result, checks) for result, checks in results if result.to_accept]
    if commit_lines := list(dict.fromkeys(filter(None, accepting))):
        yield from acceptance.by_commit(commit_lines, parts[0].checks).split("\n")
    elsewise = (part for part in parts if not part.case.result.to_accept)
    lines = [line for part in elsewise for line in _beside_the_checks(part.case.result)]
    if len(parts) > 1:
        lines = [
            line.replace("this case alone", "these cases").replace("save it", "save each") for line in lines
        ]
    starts = (*acceptance.ADVICE, *_COMMANDS)
    yield from dict.fromkeys(
        each for each in lines if each.startswith(starts) and not each.startswith(acceptance.BREACH_ADVICE)
    )


def _missing(run: Run) -> Iterator[Cause]:
    """The baseline's entries that the run lacks, by the reason for that."""
    by_reason: defaultdict[str, list[tuple[str, Result]]] = defaultdict(list)
    for name, entry in zip(case_names(run.lost), run.lost, strict=True):
        by_reason[entry.message or ""].append((name, entry))
    for reason, named in by_reason.items():
        names, entries = zip(*named, strict=True)
        # An entry that no commit can accept has a note that names a flag.
        lines = list(dict.fromkeys(note for entry in entries if not entry.to_accept for note in entry.notes))
        if commit_lines := list(dict.fromkeys(entry.to_accept for entry in entries if entry.to_accept)):
            lines += ["To accept that, add a commit that says so:", f"  {acceptance.command(commit_lines)}"]
        yield Cause("MISSING", reason, names, lines)
