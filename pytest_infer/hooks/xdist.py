"""The number of workers for `-n auto`."""

from __future__ import annotations

import os
import uuid

import pytest

from pytest_infer.errors import InferError
from pytest_infer.hooks.options import read_sources


def worker_count(config: pytest.Config) -> int | None:
    """One for each device of the requested backends. None leaves it to xdist."""
    try:
        settings = read_sources(config).resolve()
    except InferError:
        return None
    if not settings.backends or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    from pytest_infer.engine.allocator import Seat
    from pytest_infer.engine.session import Workbench
    from pytest_infer.fixtures.progress import TerminalProgress

    workbench = Workbench(settings, uuid.uuid4().hex, TerminalProgress(config))
    by_kind = {}
    try:
        for backend in settings.backends:
            seat = Seat(workbench, settings, backend)
            try:
                want = seat.want(backend)
                by_kind[want.kind] = 1 if seat.shared(backend) else len(want.candidates) // want.count
            except InferError:
                # The tests on this backend will say what is wrong.
                continue
    finally:
        workbench.close()
    return sum(by_kind.values()) or 1
