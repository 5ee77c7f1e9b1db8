"""`infer.accuracy()`, `infer.agreement()` and `infer.record()`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_infer.engine.spec import CaseSpec, comparable
from pytest_infer.errors import InputError, suggest
from pytest_infer.gate import diagnosis, regression
from pytest_infer.gate.context import Context
from pytest_infer.gate.returns import Metrics
from pytest_infer.measure import scoring
from pytest_infer.measure.batches import timing_batches
from pytest_infer.measure.scores.accuracy import Postprocess, Scorer
from pytest_infer.measure.scores.agreement import SCORES
from pytest_infer.results.measurement import Measurement
from pytest_infer.verdicts.scores import pack


def accuracy(
    context: Context, scorer: Scorer, output: str | None, better: str | Mapping[str, str], prefix: str
) -> Metrics:
    runner, samples = context.runner, context.runner.samples()
    if samples is None:
        raise InputError(
            "accuracy() needs samples. Give the infer marker dataset=, or override infer_dataset."
        )
    if not samples.labelled:
        raise InputError(f"{samples.name} has no labels. Add them, or use agreement(), which needs none.")
    scored = scoring.score(runner, context.engine(), samples, scorer, output)
    chosen = better if isinstance(better, Mapping) else dict.fromkeys(scored.values, better)
    for name in chosen.keys() - scored.values.keys():
        raise InputError(f"better= names {name!r}, which was not scored. {suggest(str(name), scored.values)}")
    measured = Measurement(
        prefix=prefix,
        metrics={**scored.values, "samples": len(samples.subset(runner.settings.samples))},
        better={name: chosen.get(name, "higher") for name in scored.values} | scored.better,
        scored_on={name: {"right": pack(right.tolist())} for name, right in scored.right.items()},
        notes=scored.notes,
    )
    return _record(context, measured)


def agreement(
    context: Context, reference: CaseSpec, output: str | None, postprocess: Postprocess | None, prefix: str
) -> Metrics:
    runner, engine = context.runner, context.engine()
    with comparable(reference):
        built = runner.build(reference)
        other = runner.load(built)
    agreed = scoring.agree(runner, engine, other, output, postprocess)
    other.close()
    worst, worst_output = agreed.worst()
    notes = [f"the output that agrees least is {worst_output!r}"] if worst_output else []
    if runner.dataset is None:
        notes.append("agreement is on one batch of random inputs; give the test dataset=")
    measured = Measurement(
        prefix=prefix,
        metrics=worst,
        better={name: better for name, better in SCORES.items() if name in worst},
        differences=agreed.differences(),
        notes=notes + agreed.notes(),
    )
    values = _record(context, measured)
    if context.recorder.fails(map(measured.name, values)):
        context.recorder.note(diagnosis.diverging_layers(runner, built, timing_batches(runner)[0]))
    return values


def record(context: Context, name: str, value: Any, better: str) -> None:
    _record(context, Measurement(metrics={name: value}, better={name: better}), counted=False)


def _record(context: Context, measured: Measurement, *, counted: bool = True) -> Metrics:
    """Records scores with the data behind them, and compares them with the baseline."""
    settings = context.runner.settings
    # A fingerprint reads every sample, so it is taken only if something will store or compare it.
    wanted = settings.baseline or settings.save_baseline or settings.reports
    samples = context.runner.samples() if wanted else None
    indices = samples.subset(settings.samples) if samples is not None else []
    scored_on = {}
    if samples is not None:
        data = {
            **samples.fingerprints(indices),
            **({"samples": len(indices)} if counted else {}),
        }
        scored_on = {name: {**data, **measured.scored_on.get(name, {})} for name in measured.better}
    measured = context.recorder.add(replace(measured, scored_on=scored_on))
    context.recorder.add_judgement(
        regression.scores(context, measured, lambda: samples.ids(indices) if samples is not None else [])
    )
    return Metrics(measured.metrics)
