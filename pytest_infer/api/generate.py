"""`infer.generate()`, from its prompts to the checks on its timings."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from pytest_infer.api.context import Context
from pytest_infer.api.generation_plan import GenerationPlan
from pytest_infer.api.recorder import Judgement
from pytest_infer.api.returns import EmulatedGeneration, Generation
from pytest_infer.comparison import resources, timings
from pytest_infer.comparison.paired.sides import PairedGenerators
from pytest_infer.comparison.saved import kept_models
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.measure.prompts import Prompts, texts_in
from pytest_infer.results.measurement import Measurement
from pytest_infer.verdicts.paired import checks as paired_rules
from pytest_infer.verdicts.paired.trial import TokenTrial

_SERVER_IS_NOT_PAIRED = (
    "no paired check was made, since the earlier server cannot be started again, so only a large slowdown "
    "would show. To get one, run both servers and call infer.compare()"
)


def generate(context: Context, prompts: Prompts, prefix: str) -> Generation:
    runner, recorder = context.runner, context.recorder
    recorder.require_new([prefix + "ttft_ms", prefix + "qps"])

    engine, own = context.engine(), runner.own_build
    emulated = recorder.result.source == "emulated"
    plan = GenerationPlan(prompts, runner.settings, own.is_server, prefix)
    limits = () if emulated else recorder.limits
    measured, settled = replace(plan, limits=limits).measure_until_settled(engine, runner.reload)

    if emulated:
        measured = recorder.add(replace(measured, timed_on=None, token_quantiles_ms={}))
        recorder.add_judgement(timings.stored(context, measured))
        return EmulatedGeneration(measured.metrics, measured.token_series_ns, measured.texts)
    timed_data = _timed_data(context, prompts) if context.stores_results else None
    measured = recorder.add(replace(measured, model_sha256=own.sha256, timed_data=timed_data), settled)
    context.generations.append(prompts)
    if prompts.streams > 1:
        recorder.note(
            f"{prefix}ttft_ms and the other token timings are under load: {prompts.streams} streams"
        )
    if context.staging and own.sha256:
        kept_models.stage(context.staging, own.path, own.sha256)
    if context.recording and not own.is_server:
        context.recording.note_benchmark(runner, prefix, prompts.batches)

    recorder.add_judgement(_paired(context, measured, prompts))
    recorder.add_judgement(timings.stored(context, measured, plan))
    # Other prompts, or more tokens, need other memory, by an amount that nothing here can tell.
    if context.entry and context.entry.timed_on.get(prefix) == measured.timed_on:
        recorder.add_judgement(resources.judge(context, measured, plan, None))
    return Generation(measured.metrics, measured.token_series_ns, measured.texts)


def _timed_data(context: Context, prompts: Prompts) -> str:
    if prompts.indices is None or (samples := context.runner.samples()) is None:
        return "given"
    return f"{len(prompts.indices)}:{samples.fingerprints(list(prompts.indices))['dataset']}"


def _paired(context: Context, measured: Measurement, prompts: Prompts) -> Judgement:
    runner, entry = context.runner, context.entry
    if entry and runner.own_build.is_server:
        return Judgement(notes=[_SERVER_IS_NOT_PAIRED])
    if isinstance(found := timings.other_side_of(context, measured, prompts.batches), Judgement):
        return found
    assert entry
    other, saved = found[0], entry.measurement(measured.prefix)
    # Another revision's `preprocess` may have made shorter prompts of the same samples.
    same_samples = prompts.indices is not None and saved.timed_data == measured.timed_data
    texts = (prompts.texts, texts_in(found[1]) if same_samples else prompts.texts)
    tolerances = paired_rules.tolerance_by_series(context.tolerances, measured, saved)
    trial = TokenTrial(tolerances)
    try:
        with closing(PairedGenerators(runner, other, texts, prompts.max_tokens, prompts.streams)) as sides:
            runner.progress(f"timing against {other}")
            while trial.is_open:
                trial.add(sides.pair())
    except (InputError, Unsupported) as error:
        return timings.unpaired(context, measured, f"the baseline's model cannot run this case. {error}")
    checks = paired_rules.token_checks(measured, trial, tolerances, context.tolerances)
    return timings.of_pairs(context, measured, checks, sides)
