"""A score is right or refused, however the classes are written."""

import numpy as np
import pytest

from pytest_infer.datasets.samples import Batch
from pytest_infer.errors import InputError
from pytest_infer.measure.scores.accuracy import Scorer

CLASSES = np.arange(24) % 4
GUESSES = np.where(np.arange(24) < 18, CLASSES, (CLASSES + 1) % 4)
ONE_HOT = np.eye(4, dtype=np.float32)
SCORES = ONE_HOT[GUESSES] * 0.6 + 0.1


def scored(outputs, labels, metrics=("top1", "f1_micro"), postprocess=None, classes=None):
    scorer, metas = Scorer(metrics, postprocess), [{"id": at} for at in range(len(labels))]
    scorer.add(Batch({}, len(labels), list(labels), metas), {"y": np.asarray(outputs)}, classes or {})
    return [value for name, value in scorer.finish().values.items() if name != "worst_class"]


@pytest.mark.parametrize(
    "labels", [ONE_HOT[CLASSES], ONE_HOT[CLASSES].astype(bool), ONE_HOT[CLASSES].tolist()]
)
@pytest.mark.parametrize(
    ("outputs", "postprocess"),
    [
        (SCORES, None),
        ((SCORES * 255).astype(np.uint8), None),
        (GUESSES, None),
        (GUESSES[:, None], None),
        (SCORES, lambda outputs, meta: int(outputs["y"].argmax())),
        (SCORES, lambda outputs, meta: outputs["y"] * 2),
    ],
)
def test_one_hot_labels(labels, outputs, postprocess):
    assert scored(outputs, labels, postprocess=postprocess) == [0.75, 0.75]


def test_rows_of_bits_and_sequences_are_still_compared_whole():
    bits = np.array([[0, 1, 0], [1, 1, 0], [0, 0, 1]])
    assert scored(bits, [[0, 1, 0], [1, 1, 0], [0, 1, 1]], ["top1"]) == [2 / 3]
    decoded = scored(
        [1, 2], [np.array([0, 1]), np.array([2])], ["top1"], lambda outputs, meta: np.array([outputs["y"]])
    )
    assert decoded == [0.5]


@pytest.mark.parametrize(
    ("outputs", "labels", "words"),
    [
        (GUESSES, SCORES, "not one-hot"),
        (SCORES, CLASSES * 10 + 10, "scores 4 classes, numbered from 0"),
        (SCORES, CLASSES + 1, "label_offset="),
        (SCORES[:, :2], CLASSES % 2 * 2 - 1, "The labels are -1, 1"),
        (GUESSES, CLASSES * 10 + 10, "predicts 0, 1, 2, 3"),
        (GUESSES, CLASSES + 1, "predicts 0, 1, 2, 3"),
        (np.array(list("abcd"))[GUESSES], np.array(list("ABCD"))[CLASSES], "predicts 'a'"),
        (np.argsort(-SCORES)[:, :3], CLASSES, "class numbers, best first"),
        (np.argsort(-SCORES).astype("f"), CLASSES, "class numbers, best first"),
    ],
)
@pytest.mark.parametrize("metric", ["top1", "f1_macro"])
def test_a_numbering_that_differs_is_refused(outputs, labels, words, metric):
    with pytest.raises(InputError, match=words):
        scored(outputs, labels, [metric])


def test_a_model_that_is_simply_wrong_gets_its_zero():
    assert scored(ONE_HOT[(CLASSES + 1) % 4], CLASSES) == [0, 0]
    assert scored((CLASSES + 1) % 4, CLASSES) == [0, 0]
    assert scored(SCORES, [-1, *CLASSES[1:]], ["top1"]) == [17 / 24]


@pytest.mark.parametrize("names", [[1, 2, 3, 4], [10, 20, 30, 40], ["ash", "elm", "fir", "oak"]])
def test_the_keys_of_a_map_are_its_classes(names):
    assert scored(SCORES, np.array(names)[CLASSES].tolist(), classes={"y": names}) == [0.75, 0.75]
