"""Prints the table of a results file, a baseline or a vendor log. It judges nothing."""

from __future__ import annotations

import argparse

from pytest_infer.cli import inputs, terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=inputs.results_path, metavar="RESULTS", help=inputs.KINDS)


def run(arguments: argparse.Namespace) -> int:
    if results := inputs.read(arguments.results):
        terminal.show_results(results)
    else:
        terminal.say(f"{arguments.results} holds no results.")
    return 0
