"""Connects to each board before the first test, so that one which cannot be used gives one message."""

from __future__ import annotations

import pytest

from pytest_infer.errors import InferError
from pytest_infer.fixtures.stash import session_of

CHECKED = pytest.StashKey[bool]()
"""True if counting the workers for `-n auto` has reached every board already."""


class BoardCheck:
    """A run with no test of ours needs no board. xdist's controller sees no tests, so it always connects."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if session.config.pluginmanager.has_plugin("dsession") and not session.config.stash.get(
            CHECKED, False
        ):
            _connect(session.config)
            session_of(session.config).boards.close()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        measures = any("infer" in getattr(item, "fixturenames", ()) for item in session.items)
        if measures and not session.config.option.collectonly:
            _connect(session.config)


def _connect(config: pytest.Config) -> None:
    session = session_of(config)
    try:
        session.boards.require_all()
    except InferError as error:
        session.close()
        raise pytest.UsageError(str(error)) from None
    finally:
        session.progress.clear()
