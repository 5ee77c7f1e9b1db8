"""The number of workers for `-n auto`."""

from __future__ import annotations

import os
import uuid
from contextlib import suppress

import pytest

from pytest_infer.errors import InferError
from pytest_infer.hooks import boards
from pytest_infer.hooks.options import read_sources


def worker_count(config: pytest.Config) -> int | None:
    """One for each device of the requested backends. None leaves it to xdist."""
    try:
        settings = read_sources(config).resolve()
    except InferError:
        return None
    if not (settings.backends or settings.remotes) or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    from pytest_infer.backends import registry
    from pytest_infer.engine.progress import Progress
    from pytest_infer.engine.session import Session

    session = Session(settings, uuid.uuid4().hex, Progress())
    by_kind = {}
    try:
        for backend in settings.backends or [registry.DEFAULT]:
            try:
                allocator = session.allocator(settings, backend)
                by_kind[allocator.request_for(backend).kind] = allocator.tests_at_once(backend)
            except InferError:
                # The tests on this backend will say what is wrong.
                continue
        if settings.remotes:
            with suppress(InferError):
                config.stash[boards.CHECKED] = bool(by_kind and session.boards.require_all())
    finally:
        session.close()
    return sum(by_kind.values()) or 1
