"""Makes a verdict the outcome of the test's call phase, and puts the result on the test's report."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import TracebackType

import pytest

from pytest_infer.errors import InferError, NeedsDevice, Unavailable, Unsupported, public_name
from pytest_infer.fixtures.baselines import parcel_for_controller
from pytest_infer.fixtures.names import plain_id
from pytest_infer.fixtures.stash import CONTEXT, LIMITS, SESSION, SOURCES

REPORT_ATTRIBUTE = "infer"
MODEL_ATTRIBUTE = "infer_model_files"
SKIP_ATTRIBUTE = "infer_skip_reason"
_PROPERTY_PREFIX = "infer."
_PACKAGE = Path(__file__).parents[1]


class Outcomes:
    """The hooks around each test. They run wherever the test does, so on xdist's workers too."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._missing = config.stash[SOURCES].resolve().missing

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if CONTEXT in item.stash:
            # This one is left from an earlier attempt at the test.
            del item.stash[CONTEXT]
        with self._skipping():
            yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        completed = False
        try:
            with self._skipping():
                yield
                if context := item.stash.get(CONTEXT, None):
                    from pytest_infer.api.conclusion import measure_drops

                    measure_drops(context)
            completed = True
        except pytest.skip.Exception as skip:
            skipped = skip
        finally:
            if context := item.stash.get(CONTEXT, None):
                context.recorder.judge_limits(completed=completed)
        # What a test measured before it skipped still counts.
        if context:
            from pytest_infer.api.conclusion import conclude

            is_unsupported = not completed and isinstance(skipped.__context__, Unsupported)
            conclude(context, completed=completed, unsupported=str(skipped) if is_unsupported else None)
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
            if session := self._config.stash.get(SESSION, None):
                session.progress.clear()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo
        brief = not self._config.getoption("fulltrace")
        if error and brief and CONTEXT in item.stash:
            _hide_our_frames(error.tb)
        report = yield
        if error and brief and isinstance(error.value, InferError):
            report.longrepr = explained = error.getrepr(style="value", chain=False)
            if explained.reprcrash:
                explained.reprcrash.message = f"{public_name(error.value)}: {error.value}"
        if "infer" in getattr(item, "fixturenames", ()):
            from pytest_infer.hooks.redaction import redact

            redact(report, is_our_error=bool(error and isinstance(error.value, InferError)))
        # The setup's report says which case is running, should its worker die.
        if CONTEXT in item.stash and (call.when != "teardown" or not report.passed):
            _attach(item, report, error)
        elif (
            report.skipped
            and isinstance(report.longrepr, tuple)
            and "infer" in getattr(item, "fixturenames", ())
        ):
            # pytest shows the reason for a skip only when it is asked to.
            setattr(report, SKIP_ATTRIBUTE, [plain_id(item), report.longrepr[2].removeprefix("Skipped: ")])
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


def _unsupported(
    item: pytest.Item, error: pytest.ExceptionInfo[BaseException] | None
) -> dict[str, object] | None:
    """The fields of an `UnsupportedCase`, if the test skipped as one."""
    cause = error.value.__context__ if error and isinstance(error.value, pytest.skip.Exception) else None
    if not isinstance(cause, Unsupported):
        return None
    recorder = item.stash[CONTEXT].recorder
    # Emulation was asked for, and the conformance kit is there to find out what a backend cannot do.
    is_expected = isinstance(cause, NeedsDevice) or _PACKAGE in item.path.parents
    measured = any(each.operation != "load" for each in recorder.result.measurements)
    return {
        "reason": str(cause),
        "measured_nothing": not (is_expected or measured),
        "unjudged_limits": [] if is_expected else recorder.unjudged_markers,
    }


def _attach(
    item: pytest.Item, report: pytest.TestReport, error: pytest.ExceptionInfo[BaseException] | None
) -> None:
    recorder = item.stash[CONTEXT].recorder
    expected_to_fail = hasattr(report, "wasxfail")
    outcome = ("xpassed" if report.passed else "xfailed") if expected_to_fail else report.outcome
    message = (str(error.value) or error.typename) if error else None
    # A KeyError's own text is only the key.
    recorder.set_outcome(outcome, f"KeyError: {message}" if error and error.type is KeyError else message)
    result = recorder.result
    ran = result.outcome != "skipped"
    limits = {text: ran and text in recorder.covering for text in item.stash.get(LIMITS, {})}
    # It travels as JSON text, since xdist refuses several kinds of plain Python value.
    payload = {"result": result.to_json(), "limits": limits, "unsupported": _unsupported(item, error)}
    setattr(report, REPORT_ATTRIBUTE, json.dumps(payload))
    if report.passed and (parcel := parcel_for_controller(item.config, result.kept_models)):
        setattr(report, MODEL_ATTRIBUTE, parcel)
    others = [pair for pair in item.user_properties if not str(pair[0]).startswith(_PROPERTY_PREFIX)]
    prefix = _PROPERTY_PREFIX + ("" if result.source == "measured" else f"{result.source}.")
    ours = [(prefix + name, repr(value)) for name, value in result.metrics.items()]
    item.user_properties[:] = report.user_properties[:] = others + ours
