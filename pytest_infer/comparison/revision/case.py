"""The other side of one case, as a baseline with one entry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.server import Message
from pytest_infer.comparison.revision import dependencies, isolation, samples
from pytest_infer.comparison.revision.recording import TimedSide, changed_variables, relative_to
from pytest_infer.comparison.revision.revision import Revision
from pytest_infer.comparison.saved.store import Baseline
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import EngineError, InputError
from pytest_infer.models.model import Model
from pytest_infer.results.schema import Result


class OtherCase:
    """Has the other revision run the test that stands for today's, or takes what it gave from the cache."""

    def __init__(self, revision: Revision, runner: Runner, test: str, *, needs_evidence: bool) -> None:
        self.title = revision.title
        self.notes: list[str] = []
        self.failure: str | None = None
        """Why the other side's test failed, if it did."""
        self._revision, self._runner = revision, runner
        self._todays_data = self._identity()
        try:
            record = revision.run({"test": test, **self._case()}, self._place(), self._samples)
        except EngineError as error:
            record = {"result": Result(id=test, outcome="failed", message=str(error)).to_json(), "timed": {}}
        self._require_own_model(record.get("model_file"))
        self._sources: Sequence[str] = record.get("sources", ())
        self.same_samples = not record.get("other_samples")
        row = Result.from_json(record["result"])
        self.entry: Result | None = None
        if row.outcome == "skipped" and not row.metrics:
            self.notes.append(f"at {self.title} this case did not run, so it is new: {row.message}")
        elif not needs_evidence or record.get("own_data") == self._todays_data:
            self.entry = self._as_entry(row, record)
        self._timed = {prefix: TimedSide(**side) for prefix, side in record["timed"].items()}
        self.baseline = Baseline(revision.home / "results.json", {})

    def timed(self, prefix: str) -> TimedSide | None:
        return self._timed.get(prefix)

    def build(self, side: TimedSide) -> Build:
        """The other side's build, to be loaded where its own code is."""
        revision, spec = self._revision, self._runner.spec
        path = self.baseline.model(side.sha256) or Path(side.path)
        source = side.source if Path(side.source).exists() else path
        model = Model(source, name=spec.model.name, shapes=side.shapes, batch_axis=side.batch_axis)
        environment = Environment(revision.python)
        # A file that our own backend loads can share today's processes, which evens out their biases.
        if side.sha256 is None or side.modules or side.variables or self._todays_variables():
            assert revision.checkout
            variables = {
                name: value
                for name, value in {**revision.variables, **side.variables}.items()
                if value is not None
            }
            environment = Environment(
                revision.python,
                fixed_variables=tuple(variables.items()),
                fixed_paths=tuple(side.import_paths),
                folder=side.folder,
                startup=str(isolation.STARTUP_FILE),
                forkable=side.variables == self._todays_variables(),
            )
        spec = replace(spec, model=model, options=side.options)
        return Build(spec, path, environment=environment, owner=f"{self.title}'s ")

    def is_unchanged(self, side: TimedSide, batches: Sequence[Arrays]) -> bool:
        """True if today's engine can be shown to do the very same work, so that pairs would show nothing."""
        revision, today = self._revision, self._runner.own_build
        same_setup = (side.sha256, side.options, side.variables) == (
            today.sha256,
            today.spec.options,
            self._todays_variables(),
        )
        if revision.python or not same_setup or not _equal(side.batches, batches):
            return False
        used = relative_to(revision.tree, self._runner.engine().module_files())
        if side.sha256 and not (used or side.modules):
            return True
        checkout = revision.home / "tree"
        # Code that a fixture wrote, or that an installed copy holds, is in no file that git compares.
        same_entry = str(today.path) == side.path or side.path.removeprefix(f"{checkout}/") in used
        if not (used and used == list(side.modules) and (side.sha256 or same_entry)):
            return False
        # The tests count too, since a fixture may write what the model's code then reads.
        return not dependencies.can_reach(revision.changed, {*used, *self._sources}, checkout)

    def _require_own_model(self, file: str | None) -> None:
        tree = self._revision.tree
        if file and any(name in self._revision.changed for name in relative_to(tree, [file])):
            raise InputError(
                f"The test of {self.title} runs {file}, which is the working tree's and has changed, so it "
                "would be compared with itself. Name the model relative to the test file, and not by an "
                "absolute path. To merge that fix, run once with --infer-against= alone."
            )

    def _todays_variables(self) -> dict[str, str | None]:
        changed = changed_variables(self._revision.invocation.variables)
        return {name: value for name, value in changed.items() if self._revision.variables.get(name) != value}

    def _identity(self) -> str | None:
        runner, data = self._runner, self._runner.samples()
        return None if data is None else samples.identity(data, runner.settings.samples, self._batch)

    @property
    def _batch(self) -> int:
        return self._runner.spec.batch if self._runner.has_model else 1

    def _case(self) -> Message:
        """What the two sides must share in order to be comparable."""
        settings = self._runner.settings
        return {
            "batch": self._batch,
            "samples": settings.samples,
            "threads": settings.threads,
            "data": self._todays_data,
        }

    def _place(self) -> Message:
        """The other side runs on the devices that this test has leased, while this test waits."""
        runner = self._runner
        if not runner.has_model:
            return {"devices": None}
        place = runner.allocator.place(runner.spec.backend, runner.spec.options)
        return {"devices": place.device_names}

    def _samples(self) -> Message:
        runner, data = self._runner, self._runner.samples()
        assert runner.dataset is not None
        assert data is not None
        try:
            return samples.export(runner.dataset, data, runner.settings.samples, self._batch)
        except TypeError as error:
            return {"problem": f"the samples changed, and today's cannot be sent to the other side: {error}"}

    def _as_entry(self, entry: Result, record: Mapping[str, Any]) -> Result:
        if entry.outcome == "failed":
            self.failure = f"at {self.title} this test failed: {entry.message}"
        if record.get("threads", self._runner.settings.threads) != self._runner.settings.threads:
            self.notes.append(f"{self.title} has threads={record['threads']}, and was run with today's")
        if not self.same_samples:
            self.notes.append(record["other_samples"])
        elif (data := self._runner.samples()) is not None:
            # Its labels may be numbered otherwise, but its samples are today's.
            todays = data.fingerprints(data.subset(self._runner.settings.samples))
            for behind in entry.scored_on.values():
                behind.pop("dataset_v1", None)
                behind.update(todays)
        entry.checks = []
        return entry


def _equal(ours: Sequence[Arrays], theirs: Sequence[Arrays]) -> bool:
    return len(ours) == len(theirs) and all(
        one.keys() == other.keys()
        and all(one[n].dtype == other[n].dtype and np.array_equal(one[n], other[n]) for n in one)
        for one, other in zip(ours, theirs, strict=True)
    )
