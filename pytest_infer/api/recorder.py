"""The one writer of a test's result."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args

from pytest_infer.comparison.case import Judgement
from pytest_infer.devices import machine
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.spec import Build
from pytest_infer.errors import (
    InferError,
    InputError,
    LimitBreached,
    Regressed,
    Unjudged,
    failure_of,
    suggest,
)
from pytest_infer.models.derive import recipes
from pytest_infer.results.layers import Layer, listed_fallbacks
from pytest_infer.results.measurement import Measurement, Scores, Timings
from pytest_infer.results.metrics import Direction, built_in, info_of
from pytest_infer.results.schema import FAILING, Check, Result
from pytest_infer.verdicts import acceptance, evidence, limits
from pytest_infer.verdicts.limits import Limit, LimitSet

_STRICT = " (--infer-strict fails this)"
_FALLBACKS = "layers that fall back from the device"
_FROM_A_LOG = ("source", "model", "backend", "device", "precision", "computed_in", "batch", "threads")


_Measured = TypeVar("_Measured", bound=Measurement)


class Recorder:
    """Takes a test's measurements and checks, judges its limits at the end, and raises its failures.

    Others may read `result`, and only this class changes it.
    """

    def __init__(
        self,
        result: Result,
        marked: Mapping[str, LimitSet],
        *,
        strict: bool,
        how_to_accept: Callable[[], str] = str,
    ) -> None:
        self.result = result
        self.ingested = False
        """True once the row describes a log, and not a model that runs here."""
        self.closed = False
        """True once the limits are judged, after which a measurement would go unchecked."""
        self.runtime_judged = False
        self._marked = marked
        self._strict = strict
        self._how_to_accept = how_to_accept
        self._settled: dict[Limit, Check] = {}
        self._routine_notes: set[str] = set()

    @property
    def covering(self) -> list[str]:
        """The descriptions of the limit markers that apply. A log can change what the case is."""
        return [text for text, each in self._marked.items() if each.covers(vars(self.result))]

    @property
    def limits(self) -> tuple[Limit, ...]:
        marked = (limit for text in self.covering for limit in self._marked[text].limits)
        return tuple(dict.fromkeys(limit.for_metrics(self.result.metrics) for limit in marked))

    @property
    def unjudged_markers(self) -> list[str]:
        """Those of the covering markers that have a limit with no check."""
        judged = {(check.metric, check.bound) for check in self.result.checks}
        metrics = self.result.metrics
        return [
            text
            for text in self.covering
            if any(
                (each.for_metrics(metrics).metric, each.bound) not in judged
                for each in self._marked[text].limits
            )
        ]

    def fails(self, metrics: Iterable[str]) -> bool:
        """True if one of these scores will fail the test."""
        values = {name: self.result.metrics[name] for name in metrics}
        checks = [limits.judge(each, values[each.metric]) for each in self.limits if each.metric in values]
        return any(each.verdict in FAILING and each.metric in values for each in checks + self.result.checks)

    def require_new(self, names: Iterable[str]) -> None:
        for name in names:
            if (holder := self.result.measurements.holder_of(name)) is None:
                continue
            if holder.operation == "load":
                raise InputError(f"Loading the model records {name}. Give your own metric another name.")
            raise InputError(
                f"This test has measured {name} already. Pass label= to measure it again under another "
                "name, or give record() another name."
            )

    def require_untimed(self, label: str) -> None:
        """Refuses a second timing under one label, which also holds the engine's memory and load."""
        earlier = self.result.timings.get(label) or Timings(operation="benchmark", label=label)
        self.require_new([earlier.name(earlier.rate_metric)])

    def describe(self, engine: LoadedEngine, build: Build, device_kind: str) -> None:
        """Records where and how the case's engine runs, as the runtime reports it."""
        result, info, known = self.result, engine.info, len(self.result.notes)
        device = {
            "device": info.device_name or (device_kind != "cpu" and device_kind),
            "power_mode": info.power_mode,
        }
        result.source = "emulated" if info.simulated else result.source
        # An estimate is the same whichever host works it out, and so is a phone whichever host drives it.
        host = {} if result.source == "estimated" or device_kind == "android" else machine.fingerprint()
        host = dict(engine.board_machine or host)
        result.machine = host | {key: str(value) for key, value in device.items() if value}
        result.device, result.runtime, result.source_sha256 = (
            info.device,
            dict(info.runtime),
            build.source_sha256,
        )
        result.pipeline = build.spec.model.pipeline and str(build.spec.model.pipeline)
        result.recipe = recipes.REVISION if build.derived else None
        result.rebatched_from = build.rebatched_from
        size_mb = build.size_mb if result.source == "measured" else None
        reported = {"coverage": info.coverage, "quantised_share": info.quantised_share}
        reported["dla_segments"] = info.dla_segments
        figures = {"model_mb": size_mb, "build_ms": build.build_ms, **reported}
        metrics = {name: value for name, value in figures.items() if value is not None}
        self.require_new(metrics.keys() & result.scores.keys())
        notes = [*build.notes, *info.notes, *filter(None, [engine.axes.note])]
        if build.rebatched_from:
            notes.append(
                f"rebatched: the model's own file has its batch size fixed at {build.rebatched_from}"
            )
        result.add(Measurement(operation="load", metrics=metrics, notes=notes))
        self.add_layers((), info.fallbacks)
        if (share := info.quantised_share) is not None and share < 1:
            result.note(
                f"{math.floor(share * 100)}% of the weighted layers are quantised; the others are float"
            )
        if info.computed_in not in (None, info.precision):
            result.computed_in = info.computed_in
            result.note(
                f"{info.precision} is computed in {info.computed_in} on this device: only the weights are "
                f"rounded, and the speed is not that of real {info.precision}"
            )
        if not engine.isolated:
            result.note("ran inside pytest's process, with no guard against a crash or hang")
        # These come on every run, so they explain no failure. Only a limit on the fallbacks needs those.
        self._routine_notes |= {note for note in result.notes[known:] if not note.startswith(_FALLBACKS)}

    def describe_log(self, run: Result, method: str) -> None:
        """Makes the row describe a run that was read from elsewhere. `method` is for the error."""
        result = self.result
        if result.metrics:
            raise InputError(
                f"{method} must come first in a test: a row is either measured here or read from a log. "
                f"Measure in a test of its own, and call record() after {method}."
            )
        for name in _FROM_A_LOG:
            setattr(result, name, getattr(run, name))
        result.host, result.options = None, {}
        result.machine, result.runtime = dict(run.machine), dict(run.runtime)
        self.ingested = True

    def add(self, measured: _Measured, settled: Mapping[Limit, Check] = {}) -> _Measured:
        """Stores a measurement, and returns it with plain numbers.

        `settled` has the verdicts on those limits that took more than comparing one value.
        """
        metrics = {name: _number(name, value) for name, value in measured.metrics.items()}
        scores = measured.scores if isinstance(measured, Scores) else {}
        for direction in (score.better for score in scores.values()):
            if direction not in get_args(Direction):
                advice = suggest(str(direction), get_args(Direction))
                raise InputError(f"better= cannot be {direction!r}. {advice}")
        plain: dict[str, Any] = {"metrics": metrics}
        if scores:
            plain["scores"] = {name: replace(score, value=metrics[name]) for name, score in scores.items()}
        measured = replace(measured, **plain)
        # Each accuracy() of a test gives the same count of samples.
        self.require_new(measured.name(name) for name in metrics if name != "samples" or name in scores)
        self.result.add(measured)
        self._settled.update(settled)
        return measured

    def add_layers(self, layers: Sequence[Layer], fallbacks: Mapping[str, str] = {}) -> None:
        """Stores a profile, and the layers that run on another device."""
        self.result.layers = list(layers) or self.result.layers
        self.result.fallbacks |= fallbacks
        if fallbacks:
            self.result.note(f"{_FALLBACKS}: {listed_fallbacks(fallbacks)}")

    def add_judgement(self, judgement: Judgement) -> None:
        self.result.checks += judgement.checks
        for name, rescored in judgement.rescored.items():
            self.result.measurements = self.result.measurements.with_score(name, rescored=rescored)
        self.result.note(*judgement.notes)
        self._routine_notes |= {
            note for note in judgement.notes if note.startswith(("not paired", "no paired"))
        }
        self.result.supersedes = self.result.supersedes or judgement.supersedes or None
        self.runtime_judged |= judgement.covers_runtime

    def note(self, *notes: str) -> None:
        self.result.note(*notes)

    def judge_limits(self, *, completed: bool) -> None:
        """Judges every limit. One that a test never reached is left out if the test ended early."""
        self.closed = True
        metrics = self.result.metrics
        checks = []
        for limit in self.limits:
            if self._needs_the_device(limit.metric):
                checks.append(_emulated(limit, "timings"))
            elif limit in self._settled:
                checks.append(self._settled[limit])
            elif limit.metric in metrics:
                checks.append(limits.judge_reported(limit, metrics))
            elif completed and limit.metric == "coverage" and self.result.source == "emulated":
                checks.append(_emulated(limit, "coverage"))
            elif completed:
                checks.append(limits.unmeasured(limit, metrics))
        self.result.checks[:0] = map(self._doubted_if_incomplete, checks)

    def _doubted_if_incomplete(self, check: Check) -> Check:
        result = self.result
        if (
            check.verdict != "ok"
            or not result.has_incomplete_estimate
            or result.kind_of(check.metric) != "timing"
        ):
            return check
        message = f"the limit on {check.metric} is not settled: the estimate leaves out the layers on the CPU"
        return replace(check, verdict="inconclusive", message=message)

    def raise_failures(self, *, takes_commits: bool) -> None:
        """Weighs the checks, and raises those that fail. With `takes_commits`, a commit can accept them."""
        self.result.checks = [
            acceptance.reminded(each, self.result.accepted) for each in evidence.weighed(self.result)
        ]
        if not (failed := evidence.failing(self.result.checks, strict=self._strict)):
            return
        # Where nothing could be compared, each metric has the same reason.
        lines = list(dict.fromkeys(f"{check.message}{'' if check.fails else _STRICT}" for check in failed))
        lines += [f"Note: {note}" for note in self.result.notes if note not in self._routine_notes]
        message = "\n".join([*lines, *self._advice(failed, takes_commits)])
        raise failure_of(set(map(_error_of, failed)), message)

    def _advice(self, failed: Sequence[Check], takes_commits: bool) -> Iterator[str]:
        breached = {
            check.metric for check in failed if check.verdict == "breached" and check.value is not None
        }
        covering = ((text, self._marked[text].limits) for text in self.covering)
        metrics = self.result.metrics
        if markers := [
            text for text, own in covering if any(e.for_metrics(metrics).metric in breached for e in own)
        ]:
            yield acceptance.by_limit(self.result, markers)
        if not (compared := [check for check in failed if check.kind != "limit" and check.fails]):
            return
        self.result.to_accept = acceptance.line_for(self.result, compared) if takes_commits else None
        if self.result.to_accept:
            yield acceptance.by_commit([self.result.to_accept], compared)
        elif not (self.result.gated_scores or self.result.benchmarks):
            yield "If that is intended, drop it from the baseline with --infer-drop-missing."
        elif advice := self._how_to_accept():
            yield (
                advice.replace("save it again", "change the limit, and then save it again")
                if markers
                else advice
            )

    def set_accepted(self, accepted: Mapping[str, str]) -> None:
        self.result.accepted = dict(accepted)

    def set_former_test(self, test: str | None) -> None:
        self.result.renamed_from = test

    def set_baseline(self, title: str, commit: str | None) -> None:
        self.result.compared_with, self.result.baseline_commit = title, commit

    def set_timed_model(self, sha256: str | None) -> None:
        self.result.model_sha256 = sha256

    def set_outcome(self, outcome: str, message: str | None) -> None:
        self.result.outcome, self.result.message = outcome, message

    def _needs_the_device(self, metric: str) -> bool:
        """True under emulation for a timing that was measured, or that the device's benchmark would give."""
        result = self.result
        if metric in result.metrics:
            return result.is_emulator_timing(metric)
        info, labels = info_of(metric), tuple(each.prefix for each in result.benchmarks)
        of_a_benchmark = info and (info.is_timed or not built_in(metric))
        return bool(of_a_benchmark and metric.startswith(labels) and result.is_emulator_timing(metric))


def _emulated(limit: Limit, subject: str) -> Check:
    return replace(limit.check("unjudged", None, f"limits on {subject} need the real device"), excused=True)


def _error_of(check: Check) -> type[InferError]:
    return Unjudged if check.verdict == "unjudged" else LimitBreached if check.kind == "limit" else Regressed


def _number(name: object, value: Any) -> float:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise InputError(f"A metric cannot be named {name!r}: use printable text.")
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(
            f"Metric {name} is {value!r:.60}, and must be one finite number. Check what computes it."
        )
    return int(value) if isinstance(value, numbers.Integral) else float(value)
