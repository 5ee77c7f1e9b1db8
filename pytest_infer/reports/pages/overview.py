"""The top of a report: the outcome, the failures and each case's verdict."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_infer.reports import changes
from pytest_infer.reports.causes import Cause, compared_with
from pytest_infer.reports.changes import Change, by_subject
from pytest_infer.reports.columns import LEGEND, shown_metrics, value_and_marks
from pytest_infer.reports.headline import tallied, unmeasured, weakly_checked
from pytest_infer.reports.pages.document import (
    Caution,
    Cell,
    Failure,
    Kind,
    Section,
    Table,
    Tile,
    Tone,
    tone_of,
)
from pytest_infer.reports.remarks import check_counts
from pytest_infer.reports.rows import (
    CaseRow,
    case_names,
    failures_first,
    first_names,
    verdict_of,
)
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import strength
from pytest_infer.wording import counted

_MAX_FAILURES = 100
_MAX_LINES = 24
_MAX_LINE_LENGTH = 600
_METRICS_ACROSS = 7
_PASSING = ("ok", "improved", strength.LOOSE, strength.UNCHANGED, strength.ACCEPTED)
_MARK_TONES: dict[str, Tone] = {"!": "bad", "?": "unsure", "*": "muted"}
_WEAKNESSES = (
    (
        strength.UNSETTLED,
        "Not settled",
        "a check could not tell, and the case passed without it. The notes say why.",
    ),
    (
        (strength.LOOSE,),
        "Loosely checked",
        "its speed was compared only with a saved value, so only a large slowdown would have failed.",
    ),
    ((strength.ACCEPTED,), "Accepted", "a commit of this change allows it to be worse than the baseline."),
)
_SOURCES = {
    "emulated": "The CPU stood in for an absent device, and nothing ran on that device.",
    "estimated": "The values are a tool's prediction, and nothing ran on a device.",
    "imported": "The values were read from another tool's output, and were not measured by this run.",
}


def tally(run: Run) -> str:
    results = [*run.results, *run.missing]
    nothing = "none in this report" if run.incomplete else "no test used the infer fixture"
    models = list(dict.fromkeys(result.model for result in results if result.model))
    backends = list(dict.fromkeys(result.backend for result in results if result.backend))
    subject = " on ".join(first_names(names) for names in (models, backends) if names)
    outcomes = tallied(Counter(result.outcome for result in results)) or nothing
    origin = f". {run.origin}" if run.origin.time else ""
    origin += f". Compared with {title}" if (title := compared_with(run)) else ""
    return (f"Results of {subject}: {outcomes}" if subject else f"Results: {outcomes}") + origin


def cautions(run: Run, results: Sequence[Result]) -> list[Caution]:
    found = [Caution("The run did not finish", run.incomplete)] if run.incomplete else []
    found += [Caution("Unjudged", text) for text in run.unjudged]
    if accepted := [entry for entry in run.missing if entry.accepted]:
        entries, names = counted(len(accepted), "entry", "entries"), case_names(accepted)
        text = f"This run did not cover {first_names(names)} ({entries} of the baseline). That was accepted."
        found.append(Caution("Missing", text))
    if run.idle_limits:
        limits = counted(len(run.unused_limits), "limit")
        found.append(Caution("Not checked", f"{limits} covered no case that ran. See the list below."))
    names, weak = case_names(results), weakly_checked(results)
    for words, title, meaning in _WEAKNESSES:
        if cases := [names[at] for at, word in weak.items() if word in words]:
            found.append(Caution(title, f"{first_names(cases)}: {meaning}"))
    for source, count in unmeasured(results).items():
        meaning = _SOURCES.get(source, "Not measured here.")
        found.append(
            Caution("Not measured", f"{count} of {counted(len(results), 'case')}: {source}. {meaning}")
        )
    return found


def tiles(results: Sequence[Result], found: Sequence[Change]) -> list[Tile]:
    """The key values of a run that passed: a count of the checks, and the changes of its main metrics."""
    verdicts = check_counts(results)
    tones = {tone_of(verdict) for verdict in verdicts}
    tone: Tone = "bad" if "bad" in tones else "unsure" if "unsure" in tones else "good"
    passed = f"{sum(verdicts[word] for word in _PASSING)} of {verdicts.total()}"
    shown = [Tile("Checks that passed", passed, tallied(verdicts), tone)] if verdicts else []
    for subject, (first, *_) in by_subject([each for each in found if _is_main(each)]).items():
        word = first.verdict.lower()
        detail, tone = f"{first.check.metric} {word}", tone_of(word, "plain")
        shown.append(Tile(f"{subject} against the baseline", first.amount, detail, tone, first.case.label))
    return shown


def _is_main(change: Change) -> bool:
    """True for a speed or a whole score, unless its change is only noise."""
    check, result = change.check, change.case.result
    speeds = [each.name(metric) for each in result.benchmarks for metric in each.speed_metrics]
    is_noise = check.unchanged or (check.kind, check.verdict) == ("stored", "inconclusive")
    return check.metric in (*speeds, *result.gated_scores) and not (is_noise or check.groups)


def failures(causes: Sequence[Cause]) -> Section:
    more = len(causes) - _MAX_FAILURES
    return Section(
        "Causes",
        failures=[
            Failure(each.verdict, _shortened(each.title), each.named_cases, _clipped(each.lines))
            for each in causes[:_MAX_FAILURES]
        ],
        note=f"Left out: {counted(more, 'more cause')}." if more > 0 else "",
    )


def _clipped(given: Sequence[str]) -> list[str]:
    """Keeps the start and the end of a long message, where a runtime's log is most useful."""
    lines = [line.rstrip("\r") for line in given if line.strip()]
    if (extra := len(lines) - _MAX_LINES) > 1:
        lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = [f"[{extra} lines left out]"]
    # A command that is cut could not be pasted.
    return [line if line.startswith("  git commit ") else _shortened(line) for line in lines]


def _shortened(line: str) -> str:
    half = _MAX_LINE_LENGTH // 2
    return f"{line[:half]} [...] {line[-half:]}" if len(line) > _MAX_LINE_LENGTH else line


def verdicts(cases: Sequence[CaseRow]) -> Section:
    """Tests with the same metrics share a table."""
    by_test: defaultdict[str, list[CaseRow]] = defaultdict(list)
    for case in cases:
        by_test[case.test].append(case)
    with_model = len({case.result.model for case in cases} - {None}) > 1
    by_metrics: defaultdict[tuple[str, ...], list[CaseRow]] = defaultdict(list)
    for group in by_test.values():
        by_metrics[tuple(shown_metrics([case.result for case in group]))] += group
    tables = [
        each
        for metrics, group in by_metrics.items()
        for each in _tables(failures_first(group), metrics, with_model)
    ]
    cells = [cell for each in tables for row in each.rows for cell in row]
    marks = {mark for cell in cells for mark in cell.mark}
    legend = [f"{mark} {meaning}" for mark, meaning in LEGEND.items() if mark in marks]
    if any(cell.change for cell in cells):
        legend.append("a signed value is the change from the baseline")
    return Section("Verdicts", tables=tables, note=f"Key: {'; '.join(legend)}." if legend else "")


def _tables(cases: Sequence[CaseRow], metrics: Sequence[str], with_model: bool) -> list[Table]:
    """Metrics that do not fit the width move to further tables, which list only the cases that have them."""
    parts = [metrics[i : i + _METRICS_ACROSS] for i in range(0, len(metrics) or 1, _METRICS_ACROSS)]
    part_of = {metric: index for index, part in enumerate(parts) for metric in part}
    several_places = len({(case.result.host, case.result.device) for case in cases if case.result.device}) > 1
    rows: list[list[list[Cell]]] = [[] for _ in parts]
    for case in cases:
        result = case.result
        own = [*result.metrics, *(check.metric for check in result.checks)]
        head = [_verdict(result), Cell(case.name), Cell(_setup(case, with_model, several_places), "muted")]
        for index in {0, *(part_of.get(metric, 0) for metric in own)}:
            rows[index].append(head + [_value_cell(result, metric) for metric in parts[index]])
    columns: list[tuple[str, Kind]] = [("verdict", "verdict"), ("case", "name"), ("setup", "text")]
    return [
        Table([*columns, *((metric, "number") for metric in part)], each)
        for part, each in zip(parts, rows, strict=True)
    ]


def _verdict(result: Result) -> Cell:
    verdict = verdict_of(result)
    if result.outcome == "failed":
        return Cell(verdict, "bad")
    if result.source != "measured":
        return Cell(verdict, "unsure")
    return Cell(verdict, tone_of(verdict, "good" if verdict in ("ok", strength.UNCHANGED) else "muted"))


def _setup(case: CaseRow, with_model: bool, with_place: bool) -> str:
    """The facts about a case that neither its name nor the report's header shows."""
    result = case.result
    model = result.model if with_model else None
    facts = [model, result.backend, result.precision, f"b{result.batch}" if result.batch else None]
    facts = [fact for fact in facts if fact and fact not in case.name]
    if with_place and result.device:
        facts.append(f"device {result.device}")
    return ", ".join(filter(None, [*facts, result.target]))


def _value_cell(result: Result, metric: str) -> Cell:
    text, mark = value_and_marks(result, metric)
    check = changes.main_check(result, metric)
    change = None
    if check and check.change and not check.unchanged and changes.is_shown(check, result):
        change = Cell(changes.amount(check, result), tone_of(strength.of_check(check, result)))
    return Cell(text, _MARK_TONES.get(mark[-1:], "plain"), mark, change)
