"""The object behind the `infer` fixture. It checks arguments, and leaves the work to its neighbours."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from pytest_infer import settings
from pytest_infer.api import scores
from pytest_infer.api.benchmark import benchmark
from pytest_infer.api.capacity import bound_of, capacity
from pytest_infer.api.compare import compare
from pytest_infer.api.context import Context
from pytest_infer.api.generate import generate
from pytest_infer.api.ingest import ingest
from pytest_infer.api.profile import profile
from pytest_infer.api.returns import Comparison, Generation, Metrics, Profile
from pytest_infer.backends.fitting import bind
from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.text_generator import Messages
from pytest_infer.child.traffic import Traffic, checked_streams
from pytest_infer.datasets.processor import processor_for
from pytest_infer.engine import variants
from pytest_infer.errors import InputError
from pytest_infer.measure import diagnosis
from pytest_infer.measure.answering import Answering
from pytest_infer.measure.prompts import DEFAULT_TOKENS, checked_fields, choose_prompts
from pytest_infer.measure.scores import slices
from pytest_infer.measure.scores.accuracy import Metric, Postprocess, Scorer
from pytest_infer.models.model import Model, Source, as_model
from pytest_infer.models.pretrained import Task
from pytest_infer.results.schema import Result

Better = Literal["higher", "lower", "neither"]
ModelSource = Model | Source
Selection = int | str | Sequence[str]


class Infer:
    """Measures one case. Get it from the `infer` fixture; its constructor is private."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def run(self, inputs: object) -> Arrays:
        """One call. `inputs` is a dict of arrays by input name, or one array for the only input."""
        with self._measuring(inputs := self._prepared(inputs), judged=False) as context:
            engine = context.engine()
            outputs = engine.run(bound := bind(inputs, engine.info.inputs))
            context.precision.ran([bound])
            return outputs

    def accuracy(
        self,
        *metrics: Metric,
        output: str | None = None,
        postprocess: Postprocess | None = None,
        better: Better | Mapping[str, Better] | None = None,
        label: str | None = None,
        by: slices.Key | Sequence[slices.Key] | None = None,
        max_tokens: int | None = None,
        request: Mapping[str, Any] | None = None,
    ) -> Metrics:
        """Scores every sample: top-1 by default, and top-5 above five classes.

        A metric is a name such as "top3", "f1" or "map", or a callable `(predictions, labels)` that
        returns a float or a dict of floats. `better` gives the direction of the callables' metrics.
        `postprocess(outputs, meta)` turns one sample's outputs into its prediction.

        `by` also scores slices of the data: by a column, a key of the meta, a function of the meta, or a
        list of those. A callable with a third parameter also gets the list of the samples' metas.

        A language model is scored on its answers, of at most `max_tokens`. `request` adds fields to each.
        """
        processor = self._context.runner.processor
        if processor and processor.task is Task.TEXT_EMBEDDER and not (metrics or postprocess):
            metrics = ("recall@1", "mrr")
        label, new_scorer = _label_of(label), partial(Scorer, metrics, postprocess)
        # A misspelt metric is refused before anything loads.
        new_scorer()
        keys = slices.keys_of(by)
        if max_tokens is not None:
            max_tokens = settings.checked(settings.count, max_tokens, "accuracy(max_tokens=)")
        answering = Answering(metrics, output, max_tokens, checked_fields(request))
        with self._measuring() as context:
            samples = scores.samples_to_score(context, new_scorer())
            if answering.applies(context.engine(), samples):
                new_scorer = partial(Scorer, metrics or ["exact_match"], postprocess)
                measured = scores.accuracy(context, new_scorer, output, better, keys, label, answering)
                context.precision.answered(answering.fields)
            else:
                measured = scores.accuracy(context, new_scorer, output, better, keys, label)
                context.precision.scored()
            return measured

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

        `inputs` is one batch, or a list of dicts to cycle over. The default is a sample of the whole
        dataset or, with no dataset, seeded random floats.

        `concurrency` is the number of streams that call at once. `scenario` has MLPerf's LoadGen send the
        queries: "single-stream", "multi-stream", "offline", or "server" at `queries_per_s`.
        """
        traffic, label = Traffic.parse(concurrency, scenario, queries_per_s), _label_of(label)
        with self._measuring(inputs := self._prepared(inputs)) as context:
            return benchmark(context, inputs, traffic, label)

    def capacity(
        self,
        inputs: object = None,
        *,
        concurrency: int | None = None,
        label: str | None = None,
        **bound: float,
    ) -> Metrics:
        """Finds `capacity_qps`, the highest rate of random arrivals that keeps a bound on the latency.

        The bound is on any one percentile, and by default `max_p99_ms=100`. `concurrency` is the most
        queries in flight: by default 64 for a server, and otherwise one.
        """
        label, checked = _label_of(label), bound_of(bound)
        streams = None if concurrency is None else checked_streams(concurrency, "capacity")
        with self._measuring(inputs := self._prepared(inputs)) as context:
            return capacity(context, inputs, checked, streams, label)

    def generate(
        self,
        prompts: str | Messages | Iterable[str | Messages] | None = None,
        *,
        max_tokens: int = DEFAULT_TOKENS,
        concurrency: int = 1,
        label: str | None = None,
        request: Mapping[str, Any] | None = None,
    ) -> Generation:
        """Warms up, then times streamed generations of exactly `max_tokens` tokens.

        `prompts` is one or a list, and by default the dataset's. Each is a text or a list of chat messages.
        `concurrency` is the number of requests in flight, and `request` has further fields for each. The
        result's `texts` has what each prompt gave.
        """
        label, streams = _label_of(label), checked_streams(concurrency, "generate")
        length = settings.checked(settings.count, max_tokens, "generate(max_tokens=)")
        fields = checked_fields(request)
        with self._measuring() as context:
            return generate(context, choose_prompts(context.runner, prompts, length, streams, fields), label)

    def agreement(
        self,
        reference: ModelSource | None = None,
        *,
        output: str | None = None,
        postprocess: Postprocess | None = None,
        label: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Metrics:
        """Compares outputs with those of `reference`, by default this model, in fp32 on the CPU.

        It needs no labels. With several outputs, each metric is that of its worst output.
        With `postprocess(outputs, meta)`, what it returns is compared: arrays, or detections.
        The reference runs with `options`, and not with the case's.
        """
        label = _label_of(label)
        model = None if reference is None else self._model(reference)
        if options is not None:
            options = settings.checked(settings.backend_options, options, "agreement(options=)")
        with self._measuring() as context:
            measured = scores.agreement(context, model, options, output, postprocess, label)
            context.precision.scored()
            return measured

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
        max_tokens: int | None = None,
    ) -> Comparison:
        """Times this case against a variant that differs in the arguments given, on fresh pairs of loads.

        `speedup` is above 1 if this case is the faster. `speedup_low` and `speedup_high` are its interval.
        With `layers`, both sides are also profiled, and the result's `layers` says how each layer differs.

        Models that generate are timed on the prompts in `inputs`, for `max_tokens` tokens. Both default to
        those of the test's last `generate()`. That also gives `ttft_speedup` and `tpot_speedup`.
        """
        label, other = _label_of(label), self._model(model)
        if all(argument is None for argument in (model, precision, backend, options)):
            raise InputError("compare() needs a variant: give it model=, precision=, backend= or options=.")
        for name, value in (("precision", precision), ("backend", backend)):
            if not isinstance(value, str | None):
                raise InputError(f"compare({name}=) cannot be {value!r}: give one name, as text.")
        options = settings.checked(settings.backend_options, options or {}, "compare(options=)")
        if max_tokens is not None:
            max_tokens = settings.checked(settings.count, max_tokens, "compare(max_tokens=)")
        with self._measuring(inputs := self._prepared(inputs)) as context:
            variant = variants.variant(context.runner, other, backend, precision, options)
            return compare(context, variant, inputs, label, by_layer=layers, max_tokens=max_tokens)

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
        recorder = self._context.recorder
        if path is None and not recorder.ingested:
            with self._measuring(inputs := self._prepared(inputs), judged=False) as context:
                return profile(context, inputs)
        run = recorder.result if path is None else self._read_log(path, format, select, batch)
        if not run.layers:
            raise InputError("The log has no table of layers. Run its tool with profiling switched on.")
        return Profile(run.layers)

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
        label, run = _label_of(label), self._read_log(path, format, select, batch)
        with self._measuring() as context:
            return ingest(context, run, Path(path), label)

    def record(
        self, name: str, value: SupportsFloat, better: Better | None = None, *, imported: bool = False
    ) -> None:
        """Adds a metric of your own, which a baseline compares unless `better` is "neither".

        Without `better`, a limit on the metric or the end of its name gives the direction, or else higher is
        better. A name that ends in a unit, such as `prepare_ms` or `size_mb`, is compared relatively.

        `imported` marks the row as read from elsewhere, as `ingest()` does.
        """
        with self._measuring() as context:
            if imported and not context.recorder.ingested:
                context.recorder.describe_log(Result(id="", source="imported"), "record(imported=True)")
            scores.record(context, name, value, better)

    @contextmanager
    def _measuring(self, inputs: object = None, *, judged: bool = True) -> Iterator[Context]:
        if judged and self._context.recorder.closed:
            raise InputError(
                "The test has ended and has its verdict, so no limit or baseline would judge this. Measure "
                "in the test itself or in a fixture's set-up, and not in a teardown."
            )
        if judged:
            # Another revision runs first, so that it has the device and its memory to itself.
            self._context.prepare_baseline()
        self._context.runner.given_inputs = inputs
        with diagnosis.explaining_non_finite(self._context.runner):
            yield self._context
        self._context.recorder.note(*self._context.runner.notes)

    def _model(self, given: ModelSource | None) -> Model:
        runner = self._context.runner
        model = runner.spec.model if given is None else as_model(given, self._context.folder)
        own, other = runner.processor, processor_for(model)
        if own and other and own is not other and not own.prepares_like(other):
            raise InputError(
                f"{model.name} prepares its samples differently from {runner.spec.model.name}, so the two "
                "cannot get the same inputs. Give each a case of its own, with models=[...]."
            )
        return model

    def _prepared(self, inputs: object) -> object:
        processor = self._context.runner.processor
        return processor.batch_of(inputs) if processor else inputs

    def _read_log(
        self, path: str | PathLike[str], format: str | None, select: Selection | None, batch: int | None
    ) -> Result:
        from pytest_infer.importers import logs

        if not isinstance(path, str | PathLike):
            raise InputError(f"A log must be a path, not a {type(path).__name__}. Save it to a file.")
        return logs.read_one(
            self._context.folder / Path(path).expanduser(), format, select=select, batch=batch
        )


def _label_of(label: str | None) -> str:
    if label is not None and not (isinstance(label, str) and label.isidentifier()):
        raise InputError(
            f"label= cannot be {label!r}: it starts metrics' names, so use letters, digits and _."
        )
    return label or ""
