"""The baseline of a run that is compared with nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.comparison.baseline import Baseline, SavingCommand
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts.acceptance import Acceptances
from pytest_infer.verdicts.match import Match
from pytest_infer.verdicts.renames import Rename
from pytest_infer.verdicts.tolerances import Tolerances

if TYPE_CHECKING:
    from pytest_infer.backends.protocol import Arrays
    from pytest_infer.comparison.folder.store import Saving
    from pytest_infer.engine.runner import Runner
    from pytest_infer.engine.spec import Build


class NoBaseline:
    """A `Baseline` that has nothing. The other forms start from its answers."""

    title = "the baseline"
    commit: str | None = None
    is_stored = True
    former_test: str | None = None
    same_samples = False
    failure: str | None = None
    skipped = False
    tolerances: Tolerances | None = None
    acceptances: Acceptances | None = None

    def prepare(self) -> Sequence[str]:
        return ()

    def match(self) -> Match | None:
        return None

    def renew(self, failed: Sequence[Check]) -> bool:
        return False

    def doubt(self, *, as_of_a_save: bool = False) -> str | None:
        return None

    def at_commit(self, commit: str) -> tuple[Baseline | None, Sequence[str]]:
        return None, ()

    def kept_model(self, sha256: str | None) -> Path | None:
        return None

    def build_for(self, label: str) -> Build | None:
        return None

    def inputs_for(self, label: str) -> Sequence[Arrays] | None:
        return None

    def is_unchanged(self, label: str, batches: Sequence[Arrays]) -> bool:
        return False

    def close(self) -> None:
        pass


class NoSource:
    """A `BaselineSource` that has nothing. The other forms start from its answers."""

    is_selected_alike = False

    def cases(self, *, will_measure: bool) -> list[Result]:
        return []

    def for_case(self, runner: Runner, result: Result, rename: Rename | None) -> Baseline:
        return NoBaseline()

    def how_to_accept(self, saving: SavingCommand) -> str:
        return ""

    def runs(self, test: str) -> bool:
        return True

    def missing(self, ran: Sequence[Result], reasons: Mapping[str, str]) -> list[Result]:
        return []

    def require_a_match(self, results: Sequence[Result]) -> None:
        pass

    def save(self, saving: Saving) -> int:
        from pytest_infer.comparison.folder import store

        return store.save(saving, None)

    def for_workers(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass
