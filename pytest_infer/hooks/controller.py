"""Gathers results from test reports, and writes them. It is not registered on xdist's workers."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_infer.errors import InputError
from pytest_infer.fixtures.stash import SOURCES
from pytest_infer.hooks.ending import Ending
from pytest_infer.hooks.outcomes import REPORT_ATTRIBUTE, SKIP_ATTRIBUTE

if TYPE_CHECKING:
    from pytest_infer.hooks.rows import Rows
    from pytest_infer.reports.pending import PendingReports
    from pytest_infer.results.run import Origin, Run

_GREEN = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
# With any of these options pytest runs no test, so the run has nothing to report.
_LISTING_OPTIONS = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)


class Controller:
    """Turns the rows of a run into the table, the reports and the saved baseline."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = config.stash[SOURCES].resolve()
        self._rows: Rows | None = None
        self._start_s = time.time()
        self._skip_reasons: dict[str, str] = {}
        self._usage_error: str | None = None
        self._written: list[str] = []
        self._errors: list[str] = []
        self._pending: PendingReports | None = None
        self._run: Run | None = None
        self._only_lists = any(config.getoption(name, None) for name in _LISTING_OPTIONS)
        self._ending = Ending(config)
        config.pluginmanager.register(self._ending, "infer-ending")
        self._baselines = None
        run = self._settings
        if run.is_compared or run.save_baseline or run.baseline_python:
            from pytest_infer.hooks.comparison.baselines import Baselines

            self._baselines = Baselines(config)
            config.pluginmanager.register(self._baselines, "infer-baselines")
        if self._settings.reports:
            from pytest_infer.reports import files

            for path in self._settings.reports:
                files.require_writable(path)

    @cached_property
    def _origin(self) -> Origin:
        from pytest_infer.comparison.revision.origin import origin_of

        return origin_of(self._config.rootpath, self._start_s)

    def pytest_sessionstart(self) -> None:
        if self._only_lists:
            return
        if self._settings.reports or self._baselines:
            self._ending.handle_sigterm()
        if self._settings.reports:
            from pytest_infer.devices.machine import fingerprint
            from pytest_infer.reports.pending import PendingReports

            # This does not wait for collection, during which a run can be killed too.
            self._pending = PendingReports(self._settings.reports)
            self._pending.start(fingerprint(), self._origin)

    def pytest_unconfigure(self) -> None:
        # A run that was refused must not replace a good report.
        if self._pending and not (self._run or self._rows or self._ending.cause):
            self._pending.undo()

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
        if skip := getattr(report, SKIP_ATTRIBUTE, None):
            self._skip_reasons[skip[0]] = skip[1]
        if payload and not self._rows:
            from pytest_infer.hooks.rows import Rows

            each_worker = self._config.getoption("dist", None) == "each"
            self._rows = Rows(self._pending.add if self._pending else None, each_worker=each_worker)
            self._ending.handle_sigterm()
        if self._rows:
            self._rows.add(report, payload)

    # This comes before xdist waits for its workers, since a CI runner soon follows SIGTERM with SIGKILL.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._only_lists or not (self._rows or self._pending or self._baselines):
            return
        incomplete = self._ending.conclude(session)
        if exitstatus != pytest.ExitCode.USAGE_ERROR or self._rows or self._ending.cause:
            self._run = self._gathered(incomplete)
            self._publish(session, self._run)
        self._ending.release_sigterm()

    def _gathered(self, incomplete: str | None) -> Run:
        from pytest_infer.devices.machine import fingerprint
        from pytest_infer.results.run import Origin, Run
        from pytest_infer.results.schema import Result

        rows = self._rows
        results = rows.results() if rows else []
        missing = self._baselines.missing(results) if self._baselines and not incomplete else ()
        # A missing entry gives the reason for its skip itself.
        named = {entry.id.partition("::")[2] for entry in missing}
        skips = (
            each for each in sorted(self._skip_reasons.items()) if each[0].partition("::")[2] not in named
        )
        is_stored = self._pending or os.environ.get("GITHUB_STEP_SUMMARY")
        return Run(
            results,
            fingerprint(),
            missing=missing,
            skipped=[Result(id=case, outcome="skipped", message=reason) for case, reason in skips],
            origin=self._origin if is_stored else Origin(),
            unused_limits=rows.limits(used=False) if rows and not incomplete else (),
            used_limits=rows.limits(used=True) if rows else (),
            incomplete=incomplete,
            unjudged=rows.never_measured() if rows and not incomplete else (),
        )

    def _publish(self, session: pytest.Session, run: Run) -> None:
        if run.lacks_evidence and session.exitstatus in _GREEN:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif run.missing and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            # The last test has gone, and that was accepted.
            session.exitstatus = pytest.ExitCode.OK
        if self._pending:
            for path in self._settings.reports:
                with self._failing(session):
                    self._pending.finish(path, run)
                    self._written.append(f"report written to {path}")
        if self._baselines:
            with self._failing(session):
                self._written += self._baselines.conclude(run.results)
        if self._has_news(run) and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
            self._summarise(Path(summary), run, int(session.exitstatus))
        if run.results:
            self._config.hook.pytest_infer_results(
                config=self._config, results=[result.to_brief_json() for result in run.results]
            )

    def _has_news(self, run: Run) -> bool:
        """False for a run of other tests, even one that stopped early, in a project that has a baseline."""
        return bool(run.missing) or (not run.is_empty and bool(self._rows or self._pending))

    def _summarise(self, path: Path, run: Run, exit_status: int) -> None:
        from pytest_infer.reports.pages import step_summary

        if reason := step_summary.append(path, run, exit_status):
            self._written.append(f"nothing added to GitHub's step summary: {reason}")

    @contextmanager
    def _failing(self, session: pytest.Session) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            from pytest_infer.settings.secrets import for_terminal

            self._errors.append(for_terminal(str(error)))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_of_failures(self, terminalreporter: Any) -> Generator[None]:
        if self._run and self._has_news(self._run):
            from pytest_infer.hooks import terminal

            terminal.shorten_failures(terminalreporter)
        yield

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._run and self._has_news(self._run):
            from pytest_infer.hooks import terminal

            terminal.write_table(terminalreporter, self._run)
        for line in self._written:
            terminalreporter.write_line(line)
        for line in self._errors:
            terminalreporter.write_line(f"ERROR: {line}", red=True)
