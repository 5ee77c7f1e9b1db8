"""Gathers results from test reports, and writes them. It is not registered on xdist's workers."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_infer.errors import InputError
from pytest_infer.fixtures.stash import SOURCES
from pytest_infer.hooks.outcomes import REPORT_ATTRIBUTE

if TYPE_CHECKING:
    from pytest_infer.hooks.rows import Rows
    from pytest_infer.results.run import Run
    from pytest_infer.results.schema import Result


class Controller:
    """Turns the rows of a run into the table, the reports and the saved baseline."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = config.stash[SOURCES].resolve()
        self._rows: Rows | None = None
        self._usage_error: str | None = None
        self._written: list[str] = []
        self._errors: list[str] = []
        self._baselines = None
        if self._settings.baseline or self._settings.save_baseline or self._settings.baseline_python:
            from pytest_infer.hooks.baselines import Baselines

            self._baselines = Baselines(config)
            config.pluginmanager.register(self._baselines, "infer-baselines")
        if self._settings.reports:
            from pytest_infer.reports import files

            for path in self._settings.reports:
                files.require_writable(path)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._usage_error = getattr(node, "workeroutput", {}).get("infer_usage_error", self._usage_error)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        outcome = yield
        if self._usage_error:
            raise pytest.UsageError(self._usage_error)
        return outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        payload = getattr(report, REPORT_ATTRIBUTE, None)
        if payload and not self._rows:
            from pytest_infer.hooks.rows import Rows

            self._rows = Rows(each_worker=self._config.getoption("dist", None) == "each")
        if self._rows:
            self._rows.add(report, payload)

    def _results(self) -> list[Result]:
        return self._rows.results() if self._rows else []

    def _run(self, results: list[Result]) -> Run:
        from pytest_infer.devices.machine import fingerprint
        from pytest_infer.results.run import Run

        missing = self._baselines.missing(results) if self._baselines else []
        return Run(results, fingerprint(), missing, self._rows.idle_limits() if self._rows else ())

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        # A run that was refused must not replace a good report with an empty one.
        if exitstatus == pytest.ExitCode.USAGE_ERROR or self._config.getoption("collectonly"):
            return
        results = self._results()
        for path in self._settings.reports:
            from pytest_infer.reports import files

            with self._failing(session):
                files.write(path, self._run(results))
                self._written.append(f"report written to {path}")
        if self._baselines:
            with self._failing(session):
                self._written += self._baselines.conclude(results)
        if results and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
            self._summarise(Path(summary), self._run(results), int(session.exitstatus))
        if results:
            self._config.hook.pytest_infer_results(
                config=self._config, results=[r.to_json() for r in results]
            )

    def _summarise(self, path: Path, run: Run, exit_status: int) -> None:
        from pytest_infer.reports.pages import step_summary

        if reason := step_summary.append(path, run, exit_status):
            self._written.append(f"nothing added to GitHub's step summary: {reason}")

    @contextmanager
    def _failing(self, session: pytest.Session) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._errors.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._rows and (results := self._rows.results()):
            from pytest_infer.hooks import terminal

            terminal.write_table(terminalreporter, self._run(results), self._rows.idle_limits())
        for line in self._written:
            terminalreporter.write_line(line)
        for line in self._errors:
            terminalreporter.write_line(f"ERROR: {line}", red=True)
