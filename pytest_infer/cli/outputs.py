"""The files that `-o` names."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.reports import files
from pytest_infer.results.schema import Result
from pytest_infer.wording import printable


def add_option(parser: argparse.ArgumentParser, *, required: bool = False, default: str = "") -> None:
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
    """`keep` are the inputs, which must not be written over."""
    for path in paths:
        if path.exists() and any(source.exists() and path.samefile(source) for source in keep):
            raise InputError(f"{path} is being read, and writing would replace it. Give -o another file.")
        files.require_writable(path)


def write(paths: Iterable[Path], results: Sequence[Result]) -> None:
    """Goes before any printing, which a closed pipe cuts short."""
    # Never this machine, and only what all share: a result with no machine of its own takes the file's.
    first = results[0].machine if results else {}
    machine = {
        key: value for key, value in first.items() if all(r.machine.get(key) == value for r in results)
    }
    for path in paths:
        files.write(path, results, machine)


def announce(paths: Iterable[Path]) -> None:
    for path in paths:
        print(printable(f"written to {path}"))
