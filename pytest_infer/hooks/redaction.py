"""Takes secrets and control characters out of a test's report, before any reporter or worker passes it on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import pytest

from pytest_infer.settings.secrets import for_terminal, struck


def redact(report: pytest.TestReport, *, is_our_error: bool) -> None:
    """Any other error keeps its control characters, since pytest colours an assertion's diff with them."""
    rewrite = for_terminal if is_our_error or report.skipped else struck
    report.longrepr = _rewritten(report.longrepr, rewrite)
    report.sections = _rewritten(report.sections, struck)
    report.user_properties = _rewritten(report.user_properties, struck)
    if hasattr(report, "wasxfail"):
        report.wasxfail = for_terminal(report.wasxfail)


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    """Rewrites each text in a value. pytest holds a traceback as dataclasses, which are changed in place."""
    if isinstance(value, str):
        return rewrite(value)
    if type(value) in (list, tuple):
        return type(value)(_rewritten(item, rewrite) for item in value)
    if is_dataclass(value) and type(value).__module__.startswith("_pytest."):
        fields = vars(value)
        fields.update({name: _rewritten(item, rewrite) for name, item in fields.items() if name != "style"})
    return value
