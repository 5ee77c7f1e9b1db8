"""The subcommands that read results or logs, and print or write them without running any check.

Each class is one subcommand, and its docstring is the description that `--help` prints.
"""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pytest_infer.cli import files, terminal
from pytest_infer.errors import InputError
from pytest_infer.importers import logs
from pytest_infer.reports.files import shows_history
from pytest_infer.reports.history import with_history
from pytest_infer.results.run import Origin, Run
from pytest_infer.results.schema import Key, Result
from pytest_infer.wording import counted

_DEFAULT_REPORT = "report.html"


class Show:
    """Prints the table of a results file, a baseline or a vendor log. It runs no checks."""

    @staticmethod
    def configure(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("results", type=files.results_path, metavar="RESULTS", help=files.KINDS)

    @staticmethod
    def run(arguments: argparse.Namespace) -> int:
        run = files.read(arguments.results)
        if not run.is_empty:
            terminal.show_results(run)
        else:
            terminal.say(f"{arguments.results} holds no results.")
        return 0


class Report:
    """Writes saved results in any format of --infer-report. With many runs, it draws each case's history."""

    @staticmethod
    def configure(parser: argparse.ArgumentParser) -> None:
        several = "; several, or a folder of results files, make a history"
        parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS", help=files.KINDS + several)
        files.add_output_option(parser, default=_DEFAULT_REPORT)

    @staticmethod
    def run(arguments: argparse.Namespace) -> int:
        sources = list(dict.fromkeys(file for path in arguments.results for file in files.results_in(path)))
        run = with_history(list(map(files.read, sources)))
        paths = arguments.output or [Path(_DEFAULT_REPORT)]
        if run.earlier and (single := next((path for path in paths if not shows_history(path)), None)):
            raise InputError(
                f"{single} can hold only one run. For a history, write .html, .md, .pdf or .csv. To join the "
                "jobs of one run, use `pytest-infer merge`."
            )
        files.require_writable(paths, keep=sources)
        files.write(paths, run)
        terminal.show_incomplete(run)
        files.announce(paths)
        return 0


class Import:
    """Turns vendor logs into results, one for each run. Exits 1 if a run in them failed."""

    @staticmethod
    def configure(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="what a vendor's tool printed")
        files.add_log_options(parser)
        parser.add_argument(
            "--select", metavar="RUN", help="one run of each log, by number or part of its name"
        )
        files.add_output_option(parser)

    @staticmethod
    def run(arguments: argparse.Namespace) -> int:
        paths = dict.fromkeys(arguments.logs)
        found = [(path, result) for path in paths for result in _read_log(path, arguments).results]
        # A later comparison would take results with the same id for one case, so they get their log's name.
        uses = Counter(result.id for _, result in found)
        run = Run(
            [each if uses[each.id] == 1 else replace(each, id=f"{each.id} in {path}") for path, each in found]
        )
        files.require_writable(arguments.output, keep=arguments.logs)
        files.write(arguments.output, run)
        terminal.show_results(run)
        files.announce(arguments.output)
        return 1 if any(result.outcome == "failed" for result in run.results) else 0


def _read_log(path: Path, arguments: argparse.Namespace) -> Run:
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file. Give the log of one of: {', '.join(logs.FORMATS)}.")
    if path.is_file() and files.holds_results(path):
        raise InputError(f"{path} holds results already. Use `pytest-infer show` or `pytest-infer report`.")
    batch = files.batch_of(arguments)
    return files.selected(path, files.read_log(path, arguments.format, batch), arguments.select, batch)


class Merge:
    """Joins the results of several jobs, such as the shards of one suite."""

    @staticmethod
    def configure(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "results", nargs="+", type=files.results_path, metavar="RESULTS", help=files.KINDS
        )
        files.add_output_option(parser, required=True)

    @staticmethod
    def run(arguments: argparse.Namespace) -> int:
        run = _merged(arguments.results)
        # The output may replace a results file, since it holds all of its results. It may not replace a log.
        log_paths = [path for path in arguments.results if not files.holds_results(path)]
        files.require_writable(arguments.output, keep=log_paths)
        files.write(arguments.output, run)
        failed = sum(result.outcome == "failed" for result in run.results)
        sources = counted(len(arguments.results), "file")
        missing = f", {len(run.missing)} missing" if run.missing else ""
        print(f"{counted(len(run.results), 'result')} from {sources}, {failed} failed{missing}")
        terminal.show_incomplete(run)
        files.announce(arguments.output)
        return 0


def _merged(paths: Iterable[Path]) -> Run:
    runs = {path: files.read(path) for path in paths}
    results = _merged_results(runs)
    ran = {key for key, rows in _by_case(results).items() if _ran(rows)}
    missing = {entry.key: entry for run in runs.values() for entry in run.missing if entry.key not in ran}
    ids = {result.id for result in results}
    used = {limit for run in runs.values() for limit in run.used_limits}
    reasons = [f"In {path}: {run.incomplete}" for path, run in runs.items() if run.incomplete]
    return Run(
        results,
        missing=list(missing.values()),
        unused_limits=sorted({limit for run in runs.values() for limit in run.unused_limits} - used),
        used_limits=sorted(used),
        unjudged=list(dict.fromkeys(text for run in runs.values() for text in run.unjudged)),
        incomplete=" ".join(reasons) or None,
        skipped=list(
            {each.id: each for run in runs.values() for each in run.skipped if each.id not in ids}.values()
        ),
        origin=_shared_origin([run.origin for run in runs.values()]),
    )


def _shared_origin(origins: Iterable[Origin]) -> Origin:
    """The first job's. It has no commit unless all the jobs that know theirs agree."""
    known = sorted((each for each in origins if each.time), key=lambda each: str(each.time))
    commits = [each for each in known if each.commit]
    if len({each.commit for each in commits}) != 1:
        return Origin(time=known[0].time if known else None)
    return replace(commits[0], time=known[0].time, edited=any(each.edited for each in commits))


def _merged_results(runs: Mapping[Path, Run]) -> list[Result]:
    cases: dict[Key, tuple[Path, list[Result]]] = {}
    for path, run in runs.items():
        for key, rows in _by_case(run.results).items():
            first, known = cases.get(key, (path, []))
            if not _ran(known):
                cases[key] = (path, rows)
            elif _ran(rows) and rows != known:
                raise InputError(
                    f"{first} and {path} both hold {rows[0].id}, with different results. Leave one out, "
                    "or give each job its own --infer-target."
                )
    return [result for _, rows in cases.values() for result in rows]


def _by_case(results: Iterable[Result]) -> dict[Key, list[Result]]:
    """Groups the results, since a case has several after reruns or with `--dist each`."""
    cases: dict[Key, list[Result]] = {}
    for result in results:
        cases.setdefault(result.key, []).append(result)
    return cases


def _ran(rows: list[Result]) -> bool:
    """False if the job skipped the case, as a shard does when it lacks the device."""
    return any(row.outcome != "skipped" for row in rows)
