"""The object behind the `infer` fixture."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Literal, SupportsFloat

from pytest_infer.assets.model import Model, as_model
from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.python import is_code
from pytest_infer.engine.binding import bind
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.gate import scoring
from pytest_infer.gate.benchmark import Benchmark
from pytest_infer.gate.ledger import Ledger, prefix_of
from pytest_infer.gate.metrics import Metrics
from pytest_infer.gate.rig import Build, Rig, Subject
from pytest_infer.measure import agreement
from pytest_infer.measure.accuracy import Metric, Postprocess, Scorer

Better = Literal["higher", "lower", "neither"]


class Infer:
    """Measures one case. Get it from the `infer` fixture; its constructor is private."""

    def __init__(self, rig: Rig, ledger: Ledger, subject: Subject | None, folder: Path) -> None:
        self._rig = rig
        self._ledger = ledger
        self._maybe_subject = subject
        self._folder = folder
        self._loaded: LoadedEngine | None = None

    def run(self, inputs: object) -> Arrays:
        """One call. `inputs` is a dict of arrays by input name, or one array for the only input."""
        engine = self._engine()
        return engine.run(bind(inputs, engine.info.inputs))

    def accuracy(
        self,
        *metrics: Metric,
        output: str | None = None,
        postprocess: Postprocess | None = None,
        better: Better | Mapping[str, Better] = "higher",
        label: str | None = None,
    ) -> Metrics:
        """Scores every sample: top-1 by default, and top-5 above five classes.

        A metric is a name such as "top3", or a callable `(predictions, labels)` that returns a float
        or a dict of floats. `better` gives the direction of the callables' metrics.
        `postprocess(outputs, meta)` turns one sample's outputs into its prediction.
        """
        prefix = prefix_of(label)
        scorer = Scorer(metrics, postprocess)
        samples = self._rig.samples()
        if samples is None:
            raise InputError(
                "accuracy() needs samples. Give the infer marker dataset=, or override infer_dataset."
            )
        if not samples.labelled:
            raise InputError(f"{samples.name} has no labels. Add them, or use agreement(), which needs none.")
        indices = samples.subset(self._rig.settings.samples)
        scores = scoring.score(self._rig, self._engine(), samples, indices, scorer, output)
        directions = {
            name: "higher"
            if name in scores.right
            else better
            if isinstance(better, str)
            else better.get(name, "higher")
            for name in scores.values
        }
        values = self._ledger.enter(scores.values, prefix, directions)
        self._ledger.result.metrics[prefix + "samples"] = len(indices)
        self._ledger.result.note(*scores.notes)
        return Metrics({**values, "samples": len(indices)})

    def benchmark(self, inputs: object = None, *, label: str | None = None) -> Metrics:
        """Warms up, then times calls at this batch size.

        `inputs` is one batch, or a list of dicts to cycle over. The default is the dataset's first
        batches or, with no dataset, seeded random floats.
        """
        prefix = prefix_of(label)
        self._ledger.require_new([prefix + "qps"])
        engine = self._engine()
        batches = self._rig.timing_inputs(engine, self._subject.model, inputs)
        benchmark = Benchmark(batches, self._ledger.limits, prefix, self._rig.settings, self._rig.progress)
        reading = benchmark.run(engine, self._reload)
        self._ledger.settle(reading.checks)
        self._ledger.result.note(*reading.notes)
        if not any(batches):
            self._ledger.result.note("timed with no inputs; give the test dataset=, or Model(shapes=)")
        return Metrics(self._ledger.enter(reading.metrics, prefix), reading.timing.percentile_ms)

    def agreement(
        self,
        reference: Model | str | PathLike[str] | None = None,
        *,
        output: str | None = None,
        label: str | None = None,
    ) -> Metrics:
        """Compares outputs with those of `reference`, by default this model, in fp32 on the CPU.

        It needs no labels. With several outputs, each metric is that of its worst output.
        """
        prefix = prefix_of(label)
        engine = self._engine()
        model = self._subject.model if reference is None else as_model(reference, self._folder)
        backend = "python" if is_code(model.path) else "cpu"
        options = self._subject.options if backend == self._subject.backend else {}
        other = self._load_other(Subject(model, backend, "fp32", self._subject.batch, options))
        worst, name = scoring.agree(self._rig, self._subject.model, engine, other, output).worst()
        other.close()
        if name:
            self._ledger.result.note(f"the output that agrees least is {name!r}")
        if self._rig.dataset is None:
            self._ledger.result.note("agreement is on one batch of random inputs; give the test dataset=")
        return Metrics(self._ledger.enter(worst, prefix, agreement.BETTER))

    def record(self, name: str, value: SupportsFloat, better: Better = "higher") -> None:
        """Adds a metric of your own to the table, the reports and the limits."""
        self._ledger.enter({name: value}, better={name: better})

    @property
    def _subject(self) -> Subject:
        if self._maybe_subject is None:
            raise InputError(
                'This test has no model. Add @pytest.mark.infer(model="model.onnx"), or override infer_model.'
            )
        return self._maybe_subject

    @cached_property
    def _build(self) -> Build:
        return self._rig.build(self._subject)

    def _engine(self) -> LoadedEngine:
        if self._loaded is None or self._loaded.closed:
            self._loaded = self._rig.load(self._build)
            self._describe(self._loaded)
        return self._loaded

    def _reload(self) -> LoadedEngine:
        if self._loaded:
            self._loaded.close()
        return self._engine()

    def _load_other(self, subject: Subject) -> LoadedEngine:
        try:
            return self._rig.load(self._rig.build(subject))
        except Unsupported as error:
            # The case itself can run, so a skip would hide that its check was not made.
            raise InputError(f"{subject} cannot be compared with. {error}") from None

    def _describe(self, engine: LoadedEngine) -> None:
        result, info = self._ledger.result, engine.info
        result.device = info.device
        result.runtime = dict(info.runtime)
        result.metrics["build_ms"] = self._build.build_ms
        if info.coverage is not None:
            result.metrics["coverage"] = info.coverage
        result.note(*self._build.notes, *info.notes)
        if info.computed_in not in (None, info.precision):
            result.computed_in = info.computed_in
            result.note(
                f"{info.precision} is computed in {info.computed_in} on this device: only the weights are "
                f"rounded, so neither an overflow nor a speed-up of real {info.precision} shows"
            )
        if not engine.isolated:
            result.note("ran inside pytest's process, with no guard against a crash or hang")
