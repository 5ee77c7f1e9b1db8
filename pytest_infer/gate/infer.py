"""The object behind the `infer` fixture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from pytest_infer import settings
from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.python import is_code
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine.binding import bind
from pytest_infer.engine.runner import Rig, Subject, comparable, is_onnx
from pytest_infer.errors import InputError, Unsupported, suggest
from pytest_infer.gate import diagnosis, ingest, profiling, scoring
from pytest_infer.gate.case_engine import CaseEngine
from pytest_infer.gate.metrics import Comparison, Metrics
from pytest_infer.gate.profile import Profile
from pytest_infer.gate.recorder import Ledger, prefix_of
from pytest_infer.gate.timer import Timer
from pytest_infer.measure.scores import agreement
from pytest_infer.measure.scores.accuracy import Metric, Postprocess, Scorer
from pytest_infer.models import model_files
from pytest_infer.models.model import Model, as_model
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import scores

Better = Literal["higher", "lower", "neither"]
ModelSource = Model | str | PathLike[str]
Selection = int | str | Sequence[str]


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
        self._timer = Timer(rig, ledger, self._own, staging)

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

        A metric is a name such as "top3", "f1" or "map", or a callable `(predictions, labels)` that
        returns a float or a dict of floats. `better` gives the direction of the callables' metrics.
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
        for name in chosen.keys() - scored.values.keys():
            raise InputError(
                f"better= names {name!r}, which was not scored. {suggest(str(name), scored.values)}"
            )
        directions = {name: chosen.get(name, "higher") for name in scored.values}
        values = self._ledger.enter(scored.values, prefix, directions | scored.better)
        self._result.metrics[prefix + "samples"] = len(indices)
        self._result.note(*samples.notes, *scored.notes)
        rights = {prefix + name: scores.pack(right.tolist()) for name, right in scored.right.items()}
        self._check_scores((prefix + name for name in values), rights)
        return Metrics({**values, "samples": len(indices)})

    def benchmark(
        self,
        inputs: object = None,
        *,
        concurrency: int = 1,
        scenario: str | None = None,
        queries_per_s: float | None = None,
        label: str | None = None,
    ) -> Metrics:
        """Warms up, then times calls at this batch size.

        `inputs` is one batch, or a list of dicts to cycle over. The default is the dataset's first
        batches or, with no dataset, seeded random floats.

        `concurrency` is the number of streams that call at once. `scenario` has MLPerf's LoadGen send the
        queries: "single-stream", "multi-stream", "offline", or "server" at `queries_per_s`.
        """
        return self._timer.benchmark(
            inputs, Traffic.parse(concurrency, scenario, queries_per_s), prefix_of(label)
        )

    def agreement(
        self,
        reference: ModelSource | None = None,
        *,
        output: str | None = None,
        postprocess: Postprocess | None = None,
        label: str | None = None,
    ) -> Metrics:
        """Compares outputs with those of `reference`, by default this model, in fp32 on the CPU.

        It needs no labels. With several outputs, each metric is that of its worst output.
        With `postprocess(outputs, meta)`, what it returns is compared: arrays, or detections.
        """
        prefix, subject, engine = prefix_of(label), self._own.subject, self._own.get()
        model = subject.model if reference is None else as_model(reference, self._folder)
        variant = self._reference(model)
        with comparable(variant):
            built = self._rig.build(variant)
            other = self._rig.load(built)
        agreed = scoring.agree(self._rig, subject.model, engine, other, output, postprocess)
        other.close()
        worst, name = agreed.worst()
        if name:
            self._result.note(f"the output that agrees least is {name!r}")
        if self._rig.dataset is None:
            self._result.note("agreement is on one batch of random inputs; give the test dataset=")
        values = self._ledger.enter(worst, prefix, agreement.SCORES)
        self._result.differences.update(agreed.differences(prefix))
        self._result.note(*agreed.notes())
        self._check_scores(prefix + name for name in agreement.SCORES if name in values)
        if self._ledger.fails(prefix + name for name in values):
            inputs = self._rig.timing_inputs(engine, subject.model)[0]
            self._result.note(diagnosis.diverging_layers(self._rig, self._own.build, built, inputs))
        return Metrics(values)

    def compare(
        self,
        model: ModelSource | None = None,
        *,
        precision: str | None = None,
        backend: str | None = None,
        options: Mapping[str, Any] | None = None,
        inputs: object = None,
        layers: bool = False,
        label: str | None = None,
    ) -> Comparison:
        """Times this case against a variant that differs in the arguments given, on fresh pairs of loads.

        `speedup` is above 1 if this case is the faster. `speedup_low` and `speedup_high` are its interval.
        With `layers`, both sides are also profiled, and the result's `layers` says how each layer differs.
        """
        prefix, subject = prefix_of(label), self._own.subject
        if all(argument is None for argument in (model, precision, backend, options)):
            raise InputError("compare() needs a variant: give it model=, precision=, backend= or options=.")
        for name, value in (("precision", precision), ("backend", backend)):
            if not isinstance(value, str | None):
                raise InputError(f"compare({name}=) cannot be {value!r}: give one name, as text.")
        other = subject.model if model is None else as_model(model, self._folder)
        if backend is None and is_code(other.path) != is_code(subject.model.path):
            backend = "python" if is_code(other.path) else "cpu"
        variant = self._variant(
            other,
            settings.name(backend or subject.backend),
            settings.name(precision or subject.precision),
            settings.checked(settings.backend_options, options or {}, "compare(options=)"),
        )
        return self._timer.compare(variant, inputs, prefix, by_layer=layers)

    def profile(
        self,
        path: str | PathLike[str] | None = None,
        *,
        inputs: object = None,
        format: str | None = None,
        select: Selection | None = None,
        batch: int | None = None,
    ) -> Profile:
        """Time, MACs and placement for each layer: of this case, or of the run in a vendor's log."""
        if path is not None or self._ledger.ingested:
            run = self._result if path is None else self._read_log(path, format, select, batch)
            if not run.layers:
                raise InputError("The log has no table of layers. Run its tool with profiling switched on.")
            return Profile(run.layers)
        own = self._own
        batches = self._rig.timing_inputs(own.get(), own.subject.model, inputs)
        own.unload()
        try:
            self._result.layers = profiling.profile(self._rig, own.build, batches[0])
        except Unsupported as error:
            if unmeasured := [
                each for each in self._ledger.limits if each.metric not in self._result.metrics
            ]:
                raise InputError(
                    f"{error} Skipping here would leave {unmeasured[0]} unchecked. Call profile() after "
                    "measuring, or in a test of its own."
                ) from None
            raise
        return Profile(self._result.layers)

    def ingest(
        self,
        path: str | PathLike[str],
        *,
        format: str | None = None,
        select: Selection | None = None,
        batch: int | None = None,
        label: str | None = None,
    ) -> Metrics:
        """Reads a vendor tool's log as this test's result. `select` or `batch` picks one of several runs."""
        prefix, run = prefix_of(label), self._read_log(path, format, select, batch)
        values = ingest.adopt(self._ledger, run, Path(path), prefix)
        self._own.replaced_by_log = True
        return Metrics(values)

    def record(
        self, name: str, value: SupportsFloat, better: Better = "higher", *, imported: bool = False
    ) -> None:
        """Adds a metric of your own. A baseline holds it like accuracy, unless `better` is "neither".

        `imported` marks the row as read from elsewhere, as `ingest()` does.
        """
        if imported and not self._ledger.ingested:
            ingest.become(self._ledger, Result(id="", source="imported"), "record(imported=True)")
            self._own.replaced_by_log = True
        self._ledger.enter({name: value}, better={name: better})
        self._check_scores([name], counted=False)

    def _read_log(
        self, path: str | PathLike[str], format: str | None, select: Selection | None, batch: int | None
    ) -> Result:
        from pytest_infer.importers import logs

        if not isinstance(path, str | PathLike):
            raise InputError(f"A log must be a path, not a {type(path).__name__}. Save it to a file.")
        return logs.read_one(self._folder / Path(path).expanduser(), format, select=select, batch=batch)

    def _variant(self, model: Model, backend: str, precision: str, options: Mapping[str, Any]) -> Subject:
        given = self._rig.settings.options
        if backend != self._own.subject.backend:
            # Options with no backend's name before them were written for the case's backend.
            given = {key: value for key, value in given.items() if ":" in key}
        inherited = settings.options_for(backend, given)
        return Subject(model, backend, precision, self._own.subject.batch, {**inherited, **options})

    def _reference(self, model: Model) -> Subject:
        own = self._own.subject
        if is_code(model.path):
            return self._variant(model, "python", "fp32", {})
        declared = getattr(self._rig.workbench.backend(own.backend), "reference", None)
        if declared and not is_onnx(model_files.locate(model.path)):
            backend, precision, options = declared
            return Subject(model, backend, precision, own.batch, {**own.options, **options})
        # With the case's options, an option that changes the answers would be held against itself.
        return Subject(model, "cpu", "fp32", own.batch)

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
