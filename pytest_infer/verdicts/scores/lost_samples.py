"""Names the samples on which the candidate lost most, with their labels and both sides' answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_infer.measure.scores import average_precision
from pytest_infer.measure.scores.answers import AnswerLog, Brief
from pytest_infer.measure.scores.formula import CLASS, LABELLED
from pytest_infer.measure.scores.formulas import CLASSES, PARTS
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.results.measurement import RIGHT
from pytest_infer.results.schema import LostSample
from pytest_infer.verdicts.scores.pair import ScorePair
from pytest_infer.wording import counted, figure, listed

_MOST = 5
_NOTABLE_SHARE = 0.1
_MAX_CHARACTERS = 80
_NAMED_CLASSES = 4


@dataclass(frozen=True)
class SampleFacts:
    """What is known of the candidate's samples, each by its position. A stored file knows none of this."""

    id_of: Callable[[int], str] = "#{}".format
    log: AnswerLog | None = None
    content_of: Callable[[int], tuple[str, str]] = lambda position: ("", "")
    """A sample's text and its picture, as in `LostSample`."""


def lost_samples(metric: str, pair: ScorePair, facts: SampleFacts) -> list[LostSample]:
    table = pair.ours.table
    if not pair.differing or (pair.ours.formula == PARTS and table.shape[1] == 2 and (table[:, 1] > 1).any()):
        return []
    # Where samples are ranked, one that falls takes a little from many others.
    found, least = [], min(0, _NOTABLE_SHARE * pair.gains.min())
    for at in np.argsort(pair.gains, kind="stable")[: min(_MOST, int((pair.gains < least).sum()))].tolist():
        position, ours, theirs = int(pair.positions[at]), pair.ours.take([at]), pair.theirs.take([at])
        label, answer = (
            (facts.log.labels[position], facts.log.answers[position]) if facts.log else (None, None)
        )
        text, picture = facts.content_of(position)
        found.append(
            LostSample(
                id=facts.id_of(position),
                label=_label(ours) if label is None else _shown(label),
                baseline=_answer(metric, theirs, None),
                candidate=_answer(metric, ours, answer),
                text=text,
                picture=picture,
            )
        )
    return found


def lines(lost: Sequence[LostSample]) -> list[str]:
    """The part of a failure's message that shows these samples."""
    rows = [
        f"  {each['id']}: {'label ' + each['label'] + ', ' if each['label'] else ''}"
        f"baseline {each['baseline']}, candidate {each['candidate']}"
        for each in lost
    ]
    return ["The samples that lost most:", *rows] if rows else []


def _label(rows: SampleValues) -> str:
    if rows.answers and rows.answers.formula == CLASSES:
        return _shown(rows.answers.name_of(rows.answers.table[0, 0]))
    if not rows.is_by_class:
        return ""
    labels = rows.table[rows.table[:, LABELLED] > 0]
    names = listed([_shown(rows.name_of(each)) for each in labels[:, CLASS]], _NAMED_CLASSES)
    kind = "a mask" if rows.formula == "miou" else counted(int(labels[:, LABELLED].sum()), "box", "boxes")
    return f"{kind} of {names}" if names else "empty"


def _answer(metric: str, rows: SampleValues, known: Brief) -> str:
    """One sample's answer, and its own score where the answer does not show that."""
    if known is None and (answers := rows.answers):
        cell = float(answers.table[0, -1])
        known = answers.name_of(cell) if answers.names or cell % 1 == 0 else cell
    own = _own_score(metric, rows)
    if known is None:
        return own or "another answer"
    is_plain = not own or (rows.formula == RIGHT and metric.endswith(("top1", "worst_class")))
    return _shown(known) if is_plain else f"{_shown(known)} ({own})"


def _own_score(metric: str, rows: SampleValues) -> str:
    table = rows.table
    if rows.formula == RIGHT:
        return "right" if table[0, 0] else "wrong"
    if rows.formula in average_precision.FORMULAS:
        return average_precision.summary(table)
    if rows.traits and rows.traits.class_columns == (0, 1):
        return ""
    value = float(table[0, 2]) if rows.formula == PARTS and table.shape[1] == 3 else rows.value()
    return "" if value is None else f"{metric} {figure(value)}"


def _shown(value: Brief) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= _MAX_CHARACTERS else f"{value[: _MAX_CHARACTERS - 3]}...")
    return "" if value is None else figure(value)
