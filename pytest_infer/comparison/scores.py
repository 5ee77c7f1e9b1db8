"""Compares scores with the baseline's, on the same data even where the dataset has changed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytest_infer.api.context import Context
from pytest_infer.api.recorder import Judgement
from pytest_infer.comparison import data, other_side
from pytest_infer.engine.spec import Build
from pytest_infer.results.measurement import Measurement
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import scores
from pytest_infer.verdicts.scores import Score
from pytest_infer.verdicts.stored import unjudged
from pytest_infer.wording import figure

_MIN_PASSES, _MAX_PASSES = 4, 10
# A change within this many standard deviations will not become a verdict with more passes.
_CHANCE_DEVIATIONS = 2


@dataclass(frozen=True)
class Pass:
    """One pass over the data."""

    measured: Measurement
    outputs_crc: int
    """Equal in two passes of a model whose answers do not vary."""


ScorePass = Callable[[Build, Mapping[str, Any] | None], Pass]
"""Scores a fresh load of a build. For the baseline's model, it also gets that model's `scored_by`."""


@dataclass(frozen=True)
class _Basis:
    """Both sides of one score, on the same samples."""

    ours: Score
    theirs: Score
    remark: str = ""
    """Says where `theirs` comes from, if it is not the stored value."""
    indices: Sequence[int] | None = None
    """The samples, if they are only some of those that were scored today."""
    rescored: bool = False


def stored(context: Context, measured: Measurement) -> Judgement:
    """For values that cannot be taken again: recorded metrics, and those of a log."""
    if (match := context.match) is None:
        return Judgement()
    names, result = _gated(measured), context.recorder.result
    if match.entry is None:
        return Judgement([match.without_entry(name) for name in names])
    if match.entry.batch != result.batch and result.renamed_from:
        return Judgement([Check(metric=name, kind="stored", verdict="new") for name in names])
    return Judgement([scores.check_stored(name, result, match.entry, context.tolerances) for name in names])


def judge(context: Context, first: Pass, score: ScorePass) -> Judgement:
    """For `accuracy()` and `agreement()`, which can score either side again."""
    if (match := context.match) is None or (entry := match.entry) is None:
        return stored(context, first.measured)
    result, finder = context.recorder.result, _BasisFinder(context, entry, score)
    checks: dict[str, Check] = {}
    bases: dict[str, _Basis] = {}
    for name in _gated(first.measured):
        found = finder.basis(name) if name in entry.metrics else None
        if isinstance(found, _Basis):
            bases[name] = found
        elif found is None or entry.batch != result.batch:
            checks[name] = Check(metric=name, kind="stored", verdict="new")
        else:
            checks[name] = unjudged(name, found)

    def check(name: str, repeats: Sequence[float] = ()) -> Check:
        basis = bases[name]
        ids = partial(data.sample_ids, context.runner, basis.indices)
        sides = (basis.ours, basis.theirs, context.tolerances)
        return scores.check(name, result, entry, *sides, repeats=repeats, sample_ids=ids, basis=basis.remark)

    repeats = _repeat_while_in_doubt(context, first, score, bases, check)
    checks |= {name: check(name, repeats.get(name, ())) for name in bases}
    rescored: dict[str, dict[str, Any]] = {
        name: {"baseline": basis.theirs.value} | ({"right": basis.theirs.right} if basis.theirs.right else {})
        for name, basis in bases.items()
        if basis.rescored
    }
    notes = list(finder.notes)
    for name, values in repeats.items():
        if bases[name].indices is None:
            rescored[name] = rescored.get(name, {}) | {"mean": statistics.fmean(values)}
        notes.append(
            f"the model's answers vary: {name} was {figure(min(values))} to {figure(max(values))} in "
            f"{len(values)} passes, and its change is judged against that spread"
        )
    return Judgement([checks[name] for name in _gated(first.measured)], notes, rescored=rescored)


def _gated(measured: Measurement) -> list[str]:
    return [measured.name(name) for name, better in measured.better.items() if better != "neither"]


def _is_other_model(today: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """False where that is not known, as for code. Each argument is a score's `scored_by`."""
    known = today.get("model") and saved.get("model")
    return bool(known) and all(today.get(role) != saved.get(role) for role in ("model", "source"))


def _score_in(measured: Measurement, name: str) -> Score:
    metric = name.removeprefix(measured.prefix)
    behind = measured.scored_on.get(metric, {})
    return Score(float(measured.metrics[metric]), behind.get("samples"), behind.get("right"))


def _repeat_while_in_doubt(
    context: Context,
    first: Pass,
    score: ScorePass,
    bases: Mapping[str, _Basis],
    check: Callable[[str, Sequence[float]], Check],
) -> dict[str, list[float]]:
    """Today's values in each pass, for the scores that vary. Only a loss or a gain is scored again."""
    changed = [name for name in bases if check(name, ()).verdict in ("regressed", "improved")]
    values = {name: [bases[name].ours.value] for name in changed}

    def in_doubt(name: str) -> bool:
        if (passes := len(values[name])) < _MIN_PASSES:
            return True
        judged, spread = check(name, values[name]), statistics.stdev(values[name])
        plain = (judged.tolerance or 0) - scores.noise_allowance(values[name])
        by_chance = abs(judged.change or 0) <= plain + _CHANCE_DEVIATIONS * spread
        return passes < _MAX_PASSES and judged.verdict == "ok" and not by_chance

    while any(map(in_doubt, changed)):
        context.runner.unload()
        again = score(context.runner.own_build, None)
        for name in changed:
            value = _score_in(again.measured, name)
            values[name].append(data.among(context.runner, value, bases[name].indices).value)
        if again.outputs_crc == first.outputs_crc and all(len(set(each)) == 1 for each in values.values()):
            break
    return {name: each for name, each in values.items() if len(set(each)) > 1}


class _BasisFinder:
    """Finds what each score can be compared with. It scores each of the baseline's models once."""

    def __init__(self, context: Context, entry: Result, score: ScorePass) -> None:
        self._context, self._entry, self._score = context, entry, score
        self._passes: dict[str, Measurement | str] = {}
        self.notes: list[str] = []

    def basis(self, name: str) -> _Basis | str:
        """Returns the reason if there is none."""
        result, entry = self._context.recorder.result, self._entry
        ours, theirs = Score.of(result, name), Score.of(entry, name)
        saved_data, same_batch = scores.data_behind(entry, name), entry.batch == result.batch
        same_data = scores.same_data(scores.data_behind(result, name), saved_data)
        if same_batch and same_data:
            return _Basis(ours, theirs)
        today, saved = result.scored_by.get(name, {}), scores.model_behind(entry, name)
        alike = saved.get("options", {}) == today.get("options", {}) and today.get("model")
        alike = alike and not self._context.runner.settings.baseline_python
        same_file = alike and saved.get("model") == today["model"]
        # New calibration data changes a derived model a little, and that is no fault of the user's model.
        same_source = alike and saved.get("source") == today["source"] and result.runtime == entry.runtime
        same_source = same_source and saved.get("keep_float") == today.get("keep_float")
        if not (same_file or same_source):
            other = self._rescored(saved)
            if isinstance(other, Measurement) and name in map(other.name, other.metrics):
                self.notes.append(
                    "the data or the batch size is new, so the baseline's model was scored again"
                )
                return _Basis(ours, _score_in(other, name), " on today's data", rescored=True)
        # The stored answers still show a change in code or in `preprocess`, which scoring again cannot.
        comparable = same_batch and (same_file or not same_source)
        if comparable and (shared := data.shared_samples(self._context.runner, ours, theirs, saved_data)):
            indices, ours, theirs = shared
            return _Basis(ours, theirs, f" on the {len(indices)} samples that both scored", indices)
        if same_file or same_source:
            self.notes.append("the data or the batch size is new, and the model is the baseline's own")
            return _Basis(ours, ours)
        if same_data and _is_other_model(today, saved):
            # A model that was exported for one batch size cannot run at today's, and its score still stands.
            return _Basis(ours, theirs, f" at batch size {entry.batch}")
        why = other if isinstance(other, str) else f"the baseline's model gives no {name}"
        return f"{scores.other_data(name, result, entry)}, and {why}"

    def _rescored(self, saved: Mapping[str, Any]) -> Measurement | str:
        if (key := repr(saved)) not in self._passes:
            self._passes[key] = self._rescore(saved)
        return self._passes[key]

    def _rescore(self, saved: Mapping[str, Any]) -> Measurement | str:
        runner = self._context.runner
        assert self._context.baseline
        if self._context.baseline.model(saved.get("model")) is None:
            return "the baseline did not keep its model"
        runner.unload()
        try:
            build = other_side.kept_build(
                self._context, runner.spec, saved["model"], saved.get("options", {})
            )
            assert build
            return self._score(build, saved).measured
        except Exception as error:  # Today's postprocess may fail in any way on the old model's outputs.
            return (
                f"the baseline's model cannot be scored on today's data: {str(error).partition(chr(10))[0]}"
            )
