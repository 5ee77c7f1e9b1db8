"""The hooks that the plugin offers."""

from __future__ import annotations

from typing import Any

import pytest


@pytest.hookspec
def pytest_infer_results(config: pytest.Config, results: list[dict[str, Any]]) -> None:
    """Gets all results once, on the controller, as the dicts of the JSON report's `results`."""
