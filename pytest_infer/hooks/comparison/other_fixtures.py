"""Has the other side's fixtures last as long as they are needed, and says which of them is running."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

import pytest

from pytest_infer.hooks.ending import Ending

_COLLECTION = "the collection of its tests"


class OtherFixtures:
    """A plugin of the other side's pytest.

    It names the running fixture in `step_file`, which the candidate can read while this process is blocked.
    `before_teardown` is called after each test, while the test's fixtures are still up.
    """

    def __init__(self, step_file: Path, before_teardown: Callable[[pytest.Item], None]) -> None:
        self._step_file, self._before_teardown = step_file, before_teardown
        self._steps: list[str] = []
        self._enter(_COLLECTION)

    def pytest_configure(self, config: pytest.Config) -> None:
        # The candidate stops this pytest with SIGTERM, since a background job ignores SIGINT.
        Ending(config).handle_sigterm()

    def pytest_collection_finish(self) -> None:
        self._leave(_COLLECTION)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._enter("the end of its session")

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        step, teardown = (
            f"{part} of its fixture {fixturedef.argname!r}" for part in ("the setup", "the teardown")
        )
        # Finalizers run in reverse, so these two surround the fixture's own.
        fixturedef.addfinalizer(partial(self._leave, teardown))
        self._enter(step)
        try:
            return (yield)
        finally:
            self._leave(step)
            fixturedef.addfinalizer(partial(self._enter, teardown))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        self._before_teardown(item)
        return (yield)

    def _enter(self, step: str) -> None:
        self._steps.append(step)
        self._publish()

    def _leave(self, step: str) -> None:
        if step in self._steps:
            self._steps.remove(step)
        self._publish()

    def _publish(self) -> None:
        self._step_file.write_text("".join(self._steps[-1:]), encoding="utf-8")
