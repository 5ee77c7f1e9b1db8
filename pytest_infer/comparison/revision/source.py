"""The baseline of `--infer-against`, for a whole run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pytest_infer.comparison.baseline import Baseline, SavingCommand
from pytest_infer.comparison.none import NoSource
from pytest_infer.results.run import as_missing
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import acceptance
from pytest_infer.verdicts.acceptance import Acceptances
from pytest_infer.verdicts.renames import Rename

if TYPE_CHECKING:
    from pytest_infer.comparison.revision.revision import Revision
    from pytest_infer.engine.runner import Runner


class RevisionSource(NoSource):
    """A git revision. It is opened on first use, so that it costs a run of other tests nothing.

    `start_variables` are the variables as they were before any conftest of the candidate could change them.
    `open_revision` gets those. `sent` is what the controller gave a worker.
    """

    def __init__(
        self,
        ref: str,
        open_revision: Callable[[Mapping[str, str]], Revision],
        start_variables: Mapping[str, str],
        sent: Mapping[str, Any] | None,
        *,
        is_flag: bool,
    ) -> None:
        self._ref, self._open_revision, self._is_flag = ref, open_revision, is_flag
        # A worker inherits what the controller's conftests changed, so the controller says how to undo that.
        variables = {**start_variables, **(sent or {})}
        self._variables = {name: value for name, value in variables.items() if value is not None}

    @cached_property
    def _revision(self) -> Revision:
        return self._open_revision(self._variables)

    @cached_property
    def _cases(self) -> dict[str, Result]:
        return {case.id: case for case in self._revision.cases()}

    @property
    def acceptances(self) -> Acceptances:
        return self._revision.acceptances

    def cases(self, *, will_measure: bool) -> list[Result]:
        # A revision in the ini file must cost a run of other tests nothing.
        return list(self._cases.values()) if will_measure or self._is_flag else []

    def for_case(self, runner: Runner, result: Result, rename: Rename | None) -> Baseline:
        from pytest_infer.comparison.revision.case import RevisionBaseline

        own = Rename(result.test, by_name=True) if result.test and result.test in self._cases else None
        return RevisionBaseline(self._revision, runner, result, rename or own)

    def how_to_accept(self, result: Result, regressions: Sequence[Check], saving: SavingCommand) -> str:
        return acceptance.by_commit(result, regressions)

    def missing(self, ran: Sequence[Result], reasons: Mapping[str, str]) -> list[Result]:
        compared = {result.renamed_from for result in ran}
        return [
            as_missing(Result(id=test, test=test), f"{self._ref} has this case, and here {reason}")
            for test, reason in sorted(reasons.items())
            if test not in compared
        ]

    def for_workers(self) -> dict[str, Any]:
        start = self._variables
        return {
            name: start.get(name) for name in {*os.environ, *start} if os.environ.get(name) != start.get(name)
        }

    def close(self) -> None:
        if "_revision" in vars(self):
            self._revision.close()
