"""A baseline on disk: `results.json`, and under `models/` the models that its entries ran."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_infer.baseline import kept_models, update
from pytest_infer.errors import InputError
from pytest_infer.results import results_file
from pytest_infer.results.run import Run
from pytest_infer.results.schema import SHA256, Key, Result
from pytest_infer.storage import atomic
from pytest_infer.verdicts.match import Entries

_RESULTS = "results.json"
_MODELS = "models"
_LOCK = ".lock"


@dataclass(frozen=True)
class Baseline:
    """The saved results that a run is compared with, and their models. Get one from `Baseline.open`."""

    file: Path
    entries: dict[Key, Result]
    on_controller: frozenset[str] = frozenset()
    """On a worker, the models that the controller's copy has. This host's copy must have them too."""
    host: str = ""

    @classmethod
    def open(cls, path: Path, *, may_be_absent: bool = False) -> Baseline:
        """`path` is a baseline's folder, or any results file."""
        file = path if path.is_file() else path / _RESULTS
        if file.exists() or file.is_symlink():
            passed = [result for result in results_file.read(file).results if result.outcome == "passed"]
            return cls(file, {result.key: result for result in passed})
        if may_be_absent:
            return cls(file, {})
        raise InputError(
            f"There is no baseline at {path}. Check the path, or make one with --infer-save-baseline={path}."
        )

    @classmethod
    def received(cls, file: Path, text: str, kept: Sequence[str], host: str) -> Baseline:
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

    def model_of(self, entry: Result) -> Path | None:
        path = kept_models.find(self.models, entry.model_sha256) if entry.model_sha256 else None
        if path is None and entry.model_sha256 in self.on_controller:
            raise InputError(
                f"Host {self.host} lacks the baseline's model {self.models / str(entry.model_sha256)}. "
                "Copy the baseline's folder there from the controller."
            )
        return path


def require_savable(folder: Path, reports: Iterable[Path] = ()) -> None:
    """Finds out before the run what would stop the save after it, or undo it."""
    if (folder / _RESULTS).resolve() in [path.resolve() for path in reports]:
        raise InputError(
            f"The report would overwrite the baseline {folder / _RESULTS}. Give --infer-report another path."
        )
    if folder.is_file() or folder.suffix.lower() == ".json":
        raise InputError(
            f"--infer-save-baseline takes a folder, not the file {folder}. For a file, use --infer-report."
        )
    Baseline.open(folder, may_be_absent=True)
    try:
        atomic.require_writable(folder)
    except OSError as error:
        raise _unsaved(folder, error) from None


def save(folder: Path, results: Sequence[Result], staged: Path, against: Baseline | None) -> int:
    """Merges passing results into a baseline, and returns how many entries changed.

    `staged` holds their models. With `against`, the baseline that judged them, nothing gets worse.
    """
    from filelock import FileLock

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
            current = Baseline.open(folder, may_be_absent=True)
            entries = dict(current.entries)
            if against and against.file.resolve() != current.file.resolve():
                ran = {result.key for result in results}
                entries |= {
                    key: update.carried(entry)
                    for key, entry in against.entries.items()
                    if key in ran or key not in entries
                }
            for result in results:
                saved = entries.get(result.key) if against else None
                entries[result.key] = update.advanced(saved, result) if saved else update.accepted(result)
            _write(current, entries.values(), [staged, *([against.models] if against else [])])
    except OSError as error:
        raise _unsaved(folder, error) from None
    return sum(entry != current.entries.get(key) for key, entry in entries.items())


def _write(baseline: Baseline, entries: Iterable[Result], sources: Sequence[Path]) -> None:
    """Adds models before the file that names them and removes them after it, so a kill breaks nothing."""
    ordered = sorted(entries, key=lambda entry: [str(part) for part in entry.key])
    needed = {entry.model_sha256 for entry in ordered if entry.model_sha256}
    for sha256 in sorted(needed):
        if model := next(filter(None, (kept_models.find(source, sha256) for source in sources)), None):
            kept_models.keep(baseline.models, model, sha256)
    machine = ordered[0].machine if ordered else {}
    atomic.write_text(baseline.file, results_file.render(Run(ordered, machine), sort_keys=True))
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
