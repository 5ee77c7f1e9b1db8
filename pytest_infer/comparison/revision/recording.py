"""What the other side notes while it runs a case, and what the candidate's side reads back."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_infer.backends.protocol import Arrays
from pytest_infer.comparison.revision import external_data, samples
from pytest_infer.comparison.revision.sample_files import SampleFiles
from pytest_infer.comparison.sink import Sink
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.timing_order import TimingOrder
from pytest_infer.devices import machine
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.session import Session
from pytest_infer.models.batch_axes import Stated
from pytest_infer.models.model import Model, changed
from pytest_infer.models.server_url import is_server
from pytest_infer.settings import secrets

# pytest sets these anew for each test and worker.
_PYTESTS_OWN = ("PYTEST_CURRENT_TEST", "PYTEST_VERSION", "PYTEST_XDIST")


@dataclass(frozen=True, kw_only=True)
class TimedRecord:
    """All that it takes to time one of the other side's benchmarks again, in pairs with the candidate's."""

    path: str
    """The build. A model file is kept under `sha256` too, since a fixture's may not last."""
    sha256: str | None
    source: str
    shapes: Mapping[str, Sequence[int]]
    batch_axis: Stated = "auto"
    pipeline: str | None = None
    options: Mapping[str, Any]
    batches: Sequence[Arrays]
    variables: Mapping[str, str | None]
    """What its conftests and fixtures changed. None is a variable that they removed."""
    import_paths: Sequence[str]
    folder: str
    modules: Sequence[str]
    """The project's files that its engine imported, relative to the checkout."""

    def needed_files(self, *, is_kept: bool) -> list[str]:
        """What a later load reads and no cache keeps, such as weights that a fixture put in `tmp_path`."""
        named = map(str, self.options.values())
        files = [path for path in named if path.startswith(os.sep) and os.path.exists(path)]  # noqa: PTH110
        return files if is_kept or is_server(self.path) else [*files, self.path]


@dataclass(kw_only=True)
class Recording(Sink):
    """The sink of the other side's pytest, which also notes how to time its case again."""

    is_candidate = False
    checkout: Path
    start_variables: Mapping[str, str]
    candidate_data: str | None
    """From `samples.identity`."""
    ask_for_samples: Callable[[], Mapping[str, Any]]
    sample_files: SampleFiles
    own_data: str | None = None
    keeps_samples: bool = False
    """True if its samples are not the candidate's, and are the same data after its own code."""
    other_samples: str | None = None
    """Why the two sides could not be given the same samples."""
    records: dict[str, TimedRecord] = field(default_factory=dict)
    needs_whole_timings: bool = False
    modules: set[str] = field(default_factory=set)
    originals: list[str] = field(default_factory=list)
    """The files that its model is a temporary copy of."""

    def model(self, own: Model) -> Model:
        variants = {precision: self._loadable(file) for precision, file in own.variants.items()}
        path = self._loadable(own.path)
        return changed(own, path, variants=variants) if self.originals else own

    def _loadable(self, source: Path | str) -> Path | str:
        if not isinstance(source, Path):
            return source
        path, originals = external_data.joined(source)
        self.originals += map(str, originals)
        return path

    def dataset(self, session: Session, own: Dataset | None, count: int | None, batch: int) -> Dataset | None:
        """The test's own dataset, with the candidate's samples in it if those are other data."""
        if own is None or self.candidate_data is None:
            self.other_samples = "only one side has a dataset" if own or self.candidate_data else None
            return own
        self.sample_files.begin_case()
        data = session.samples(own)
        self.own_data = samples.identity(data, count, batch)
        if self.own_data == self.candidate_data:
            return own
        answer = self.ask_for_samples()
        self.keeps_samples = samples.differ_by_code(own, data, count, batch, answer, self.sample_files)
        self.other_samples = None if self.keeps_samples else answer.get("problem")
        if self.other_samples:
            return own
        used = own if self.keeps_samples else samples.adopt(own, answer)
        session.samples(used).set_timing_order(batch, count, TimingOrder(answer["timing_order"].tolist()))
        return used

    def keep(self, model: Path, sha256: str | None) -> None:
        # A file that the candidate has lent stays where it is, so that the cache holds no copy of it.
        is_lent = model.is_relative_to(self.checkout) and not model.resolve().is_relative_to(self.checkout)
        if not (is_lent or self.originals):
            super().keep(model, sha256)

    def scored(self, runner: Runner) -> None:
        super().scored(runner)
        self._note_engine(runner)

    def read_brief_timings(self) -> None:
        self.needs_whole_timings = True

    def _note_engine(self, runner: Runner) -> list[str]:
        modules = relative_to(self.checkout, runner.engine().module_files())
        self.modules.update(modules)
        return modules

    def timed(self, runner: Runner, label: str, batches: Sequence[Arrays]) -> None:
        super().timed(runner, label, batches)
        build = runner.own_build
        self.records[label] = TimedRecord(
            path=str(build.path),
            sha256=build.sha256,
            source=str(build.spec.model_file()),
            shapes=build.spec.model.shapes,
            batch_axis=build.spec.model.batch_axis,
            pipeline=build.spec.model.pipeline,
            options=dict(build.spec.options),
            batches=batches,
            variables=changed_variables(self.start_variables),
            import_paths=list(map(str, sys.path)),
            folder=str(Path.cwd()),
            modules=self._note_engine(runner),
        )


def without_secrets(record: Mapping[str, Any]) -> dict[str, Any]:
    """A case's record as the cache keeps it: with no key in its options, and each variable as a digest."""
    timed = {
        label: side
        | secrets.masked({"options": side["options"]})
        | {"variables": {name: _digest(name, value) for name, value in side["variables"].items()}}
        for label, side in record.get("timed", {}).items()
    }
    return {**record, "timed": timed}


def with_secrets(
    stored: Mapping[str, Any], options: Mapping[str, Any], tree: Path, checkout: Path
) -> dict[str, Any] | None:
    """The reverse, with the candidate's options and variables. None if those lack one of the values."""
    known = {
        _digest(name, each): each
        for name, value in os.environ.items()
        for each in (value, value.replace(str(tree), str(checkout)))
    }
    timed = {}
    for label, side in stored["timed"].items():
        filled = secrets.unmasked({"options": side["options"]}, {"options": options})
        digests = side["variables"]
        if secrets.has_placeholder(filled) or any(each and each not in known for each in digests.values()):
            return None
        timed[label] = (
            side | filled | {"variables": {name: known.get(each) for name, each in digests.items()}}
        )
    return {**stored, "timed": timed}


def conditions_of_answers(start: Mapping[str, str], threads: int) -> str:
    """A digest of what may change a build's outputs, beside the build. `start` has the first variables."""
    changed = [_digest(name, value) or name for name, value in changed_variables(start).items()]
    return hashlib.sha256(repr([changed, threads, machine.fingerprint()]).encode()).hexdigest()


def _digest(name: str, value: str | None) -> str | None:
    return None if value is None else hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()


def changed_variables(start: Mapping[str, str]) -> dict[str, str | None]:
    names = sorted(name for name in {*start, *os.environ} if not name.startswith(_PYTESTS_OWN))
    return {name: os.environ.get(name) for name in names if os.environ.get(name) != start.get(name)}


def relative_to(folder: Path, files: Iterable[str]) -> list[str]:
    """Those of the files that are the project's, relative to its folder."""
    ours = Path(__file__).parents[2]
    inside = (Path(file) for file in files if file.startswith(f"{folder}{os.sep}"))
    return sorted(
        file.relative_to(folder).as_posix()
        for file in inside
        if not file.is_relative_to(ours) and not any(part.endswith("-packages") for part in file.parts)
    )
