"""Answers that another numbering of the classes explains are refused, and texts are scored as written."""

from contextlib import closing

import numpy as np
import pytest

from pytest_infer import Dataset, InputError
from pytest_infer.datasets.fingerprint import digest
from pytest_infer.datasets.samples import Batch, SampleStore
from pytest_infer.measure.scores.accuracy import Scorer

COCO = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
BOX = [0, 0, 9, 9]
KINDS = {
    "top1": (int, int),
    "miou": (lambda n: np.full((2, 3), n), lambda n: np.full((2, 3), n)),
    "map": (
        lambda n: [{"bbox": BOX, "category_id": n}],
        lambda n: [{"bbox": BOX, "category_id": n, "score": 1}],
    ),
}


def score(metric, labels, answers):
    scorer = Scorer([metric], lambda outputs, meta: answers[meta["id"]])
    metas = [{"id": at} for at in range(len(labels))]
    scorer.add(Batch({}, len(labels), list(labels), metas), {"y": np.zeros(len(labels))})
    return scorer.finish().values[metric]


def score_classes(metric, labels, answers):
    as_label, as_answer = KINDS[metric]
    return score(metric, list(map(as_label, labels)), list(map(as_answer, answers)))


def first_batch(dataset, tmp_path):
    with closing(SampleStore(tmp_path)) as store:
        samples = store.open(dataset)
        return next(samples.batches(samples.subset(None), len(samples)))


@pytest.mark.parametrize("metric", KINDS)
@pytest.mark.parametrize(
    ("labels", "answers", "said"),
    [
        (range(1, 9), range(8), "shifted by -1"),
        (COCO, range(80), "80 classes from 0"),
        (range(1, 81), COCO, "the labels numbered"),
        (sorted(range(12), key=str), range(12), "sorted as text"),
    ],
)
def test_another_numbering_is_named(metric, labels, answers, said):
    with pytest.raises(InputError, match=said):
        score_classes(metric, labels, answers)


@pytest.mark.parametrize("metric", KINDS)
@pytest.mark.parametrize("seed", range(5))
def test_a_model_that_is_merely_bad_is_scored(metric, seed):
    random, labels = np.random.default_rng(seed), np.arange(60) % 12
    assert score_classes(metric, labels.tolist(), random.integers(0, 12, 60).tolist()) < 0.3
    assert score_classes(metric, labels.tolist(), ((labels + 1) % 12).tolist()) == 0


def test_a_mask_with_a_label_beyond_the_models_classes_is_refused():
    mask = np.array([[0, 1, 2, 3], [0, 1, 2, 2]])
    with pytest.raises(InputError, match="hold 3, outside the model's 3"):
        score("miou", [mask], [np.eye(3)[mask.clip(max=2)]])


def test_void_stays_void_under_an_offset(tmp_path):
    dataset = Dataset.from_samples([([0.0], np.array([[1, 255], [-1, 2]]))], label_offset=1)
    assert first_batch(dataset, tmp_path).labels[0].tolist() == [[2, 255], [-1, 3]]


@pytest.mark.parametrize("metric", ["cer", "wer", "exact_match"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "x,label\n1,00731\n2,2.50\n"), ("a.jsonl", '{"x":1,"label":"00731"}\n{"x":2,"label":"2.50"}')],
)
def test_a_label_keeps_its_text(tmp_path, name, text, metric):
    (tmp_path / name).write_text(text)
    labels = first_batch(Dataset.from_table(tmp_path / name), tmp_path).labels
    assert score(metric, labels, ["00731", "2.50"]) == (metric == "exact_match")
    assert (labels[0] + 1, digest(labels[0])) == (732, digest(731))


def test_a_script_without_spaces():
    assert score("cer", ["明天下雨\uff0c记得带伞。"], ["明天 下雨记得带伞"]) == 0
    assert score("wer", ["明天 下雨"], ["明天 下雪"]) == 0.5
    with pytest.raises(InputError, match="Use cer"):
        score("wer", ["駅の前で友だちを待っています"], ["駅"])
