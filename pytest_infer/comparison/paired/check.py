"""The paired check: times the baseline's model in turns with the candidate, until the verdict is settled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from pytest_infer.backends.fitting import bind_batch
from pytest_infer.backends.protocol import Arrays
from pytest_infer.comparison.case import ComparedCase, Judgement
from pytest_infer.comparison.inputs import InputChange
from pytest_infer.comparison.paired import causes
from pytest_infer.comparison.paired.builds import PairedBuilds
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import EngineError, InputError, Unsupported
from pytest_infer.measure.batches import bytes_of
from pytest_infer.measure.benchmark_plan import BenchmarkPlan
from pytest_infer.measure.capacity_plan import CapacityPlan
from pytest_infer.measure.generation_plan import GenerationPlan
from pytest_infer.measure.paired.pair import WHOLE
from pytest_infer.measure.paired.stalls import Tail, tails_of
from pytest_infer.measure.timing_plan import TimingPlan
from pytest_infer.results.measurement import Timings
from pytest_infer.results.schema import Check
from pytest_infer.verdicts.differences import differences
from pytest_infer.verdicts.paired import checks as rules
from pytest_infer.verdicts.paired.trial import Trial
from pytest_infer.verdicts.tolerances import explained

Tails = Mapping[str, Tail]
_CODE_IS_NOT_PAIRED = (
    "no paired check was made of this model's code, so only a large slowdown would show. To get one, save "
    "the baseline from a clean git checkout, and give this run that commit"
)
_SERVER_IS_NOT_PAIRED = (
    "no paired check was made, since the earlier server cannot be started again, so only a large slowdown "
    "would show. To get one, make it a Service, or start it in a fixture on a free port"
)


def judge(
    case: ComparedCase,
    measured: Timings,
    plan: TimingPlan,
    inputs: InputChange | None,
    tails: Callable[[], Tails],
) -> Judgement:
    """Pairs the candidate with what the baseline timed, unless that would show nothing or cannot be done."""
    baseline, own, saved = case.baseline, case.runner.own_build, case.saved_timings(measured.label)
    if own.is_server and not own.is_service and baseline.build_for(measured.label) is None:
        return Judgement(notes=[_SERVER_IS_NOT_PAIRED])
    if saved is None or saved.timed_on is None or saved.rate_metric != measured.rate_metric:
        return Judgement()
    if baseline.is_stored and case.entry and case.entry.pipeline != case.result.pipeline:
        # The kept model would run inside the wrong code.
        return Judgement(notes=[_CODE_IS_NOT_PAIRED])
    resized = bool(inputs and inputs.same_samples)
    if baseline.is_unchanged(measured.label, plan.batches) and not resized:
        return _unchanged(case, measured)
    notes = [_CODE_IS_NOT_PAIRED] if own.has_code and baseline.is_stored else []
    # Inside a pipeline, a changed model file can still be paired, with the candidate's code on both sides.
    is_same_file = own.is_code or (
        case.entry is not None and case.entry.timed_model == case.result.timed_model
    )
    if notes and is_same_file and not (resized or case.runner.settings.baseline_python):
        return Judgement(notes=notes)
    if (build := baseline.build_for(measured.label)) is None:
        return _unpaired(case, measured, "the baseline did not keep its model")
    return against(case, measured, plan, inputs, build, tails()) + Judgement(notes=notes)


def against(
    case: ComparedCase,
    measured: Timings,
    plan: TimingPlan,
    inputs: InputChange | None,
    other: Build,
    tails: Tails,
) -> Judgement:
    """Pairs the candidate with this build of the baseline's."""
    runner, entry = case.runner, case.entry
    assert entry
    allowed = rules.trial_tolerances(case.tolerances, measured, entry.timings[measured.label])
    found = runner.session.culprits.get(causes.family_of(runner, case.result))
    trial = Trial(allowed, tails, is_known_to_differ=bool(found and found.case_batch != runner.spec.batch))
    is_warm, own = inputs is None and runner.is_loaded, case.baseline.inputs_for(measured.label)
    try:
        if inputs and not inputs.same_samples and _accepts(runner, other, plan.batches):
            inputs = own = None
        with closing(_paired_builds(case, measured, plan, inputs, own, other, is_warm=is_warm)) as sides:
            runner.progress(f"timing against {other}")
            while trial.is_open:
                trial.add(sides.pair(trial.calls_wanted))
                runner.progress(rules.progress(next(iter(trial.findings.values())).interval))
            slower = [series for series, found in trial.findings.items() if found.verdict == "regressed"]
            lines = causes.slower_inputs(sides, slower[0], () if inputs else plan.names) if slower else []
            where: list[str] = []
            if WHOLE in slower:
                slowdown = trial.findings[WHOLE].interval.ratio - 1
                more, where = causes.of_calls(sides, slowdown, case.result, entry)
                lines += more
    except (InputError, Unsupported) as error:
        return _unpaired(case, measured, f"the baseline's model cannot run this case. {error}")
    checks = rules.checks(measured, trial, allowed)
    if red := next((check for check in checks if check.verdict == "regressed"), None):
        lines = [str(inputs), *lines] if inputs else lines
        checks[checks.index(red)] = replace(explained(red, lines), where=where or None)
    notes = sides.notes
    if other.environment.python and (changed := differences(sides.other_runtime, entry.runtime)):
        notes.append(f"--infer-baseline-python is not the baseline's own runtime: {changed}")
    return Judgement(checks, notes, covers_runtime=sides.other_runtime != case.result.runtime)


def _paired_builds(
    case: ComparedCase,
    measured: Timings,
    plan: TimingPlan,
    inputs: InputChange | None,
    own: Sequence[Arrays] | None,
    other: Build,
    *,
    is_warm: bool,
) -> PairedBuilds:
    """Gives each side its inputs: its own where they come from the same samples, and else the candidate's.

    `own` are the other side's own batches. `is_warm` means that the candidate's engine is still loaded from
    its own benchmark.
    """
    runner = case.runner
    if isinstance(plan, GenerationPlan):
        saved = case.saved_timings(measured.label)
        # Another revision's `preprocess` may have made shorter prompts of the same samples.
        same_samples = plan.prompts.indices is not None and saved and saved.timed_data == measured.timed_data
        return PairedBuilds.on_prompts(runner, other, plan.prompts, own if same_samples else None)
    assert isinstance(plan, BenchmarkPlan)
    batches = (inputs.candidate, inputs.saved) if inputs else (plan.batches, own or plan.batches)
    if _is_under_load(plan):
        return PairedBuilds.under_load(runner, other, batches, plan, measured)
    if inputs:
        raw = measured.raw if inputs.candidate[0] is plan.batches[0] else None
        return PairedBuilds.on_batches(runner, other, batches, raw)
    return PairedBuilds.on_batches(runner, other, batches, measured.raw, is_warm=is_warm)


def _is_under_load(plan: TimingPlan) -> bool:
    """False where each call follows the last, as in the scenario single-stream."""
    load = plan.traffic
    return isinstance(plan, CapacityPlan) or bool(load and (load.streams > 1 or load.queries_per_s))


def has_model(case: ComparedCase, measured: Timings, plan: TimingPlan) -> bool:
    """True if the baseline has the model that it timed, or that is the candidate's own."""
    return case.baseline.is_unchanged(measured.label, plan.batches) or bool(
        case.baseline.build_for(measured.label)
    )


def own_tails(runner: Runner, measured: Timings, plan: TimingPlan) -> Tails:
    """The tail of the candidate's calls when it ran alone. A tool that gives only a mean has none."""
    if isinstance(plan, GenerationPlan) or _is_under_load(plan) or (engine := runner.engine()).summarises:
        return {}
    assert isinstance(plan, BenchmarkPlan)
    sizes = [0] if engine.self_timed else list(map(bytes_of, plan.cycle))
    return tails_of(measured, sizes, partial(engine.time_net, batch=0))


def _accepts(runner: Runner, build: Build, batches: Sequence[Arrays]) -> bool:
    """False if a model's own shapes refuse the candidate's inputs. Code shows that only when it is called."""
    runner.unload()
    with closing(runner.load_afresh(build)) as engine:
        try:
            for inputs in batches:
                bound = bind_batch(inputs, engine.info.inputs)
                if build.has_code and not engine.info.takes_text:
                    engine.run(bound)
        except (InputError, EngineError):
            return False
    return True


def _unchanged(case: ComparedCase, measured: Timings) -> Judgement:
    if case.baseline.is_stored:
        # The runtime or the machine may still have changed, which the stored check sees.
        return Judgement(notes=["not paired: the model, options and interpreter are the baseline's"])
    note = f"not paired: the model, its code, options and inputs are those of {case.baseline.title}"
    names = map(measured.name, measured.speed_metrics)
    return Judgement(
        [Check(metric=name, kind="paired", verdict="ok", unchanged=True) for name in names], [note]
    )


def _unpaired(case: ComparedCase, measured: Timings, reason: str) -> Judgement:
    message = f"not paired: {reason}"
    if case.entry and case.entry.batch != case.result.batch:
        # A new batch size is new, and no worse for an entry that could not stand in for it.
        return Judgement(notes=[message])
    name = measured.name(str(measured.speed_metric))
    return Judgement([Check(metric=name, kind="paired", verdict="unjudged", message=message)])
