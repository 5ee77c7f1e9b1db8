"""Writes saved results in any format of --infer-report."""

from __future__ import annotations

import argparse
from pathlib import Path

from pytest_infer.cli import inputs, outputs

_DEFAULT = "report.html"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=inputs.results_path, metavar="RESULTS", help=inputs.KINDS)
    outputs.add_option(parser, default=_DEFAULT)


def run(arguments: argparse.Namespace) -> int:
    results = inputs.read(arguments.results)
    paths = arguments.output or [Path(_DEFAULT)]
    outputs.require_writable(paths, keep=[arguments.results])
    outputs.write(paths, results)
    outputs.announce(paths)
    return 0
