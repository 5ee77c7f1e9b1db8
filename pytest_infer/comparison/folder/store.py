"""A baseline on disk: `results.json`, and under `models/` the models that its entries ran."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_infer.comparison.folder import kept_models, update
from pytest_infer.errors import InputError
from pytest_infer.results import results_file
from pytest_infer.results.run import Run
from pytest_infer.results.schema import SHA256, Key, Result
from pytest_infer.storage import atomic
from pytest_infer.storage.folder_lock import folder_lock
from pytest_infer.verdicts.match import Entries
from pytest_infer.verdicts.renames import Named

RESULTS = "results.json"
_MODELS = "models"
_LOCK = ".lock"


@dataclass(frozen=True)
class BaselineFolder:
    """The saved results that a run is compared with, and their models. Get one from `BaselineFolder.open`."""

    file: Path
    entries: dict[Key, Result]
    on_controller: frozenset[str] = frozenset()
    """On a worker, the models that the controller's copy has. This host's copy must have them too."""
    host: str = ""

    @classmethod
    def open(cls, path: Path, *, may_be_absent: bool = False) -> BaselineFolder:
        """`path` is a baseline's folder, or any results file."""
        file = path if path.is_file() else path / RESULTS
        if file.exists() or file.is_symlink():
            run = results_file.read(file)
            # A report has one commit, and a baseline has one for each entry.
            origin = run.origin
            rows = [
                update.stamped(row, origin.commit, is_clean=not origin.edited) if origin.commit else row
                for row in run.results
            ]
            # A report's failed case must not pass as new in the next run.
            failed = {row.key: update.restored(row) for row in rows if row.outcome == "failed"}
            return cls(file, failed | {row.key: row for row in rows if row.outcome == "passed"})
        if may_be_absent:
            return cls(file, {})
        raise InputError(
            f"There is no baseline at {path}. Check the path, or make one with --infer-save-baseline={path}."
        )

    @classmethod
    def received(cls, file: Path, text: str, kept: Sequence[str], host: str) -> BaselineFolder:
        """A worker's view: the controller's entries, with models beside `file` on this host."""
        return cls(
            file,
            {entry.key: entry for entry in results_file.parse(text, file).results},
            frozenset(kept),
            host,
        )

    @cached_property
    def index(self) -> Entries:
        return Entries(self.entries.values())

    def to_text(self) -> str:
        return results_file.render(Run(list(self.entries.values())))

    @property
    def models(self) -> Path:
        return self.file.parent / _MODELS

    def kept(self) -> list[str]:
        return [path.name for path in self.models.glob("*") if SHA256.fullmatch(path.name)]

    def model(self, sha256: str | None, *, required: bool = True) -> Path | None:
        """A kept model, verified, or None if the baseline does not have it.

        A worker that lacks a `required` model, which the controller has, fails the test.
        """
        path = kept_models.find(self.models, sha256) if sha256 else None
        if path is None and required and sha256 in self.on_controller:
            raise InputError(
                f"Host {self.host} lacks the baseline's model {self.models / str(sha256)}. "
                "Copy the baseline's folder there from the controller."
            )
        return path


def reading(path: Path) -> AbstractContextManager[object]:
    """While this is held, a save by another run removes none of the baseline's models."""
    return folder_lock(path.parent if path.is_file() else path, shared=True)


def require_savable(folder: Path, reports: Iterable[Path] = ()) -> None:
    """Finds out before the run what would stop the save after it, or undo it."""
    if (folder / RESULTS).resolve() in [path.resolve() for path in reports]:
        raise InputError(
            f"The report would overwrite the baseline {folder / RESULTS}. Give --infer-report another path."
        )
    if folder.is_file() or folder.suffix.lower() == ".json":
        raise InputError(
            f"--infer-save-baseline takes a folder, not the file {folder}. For a file, use --infer-report."
        )
    BaselineFolder.open(folder, may_be_absent=True)
    try:
        atomic.require_writable(folder)
    except OSError as error:
        raise _unsaved(folder, error) from None


@dataclass(frozen=True)
class Saving:
    """What a run has to save."""

    folder: Path
    results: Sequence[Result]
    """Its passing cases."""
    staged: Path
    """The folder that holds their models."""
    gone: Sequence[Result] = ()
    """The entries to drop."""
    drops_unmeasured: bool = False
    """True to drop whatever the results' tests have stopped measuring, too."""
    commit: str | None = None
    is_clean: bool = False
    """True if the commit has all of the code that ran."""
    knows: Callable[[str | None], bool] = lambda commit: False
    """Says whether git has a commit."""


def save(saving: Saving, against: BaselineFolder | None) -> int:
    """Merges passing results into a baseline, and returns how many entries changed.

    With `against`, the baseline that judged them, nothing gets worse unless a commit accepted that.
    """
    from filelock import FileLock

    folder, staged = saving.folder, saving.staged
    results = [update.stamped(each, saving.commit, is_clean=saving.is_clean) for each in saving.results]
    _require_distinct(results)
    for result in results:
        if result.model_sha256 and not (staged / result.model_sha256).exists():
            raise InputError(
                f"The model of {result.id} did not reach the controller from host {result.host}, so nothing "
                "was saved. Above 1 GB, or with a full disk here, save the baseline on that host itself."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            # Read again, since another run may have saved meanwhile.
            current = BaselineFolder.open(folder, may_be_absent=True)
            entries = _merged(current, results, against)
            if saving.drops_unmeasured:
                entries |= {
                    each.key: update.without_unmeasured(entries[each.key], each)
                    for each in results
                    if each.key in entries
                }
            for result in results:
                if against and _is_as_before(
                    entries.get(result.key), current.entries.get(result.key), result, saving
                ):
                    entries[result.key] = current.entries[result.key]
            dropped = {entry.key for entry in saving.gone}
            entries = {key: entry for key, entry in entries.items() if key not in dropped}
            _write(current, entries.values(), staged, against)
    except OSError as error:
        raise _unsaved(folder, error) from None
    return sum(entry != current.entries.get(key) for key, entry in entries.items())


def _is_as_before(entry: Result | None, old: Result | None, result: Result, saving: Saving) -> bool:
    """True if only its commit would change, which is no reason to rewrite an entry."""
    if entry is None or old is None or result.accepted or replace(entry, saved_at=old.saved_at) != old:
        return False
    has_code = not saving.is_clean or all(
        saving.knows(each.commit) for each in old.measurements if each.operation != "load"
    )
    return saving.commit is None or (saving.knows(old.saved_at) and has_code)


def _merged(
    current: BaselineFolder, results: Sequence[Result], against: BaselineFolder | None
) -> dict[Key, Result]:
    entries = dict(current.entries)
    if against is None:
        return entries | {result.key: update.accepted(result) for result in results}
    judged = {result.key: against.index.match(result).entry for result in results}
    if against.file.resolve() != current.file.resolve():
        used = {entry.key for entry in judged.values() if entry}
        carried = {
            key: update.carried(e) for key, e in against.entries.items() if key in used or key not in entries
        }
        entries |= carried
        judged = {key: entry and carried[entry.key] for key, entry in judged.items()}
    before = dict(entries)
    for result in results:
        old = judged[result.key]
        if old and _narrows_a_sweep(result, old, before.values()):
            result = replace(result, id=old.id, test=old.test, swept=old.swept)
        saved = before.get(result.key) or (old and before.get(old.key, old))
        if old and old.key not in judged and old.batch == result.batch and not _begins_a_sweep(result, old):
            # A renamed entry moves. One of another batch size stays, since another job may still run it.
            entries.pop(old.key, None)
        entries[result.key] = update.advanced(saved, result, old) if saved else update.accepted(result)
    return entries


def _narrows_a_sweep(result: Result, old: Result, entries: Iterable[Result]) -> bool:
    """The entry then keeps its id, since a run narrowed to another value would share the short one."""
    test = Named.of(old).unswept[0]
    siblings = (each for each in entries if each.key != old.key and Named.of(each).unswept[0] == test)
    return len(result.swept) < len(old.swept) and Named.of(result).unswept[0] == test and any(siblings)


def _begins_a_sweep(result: Result, old: Result) -> bool:
    """True if it does so without the entry's own threads and options, which another job may still run."""
    return len(result.swept) > len(old.swept) and (result.threads, result.options) != (
        old.threads,
        old.options,
    )


def _write(
    baseline: BaselineFolder, entries: Iterable[Result], staged: Path, against: BaselineFolder | None
) -> None:
    """Adds models before the file that names them and removes them after it, so a kill breaks nothing."""
    ordered = sorted(entries, key=lambda entry: [str(part) for part in entry.key])
    needed = {sha256 for entry in ordered for sha256 in entry.kept_models}
    for sha256 in sorted(needed):
        offered = (staged / sha256).exists() or (against and (against.models / sha256).exists())
        if not offered or kept_models.find(baseline.models, sha256):
            continue
        if model := kept_models.find(staged, sha256):
            kept_models.keep(baseline.models, model, sha256, kept_models.link)
        elif against and (model := kept_models.find(against.models, sha256)):
            kept_models.keep(baseline.models, model, sha256)
    machine = ordered[0].machine if ordered else {}
    atomic.write_text(baseline.file, results_file.render(Run(ordered, machine), sort_keys=True))
    with folder_lock(baseline.file.parent, shared=False) as alone:
        # A run that opened the baseline earlier may still need the old models. A later save removes them.
        if alone:
            kept_models.prune(baseline.models, needed)
    for leftover in filter(atomic.is_partial, list(baseline.file.parent.iterdir())):
        leftover.unlink(missing_ok=True)


def _require_distinct(results: Sequence[Result]) -> None:
    ids: dict[Key, str] = {}
    for result in results:
        if ids.setdefault(result.key, result.id) != result.id:
            raise InputError(
                f"{result.id} and {ids[result.key]} would share one baseline entry, so nothing was saved. "
                "Rename one, or keep one pytest configuration file, in a folder above both."
            )


def _unsaved(folder: Path, error: OSError) -> InputError:
    return InputError(
        f"The baseline cannot be saved in {folder}: {error.strerror}. What was there is unchanged. "
        "Make room, or give --infer-save-baseline a folder that you can write to."
    )
