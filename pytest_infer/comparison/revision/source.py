"""The baseline of `--infer-against`, for a whole run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from pytest_infer.comparison.baseline import Baseline, SavingCommand
from pytest_infer.comparison.none import NoSource
from pytest_infer.results.run import as_missing
from pytest_infer.results.schema import Result
from pytest_infer.verdicts.acceptance import without_parameters
from pytest_infer.verdicts.renames import Rename

if TYPE_CHECKING:
    from pytest_infer.comparison.revision.revision import Revision
    from pytest_infer.engine.runner import Runner


class RevisionSource(NoSource):
    """A git revision. It is opened on first use, so that it costs a run of other tests nothing."""

    is_selected_alike = True

    def __init__(self, ref: str, open_revision: Callable[[], Revision], *, is_flag: bool = False) -> None:
        self._ref, self._open_revision, self._is_flag = ref, open_revision, is_flag

    @cached_property
    def _revision(self) -> Revision:
        return self._open_revision()

    @cached_property
    def _listed(self) -> dict[str, Result]:
        """Its cases by their ids. A case or a file that skips on a condition has the outcome `skipped`."""
        return {case.id: case for case in self._revision.cases()}

    def cases(self, *, will_measure: bool) -> list[Result]:
        # A revision in the ini file must cost a run of other tests nothing.
        listed = self._listed.values() if will_measure or self._is_flag else ()
        return [case for case in listed if case.outcome != "skipped"]

    def for_case(self, runner: Runner, result: Result, rename: Rename | None) -> Baseline:
        from pytest_infer.comparison.revision.case import RevisionBaseline

        counterpart = rename or Rename(str(result.test), by_name=True)
        listed = self._listed.get(counterpart.test) or self._listed.get(counterpart.test.partition("::")[0])
        return RevisionBaseline(self._revision, runner, result, counterpart, listed)

    def how_to_accept(self, saving: SavingCommand) -> str:
        return "If that is intended, deselect this case for this one change, and merge it."

    def runs(self, test: str) -> bool:
        return not self._revision.skips(test)

    def missing(self, ran: Sequence[Result], reasons: Mapping[str, str]) -> list[Result]:
        compared = {result.renamed_from for result in ran}
        tests = {without_parameters(str(result.test)) for result in ran}
        return [
            self._revision.acceptances.applied_to(
                as_missing(Result(id=test, test=test), f"{self._ref} has this case, and here {reason}"),
                whole_test=without_parameters(test) not in tests,
            )
            for test, reason in sorted(reasons.items())
            if test not in compared
        ]

    def close(self) -> None:
        if "_revision" in vars(self):
            self._revision.close()
