"""Picks one run of a log."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.results.schema import Result
from pytest_infer.wording import figure, listed

Select = int | str | Sequence[str] | None

_LISTED_RUNS = 40
_SHOWN_METRICS = ("mean_ms", "top1", "cosine")


@dataclass(frozen=True)
class ArgumentNames:
    """How the caller's user spells these arguments, so that messages can name them: `batch` or `--batch`."""

    select: str = "select"
    batch: str = "batch"


KEYWORDS = ArgumentNames()


def checked_batch(batch: object) -> int | None:
    if batch is None:
        return None
    if isinstance(batch, bool) or not isinstance(batch, numbers.Integral) or not 0 < int(batch) < 10**12:
        raise InputError(f"batch= cannot be {batch!r:.60}: give one whole number, from 1.")
    return int(batch)


def at_batch(
    path: Path, runs: list[Result], among: list[Result], batch: int | None, names: ArgumentNames
) -> list[Result]:
    """Those of `among` that ran at this batch size, or do not say."""
    found = [run for run in among if batch is None or run.batch in (batch, None)]
    if not found:
        stated = ", ".join(map(str, sorted({run.batch or 0 for run in among})))
        raise InputError(
            f"{names.batch}={batch} contradicts {path}, which states batch size {stated}. "
            f"Change {names.batch}=, or leave it out. The runs:{_listed(runs)}"
        )
    return found


def pick(
    path: Path, runs: list[Result], select: Select, batch: int | None, names: ArgumentNames = KEYWORDS
) -> Result:
    found = runs if select is None else _selected(runs, select)
    if not found:
        raise InputError(
            f"{names.select}={select!r} matches no run of {path}. Give a run's number or name:{_listed(runs)}"
        )
    found = at_batch(path, runs, found, batch, names)
    if batch is not None:
        found = [run for run in found if run.batch == batch] or found
    if len(found) > 1:
        given = {names.select: select, names.batch: batch}
        asked = " and ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)
        fitting = f", and {len(found)} of them fit {asked}" if asked else ""
        raise InputError(
            f"{path} holds {len(runs)} runs{fitting}. Choose one with {names.select}=, by its number or "
            f"part of its name, or with {names.batch}=:{_listed(runs)}"
        )
    return found[0]


def _selected(runs: list[Result], select: object) -> list[Result]:
    if isinstance(select, str):
        if named := [run for run in runs if run.id.casefold() == select.strip().casefold()]:
            return named
        # From a command line a number comes as text. One too large for a run is part of a name.
        is_number = re.fullmatch("[0-9]{1,6}", select) and int(select) <= len(runs)
        select = int(select) if is_number else [select]
    if isinstance(select, numbers.Integral) and not isinstance(select, bool):
        return [run for number, run in enumerate(runs, 1) if number == int(select)]
    if not (isinstance(select, list | tuple) and all(isinstance(part, str) for part in select)):
        raise InputError(
            f"select= cannot be {select!r:.60}: give a run's number, part of its name, or a list of parts."
        )
    patterns = [_pattern(word) for part in select for word in part.split()]
    return [run for run in runs if all(pattern.search(run.id) for pattern in patterns)]


def _pattern(word: str) -> re.Pattern[str]:
    """Numbers match whole, so that b1 never picks b16."""
    before, after = r"(?<!\d)" * word[0].isdigit(), r"(?!\d)" * word[-1].isdigit()
    return re.compile(before + re.escape(word) + after, re.I)


def _listed(runs: list[Result]) -> str:
    lines = [f"{number}. {run.id}{_remark(run)}" for number, run in enumerate(runs, 1)]
    return "\n  " + listed(lines, _LISTED_RUNS, "\n  ")


def _remark(run: Result) -> str:
    if run.outcome == "failed":
        return " (failed)"
    return next(
        (f" ({name} {figure(run.metrics[name])})" for name in _SHOWN_METRICS if name in run.metrics), ""
    )
