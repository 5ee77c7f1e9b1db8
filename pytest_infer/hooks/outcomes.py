"""Makes a verdict the outcome of the test's call phase, and puts the result on the test's report."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import TracebackType

import pytest

from pytest_infer.errors import InferError, Unavailable, Unsupported
from pytest_infer.fixtures.baselines import parcel_for_controller
from pytest_infer.fixtures.stash import LEDGER, LIMITS, SOURCES, WORKBENCH

REPORT_ATTRIBUTE = "infer"
MODEL_ATTRIBUTE = "infer_model_files"
_PROPERTY_PREFIX = "infer."
_PACKAGE = Path(__file__).parents[1]


class Outcomes:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._missing = config.stash[SOURCES].resolve().missing

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if LEDGER in item.stash:
            # An earlier attempt's.
            del item.stash[LEDGER]
        with self._skipping():
            yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        completed = False
        try:
            with self._skipping():
                yield
            completed = True
        except pytest.skip.Exception as skip:
            skipped = skip
        finally:
            if ledger := item.stash.get(LEDGER, None):
                ledger.close(completed=completed)
        # What a test measured before it skipped still counts.
        if ledger:
            ledger.raise_failures()
        if not completed:
            raise skipped

    @contextmanager
    def _skipping(self) -> Iterator[None]:
        try:
            yield
        except (Unsupported, Unavailable) as error:
            if isinstance(error, Unavailable) and self._missing != "skip":
                also = "; for an accelerator, --infer-missing=emulate checks accuracy on the CPU"
                advice = f"To skip such tests, pass --infer-missing=skip{also * (self._missing == 'error')}."
                raise Unavailable(f"{error} {advice}") from None
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None
        finally:
            if workbench := self._config.stash.get(WORKBENCH, None):
                workbench.progress.clear()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo
        brief = not self._config.getoption("fulltrace")
        if error and brief and LEDGER in item.stash:
            _hide_our_frames(error.tb)
        report = yield
        if error and brief and isinstance(error.value, InferError):
            report.longrepr = explained = error.getrepr(style="value", chain=False)
            if explained.reprcrash:
                explained.reprcrash.message = f"{error.typename}: {error.value}"
        # The setup's report says which case is running, should its worker die.
        if LEDGER in item.stash and (call.when != "teardown" or not report.passed):
            _attach(item, report, error)
        return report


def _hide_our_frames(first: TracebackType) -> None:
    """Unlinks the frames between a test and its own preprocess or metric. A fault of ours keeps them."""
    entries = [first]
    while entries[-1].tb_next:
        entries.append(entries[-1].tb_next)
    theirs = [each for each in entries if _PACKAGE not in Path(each.tb_frame.f_code.co_filename).parents]
    if theirs[-1:] == entries[-1:]:
        for outer, inner in pairwise(theirs):
            outer.tb_next = inner


def _attach(
    item: pytest.Item, report: pytest.TestReport, error: pytest.ExceptionInfo[BaseException] | None
) -> None:
    result = item.stash[LEDGER].result
    result.outcome = report.outcome
    if hasattr(report, "wasxfail"):
        result.outcome = "xpassed" if report.passed else "xfailed"
    result.message = (str(error.value) or error.typename) if error else None
    ran = result.outcome != "skipped"
    limits = {text: ran and text in item.stash[LEDGER].covering for text in item.stash.get(LIMITS, {})}
    # As JSON text, since xdist refuses several kinds of plain Python value.
    setattr(report, REPORT_ATTRIBUTE, json.dumps({"result": result.to_json(), "limits": limits}))
    if report.passed and (parcel := parcel_for_controller(item.config, result.model_sha256)):
        setattr(report, MODEL_ATTRIBUTE, parcel)
    others = [pair for pair in item.user_properties if not str(pair[0]).startswith(_PROPERTY_PREFIX)]
    prefix = _PROPERTY_PREFIX + ("" if result.source == "measured" else f"{result.source}.")
    ours = [(prefix + name, repr(value)) for name, value in result.metrics.items()]
    item.user_properties[:] = report.user_properties[:] = others + ours
