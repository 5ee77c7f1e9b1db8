"""Runs one case against a fake `Baseline` inside the test's own process, with no pytest of its own."""

import json
import uuid
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_infer import LimitBreached, Model, Regressed, Unjudged, settings
from pytest_infer.api import conclusion
from pytest_infer.api.context import Context
from pytest_infer.api.infer import Infer
from pytest_infer.api.recorder import Recorder
from pytest_infer.comparison.folder import kept_models, update
from pytest_infer.comparison.kept_builds import as_baseline_build
from pytest_infer.comparison.none import NoBaseline
from pytest_infer.comparison.sink import Sink
from pytest_infer.datasets.dataset import as_dataset
from pytest_infer.engine.progress import Progress
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.session import Session
from pytest_infer.engine.spec import CaseSpec
from pytest_infer.results.schema import Result
from pytest_infer.settings import Settings
from pytest_infer.verdicts.limits import LimitSet
from pytest_infer.verdicts.match import Match, match_of

FAKE_CLOCK = "fake_clock_backend:FakeClock"


class FakeBaseline(NoBaseline):
    """One entry, and a folder of models. Tests change its attributes to make it any kind of baseline."""

    def __init__(self, entry, models):
        self.entry, self.models = entry, models
        self.inputs = None
        self.prepared = 0

    def for_case(self, runner, result):
        self._runner, self._result = runner, result
        return self

    def prepare(self):
        self.prepared += 1
        return ()

    def match(self):
        return match_of(self._result, self.entry) if self.entry else Match(reason=self.failure)

    def kept_model(self, sha256):
        return kept_models.find(self.models, sha256) if sha256 and self.models else None

    def build_for(self, label):
        path, runner = self.kept_model(self.entry.model_sha256), self._runner
        return path and as_baseline_build(runner, runner.spec, path, self.entry.options)

    def inputs_for(self, label):
        return self.inputs

    def is_unchanged(self, label, batches):
        own = self._runner.own_build
        return (own.sha256, own.spec.options) == (self.entry.model_sha256, self.entry.options)

    def edit(self, **fields):
        self.entry = replace(self.entry, **fields)

    def advance(self, outcome):
        """Does what the main branch's job does after a run, and returns that run."""
        if outcome.passed:
            self.entry = update.advanced(self.entry, outcome.result, self.match().entry)
        return outcome


@dataclass
class Outcome:
    result: Result
    failure: Exception | None

    @property
    def passed(self):
        return self.failure is None

    @property
    def verdicts(self):
        return {(check.metric, check.kind): check.verdict for check in self.result.checks}

    @property
    def text(self):
        messages = (check.message for check in self.result.checks if check.message)
        return " ".join(" ".join([str(self.failure or ""), *messages, *self.result.notes]).split())


class Case:
    """A test of one model. Set `body` and the attributes that a marker would, then `save()` and `run()`."""

    def __init__(self, folder):
        self.folder, self.models = Path(folder), Path(folder) / "kept"
        self.body = Infer.benchmark
        self.model, self.dataset, self.limits = self.folder / "model.onnx", None, {}
        self.backend, self.precision, self.batch, self.options = "cpu", "fp32", 1, {}
        self._settings = Settings(
            in_process=True, duration_s=0.02, cache=self.folder / "cache", lease_dir=self.folder / "leases"
        )

    def clocked(self, ms=1, **model):
        """Makes the model one whose calls advance a fake clock."""
        self.backend, self.model = FAKE_CLOCK, self.folder / "model.json"
        self.model.write_text(json.dumps({"ms": ms, **model}))
        self._settings = replace(self._settings, duration_s=1)

    def save(self, **changes):
        outcome = self.run(**changes)
        assert outcome.passed, outcome.text
        return FakeBaseline(update.accepted(outcome.result), self.models)

    def run(self, baseline=None, tolerances=(), **changes):
        """`changes` are fields of `Settings`."""
        given = replace(self._settings, tolerances=settings.tolerances(dict(tolerances)), **changes)
        with closing(Session(given, uuid.uuid4().hex, Progress())) as session:
            allocator = session.allocator(given, self.backend)
            model = self.model if isinstance(self.model, Model) else Model(self.model)
            spec = CaseSpec(model, self.backend, self.precision, self.batch, self.options)
            dataset = None if self.dataset is None else as_dataset(self.dataset, self.folder)
            try:
                with closing(Runner(session, allocator, given, spec, dataset)) as runner:
                    return self._judged(runner, baseline)
            finally:
                allocator.release()

    def _judged(self, runner, fake):
        named = {name: getattr(self, name) for name in ("backend", "precision", "batch", "options")}
        result = Result(id="t.py::test", test="t.py::test", model="model", threads=1, **named)
        limits = {"a marker on t.py": LimitSet.parse(self.limits)} if self.limits else {}
        recorder = Recorder(result, limits, strict=runner.settings.strict)
        baseline = fake.for_case(runner, result) if fake else NoBaseline()
        context = Context(runner, recorder, self.folder, baseline, Sink(self.models, wants_fingerprints=True))
        self.body(Infer(context))
        conclusion.measure_drops(context)
        recorder.judge_limits(completed=True)
        try:
            conclusion.conclude(context, completed=True)
        except (LimitBreached, Regressed, Unjudged) as failure:
            return Outcome(result, failure)
        return Outcome(result, None)
