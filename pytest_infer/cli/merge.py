"""Joins the results of several jobs, such as the shards of one suite."""

from __future__ import annotations

import argparse
from pathlib import Path

from pytest_infer.cli import inputs, outputs
from pytest_infer.errors import InputError
from pytest_infer.results.schema import Result
from pytest_infer.wording import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", type=inputs.results_path, metavar="RESULTS", help=inputs.KINDS)
    outputs.add_option(parser, required=True)


def run(arguments: argparse.Namespace) -> int:
    cases: dict[object, tuple[Path, list[Result]]] = {}
    for path in arguments.results:
        for key, rows in inputs.by_case(inputs.read(path)).items():
            first, known = cases.get(key, (path, []))
            if not _ran(known):
                cases[key] = (path, rows)
            elif _ran(rows) and rows != known:
                raise InputError(
                    f"{first} and {path} both hold {rows[0].id}, with different results. Leave one out, "
                    "or give each job its own --infer-target."
                )
    results = [result for _, rows in cases.values() for result in rows]
    # Results may be merged into one of themselves, which loses nothing. A log may not.
    logs = [path for path in arguments.results if not inputs.holds_results(path)]
    outputs.require_writable(arguments.output, keep=logs)
    outputs.write(arguments.output, results)
    failed = sum(result.outcome == "failed" for result in results)
    files = counted(len(arguments.results), "file")
    print(f"{counted(len(results), 'result')} from {files}, {failed} failed")
    outputs.announce(arguments.output)
    return 0


def _ran(rows: list[Result]) -> bool:
    """A shard skips the cases of the devices that it lacks."""
    return any(row.outcome != "skipped" for row in rows)
