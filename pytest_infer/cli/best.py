"""Names the fastest case of each model that keeps some limits, from saved results. It measures nothing.

Exits 1 if, for some model, no case keeps them.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from pytest_infer import settings
from pytest_infer.cli import files, terminal
from pytest_infer.errors import InputError, suggest
from pytest_infer.reports.rows import case_names
from pytest_infer.results.metrics import with_at_sign
from pytest_infer.results.schema import Result
from pytest_infer.verdicts.limits import Limit, LimitSet
from pytest_infer.verdicts.ranking import Candidate, Ranking, rank, value_of
from pytest_infer.wording import counted, figure

_RUNNERS_UP = 3
_OPTION = "options."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=files.results_path, metavar="RESULTS", help=files.KINDS)
    parser.add_argument(
        "limits",
        nargs="*",
        metavar="LIMIT",
        help="a limit or a selector of infer_limits, such as max_p99_ms=25, min_top1=0.75 or batch=1,4",
    )


def run(arguments: argparse.Namespace) -> int:
    wanted = _parsed(arguments.limits)
    saved = files.read(arguments.results)
    results = [result for result in saved.results if result.outcome != "rerun"]
    rankings = rank([each for each in results if wanted.covers(vars(each))], results, wanted.limits)
    if not rankings:
        if not ((wanted.selectors or wanted.options) and rank(results, results, ())):
            raise InputError(f"{arguments.results} has no timed case. Call infer.benchmark() in a test.")
        values = {key: {vars(each)[key] for each in results} for key in wanted.selectors}
        values |= {_OPTION + key: {str(each.options.get(key)) for each in results} for key in wanted.options}
        known = "; ".join(f"{key}={','.join(sorted(map(str, each)))}" for key, each in values.items())
        raise InputError(f"{arguments.results} has no timed case that these selectors cover. It has {known}.")
    for limit in wanted.limits:
        _require_measured(limit, results)
    names = dict(zip(map(id, results), case_names(results), strict=True))
    for at, ranking in enumerate(rankings):
        print(end="\n" if at else "")
        _show(ranking, names)
    if any(each.doubts for ranking in rankings for each in ranking.kept):
        print("\n~ too few calls to settle this percentile; give the test that limit, and it makes enough")
    terminal.show_incomplete(saved)
    return 0 if {each.model for each in rankings} == {each.model for each in rankings if each.kept} else 1


def _parsed(words: Sequence[str]) -> LimitSet:
    given: dict[str, Any] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not (key and equals and text):
            raise InputError(f"{word!r} is no limit. Write each without spaces, as in max_p99_ms=25.")
        if key.startswith(_OPTION):
            given.setdefault("options", {})[key.removeprefix(_OPTION)] = text.split(",")
        elif key in given:
            raise InputError(f"{key} is given twice. Keep one.")
        elif key.startswith(("min_", "max_")):
            given[key] = settings.checked(settings.signed_number, text, key)
        else:
            given[key] = text.split(",")
    try:
        return LimitSet.parse(given, needs_limit=False)
    except InputError as error:
        raise InputError(str(error).replace("infer_limits", "best")) from None


def _require_measured(limit: Limit, results: Sequence[Result]) -> None:
    """Otherwise a misspelt limit would read as one that no case keeps."""
    if all(
        value_of(each, name) is None
        for each in results
        for name in (limit.metric, with_at_sign(limit.metric))
    ):
        known = {name for result in results for name in result.metrics}
        raise InputError(f"No case measured {limit.metric}. {suggest(limit.metric, known)}")


def _show(ranking: Ranking, names: dict[int, str]) -> None:
    def line(candidate: Candidate) -> str:
        marks = dict.fromkeys(candidate.doubts, "~")
        values = (f"{name} {figure(value)}{marks.get(name, '')}" for name, value in candidate.values.items())
        target = f" on {candidate.result.target}" if candidate.result.target else ""
        return f"{names[id(candidate.result)]}{target}: {', '.join(values)}"

    kept = ranking.kept
    model = ranking.model + f" ({ranking.source})" * (ranking.source != "measured")
    terminal.say(
        f"{model}: {len(kept) or 'none'} of {counted(len(ranking.candidates or ranking.untimed), 'case')} "
        "kept the limits"
    )
    for place, candidate in enumerate(kept[: 1 + _RUNNERS_UP]):
        terminal.say(line(candidate), "  runner-up  " if place else "  best       ")
    for candidate in ranking.candidates:
        if kept and candidate is kept[0]:
            break
        terminal.say(f"{line(candidate)}\n{'; '.join(candidate.exclusions)}", "  excluded   ")
    for result in ranking.untimed:
        terminal.say(f"{names[id(result)]}\nits test failed, and has no timing", "  excluded   ")
