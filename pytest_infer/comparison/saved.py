"""The baseline of `--infer-baseline`: a folder that an earlier run saved, or its report."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.comparison.baseline import Baseline, SavingCommand
from pytest_infer.comparison.folder import store
from pytest_infer.comparison.folder.store import BaselineFolder, Saving
from pytest_infer.comparison.none import NoBaseline, NoSource
from pytest_infer.comparison.revision.commits import Commits
from pytest_infer.comparison.revision.git import FULL_HISTORY
from pytest_infer.comparison.revision.source import RevisionSource
from pytest_infer.errors import InputError
from pytest_infer.results.run import as_missing
from pytest_infer.results.schema import Result
from pytest_infer.settings import Settings
from pytest_infer.verdicts import acceptance
from pytest_infer.verdicts.acceptance import CASE, MISSING, Acceptances, without_parameters
from pytest_infer.verdicts.match import Match
from pytest_infer.verdicts.renames import Rename

if TYPE_CHECKING:
    from pytest_infer.backends.protocol import Arrays
    from pytest_infer.comparison.revision.revision import Revision
    from pytest_infer.engine.runner import Runner
    from pytest_infer.engine.spec import Build

_HOW_TO_DROP = "To accept that they are gone, give the run that saves the baseline --infer-drop-missing."


class SavedBaseline(NoBaseline):
    """One case's entry in a saved baseline, and the models that were kept for it."""

    def __init__(self, source: SavedSource, runner: Runner, result: Result, rename: Rename | None) -> None:
        self._source, self._folder = source, source.folder
        self._runner, self._result, self._rename = runner, result, rename
        self._commits: dict[str, tuple[Baseline | None, Sequence[str]]] = {}

    def prepare(self) -> Sequence[str]:
        from pytest_infer.comparison.data import shares_model_or_data

        entries_of = partial(self._folder.index.of_test, target=self._runner.settings.target)
        if (rename := self._rename) and (
            rename.by_name
            or any(shares_model_or_data(self._runner, each) for each in entries_of(rename.test))
        ):
            self.former_test = rename.test
        entries = entries_of(self.former_test or str(self._result.test))
        # A log may yet change what the case is, so the entry is chosen as far as that is known now.
        if entry := self._folder.index.match(
            replace(self._result, renamed_from=self.former_test)
        ).entry or next(iter(entries), None):
            self.acceptances, self.commit = self._source.acceptances_for(entry), entry.saved_at
        return ()

    def at_commit(self, commit: str) -> tuple[Baseline | None, Sequence[str]]:
        if commit not in self._commits:
            try:
                self._commits[commit] = self._prepared_at(commit), ()
            except InputError as error:
                reason = str(error).partition("\n")[0]
                self._commits[commit] = (
                    None,
                    [f"the baseline's commit {commit:.10} cannot stand in for it: {reason}"],
                )
        return self._commits[commit]

    def _prepared_at(self, commit: str) -> Baseline:
        entry, revision = self._entry, self._source.revision_at(commit)
        baseline = revision.for_case(self._runner, self._result, Rename(entry.test or entry.id, by_name=True))
        baseline.prepare()
        if (match := baseline.match()) is None or match.entry is None:
            raise InputError(baseline.failure or "it does not run this case")
        # Against a saved baseline, the tolerances are the candidate's.
        baseline.tolerances = None
        return baseline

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
        if own.has_code or entry.pipeline or entry.model_sha256 != own.sha256:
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
    """A saved baseline, for a whole run.

    `root` is a folder of the project, and `open_revision` opens one of its commits. `sent` is what the
    controller gave a worker.
    """

    def __init__(
        self,
        settings: Settings,
        root: Path,
        open_revision: Callable[[str], Revision],
        sent: Mapping[str, Any] | None,
        *,
        is_flag: bool,
    ) -> None:
        assert settings.baseline
        self._settings, self._path, self._is_flag = settings, settings.baseline, is_flag
        self._commits, self._open_revision = Commits(root), open_revision
        self._revisions: dict[str, RevisionSource | InputError] = {}
        self._reading = ExitStack()
        if sent:
            own = self._path if self._path.suffix == ".json" else self._path / store.RESULTS
            file = Path(sent["file"]) if os.access(sent["file"], os.R_OK) else own
            self.folder = BaselineFolder.received(file, sent["text"], sent["kept"], platform.node())
            return
        with ExitStack() as reading:
            reading.enter_context(store.reading(self._path))
            self.folder = BaselineFolder.open(self._path, may_be_absent=settings.saves_to_baseline)
            if self.folder.file.resolve() in [path.resolve() for path in settings.reports]:
                raise InputError(
                    f"The report would overwrite the baseline {self.folder.file}, and so lose it. "
                    "Give --infer-report another path."
                )
            self._reading = reading.pop_all()

    def cases(self, *, will_measure: bool) -> list[Result]:
        return [entry for entry in self.folder.entries.values() if entry.target == self._settings.target]

    def for_case(self, runner: Runner, result: Result, rename: Rename | None) -> Baseline:
        return SavedBaseline(self, runner, result, rename)

    def acceptances_for(self, entry: Result) -> Acceptances | None:
        """What the commits accept that came after an entry was saved. None if git cannot tell."""
        # A squashed or rebased branch loses the commit at which it saved the baseline that it holds.
        commit = entry.saved_at if self._commits.has(entry.saved_at) else self._last_change
        return self._commits.acceptances_since(commit) if commit else None

    @cached_property
    def _last_change(self) -> str | None:
        return self._commits.last_change_of(self.folder.file)

    def revision_at(self, commit: str) -> RevisionSource:
        """One of the baseline's commits, with its tests collected. Raises an InputError if that fails."""
        for other, revision in self._revisions.items():
            if other != commit and isinstance(revision, RevisionSource):
                revision.close()
        if commit not in self._revisions:
            self._revisions[commit] = source = RevisionSource(commit, partial(self._open_revision, commit))
            try:
                if not self._commits.has(commit):
                    raise InputError(f"git does not have it here. {FULL_HISTORY}")
                source.cases(will_measure=True)
            except InputError as error:
                self._revisions[commit] = error
        if isinstance(found := self._revisions[commit], InputError):
            raise found
        return found

    def how_to_accept(self, saving: SavingCommand) -> str:
        path = self._path
        if path.is_file() and path.name != store.RESULTS:
            return f"To accept that, put a report of this run in the place of {path.name}."
        return acceptance.by_saving(saving(path.parent if path.is_file() else path))

    def missing(self, ran: Sequence[Result], reasons: Mapping[str, str]) -> list[Result]:
        index = self.folder.index
        # An entry under the id of a test that ran is left from another model.
        replaced = {
            str(result.test): "its test has another model" for result in ran if not result.renamed_from
        }
        reasons = {**replaced, **reasons}
        # An entry that lent its model to another batch size was not measured itself.
        covering = [
            each for each in ran if not each.renamed_from or _same_batch(each, index.match(each).entry)
        ]
        tests = {without_parameters(str(each.test)) for each in ran}
        missing = []
        for entry in index.without_result(covering):
            if (test := entry.test or entry.id) in reasons and entry.target == self._settings.target:
                row, accepting = as_missing(entry, reasons[test]), self.acceptances_for(entry)
                if self._settings.drop_missing:
                    row = replace(row, accepted={CASE: MISSING})
                elif accepting:
                    row = accepting.applied_to(row, whole_test=without_parameters(test) not in tests)
                else:
                    row.note(_HOW_TO_DROP)
                missing.append(row)
        return missing

    def require_a_match(self, results: Sequence[Result]) -> None:
        settings, folder = self._settings, self.folder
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

    def save(self, saving: Saving) -> int:
        if self._settings.saves_to_baseline:
            # Otherwise this run's own lock would keep the save from removing any model.
            self._reading.close()
        return store.save(saving, self.folder)

    def for_workers(self) -> dict[str, Any]:
        # The controller's entries go to every worker, so that a stale copy on a host is never the judge.
        folder = self.folder
        return {"text": folder.to_text(), "file": str(folder.file), "kept": folder.kept()}

    def close(self) -> None:
        self._reading.close()
        for revision in self._revisions.values():
            if isinstance(revision, RevisionSource):
                revision.close()


def _same_batch(result: Result, entry: Result | None) -> bool:
    return entry is None or entry.batch == result.batch


def _target(result: Result) -> str:
    return f" (model {result.model}, target {result.target or 'none'})"
