"""The one check that a model and its labels number their classes alike, for classes, masks and boxes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pytest_infer.errors import InputError

# COCO's own ids go up to 90, and its 80 classes leave these out.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
# Another numbering is shown if it explains most answers, and this share more than the labels' own.
_LEAST_GAIN = 0.25
_FEWEST_GAINED, _FEWEST_CLASSES = 6, 3
_FOR_BOXES = "Give from_coco or from_yolo the model's order with classes=, or renumber them in postprocess="

Confusion = Counter[tuple[object, object]]
"""How often each label got each answer."""


def require_same_box_classes(confusion: Confusion) -> None:
    """As `require_same_numbering`. Boxes that are all in place and all of another class need no pattern."""
    require_same_numbering(confusion, has_offset=False)
    has_strays = not {answer for _, answer in confusion} <= {label for label, _ in confusion}
    if has_strays and confusion.total() >= _FEWEST_CLASSES and all(a != b for a, b in confusion):
        (label, answer), _ = confusion.most_common(1)[0]
        raise InputError(
            f"The model and the labels number their classes differently: {confusion.total()} boxes are in "
            f"the right place, and none has the label's class. Class {label!r} is found as {answer!r}. "
            f"{_FOR_BOXES}."
        )


def require_same_numbering(confusion: Confusion, *, has_offset: bool = True) -> None:
    """Raises if a known difference in numbering explains the answers. `has_offset` is for the advice."""
    counts = {(a, b): n for (a, b), n in confusion.items() if isinstance(a, int) and isinstance(b, int)}
    total, right = sum(counts.values()), sum(n for (label, answer), n in counts.items() if label == answer)
    best, found = 0, ""
    for numbering, cause in _others(counts, sorted({label for label, _ in counts}), has_offset=has_offset):
        hits = {label: n for (label, answer), n in counts.items() if numbering.get(label) == answer}
        if len(hits) >= _FEWEST_CLASSES and sum(hits.values()) > best:
            best, found = sum(hits.values()), cause
    if 2 * best > total and best - right >= max(_FEWEST_GAINED, _LEAST_GAIN * total):
        raise InputError(
            f"The model and the labels number their classes differently, so a score would mean nothing: "
            f"{right / total:.0%} of the answers agree, and {best / total:.0%} would if {found}."
        )


def _others(
    counts: Mapping[tuple[int, int], int], labels: Sequence[int], *, has_offset: bool
) -> Iterator[tuple[dict[int, int], str]]:
    """Each usual numbering, from a label to the model's class, with its cause and its fix."""
    in_postprocess = "Renumber the model's classes in postprocess=" if has_offset else _FOR_BOXES
    for step in (1, -1) if labels else ():
        last, first = (labels[-1], labels[0]) if step > 0 else (labels[0], labels[-1])
        # No numbering goes round in a circle, so a model that does is simply wrong.
        if counts.get((last, first), 0) <= counts.get((last, last + step), 0):
            fix = f"Add {step} to the dataset's label_offset=" if has_offset else in_postprocess
            cause = (
                f"every label were shifted by {step:+d}, as when one side counts a background class. {fix}"
            )
            yield {label: label + step for label in labels}, cause
    for start in (0, 1):
        places = {kind: at for at, kind in enumerate(_COCO_IDS, start)}
        gapless = f"numbered COCO's 80 classes from {start} with no gaps"
        ids = {at: kind for kind, at in places.items()}
        for numbering, sides in ((places, ("model", "labels")), (ids, ("labels", "model"))):
            # Before its first gaps, this is the same numbering, or one that is off by one.
            if any(numbering.get(label) == answer and abs(label - answer) > 1 for label, answer in counts):
                cause = f"the {sides[0]} {gapless}, and the {sides[1]} had COCO's ids, up to 90"
                yield numbering, f"{cause}. {in_postprocess}"
    for classes in (labels, range(min(labels[-1], 100_000) + 1)) if labels else ():
        as_text = {label: at for at, label in enumerate(sorted(classes, key=str))}
        cause = "the classes were sorted as text (0, 1, 10, 2), as many loaders sort numbered folders"
        yield as_text, f"{cause}. Give the model's order with classes="
