"""Turns what a pass gave into the scores that a result stores."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import replace

from pytest_infer.measure.scores.base import Scores
from pytest_infer.measure.scores.formulas import PARTS
from pytest_infer.measure.scores.groups import groups_of
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import plain
from pytest_infer.results.measurement import PackedValues, Score
from pytest_infer.results.metrics import WORST_CLASS


def stored_scores(scored: Scores, directions: Mapping[str, str]) -> dict[str, Score]:
    """`directions` are those of the user's own metrics."""
    directions = {**directions, **scored.better}
    return {
        name: Score(value=value, better=directions[name], worst_of=scored.worst_of.get(name))
        for name, value in scored.values.items()
    }


def with_values(
    scores: Mapping[str, Score], scored: Scores, label_offset: int, *, with_texts: bool
) -> dict[str, Score]:
    """Adds each sample's values. Answers in free text need `with_texts`, since no report may hold them."""
    answers = scored.answers or (scored.log.texts() if with_texts else None)
    packed_answers, slices = (each.packed() if each else None for each in (answers, scored.slices))
    tables = dict(scored.per_sample)
    for name in scored.own.by_name:
        value = plain(scores[name].value)
        is_compared = scores[name].better != "neither" and isinstance(value, numbers.Real)
        if is_compared and (rows := scored.own.per_sample(name, float(value), label_offset)):
            tables[name] = rows
    texts: dict[int, PackedValues | None] = {}

    def packed(rows: SampleValues | None) -> PackedValues | None:
        if rows is None:
            return None
        # Several scores may share one large table.
        if id(rows.table) not in texts:
            texts[id(rows.table)] = replace(rows, answers=None).packed()
        found = texts[id(rows.table)]
        return found and PackedValues(
            rows.formula, found.text, packed_answers.text if packed_answers else None
        )

    of_slices = {name: whole for name, whole in scored.worst_of.items() if name != WORST_CLASS and slices}
    for name, whole in of_slices.items():
        if whole in tables and tables[whole].formula == PARTS and scored.slices:
            tables[name] = scored.own.parts_by_slice(whole, groups_of(scored.slices, scored.slices))
        elif whole in tables:
            tables[name] = tables[whole]
    return {
        name: replace(
            score,
            per_sample=packed(tables.get(name)),
            slices=slices.text if slices and name in of_slices else None,
        )
        for name, score in scores.items()
    }
