"""`infer.accuracy()`, `infer.agreement()` and `infer.record()`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from pytest_infer.api.context import Context, Scoring
from pytest_infer.api.returns import Metrics
from pytest_infer.comparison import data, fallback, kept_builds, scores
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.score_basis import Pass, ScorePass
from pytest_infer.datasets.samples import Samples
from pytest_infer.engine import variants
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.copies import is_stateless
from pytest_infer.engine.spec import Build, CaseSpec, comparable
from pytest_infer.errors import EngineError, InputError, suggest
from pytest_infer.measure import diagnosis, scoring
from pytest_infer.measure.agreement.outputs import Agreement
from pytest_infer.measure.answering import Answering
from pytest_infer.measure.batches import timing_batches
from pytest_infer.measure.scores import slices
from pytest_infer.measure.scores.accuracy import Postprocess, Scorer
from pytest_infer.measure.scores.stored import stored_scores, with_values
from pytest_infer.measure.scores.worst import add_worst_slices
from pytest_infer.models.calibrators import MINMAX
from pytest_infer.models.model import Model, is_python_file
from pytest_infer.results.measurement import Measurement, ModelIdentity, Score, ScoredOn, Scores
from pytest_infer.results.metrics import WORST_CLASS
from pytest_infer.results.schema import Check
from pytest_infer.verdicts import limits
from pytest_infer.verdicts.directions import direction
from pytest_infer.verdicts.limits import Limit
from pytest_infer.wording import figure

_NOTABLE_COSINE = 0.99


def samples_to_score(context: Context, scorer: Scorer) -> Samples:
    if (samples := context.runner.samples()) is None:
        raise InputError(
            "accuracy() needs samples. Give the infer marker dataset=, or override infer_dataset."
        )
    if not samples.labelled and scorer.needs_labels:
        raise InputError(
            f"{samples.name} has no labels. Add them, or use agreement(), which needs none, or for a "
            'language model accuracy("perplexity").'
        )
    return samples


def accuracy(
    context: Context,
    new_scorer: Callable[..., Scorer],
    output: str | None,
    better: str | Mapping[str, str] | None,
    by: Sequence[slices.Key],
    label: str,
    answering: Answering | None = None,
) -> Metrics:
    """With `answering`, the model's generated answers are scored."""
    runner, samples = context.runner, samples_to_score(context, new_scorer())
    prefix = f"{label}_" if label else ""
    has_worst_class = prefix + WORST_CLASS in context.recorder.result.metrics

    def with_slices() -> Scorer:
        return new_scorer(slices.Slices(by, samples.columns) if by else None)

    def score(engine: LoadedEngine, indices: Sequence[int] | None = None) -> Pass:
        indices = indices or data.scored_indices(runner)
        if answering:
            scored, crc = answering.score(runner, engine, samples, with_slices, indices)
        else:
            scored, crc = scoring.score(runner, engine, samples, with_slices, output, indices)
        own = [name for name in scored.values if name not in scored.worst_of]
        stated = better if isinstance(better, Mapping) else dict.fromkeys(own, better)
        for name in stated.keys() - set(own):
            raise InputError(f"better= names {name!r}, which was not scored. {suggest(str(name), own)}")
        limits = context.recorder.limits
        directions = {
            name: direction(prefix, str(name), stated.get(name), limits, recorded=False) for name in own
        }
        add_worst_slices(scored, directions | scored.better)
        sink = context.sink
        found = stored_scores(scored, directions)
        if sink.wants_fingerprints:
            found = with_values(found, scored, samples.label_offset, with_texts=not sink.is_candidate)
        if has_worst_class and WORST_CLASS in scored.worst_of:
            # An earlier call of this test has that name, perhaps for the classes of another output.
            found[f"{scored.worst_of[WORST_CLASS]}_{WORST_CLASS}"] = found.pop(WORST_CLASS)
        metrics = {name: each.value for name, each in found.items()} | {"samples": len(indices)}
        measured = Scores(
            operation="accuracy", label=label, metrics=metrics, scores=found, notes=scored.notes
        )
        return Pass(_with_data(context, measured, indices), crc, scored.own, scored.log)

    def score_again(build: Build, saved: ModelIdentity | None, indices: Sequence[int] | None = None) -> Pass:
        with closing(runner.load_afresh(build)) as engine:
            return score(engine, indices)

    first = score(context.engine())
    context.sink.scored(runner)
    measured = context.recorder.add(_with_model(context, first.measured))
    has_user_code = new_scorer().postprocesses
    has_own_metrics = bool(first.own and first.own.callables)
    is_repeatable = _is_repeatable(context, runner.own_build) and not (has_user_code or has_own_metrics)
    again = ScorePass(score_again, has_user_code, is_repeatable, own=first.own, log=first.log)
    _compare(context, measured, lambda case: scores.judge(case, measured, first.outputs_crc, again))
    context.scorings.append(Scoring(measured, lambda build: score_again(build, None).measured))
    of_classes = [
        name for name, each in measured.scores.items() if each.worst_of and name.endswith(WORST_CLASS)
    ]
    return Metrics(measured.metrics, unlisted=of_classes)


def agreement(
    context: Context,
    model: Model | None,
    options: Mapping[str, Any] | None,
    output: str | None,
    postprocess: Postprocess | None,
    label: str,
) -> Metrics:
    """Compares outputs with a reference's. `model` and `options` are the reference's, if it has its own."""
    runner, recorder = context.runner, context.recorder
    agreements: list[Agreement] = []
    prefix = f"{label}_" if label else ""
    limited = {each.metric.removeprefix(prefix) for each in recorder.limits if each.metric.startswith(prefix)}

    def agree(engine: LoadedEngine, reference: LoadedEngine, indices: Sequence[int] | None = None) -> Pass:
        indices = indices or data.scored_indices(runner)
        agreed = Agreement(classes_expected=not limited.isdisjoint(("top1_agreement", "kl_divergence")))
        with closing(reference):
            crc = scoring.agree(runner, engine, reference, output, postprocess, indices, agreed)
        worst, worst_output = agreed.worst()
        notes = [f"the output that agrees least is {worst_output!r}"] if worst_output else []
        if (sample := agreed.worst_sample()) and sample[0] < _NOTABLE_COSINE:
            notes.append(_worst_sample_note(*sample))
        notes += [why for name, why in agreed.left_out().items() if name in limited - worst.keys()]
        if runner.dataset is None:
            notes.append("agreement is on one batch of random inputs; give the test dataset=")
        by_sample = agreed.per_sample(len(indices)) if indices and context.sink.wants_fingerprints else {}
        packed = {name: rows.packed() for name, rows in by_sample.items()}
        measured = Scores(
            operation="agreement",
            label=label,
            metrics=worst,
            scores={
                name: Score(value=worst[name], better=better, per_sample=packed.get(name))
                for name, better in agreed.scores.items()
                if name in worst
            },
            differences=agreed.differences(),
            notes=notes + agreed.notes(),
        )
        agreements.append(agreed)
        return Pass(_with_data(context, measured, indices), crc)

    def agree_again(build: Build, saved: ModelIdentity | None, indices: Sequence[int] | None = None) -> Pass:
        reference = built
        if saved is not None and model is None:
            # The baseline's model agreed with its own fp32 form, and not with the candidate's.
            is_own = build.spec.precision == built.spec.precision and not build.derived
            if (
                kept := context.baseline.kept_model(saved.reference or (saved.model if is_own else None))
            ) is None:
                raise InputError("its reference was not kept")
            reference = kept_builds.from_kept(runner, built.spec, kept, built.spec.options)
        with closing(runner.load_afresh(build)) as engine:
            return agree(engine, runner.load_afresh(reference), indices)

    engine = context.engine()
    built, reference = load_reference(
        context, variants.reference(runner, model or runner.spec.model, options), options
    )
    first = agree(engine, reference)
    context.sink.scored(runner)
    measured = _with_model(context, first.measured, built if model is None else None)
    measured = recorder.add(measured, limits_on_itself(context, built, measured))
    is_repeatable = _is_repeatable(context, runner.own_build, built) and postprocess is None
    again = ScorePass(agree_again, postprocess is not None or built.is_code, is_repeatable)
    _compare(context, measured, lambda case: scores.judge(case, measured, first.outputs_crc, again))
    context.scorings.append(Scoring(measured, lambda build: agree_again(build, None).measured, built))
    if recorder.fails(map(measured.name, measured.metrics)):
        if (sample := agreements[0].worst_sample()) and sample[0] < 1:
            recorder.note(_worst_sample_note(*sample))
        recorder.note(diagnosis.diverging_layers(runner, built, timing_batches(runner)[0]))
    return Metrics(measured.metrics)


def _is_repeatable(context: Context, *builds: Build) -> bool:
    """True for builds that keep no state, on one thread of a CPU. Elsewhere, sums may come in any order."""
    runner = context.runner
    backends = (runner.session.inventory.backend(build.spec.backend) for build in builds)
    return (
        all(each.device_kind == "cpu" for each in backends)
        and runner.settings.threads == 1
        and all(map(is_stateless, builds))
    )


def _worst_sample_note(cosine: float, sample: str) -> str:
    return f"the sample that agrees least is {sample}, at {figure(cosine)}"


def record(context: Context, name: str, value: Any, better: str | None) -> None:
    better = direction("", str(name), better, context.recorder.limits, recorded=True)
    recorded = Scores(operation="record", scores={name: Score(value=value, better=better)})
    measured = context.recorder.add(_with_data(context, recorded, None))
    _compare(context, measured, lambda case: scores.judge_once(case, measured))


def _compare(context: Context, measured: Scores, judge: Callable[[ComparedCase], Judgement]) -> None:
    context.recorder.add_judgement(
        fallback.for_scores(context.case, measured.gated | measured.by_group, judge)
    )


def load_reference(
    context: Context, spec: CaseSpec, stated: Mapping[str, Any] | None
) -> tuple[Build, LoadedEngine]:
    """Builds and loads a reference.

    Code that cannot load without the case's options gets them, if something else sets the two apart.
    """
    runner, own = context.runner, context.runner.spec
    with comparable(spec):
        built = runner.build(spec)
        try:
            return built, runner.load(built)
        except (EngineError, InputError) as error:
            if stated is not None or not (
                is_python_file(built.path) and is_python_file(own.model.path) and own.options
            ):
                raise
            if (spec.model.path, spec.precision) == (own.model.path, own.precision):
                raise InputError(
                    "The reference does not load without the case's options, and with them it would be the "
                    f"case itself. Give it options of its own, with agreement(options={{...}}).\n{error}"
                ) from None
        context.recorder.note("the reference does not load without the case's options, so it runs with them")
        built = runner.build(replace(spec, options=own.options))
        return built, runner.load(built)


def limits_on_itself(context: Context, reference: Build, measured: Measurement) -> dict[Limit, Check]:
    """Says so if the case is its own reference. Outside a sweep, its limits are then unjudged."""
    own = context.runner.own_build
    if not own.runs_as(reference):
        return {}
    reason = (
        "this case is its own reference, so agreement shows only that its answers repeat. Give it another "
        "precision, backend or options, or give agreement() a reference"
    )
    if context.is_swept or not any(
        each.metric in map(measured.name, measured.metrics) for each in context.recorder.limits
    ):
        context.recorder.note(*measured.notes, reason)
        return {}
    values = {measured.name(name): value for name, value in measured.metrics.items()}
    held = (each for each in context.recorder.limits if each.metric in values)
    return {
        limit: limit.check("unjudged", values[limit.metric], f"{limit} cannot be judged: {reason}")
        for limit in held
        if limits.judge(limit, values[limit.metric]).verdict == "ok"
    }


def _with_data(context: Context, measured: Scores, indices: Sequence[int] | None) -> Scores:
    """Names the samples behind each score, if anything will read that. A recorded one has no `indices`."""
    if not context.sink.wants_fingerprints or (samples := context.runner.samples()) is None:
        return measured
    if indices is None:
        on = ScoredOn(dataset=samples.fingerprint(data.scored_indices(context.runner)))
    else:
        on = ScoredOn(
            hashes=samples.hashes(indices), dataset=samples.fingerprint(indices), samples=len(indices)
        )
    return replace(measured, scores={name: replace(each, on=on) for name, each in measured.scores.items()})


def _with_model(context: Context, measured: Scores, reference: Build | None = None) -> Scores:
    """Names the models behind each score, and hands them to the sink."""
    own = context.runner.own_build
    if not context.sink.wants_fingerprints or own.is_code:
        return measured

    def kept(build: Build) -> str | None:
        path, sha256 = kept_builds.to_keep(context.runner, build)
        context.sink.keep(path, sha256)
        return sha256

    calibrator = own.spec.model.calibrator
    by = ModelIdentity(
        model=kept(own),
        source=own.source_sha256,
        reference=kept(reference) if reference else None,
        options=dict(own.spec.options),
        keep_float=list(own.spec.model.keep_float) if own.derived else [],
        calibrator=calibrator if own.takes_calibrator and calibrator != MINMAX else None,
    )
    # Classes and slices are compared through the model of their whole score, so they need none kept.
    named = {name: each if each.worst_of else replace(each, by=by) for name, each in measured.scores.items()}
    return replace(measured, scores=named)
