"""The object behind the `infer` fixture."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from pytest_infer import settings
from pytest_infer.assets import kept_models
from pytest_infer.assets.model import Model, as_model
from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.python import is_code
from pytest_infer.engine.binding import bind
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.gate import scoring
from pytest_infer.gate.benchmark import Benchmark
from pytest_infer.gate.case_engine import CaseEngine
from pytest_infer.gate.duel import Duel
from pytest_infer.gate.ledger import Ledger, prefix_of
from pytest_infer.gate.metrics import HostMetrics, Metrics
from pytest_infer.gate.rig import Rig, Subject
from pytest_infer.measure import agreement, timing
from pytest_infer.measure.accuracy import Metric, Postprocess, Scorer
from pytest_infer.verdicts import paired, scores

Better = Literal["higher", "lower", "neither"]
ModelSource = Model | str | PathLike[str]

# The other measures of agreement are not fractions, so one absolute tolerance does not suit them.
_AGREEMENT_SCORES = ("cosine", "top1_agreement")


class Infer:
    """Measures one case. Get it from the `infer` fixture; its constructor is private."""

    def __init__(
        self, rig: Rig, ledger: Ledger, subject: Subject | None, folder: Path, staging: Path | None
    ) -> None:
        self._rig = rig
        self._ledger = ledger
        self._result = ledger.result
        self._own = CaseEngine(rig, subject, ledger.result)
        self._folder = folder
        self._staging = staging

    def run(self, inputs: object) -> Arrays:
        """One call. `inputs` is a dict of arrays by input name, or one array for the only input."""
        engine = self._own.get()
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
        scored = scoring.score(self._rig, self._own.get(), samples, indices, scorer, output)
        chosen = better if isinstance(better, Mapping) else dict.fromkeys(scored.values, better)
        directions = {name: chosen.get(name, "higher") for name in scored.values}
        values = self._ledger.enter(scored.values, prefix, directions | dict.fromkeys(scored.right, "higher"))
        self._result.metrics[prefix + "samples"] = len(indices)
        self._result.note(*scored.notes)
        rights = {prefix + name: scores.pack(right.tolist()) for name, right in scored.right.items()}
        self._check_scores((prefix + name for name in values), rights)
        return Metrics({**values, "samples": len(indices)})

    def benchmark(self, inputs: object = None, *, label: str | None = None) -> Metrics:
        """Warms up, then times calls at this batch size.

        `inputs` is one batch, or a list of dicts to cycle over. The default is the dataset's first
        batches or, with no dataset, seeded random floats.
        """
        prefix, own = prefix_of(label), self._own
        self._ledger.require_new([prefix + "qps"])
        batches = self._rig.timing_inputs(own.get(), own.subject.model, inputs)
        emulated = self._result.source == "emulated"
        benchmark = Benchmark(
            batches, () if emulated else self._ledger.limits, prefix, self._rig.settings, self._rig.progress
        )
        reading = benchmark.run(own.get(), own.reload)
        values = self._ledger.enter(reading.metrics, prefix)
        self._ledger.settle(reading.checks)
        self._result.note(*reading.notes)
        if not any(batches):
            self._result.note("timed with no inputs; give the test dataset=, or Model(shapes=)")
        if emulated:
            if self._ledger.regression:
                self._ledger.regression.leave_unjudged(
                    prefix + "qps", "checks on timings need the real device"
                )
            return HostMetrics(values, reading.timing.percentile_ms)
        self._result.timed_on[prefix] = timing.describe_shapes(batches)
        self._result.model_sha256 = own.sha256
        if self._staging and own.sha256:
            kept_models.stage(self._staging, own.build.path, own.sha256)
        if regression := self._ledger.regression:
            again = Benchmark(batches, (), prefix, self._rig.settings, self._rig.progress)
            regression.check_paired(prefix, own, batches, reading)
            regression.check_stored(prefix, reading, lambda: again.read(own.reload()))
        return Metrics(values, reading.timing.percentile_ms)

    def agreement(
        self, reference: ModelSource | None = None, *, output: str | None = None, label: str | None = None
    ) -> Metrics:
        """Compares outputs with those of `reference`, by default this model, in fp32 on the CPU.

        It needs no labels. With several outputs, each metric is that of its worst output.
        """
        prefix, subject, engine = prefix_of(label), self._own.subject, self._own.get()
        model = subject.model if reference is None else as_model(reference, self._folder)
        variant = self._variant(model, "python" if is_code(model.path) else "cpu", "fp32")
        with _comparable(variant):
            other = self._rig.load(self._rig.build(variant))
        worst, name = scoring.agree(self._rig, subject.model, engine, other, output).worst()
        other.close()
        if name:
            self._result.note(f"the output that agrees least is {name!r}")
        if self._rig.dataset is None:
            self._result.note("agreement is on one batch of random inputs; give the test dataset=")
        values = self._ledger.enter(
            worst, prefix, {name: agreement.BETTER[name] for name in _AGREEMENT_SCORES}
        )
        self._check_scores(prefix + name for name in _AGREEMENT_SCORES if name in values)
        return Metrics(values)

    def compare(
        self,
        model: ModelSource | None = None,
        *,
        precision: str | None = None,
        backend: str | None = None,
        options: Mapping[str, Any] | None = None,
        inputs: object = None,
        label: str | None = None,
    ) -> Metrics:
        """Times this case against a variant that differs in the arguments given, on fresh pairs of loads.

        `speedup` is above 1 if this case is the faster. `speedup_low` and `speedup_high` are its interval.
        """
        prefix, subject = prefix_of(label), self._own.subject
        self._ledger.require_new([prefix + "speedup"])
        if all(argument is None for argument in (model, precision, backend, options)):
            raise InputError("compare() needs a variant: give it model=, precision=, backend= or options=.")
        other = subject.model if model is None else as_model(model, self._folder)
        if backend is None and is_code(other.path) != is_code(subject.model.path):
            backend = "python" if is_code(other.path) else "cpu"
        variant = self._variant(
            other,
            settings.name(backend or subject.backend),
            settings.name(precision or subject.precision),
            settings.checked(settings.backend_options, options or {}, "compare(options=)"),
        )
        emulated = self._result.source == "emulated"
        if self._rig.seat.emulates(variant.backend) and not emulated:
            raise Unsupported(
                f"Backend {variant.backend} is emulated, so there is no timing to compare with."
            )
        batches = self._rig.timing_inputs(self._own.get(), subject.model, inputs)
        self._own.unload()
        limits = [
            limit for limit in self._ledger.limits if limit.metric == prefix + "speedup" and not emulated
        ]
        with _comparable(variant):
            duel = Duel(self._rig, self._own.build, self._rig.build(variant), batches)
            seen = duel.estimate(limits)
        self._result.note(*duel.notes)
        doubtful = [limit for limit in limits if paired.straddles(limit, seen)]
        self._ledger.settle({limit: paired.unsettled_speedup(limit, seen) for limit in doubtful})
        return (HostMetrics if emulated else Metrics)(self._ledger.enter(paired.speedups(seen), prefix))

    def record(self, name: str, value: SupportsFloat, better: Better = "higher") -> None:
        """Adds a metric of your own. A baseline holds it like accuracy, unless `better` is "neither"."""
        self._ledger.enter({name: value}, better={name: better})
        self._check_scores([name], counted=False)

    def _variant(
        self, model: Model, backend: str, precision: str, options: Mapping[str, Any] = {}
    ) -> Subject:
        own = self._own.subject
        inherited = own.options if backend == own.backend else {}
        return Subject(model, backend, precision, own.batch, {**inherited, **options})

    def _check_scores(
        self, names: Iterable[str], rights: Mapping[str, str] = {}, *, counted: bool = True
    ) -> None:
        """Notes the data behind these scores, and holds them against the baseline."""
        names, run = list(names), self._rig.settings
        samples = self._rig.samples() if run.baseline or run.save_baseline or run.reports else None
        indices = samples.subset(run.samples) if samples is not None else []
        if samples is not None:
            data: dict[str, Any] = {"dataset": samples.fingerprint(indices)[:16]}
            data |= {"samples": len(indices)} if counted else {}
            for name in names:
                self._result.scored_on[name] = data | ({"right": rights[name]} if name in rights else {})
        if regression := self._ledger.regression:
            regression.check_scores(names, lambda: samples.ids(indices) if samples is not None else [])


@contextmanager
def _comparable(variant: Subject) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        # The case itself can run, so a skip would hide that its check was not made.
        raise InputError(f"{variant} cannot be compared with. {error}") from None
