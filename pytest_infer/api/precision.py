"""Checks that a case's lower precision was really put to the test, on all that the test ran."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_infer.api.overflow import OverflowCheck
from pytest_infer.api.recorder import Recorder
from pytest_infer.api.unread_precision import Batches, UnreadPrecisionCheck
from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.measure.batches import scored_batches
from pytest_infer.measure.prompts import DEFAULT_TOKENS, Prompts, choose_prompts


class PrecisionChecks:
    """Each operation tells it what the case ran, once it has measured. Unless `enabled`, it does nothing."""

    def __init__(self, runner: Runner, recorder: Recorder, *, enabled: bool) -> None:
        self._runner, self._enabled = runner, enabled
        self._overflow = OverflowCheck(runner, recorder)
        self._unread = UnreadPrecisionCheck(runner)

    def ran(self, batches: Sequence[Arrays]) -> None:
        self._add(lambda: (("", inputs) for inputs in batches))

    def scored(self) -> None:
        self._add(lambda: scored_batches(self._runner))

    def generated(self, prompts: Prompts) -> None:
        if self._enabled:
            self._unread.add(prompts)

    def answered(self, fields: Mapping[str, Any]) -> None:
        if self._enabled and self._runner.engine().ignores_precision():
            self.generated(choose_prompts(self._runner, None, DEFAULT_TOKENS, 1, fields))

    def conclude(self, references: Sequence[Build]) -> None:
        """Makes the check that must wait for the test's end, since code may read its precision late."""
        self._unread.check(references)

    def _add(self, batches: Batches) -> None:
        if self._enabled:
            self._overflow.check(batches())
            self._unread.add(batches)
