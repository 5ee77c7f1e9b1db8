"""Turns vendor logs into results, one for each run. Exits 1 if a run in them failed."""

from __future__ import annotations

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pytest_infer.cli import inputs, outputs, terminal
from pytest_infer.errors import InputError
from pytest_infer.importers import logs, selection
from pytest_infer.results.schema import Result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="what a vendor's tool printed")
    inputs.add_log_options(parser)
    parser.add_argument("--select", metavar="RUN", help="one run of each log, by number or part of its name")
    outputs.add_option(parser)


def run(arguments: argparse.Namespace) -> int:
    runs = [(path, result) for path in dict.fromkeys(arguments.logs) for result in _read(path, arguments)]
    # Runs of one name in several logs would be one case to a later comparison.
    uses = Counter(result.id for _, result in runs)
    results = [
        each if uses[each.id] == 1 else replace(each, id=f"{each.id} in {path}") for path, each in runs
    ]
    outputs.require_writable(arguments.output, keep=arguments.logs)
    outputs.write(arguments.output, results)
    terminal.show_results(results)
    outputs.announce(arguments.output)
    return 1 if any(result.outcome == "failed" for result in results) else 0


def _read(path: Path, arguments: argparse.Namespace) -> list[Result]:
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file. Give the log of one of: {', '.join(logs.FORMATS)}.")
    if path.is_file() and inputs.holds_results(path):
        raise InputError(f"{path} holds results already. Use `pytest-infer show` or `pytest-infer report`.")
    batch = inputs.batch_of(arguments)
    runs = inputs.read_log(path, arguments.format, batch)
    with inputs.as_flags():
        return runs if arguments.select is None else [selection.pick(path, runs, arguments.select, batch)]
