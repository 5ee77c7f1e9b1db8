"""Compares new results with old ones, and measures nothing.

Exits 1 on a regression, on what it cannot judge, or if NEW is an incomplete run, and 2 if nothing could be
compared.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_infer import settings
from pytest_infer.cli import files, terminal
from pytest_infer.errors import InputError
from pytest_infer.reports.rows import case_names
from pytest_infer.results import layer_changes
from pytest_infer.results.measurement import Timings
from pytest_infer.results.run import Run, as_missing
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import acceptance, evidence, resources, stored, whole_case
from pytest_infer.verdicts.match import Entries, Match, match_of
from pytest_infer.verdicts.tolerances import Tolerances
from pytest_infer.wording import counted

_UNJUDGED = (
    "Measure both files on one machine and on the same data. For a metric that is gone on purpose, give "
    "--drop-missing."
)
_NOT_COMPARED = ("new", "unjudged")


def configure(parser: argparse.ArgumentParser) -> None:
    for side in ("old", "new"):
        parser.add_argument(side, type=files.results_path, metavar=side.upper(), help=files.KINDS)
        parser.add_argument(
            f"--select-{side}",
            metavar="RUN",
            help=f"one run of {side.upper()}, by number or part of its name",
        )
    parser.add_argument(
        "--stored-tolerance",
        metavar="PERCENT",
        help="slowdown allowed (default: 50%%, or from the spread that a baseline has on record)",
    )
    parser.add_argument(
        "--accuracy-tolerance",
        metavar="DROP",
        help="absolute drop allowed in a score (default: 0.001, and at least one sample)",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="fail an inconclusive check",
    )
    parser.add_argument(
        "--drop-missing", action="store_true", help="pass although NEW lacks some cases or metrics of OLD"
    )
    files.add_log_options(parser)
    files.add_output_option(parser)


def run(arguments: argparse.Namespace) -> int:
    tolerances = Tolerances(
        stored=_tolerance(arguments, "stored_tolerance"),
        accuracy=_tolerance(arguments, "accuracy_tolerance"),
    )
    old_run, new_run = _read(arguments, "old"), _read(arguments, "new")
    olds, news = old_run.results, new_run.results
    files.require_writable(arguments.output, keep=[arguments.old, arguments.new])
    chosen = arguments.select_old is not None or arguments.select_new is not None
    matches, missing = _matches(olds, news, chosen=chosen)
    results = [
        _judged(new, match, tolerances, strict=arguments.strict, drops_missing=arguments.drop_missing)
        for new, match in zip(news, matches, strict=True)
    ]
    commit = old_run.origin.commit
    title = f"{arguments.old.name} ({commit:.10})" if commit else arguments.old.name
    results = [replace(each, compared_with=title, baseline_commit=commit) for each in results]
    compared = sum(map(_was_compared, results))
    # A case that crashes has no metrics to compare, and has failed all the same.
    if not compared and not new_run.incomplete and not any(new.outcome == "failed" for new in news):
        raise InputError(_why_not(arguments, olds, matches, results))

    absent = {old.key: _as_missing(old, arguments) for old in missing}
    judged = replace(new_run, results=results, missing=list(absent.values()))
    files.write(arguments.output, judged)
    terminal.show_results(judged, with_layers=False)
    for name, result, match in zip(case_names(results), results, matches, strict=True):
        if (old := match.entry) and old.layers and result.layers and _was_compared(result):
            _show_layers(name, result, old)
    failed = sum(result.outcome == "failed" for result in results)
    print()
    if old_run.incomplete:
        terminal.say(f"{arguments.old} is from an incomplete run, so it may lack cases.")
    ending = ", and the new run is incomplete" if new_run.incomplete else ""
    print(f"{counted(compared, 'case')} compared, {failed} failed, {len(absent)} missing{ending}")
    files.announce(arguments.output)
    return 1 if failed or new_run.incomplete or judged.lacks_evidence else 0


def _as_missing(old: Result, arguments: argparse.Namespace) -> Result:
    entry = as_missing(old, f"not measured in {arguments.new}")
    if arguments.drop_missing:
        return replace(entry, accepted={acceptance.CASE: acceptance.MISSING})
    return replace(entry, notes=["To accept that they are gone, give --drop-missing."])


def _tolerance(arguments: argparse.Namespace, name: str) -> float | None:
    """Parses a flag as the setting of the same name does."""
    (setting,) = (setting for setting in settings.SETTINGS if setting.name == name)
    text = getattr(arguments, name)
    return None if text is None else settings.checked(setting.parse, text, "--" + name.replace("_", "-"))


def _read(arguments: argparse.Namespace, side: str) -> Run:
    path: Path = getattr(arguments, side)
    batch, select = files.batch_of(arguments), getattr(arguments, f"select_{side}")
    run = files.read(path, arguments.format, batch)
    run = replace(run, results=[result for result in run.results if result.outcome != "rerun"])
    return files.selected(path, run, select, batch, f"--select-{side}")


def _has_metrics(result: Result) -> bool:
    return bool(result.metrics) and result.outcome != "skipped"


def _matches(
    olds: Sequence[Result], news: Sequence[Result], *, chosen: bool
) -> tuple[list[Match], list[Result]]:
    """The match of each new result, and the old results that no new one measured."""
    measured = [old for old in olds if _has_metrics(old)]
    # A log's run is named after whatever the tool printed, so two lone runs need not be named alike.
    if measured and len(olds) == len(news) == 1 and (chosen or olds[0].test is None or news[0].test is None):
        return [match_of(news[0], olds[0])], measured if news[0].outcome == "skipped" else []
    entries = Entries(measured)
    return list(map(entries.match, news)), entries.without_result(
        new for new in news if new.outcome != "skipped"
    )


def _checks(new: Result, match: Match, tolerances: Tolerances, *, drops_missing: bool) -> list[Check]:
    """The gate's own checks, as far as they can be made without measuring again."""
    if (old := match.entry) is None:
        speeds = [each.name(str(each.speed_metric)) for each in new.benchmarks]
        return [match.without_entry(name) for name in new.gated_scores + speeds]
    tolerances = tolerances.accepting(acceptance.tolerances_in(new.accepted))
    from pytest_infer.verdicts.scores import between_files

    checks = between_files.checks(new, old, tolerances)
    checks += [check for each in new.benchmarks for check in stored.checks(each, new, old, tolerances)]
    if new.source == "measured":
        checks += [check for each in new.benchmarks for check in _resource_checks(each, new, old, tolerances)]
    is_timed = any(
        check.kind == "stored" and check.metric in _speeds(new) and check.verdict not in _NOT_COMPARED
        for check in checks
    )
    checks += whole_case.unseen_runtime(replace(new, checks=checks), old, timings_judged=is_timed)
    return checks + whole_case.completed(new, old, tolerances, drops_missing=drops_missing)


def _speeds(result: Result) -> set[str]:
    return {each.name(metric) for each in result.benchmarks for metric in each.metrics}


def _resource_checks(measured: Timings, new: Result, old: Result, tolerances: Tolerances) -> list[Check]:
    saved = old.timings.get(measured.label)
    same_samples = saved and saved.timed_data == measured.timed_data != "given"
    if saved is None or not (saved.timed_on == measured.timed_on or (same_samples and measured.shapes)):
        return []
    return resources.checks([measured], new, old, tolerances)


def _judged(
    new: Result, match: Match, tolerances: Tolerances, *, strict: bool, drops_missing: bool
) -> Result:
    """The new result with its limits, and these checks in place of those against its own run's baseline."""
    checks = [check for check in new.checks if check.kind == "limit"]
    checks += _checks(new, match, tolerances, drops_missing=drops_missing) if _has_metrics(new) else []
    new = replace(new, to_accept=None)
    checks = evidence.weighed(replace(new, checks=checks))
    failed = evidence.failing(checks, strict=strict)
    reasons = list(dict.fromkeys(check.message or f"{check.metric} is {check.verdict}" for check in failed))
    if any(check.verdict == "unjudged" and check.kind != "limit" for check in failed):
        reasons.append(_UNJUDGED)
    if not reasons or new.outcome in ("xfailed", "skipped"):
        return replace(new, checks=checks)
    own = [new.message] if new.message and new.outcome == "failed" else []
    message = "\n".join([*own, *(reason for reason in reasons if reason not in "".join(own))])
    return replace(new, checks=checks, outcome="failed", message=message)


def _was_compared(result: Result) -> bool:
    return any(check.kind == "stored" and check.verdict not in _NOT_COMPARED for check in result.checks)


def _show_layers(name: str, new: Result, old: Result) -> None:
    for by in ("type", "name"):
        if lines := layer_changes.describe(layer_changes.changes(new.layers, old.layers, by=by)):
            print(f"\nlayers of {name}, by {by}:")
            for line in lines:
                terminal.say(line, "  ")


def _why_not(
    arguments: argparse.Namespace, olds: Sequence[Result], matches: Sequence[Match], results: Sequence[Result]
) -> str:
    opening = "Nothing was compared."
    for path, side in ((arguments.old, olds), (arguments.new, results)):
        if not any(map(_has_metrics, side)):
            reason = next((f" {each.id}: {each.message}" for each in side if each.message), "")
            return f"{opening} {path} holds no metrics.{reason}"
    if all(match == Match() for match in matches):
        return (
            f"{opening} No case is in both files: {arguments.old} has {_named(olds[0])}, and {arguments.new} "
            f"has {_named(results[0])}. Choose a run on each side with --select-old and --select-new."
        )
    doubts = (check.message for result in results for check in result.checks if check.verdict == "unjudged")
    reason = next(filter(None, doubts), "they share no score and no timing")
    return f"{opening} The files have cases in common, but {reason.rstrip('.')}."


def _named(result: Result) -> str:
    return result.id + (f" (target {result.target})" if result.target else "")
