"""The baseline of `--infer-baseline`: a folder that an earlier run saved, or its report."""

from __future__ import annotations

import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.comparison.baseline import Baseline, SavingCommand
from pytest_infer.comparison.folder import store
from pytest_infer.comparison.folder.store import BaselineFolder
from pytest_infer.comparison.none import NoBaseline, NoSource
from pytest_infer.errors import InputError
from pytest_infer.results.run import as_missing
from pytest_infer.results.schema import Check, Result
from pytest_infer.settings import Settings
from pytest_infer.verdicts import acceptance
from pytest_infer.verdicts.match import Match
from pytest_infer.verdicts.renames import Rename

if TYPE_CHECKING:
    from pytest_infer.backends.protocol import Arrays
    from pytest_infer.engine.runner import Runner
    from pytest_infer.engine.spec import Build


class SavedBaseline(NoBaseline):
    """One case's entry in a saved baseline, and the models that were kept for it."""

    def __init__(self, folder: BaselineFolder, runner: Runner, result: Result, rename: Rename | None) -> None:
        self._folder, self._runner, self._result, self._rename = folder, runner, result, rename

    def prepare(self) -> Sequence[str]:
        from pytest_infer.comparison.data import shares_model_or_data

        if rename := self._rename:
            entries = self._folder.index.of_test(rename.test, self._runner.settings.target)
            if rename.by_name or any(shares_model_or_data(self._runner, each) for each in entries):
                self.former_test = rename.test
        return ()

    def match(self) -> Match:
        # It is looked up each time, since a log can change what the case is.
        return self._folder.index.match(self._result)

    def kept_model(self, sha256: str | None) -> Path | None:
        return self._folder.model(sha256)

    def build_for(self, label: str) -> Build | None:
        from pytest_infer.comparison.kept_builds import as_baseline_build

        own, entry = self._runner.own_build, self._entry
        # A baseline keeps no code, so the candidate's stands in, with the baseline's interpreter and options.
        is_own = own.is_code or entry.model_sha256 == own.sha256
        path = own.path if is_own else self.kept_model(entry.model_sha256)
        return as_baseline_build(self._runner, own.spec, path, entry.options) if path else None

    def is_unchanged(self, label: str, batches: Sequence[Arrays]) -> bool:
        own, entry = self._runner.own_build, self._entry
        if own.is_code or entry.model_sha256 != own.sha256:
            return False
        # The kept copy is not needed now, but damage to it should be found before it is.
        self._folder.model(entry.model_sha256, required=False)
        return entry.options == own.spec.stored_options and self._runner.settings.baseline_python is None

    @property
    def _entry(self) -> Result:
        entry = self.match().entry
        assert entry
        return entry


class SavedSource(NoSource):
    """A saved baseline, for a whole run. `sent` is what the controller gave a worker."""

    def __init__(self, settings: Settings, sent: Mapping[str, Any] | None, *, is_flag: bool) -> None:
        assert settings.baseline
        self._settings, self._path, self._is_flag = settings, settings.baseline, is_flag
        self._reading = ExitStack()
        if sent:
            own = self._path if self._path.suffix == ".json" else self._path / store.RESULTS
            file = Path(sent["file"]) if os.access(sent["file"], os.R_OK) else own
            self._folder = BaselineFolder.received(file, sent["text"], sent["kept"], platform.node())
            return
        with ExitStack() as reading:
            reading.enter_context(store.reading(self._path))
            self._folder = BaselineFolder.open(self._path, may_be_absent=settings.saves_to_baseline)
            if self._folder.file.resolve() in [path.resolve() for path in settings.reports]:
                raise InputError(
                    f"The report would overwrite the baseline {self._folder.file}, and so lose it. "
                    "Give --infer-report another path."
                )
            self._reading = reading.pop_all()

    def cases(self, *, will_measure: bool) -> list[Result]:
        return [entry for entry in self._folder.entries.values() if entry.target == self._settings.target]

    def for_case(self, runner: Runner, result: Result, rename: Rename | None) -> Baseline:
        return SavedBaseline(self._folder, runner, result, rename)

    def how_to_accept(self, result: Result, regressions: Sequence[Check], saving: SavingCommand) -> str:
        path = self._path
        if path.is_file() and path.name != store.RESULTS:
            return f"To accept that, put a report of this run in the place of {path.name}."
        return acceptance.by_saving(saving(path.parent if path.is_file() else path))

    def missing(self, ran: Sequence[Result], reasons: Mapping[str, str]) -> list[Result]:
        index = self._folder.index
        # An entry under the id of a test that ran is left from another model.
        replaced = {
            str(result.test): "its test has another model" for result in ran if not result.renamed_from
        }
        reasons = {**replaced, **reasons}
        # An entry that lent its model to another batch size was not measured itself.
        covering = [
            each for each in ran if not each.renamed_from or _same_batch(each, index.match(each).entry)
        ]
        return [
            as_missing(entry, reasons[test])
            for entry in index.without_result(covering)
            if (test := entry.test or entry.id) in reasons and entry.target == self._settings.target
        ]

    def require_a_match(self, results: Sequence[Result]) -> None:
        settings, folder = self._settings, self._folder
        if (settings.saves_to_baseline and not folder.entries) or settings.drop_missing:
            return
        # An ini file's baseline is no reason to fail a run of other tests.
        if (results or self._is_flag) and all(folder.index.match(result) == Match() for result in results):
            example = next((f" It has {entry.id}{_target(entry)}." for entry in folder.entries.values()), "")
            ran = next((f" This run has {result.test}{_target(result)}." for result in results), "")
            raise InputError(
                f"The baseline {self._path} matches no case of this run, so nothing was compared."
                f"{example}{ran} Check --infer-target and the selection, or save these cases first, "
                "without --infer-baseline."
            )

    def save(
        self, folder: Path, passed: Sequence[Result], staged: Path, drop: Sequence[Result] | None
    ) -> int:
        if self._settings.saves_to_baseline:
            # Otherwise this run's own lock would keep the save from removing any model.
            self.close()
        return store.save(folder, passed, staged, self._folder, drop)

    def for_workers(self) -> dict[str, Any]:
        # The controller's entries go to every worker, so that a stale copy on a host is never the judge.
        folder = self._folder
        return {"text": folder.to_text(), "file": str(folder.file), "kept": folder.kept()}

    def close(self) -> None:
        self._reading.close()


def _same_batch(result: Result, entry: Result | None) -> bool:
    return entry is None or entry.batch == result.batch


def _target(result: Result) -> str:
    return f" (model {result.model}, target {result.target or 'none'})"
