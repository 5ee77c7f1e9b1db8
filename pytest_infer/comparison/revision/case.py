"""The baseline of one case under `--infer-against`: what the same test gives in another revision."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.server import Message
from pytest_infer.comparison.folder import kept_models
from pytest_infer.comparison.none import NoBaseline
from pytest_infer.comparison.revision import dependencies, isolation, loaded_files, samples, self_comparison
from pytest_infer.comparison.revision.packages.overlay import PackageMissing
from pytest_infer.comparison.revision.recording import (
    TimedRecord,
    changed_variables,
    conditions_of_answers,
    relative_to,
)
from pytest_infer.comparison.revision.revision import Revision
from pytest_infer.engine.answers import Answers
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import EngineError
from pytest_infer.models.factory import Factory
from pytest_infer.models.model import Model, changed
from pytest_infer.models.server_url import is_url, url_of
from pytest_infer.results.metrics import built_in
from pytest_infer.results.schema import Check, Result
from pytest_infer.settings.secrets import masked
from pytest_infer.verdicts.acceptance import without_parameters
from pytest_infer.verdicts.match import Match, match_of
from pytest_infer.verdicts.renames import Rename
from pytest_infer.verdicts.tolerances import Tolerances


class RevisionBaseline(NoBaseline):
    """One case of another revision. `counterpart` names its test there, and `listed` is that, if any."""

    is_stored = False

    def __init__(
        self, revision: Revision, runner: Runner, result: Result, counterpart: Rename, listed: Result | None
    ) -> None:
        self.title, self.commit = revision.title, revision.commit
        self._revision, self._runner, self._result, self._counterpart = revision, runner, result, counterpart
        self.acceptances, self._listed = revision.acceptances, listed
        self._entry: Result | None = None
        self._timed: dict[str, TimedRecord] = {}
        self._record: Message = {}

    def prepare(self) -> Sequence[str]:
        """Has the other revision's pytest run the case, or takes what it gave from the cache."""
        return self._run(afresh=False, may_be_brief=self._may_be_brief())

    def _may_be_brief(self) -> bool:
        """False if the other side's own timings count, as for a tolerance in milliseconds."""
        tolerances = self._runner.settings.tolerances
        has_absolute = any(
            not each.relative and (info := built_in(name)) and info.is_timed
            for name, each in tolerances.items()
        )
        test = without_parameters(self._counterpart.test)
        return not has_absolute and test not in self._revision.tests_that_read_timings

    def renew(self, failed: Sequence[Check]) -> bool:
        # Only pairs may judge beside a brief benchmark. What they cannot, a whole one must.
        scores = self._result.scores
        needs_whole = any(
            each.metric not in scores and (each.kind != "paired" or each.verdict == "unjudged")
            for each in failed
        )
        is_brief = bool(self._record.get("is_brief"))
        if not (self._record.get("is_cached") or (is_brief and needs_whole)):
            return False
        if all(each.pairs for each in failed) and self._timed_the_commits_own_file():
            return False
        before, self._entry, self.failure = self._timed, None, None
        self._run(afresh=True, may_be_brief=is_brief and not needs_whole)
        if is_brief and needs_whole:
            return True
        # Pairs are timed anew in every run, so they stand unless they had the wrong model or inputs.
        return any(check.kind != "paired" for check in failed) or any(
            (now := self._timed.get(label)) is None
            or (now.sha256, masked(now.options)) != (side.sha256, masked(side.options))
            or not _equal(now.batches, side.batches)
            for label, side in before.items()
        )

    def _timed_the_commits_own_file(self) -> bool:
        """True if it timed the commit's version of the candidate's file, set up alike.

        Git vouches for that file, so a cached record cannot have the wrong model.
        """
        revision, own = self._revision, self._runner.own_build
        if own.has_code or not (source := Path(own.spec.source)).is_relative_to(revision.tree):
            return False
        file = revision.checkout / source.relative_to(revision.tree)
        return (
            file.is_file()
            and file.resolve().is_relative_to(revision.checkout.resolve())
            and all(
                (side.source, masked(side.options), side.variables)
                == (str(file), own.spec.stored_options, self._candidate_variables())
                and not (side.modules or side.pipeline)
                for side in self._timed.values()
            )
        )

    def doubt(self, *, as_of_a_save: bool = False) -> str | None:
        if "files" not in self._record:
            return None
        lent, changed = self._revision.borrowing, self._revision.changed
        return self_comparison.find(
            lent, self._runner, self._record["files"], changed, self.title, trusts_no_change=not as_of_a_save
        )

    def _run(self, *, afresh: bool, may_be_brief: bool) -> Sequence[str]:
        if self._listed is None:
            self.failure = self._revision.failure
            return ()
        if self._listed.outcome == "skipped":
            return self._as_skipped(self._listed, is_unsupported=False)
        test, data = self._counterpart.test, self._identity()
        # The other side has the device and its memory to itself.
        self._runner.unload()
        model = loaded_files.named(self._runner)
        stamps = list(map(dependencies.stamp, model))
        try:
            case, options = (
                {"test": test, **self._case(data)},
                self._runner.spec.options if self._runner.has_model else {},
            )
            run = partial(self._revision.run, answer=self._samples, options=options, model=model)
            record = run(case, self._place() | {"is_brief": may_be_brief}, afresh=afresh)
            # A test that read a brief benchmark, or failed after one, may have done so for its brevity.
            is_spoilt = record.get("needs_whole_timings") or record["result"]["outcome"] == "failed"
            if record.get("is_brief") and (is_spoilt or not may_be_brief):
                self._revision.tests_that_read_timings.add(without_parameters(test))
                record = run(case, self._place(), afresh=True)
        except PackageMissing as error:
            self.failure = str(error)
            return ()
        except EngineError as error:
            record = {"result": Result(id=test, outcome="failed", message=str(error)).to_json(), "timed": {}}
        self._revision.borrowing.require_unwritten(dict(zip(model, stamps, strict=True)), self.title)
        self._record = record
        if (
            not record.get("is_cached")
            and not self._revision.packages.is_in_use
            and not self._revision.python
        ):
            conditions = partial(
                conditions_of_answers, self._revision.invocation.variables, self._runner.settings.threads
            )
            self._runner.answers = Answers(self._revision.answers, conditions, writes=False)
        row = Result.from_json(record["result"])
        self.skipped = row.outcome == "skipped"
        if self.skipped and not (row.gated_scores or row.benchmarks):
            return self._as_skipped(row, is_unsupported=record["unsupported"])
        # Where the names of two tests do not show that one succeeds the other, their data must.
        if not self._counterpart.by_name and record.get("own_data") != data:
            return ()
        self._entry = replace(row, checks=[])
        self._timed = {label: TimedRecord(**side) for label, side in record["timed"].items()}
        self.former_test = None if test == self._result.test else test
        self.same_samples = not record.get("other_samples")
        if row.outcome == "failed" or (self.skipped and not record["unsupported"]):
            self.failure = f"at {self.title} this test {row.outcome}: {row.message}"
            self.failure += self._revision.borrowing.advice(str(row.message))
        self.tolerances = Tolerances.from_json(record["tolerances"]) if record.get("tolerances") else None
        notes = [] if self.same_samples else [record["other_samples"]]
        notes += self._revision.packages.notes()
        if record.get("keeps_samples"):
            notes.append("only code made the samples of the two sides differ, so each side ran on its own")
        if record.get("threads", self._runner.settings.threads) != self._runner.settings.threads:
            notes.append(f"{self.title} has threads={record['threads']}, and was run with the candidate's")
        return notes

    def _as_skipped(self, row: Result, *, is_unsupported: bool) -> Sequence[str]:
        self.skipped = True
        if is_unsupported:
            return [f"at {self.title} this case could not run, so it is new: {row.message}"]
        # The condition may hold only in the checkout, as for a file that lies beside the project.
        self.failure = (
            f"{self.title} has this case, and skipped it, so there is nothing to compare with: {row.message}"
        )
        return ()

    def match(self) -> Match:
        if (entry := self._entry) is None:
            return Match(reason=self.failure)
        if self.failure and not (entry.gated_scores or entry.benchmarks):
            return Match(reason=self.failure)
        return match_of(self._result, entry)

    def close(self) -> None:
        self._revision.release_fixtures()

    def kept_model(self, sha256: str | None) -> Path | None:
        return kept_models.find(self._revision.store / "models", sha256) if sha256 else None

    def inputs_for(self, label: str) -> Sequence[Arrays] | None:
        return side.batches if self.same_samples and (side := self._timed.get(label)) else None

    def build_for(self, label: str) -> Build | None:
        """The other side's build, to be loaded where its own code is."""
        if (side := self._timed.get(label)) is None:
            return None
        # Only a server that the other side's fixtures have started and kept up is that side's own.
        if is_url(side.path) and not self._record.get("is_held"):
            return None
        revision, spec = self._revision, self._runner.spec
        revision.borrowing.begin_pairs()
        path = self.kept_model(side.sha256) or Path(side.path)
        source = side.source if os.path.exists(side.source) else path  # noqa: PTH110 - An address may be too long.
        source = url_of(path) if is_url(path) else source
        model = Model(source, name=spec.model.name, shapes=side.shapes, batch_axis=side.batch_axis)
        model = changed(model, pipeline=side.pipeline and Factory(side.pipeline))
        environment = Environment(revision.python)
        # A file that our own backend loads can share the candidate's processes, which evens out their biases.
        own_packages = revision.packages.is_in_use
        if (
            own_packages
            or side.sha256 is None
            or side.modules
            or side.pipeline
            or side.variables
            or self._candidate_variables()
        ):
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
                forkable=not own_packages and side.variables == self._candidate_variables(),
            )
        spec = replace(spec, model=model, options=side.options)
        return Build(spec, path, environment=environment, owner=f"{self.title}'s ")

    def is_unchanged(self, label: str, batches: Sequence[Arrays]) -> bool:
        if (side := self._timed.get(label)) is None:
            return False
        revision, candidate = self._revision, self._runner.own_build
        same_setup = (side.sha256, side.pipeline, masked(side.options), side.variables) == (
            candidate.sha256,
            candidate.spec.model.pipeline,
            candidate.spec.stored_options,
            self._candidate_variables(),
        )
        if (
            revision.python
            or revision.packages.is_in_use
            or not same_setup
            or not _equal(side.batches, batches)
        ):
            return False
        used = relative_to(revision.tree, self._runner.engine().module_files())
        if side.sha256 and not (used or side.modules):
            return True
        # Native code reads files unseen, so code is known to be the same only if the whole project is.
        if revision.changed or revision.invocation.preparation.commands or revision.borrowing.fetched:
            return False
        # Code that a fixture wrote, or that an installed copy holds, is in no file that git compares.
        same_entry = (
            str(candidate.path) == side.path or side.path.removeprefix(f"{revision.checkout}/") in used
        )
        return bool(used and used == list(side.modules) and (side.sha256 or same_entry))

    def _candidate_variables(self) -> dict[str, str | None]:
        changed = changed_variables(self._revision.invocation.variables)
        return {name: value for name, value in changed.items() if self._revision.variables.get(name) != value}

    def _identity(self) -> str | None:
        runner, data = self._runner, self._runner.samples()
        return None if data is None else samples.identity(data, runner.settings.samples, self._batch)

    @property
    def _batch(self) -> int:
        return self._runner.spec.batch if self._runner.has_model else 1

    def _case(self, data: str | None) -> Message:
        """What the two sides must share in order to be comparable."""
        settings = self._runner.settings
        return {
            "batch": self._batch,
            "samples": settings.samples,
            "threads": settings.threads,
            "data": data,
        }

    def _place(self) -> Message:
        """Says where the other side is to run: on the devices that this test has leased, while it waits."""
        runner = self._runner
        if not runner.has_model:
            return {"devices": None}
        place = runner.allocator.place(runner.spec.backend, runner.spec.options)
        return {
            "devices": place.device_names,
            "spares": [str(runner.session.lease_folder), runner.settings.devices],
        }

    def _samples(self) -> Message:
        runner, data = self._runner, self._runner.samples()
        assert runner.dataset is not None
        assert data is not None
        return samples.offer(runner.dataset, data, runner.settings.samples, self._batch)


def _equal(ours: Sequence[Arrays], theirs: Sequence[Arrays]) -> bool:
    return len(ours) == len(theirs) and all(
        one.keys() == other.keys()
        and all(one[n].dtype == other[n].dtype and np.array_equal(one[n], other[n]) for n in one)
        for one, other in zip(ours, theirs, strict=True)
    )
