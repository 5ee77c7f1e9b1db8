"""Says where a paired slowdown is: in which inputs, in which stage of a pipeline, and in which layers."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from contextlib import suppress

from pytest_infer.comparison.paired import layers
from pytest_infer.comparison.paired.builds import PairedBuilds
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InferError
from pytest_infer.measure import timing
from pytest_infer.measure.paired.pair import WHOLE
from pytest_infer.results import layer_changes, timed_on
from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.schema import Result
from pytest_infer.wording import figure, listed

_NAMED_INPUTS = 5
_STAGES = {"pre": "pre-processing", "model": "the model", "post": "post-processing"}
_FEWEST_ROUNDS, _MOST_ROUNDS, _STAGES_MS = 5, 30, 1000
_NOTABLE_SHARE = 0.3


def slower_inputs(sides: PairedBuilds, series: str, names: Sequence[str]) -> list[str]:
    """A line that names them, if only some got slower."""
    parts = []
    for index, before_ms, after_ms in sides.slower_inputs(series):
        shapes = timed_on.describe(timing.shapes_of([sides.batches[0][index]]))
        name = names[index] if index < len(names) else f"input {index + 1}"
        parts.append(
            f"{name}{f' ({shapes})' if shapes else ''}, {figure(before_ms)} to {figure(after_ms)} ms"
        )
    return [f"Only some inputs got slower: {listed(parts, _NAMED_INPUTS, '; ')}."] if parts else []


def of_calls(
    sides: PairedBuilds, slowdown: float, result: Result, entry: Result
) -> tuple[list[str], list[str]]:
    """Lines that name the stages and the layers behind a slowdown by this share, and those names alone."""
    batch = next((each.position for each in sides.slower_inputs(WHOLE)), 0)
    stages: dict[str, str] = {}
    found: layer_changes.Culprits | None = None
    # Whatever goes wrong here must not hide the slowdown.
    with suppress(InferError):
        if any(build.spec.model.pipeline for build in sides.builds):
            stages = _slower_stages(sides, batch)
        if (not stages or "model" in stages) and not sides.builds[0].is_server:
            found = _culprits(sides, batch, 0 if stages else slowdown, family_of(sides.runner, result))
    lines = [f"The stage that got slower is {_STAGES[stage]}: {text}." for stage, text in stages.items()]
    named = [str(each) for each in found.layers] if found else []
    if found and named and found.batch != result.batch:
        named.append(f"(profiled at batch {found.batch}, to save time)")
    if moved := {name: why for name, why in result.fallbacks.items() if name not in entry.fallbacks}:
        named.append(f"newly off the device: {listed_fallbacks(moved)}")
    if named:
        lines += ["The layers behind it, largest first:", *(f"  {line}" for line in named)]
    elif found and found.has_profile:
        lines.append("No layer stands out from the rest.")
    layer_names = dict.fromkeys([*(each.name for each in found.layers), *moved] if found else moved)
    places = [_STAGES[stage] for stage in stages if stage != "model" or not layer_names]
    return lines, [*places, *(f"layer {name}" for name in layer_names)]


def family_of(runner: Runner, result: Result) -> str:
    """What the cases have in common that differ only in their batch size."""
    return re.sub(rf"(?<=[-\[])b{runner.spec.batch}(?=[-\]])", "", result.id)


def _culprits(sides: PairedBuilds, batch: int, slowdown: float, family: str) -> layer_changes.Culprits:
    """Profiles both sides, unless another case of the family has named layers already."""
    known, spec = sides.runner.session.culprits, sides.runner.spec
    if (found := known.get(family)) and found.layers and found.case_batch != spec.batch:
        return found
    samples = layers.fewer_samples(sides, batch)
    changes = layers.changes(sides, samples, batch)
    named = layer_changes.behind(changes, slowdown)
    known[family] = layer_changes.Culprits(named, samples or spec.batch, spec.batch, len(changes) > 1)
    return known[family]


def _slower_stages(sides: PairedBuilds, batch: int) -> dict[str, str]:
    """Each stage that explains a fair part of the slowdown, with both sides' times in words."""
    rounds: list[list[dict[str, float]]] = []
    if not all(sides.warm_engine(side) for side in (0, 1)):
        return {}
    while len(rounds) < _FEWEST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS
        and sum(sum(each.values()) for both in rounds for each in both) < _STAGES_MS
    ):
        taken = {}
        for side in sorted((0, 1), reverse=len(rounds) % 2 == 1):
            warm = sides.warm_engine(side)
            assert warm
            taken[side] = warm[0].time_stages(batch)
            warm[0].suspend()
        rounds.append([taken[0], taken[1]])
    growths_ms = {
        stage: statistics.median(ours.get(stage, 0) - theirs.get(stage, 0) for ours, theirs in rounds)
        for stage in _STAGES
    }
    least_ms, found = _NOTABLE_SHARE * sum(max(0, each) for each in growths_ms.values()), {}
    for stage in sorted(_STAGES, key=lambda stage: -growths_ms[stage]):
        if growths_ms[stage] > least_ms:
            before_ms = statistics.median(theirs.get(stage, 0.0) for _, theirs in rounds)
            found[stage] = (
                f"{stage}_ms went from {figure(before_ms)} to {figure(before_ms + growths_ms[stage])}"
            )
    return found
