"""Holds new results against old ones, and measures nothing.

Exits 1 on a regression, and 2 if nothing could be compared.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_infer import settings
from pytest_infer.cli import files, terminal
from pytest_infer.errors import InputError
from pytest_infer.reports.rows import (
    case_names,
    first_names,
)
from pytest_infer.results import layer_changes
from pytest_infer.results.run import Run
from pytest_infer.results.schema import FAILING, UNSETTLED, Check, Result
from pytest_infer.verdicts import saved
from pytest_infer.wording import counted

_NOT_COMPARED = ("new", "unjudged")

_Pair = tuple[Result, Result | None]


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
        help="fail an inconclusive or unjudged check, or a case that NEW lacks",
    )
    files.add_log_options(parser)
    files.add_output_option(parser)


def run(arguments: argparse.Namespace) -> int:
    tolerances = {name: _tolerance(arguments, name) for name in ("stored_tolerance", "accuracy_tolerance")}
    olds, news = _read(arguments, "old"), _read(arguments, "new")
    files.require_writable(arguments.output, keep=[arguments.old, arguments.new])
    pairs = _pairs(olds, news, chosen=arguments.select_old is not None or arguments.select_new is not None)
    results = [_judged(new, old, arguments.strict, **tolerances) for new, old in pairs]
    compared = sum(map(_was_compared, results))
    # A case that crashes has no figures to compare, and has failed all the same.
    if not compared and not any(new.outcome == "failed" for new in news):
        raise InputError(_why_not(arguments, olds, pairs, results))

    files.write(arguments.output, Run(results))
    terminal.show_results(Run(results), with_layers=False)
    for name, result, (_, old) in zip(case_names(results), results, pairs, strict=True):
        if old and old.layers and result.layers and _was_compared(result):
            _show_layers(name, result, old)
    matched = {old.key for new, old in pairs if old and new.outcome != "skipped"}
    absent = list(dict.fromkeys(old.id for old in olds if _has_figures(old) and old.key not in matched))
    failed = sum(result.outcome == "failed" for result in results)
    print()
    if absent:
        terminal.say(f"not measured in {arguments.new}: {first_names(absent)}")
    print(f"{counted(compared, 'case')} compared, {failed} failed, {len(absent)} missing")
    files.announce(arguments.output)
    return 1 if failed or (arguments.strict and absent) else 0


def _tolerance(arguments: argparse.Namespace, name: str) -> float | None:
    """As the setting of the same name."""
    (setting,) = (setting for setting in settings.SETTINGS if setting.name == name)
    text = getattr(arguments, name)
    return None if text is None else settings.checked(setting.parse, text, "--" + name.replace("_", "-"))


def _read(arguments: argparse.Namespace, side: str) -> list[Result]:
    path: Path = getattr(arguments, side)
    batch, select = files.batch_of(arguments), getattr(arguments, f"select_{side}")
    run = files.read(path, arguments.format, batch)
    run = replace(run, results=[result for result in run.results if result.outcome != "rerun"])
    return list(files.selected(path, run, select, batch, f"--select-{side}").results)


def _has_figures(result: Result) -> bool:
    return bool(result.metrics) and result.outcome != "skipped"


def _pairs(olds: Sequence[Result], news: Sequence[Result], *, chosen: bool) -> list[_Pair]:
    """Each new result, with the old one of its case."""
    # A log's run is named after whatever the tool printed, so two lone runs need not be named alike.
    if len(olds) == len(news) == 1 and (chosen or olds[0].test is None or news[0].test is None):
        return [(news[0], olds[0] if _has_figures(olds[0]) else None)]
    cases: dict[object, list[Result]] = {}
    for old in filter(_has_figures, olds):
        # Without the source, so that an emulated row against a measured one is unjudged and not new.
        cases.setdefault(old.key[:-1], []).append(old)

    def likest(new: Result) -> Result | None:
        return max(
            cases.get(new.key[:-1], []),
            key=lambda old: (old.source == new.source, old.machine == new.machine, old.worker == new.worker),
            default=None,
        )

    return [(new, likest(new)) for new in news]


def _judged(
    new: Result,
    old: Result | None,
    strict: bool,
    stored_tolerance: float | None,
    accuracy_tolerance: float | None,
) -> Result:
    """The new result with its limits, and these checks in place of those against its own run's baseline."""
    checks = [check for check in new.checks if check.kind == "limit"]
    if old and _has_figures(new):
        checks += saved.checks(new, old, tolerance=stored_tolerance, accuracy_tolerance=accuracy_tolerance)
        checks += _dropped(new, old)
    elif _has_figures(new):
        checks += [Check(metric=name, kind="stored", verdict="new") for name in (*new.better, *_speeds(new))]
    failing = (*FAILING, *UNSETTLED) if strict else FAILING
    reasons = [c.message or f"{c.metric} is {c.verdict}" for c in checks if c.verdict in failing]
    if not reasons or new.outcome in ("xfailed", "skipped"):
        return replace(new, checks=checks)
    own = [new.message] if new.message and new.outcome == "failed" else []
    message = "\n".join([*own, *(reason for reason in reasons if reason not in "".join(own))])
    # The advice is worded for pytest's flags.
    message = message.replace("--infer-stored-", "--stored-").replace("--infer-accuracy-", "--accuracy-")
    return replace(new, checks=checks, outcome="failed", message=message)


def _speeds(result: Result) -> list[str]:
    speeds = [name for name in result.metrics if name.endswith("qps")]
    return speeds or [name for name in result.metrics if name.endswith("mean_ms")]


def _dropped(new: Result, old: Result) -> list[Check]:
    """A figure that only the old result has must not pass in silence."""
    scores = [name for name in old.gated_scores if name not in new.metrics]
    prefixes = {name: name.removesuffix("qps").removesuffix("mean_ms") for name in _speeds(old)}
    speeds = [name for name, each in prefixes.items() if not {"qps", "mean_ms"} & new.timings(each).keys()]
    return [
        Check(metric=name, kind="stored", verdict="unjudged", message=f"only the old result has {name}")
        for name in dict.fromkeys(scores + speeds)
    ]


def _was_compared(result: Result) -> bool:
    return any(check.kind == "stored" and check.verdict not in _NOT_COMPARED for check in result.checks)


def _show_layers(name: str, new: Result, old: Result) -> None:
    for by in ("type", "name"):
        if lines := layer_changes.describe(layer_changes.changes(new.layers, old.layers, by=by)):
            print(f"\nlayers of {name}, by {by}:")
            for line in lines:
                terminal.say(line, "  ")


def _why_not(
    arguments: argparse.Namespace, olds: Sequence[Result], pairs: Sequence[_Pair], results: Sequence[Result]
) -> str:
    opening = "Nothing was compared."
    for path, side in ((arguments.old, olds), (arguments.new, results)):
        if not any(map(_has_figures, side)):
            reason = next((f" {each.id}: {each.message}" for each in side if each.message), "")
            return f"{opening} {path} holds no figures.{reason}"
    if not any(old for _, old in pairs):
        return (
            f"{opening} No case is in both files: {arguments.old} has {_named(olds[0])}, and {arguments.new} "
            f"has {_named(results[0])}. Choose a run on each side with --select-old and --select-new."
        )
    doubts = (check.message for result in results for check in result.checks if check.verdict == "unjudged")
    reason = next(filter(None, doubts), "they share no score and no timing")
    return f"{opening} The files have cases in common, but {reason.rstrip('.')}."


def _named(result: Result) -> str:
    return result.id + (f" (target {result.target})" if result.target else "")
