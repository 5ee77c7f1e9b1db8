"""Watches how a run ends, and makes SIGTERM end it as Ctrl-C does. It is not on xdist's workers."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_infer.wording import counted

CRASH_PHASE = "???"
"""The phase of the report that xdist makes for a test whose worker died."""
_IN_TRANSIT_S = 0.2


class Ending:
    """Knows whether every selected test ran to its end, and if not, why."""

    def __init__(self, config: pytest.Config) -> None:
        self.cause: str | None = None
        """The first event that cut the run short, as a sentence."""
        self._config = config
        self._session: pytest.Session | None = None
        self._selected: set[str] = set()
        self._finished: Counter[str] = Counter()
        self._runs_per_test = 1
        self._collection_errors = 0
        self._stopping = False

    def handle_sigterm(self) -> None:
        """Installs the handler, unless the signal has another or this thread may not set one."""
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._config.add_cleanup(self.release_sigterm)
            if hasattr(os, "register_at_fork"):
                # multiprocessing ends its forked processes with SIGTERM, and expects them to die of it.
                os.register_at_fork(after_in_child=self.release_sigterm)

    def release_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_sigterm(self, number: int, frame: object) -> None:
        __tracebackhide__ = True
        # `timeout` signals twice, and a CI runner may follow SIGINT with SIGTERM. The reports come first.
        if self._stopping:
            return
        self._stopping = True
        self.cause = "pytest was stopped by SIGTERM."
        if self._session:
            # This ends the run even if the test catches the exception.
            self._session.shouldstop = "SIGTERM"
        raise KeyboardInterrupt("SIGTERM")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_errors += report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._selected.update(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[object]) -> None:
        if self._config.getoption("dist") == "each":
            self._runs_per_test = len(specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._selected.update(ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == CRASH_PHASE:
            self._finished[report.nodeid] += 1

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._finished[nodeid] += 1

    def pytest_internalerror(self) -> None:
        self.cause = self.cause or "pytest had an internal error."

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._stopping = True
        if isinstance(error := excinfo.value, pytest.exit.Exception):
            self.cause = self.cause or f"pytest.exit was called with the reason {error.msg!r}."
        elif type(error) is KeyboardInterrupt:
            self.cause = self.cause or "pytest was interrupted by Ctrl-C or SIGINT."
        # pytest and xdist raise subclasses to stop early. `conclude` explains collection errors and -x.
        elif not (self._collection_errors or (self._session and self._session.shouldfail)):
            self.cause = self.cause or f"pytest stopped early ({error})."

    def conclude(self, session: pytest.Session) -> str | None:
        """Why the run did not finish, or None if it did. SIGTERM is then ignored until it is released."""
        self._stopping = True
        if self.cause and (xdist := self._config.pluginmanager.get_plugin("dsession")):
            _deliver_waiting_reports(xdist)
        sentences = [self.cause] if self.cause else []
        if self._collection_errors:
            sentences.append(f"pytest had {counted(self._collection_errors, 'error')} during collection.")
        if left := sum(self._finished[test] < self._runs_per_test for test in self._selected):
            if session.shouldfail and not sentences:
                sentences.append(f"pytest stopped after {counted(session.testsfailed, 'failure')}.")
            sentences.append(f"{left} of {counted(len(self._selected), 'test')} did not finish.")
        return " ".join(sentences) or None


def _deliver_waiting_reports(xdist: Any) -> None:
    """An interrupted xdist stops reading its queue, which may hold the reports of tests that finished."""
    time.sleep(_IN_TRANSIT_S)
    for _ in range(xdist.queue.qsize()):
        event, arguments = xdist.queue.get_nowait()
        if event in ("testreport", "logfinish"):
            getattr(xdist, f"worker_{event}")(**arguments)
