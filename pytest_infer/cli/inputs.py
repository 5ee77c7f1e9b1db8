"""Reads what the commands take: a results file, a baseline's folder or a vendor log."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_infer import settings
from pytest_infer.errors import InputError
from pytest_infer.importers import logs
from pytest_infer.results import results_file
from pytest_infer.results.schema import Key, Result

KINDS = "a results file, a baseline's folder or a vendor log"
_HEAD_BYTES = 1 << 16
# Sorted keys put "schema" last, and a damaged file may have lost it.
_RESULTS_START = re.compile(rb'[\s\xef\xbb\xbf\xfe\xff]*\{\s*"(schema|machine|results)"\s*:')


def results_path(text: str) -> Path:
    path = Path(text)
    return path / "results.json" if path.is_dir() else path


def add_log_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", type=str.lower, choices=logs.FORMATS, help="the tool that wrote a log (default: detected)"
    )
    parser.add_argument("--batch", metavar="N", help="the batch size, for a log that has none or several")


def batch_of(arguments: argparse.Namespace) -> int | None:
    return None if arguments.batch is None else settings.checked(settings.count, arguments.batch, "--batch")


def holds_results(path: Path) -> bool:
    # A pipe, as from `git show`, can be read only once, so it is taken for results.
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return bool(_RESULTS_START.match(file.read(_HEAD_BYTES).replace(b"\0", b"")))


def read(path: Path, format: str | None = None, batch: int | None = None) -> list[Result]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give {KINDS}.")
    if holds_results(path):
        try:
            results = results_file.read(path)
        except InputError as error:
            advice = "" if path.is_file() else " A pipe is read as results, so save a log to a file first."
            raise InputError(f"{error}{advice}") from None
        return [result for result in results if batch is None or result.batch in (batch, None)]
    return read_log(path, format, batch)


def read_log(path: Path, format: str | None, batch: int | None) -> list[Result]:
    with as_flags():
        runs = logs.read(path, format, batch=batch)
    return [replace(run, notes=[_flagged(note) for note in run.notes]) for run in runs]


def _flagged(message: str, select: str = "--select") -> str:
    """With flags in place of the arguments of `infer.ingest` that it names."""
    flags = {"select": select, "batch": "--batch", "format": "--format"}
    return re.sub(r"(?<![\w/.-])(select|batch|format)=", lambda word: f"{flags[word[1]]}=", message)


@contextmanager
def as_flags(select: str = "--select") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(_flagged(str(error), select)) from None


def by_case(results: Iterable[Result]) -> dict[Key, list[Result]]:
    """A case has several rows after reruns, or with `--dist each`."""
    cases: dict[Key, list[Result]] = {}
    for result in results:
        cases.setdefault(result.key, []).append(result)
    return cases
