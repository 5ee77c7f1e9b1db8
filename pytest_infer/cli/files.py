"""The files that subcommands read and write: results, baselines, vendor logs, and what `-o` names."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_infer import settings
from pytest_infer.errors import InputError
from pytest_infer.importers import logs, selection
from pytest_infer.reports import files as report_files
from pytest_infer.results import results_file
from pytest_infer.results.run import Run
from pytest_infer.wording import printable

KINDS = "a results file, a baseline's folder or a vendor log"
_FLAGS = selection.ArgumentNames(select="--select", batch="--batch")
_HEAD_BYTES = 1 << 16
# Any of the three keys may come first: a baseline's keys are sorted, and a damaged file may lack "schema".
_RESULTS_START = re.compile(rb'[\s\xef\xbb\xbf\xfe\xff]*\{\s*"(schema|machine|results)"\s*:')


def results_path(text: str) -> Path:
    path = Path(text)
    return path / "results.json" if path.is_dir() else path


def results_in(path: Path) -> list[Path]:
    """The file itself, a baseline's file, or else every results file in a folder and the folders below it."""
    if not path.is_dir() or (path / "models").is_dir():
        return [results_path(str(path))]
    found = [file for file in sorted(path.rglob("*.json")) if file.is_file() and holds_results(file)]
    return found or [results_path(str(path))]


def add_log_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", type=str.lower, choices=logs.FORMATS, help="the tool that wrote a log (default: detected)"
    )
    parser.add_argument("--batch", metavar="N", help="the batch size, for a log that has none or several")


def batch_of(arguments: argparse.Namespace) -> int | None:
    return None if arguments.batch is None else settings.checked(settings.count, arguments.batch, "--batch")


def holds_results(path: Path) -> bool:
    """True for a results file, and False for a vendor log."""
    # A pipe, such as one from `git show`, can be read only once, so it is assumed to hold results.
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return bool(_RESULTS_START.match(file.read(_HEAD_BYTES).replace(b"\0", b"")))


def read(path: Path, format: str | None = None, batch: int | None = None) -> Run:
    """Reads a results file or a vendor log. With `batch`, results of other batch sizes are left out."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give {KINDS}.")
    if not holds_results(path):
        return read_log(path, format, batch)
    try:
        run = results_file.read(path)
    except InputError as error:
        advice = "" if path.is_file() else " A pipe is read as results, so save a log to a file first."
        raise InputError(f"{error}{advice}") from None
    return replace(
        run, results=[each for each in run.results if batch is None or each.batch in (batch, None)]
    )


def read_log(path: Path, format: str | None, batch: int | None) -> Run:
    return Run(logs.read(path, format, batch=batch, names=_FLAGS))


def selected(path: Path, run: Run, select: str | None, batch: int | None, flag: str = "--select") -> Run:
    """Keeps only the result that `select` picks, if it is given. `flag` is the option that gave it."""
    if select is None:
        return run
    result = selection.pick(path, list(run.results), select, batch, replace(_FLAGS, select=flag))
    return replace(run, results=[result])


def add_output_option(parser: argparse.ArgumentParser, *, required: bool = False, default: str = "") -> None:
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        type=Path,
        default=[],
        required=required,
        metavar="FILE",
        help="write the results, in the format of the suffix, as --infer-report does; repeatable"
        + (f" (default: {default})" if default else ""),
    )


def require_writable(paths: Iterable[Path], keep: Sequence[Path] = ()) -> None:
    """Raises if a path cannot be written, or if it is one of the input files in `keep`."""
    for path in paths:
        if path.exists() and any(source.exists() and path.samefile(source) for source in keep):
            raise InputError(f"{path} is being read, and writing would replace it. Give -o another file.")
        report_files.require_writable(path)


def write(paths: Iterable[Path], run: Run) -> None:
    """Call this before printing anything, since a closed pipe ends the command at its next print."""
    # A result that names no machine is read back with the file's, so the file states only shared facts.
    first = run.results[0].machine if run.results else {}
    shared = {
        key: value for key, value in first.items() if all(r.machine.get(key) == value for r in run.results)
    }
    for path in paths:
        report_files.write(path, replace(run, machine=shared))


def announce(paths: Iterable[Path]) -> None:
    for path in paths:
        print(printable(f"written to {path}"))
