"""The named metrics of accuracy(), against scikit-learn where it has them."""

import re
import sys
import weakref

import numpy as np
import onnx_models
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prerequisites import import_required

from pytest_infer.datasets.samples import Batch
from pytest_infer.errors import InputError
from pytest_infer.measure.scores.accuracy import Scorer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
quick = settings(derandomize=True, deadline=None, max_examples=40)
seeds = st.integers(0, 2**32).map(np.random.default_rng)
RATIOS = ("precision", "recall", "f1")


def scored(names, predictions, labels):
    scorer = Scorer(names.split(), lambda outputs, meta: predictions[meta["index"]])
    metas = [{"index": index, "id": f"#{index}"} for index in range(len(labels))]
    scorer.add(Batch({}, len(labels), list(labels), metas), {})
    return scorer.finish()


def values(names, predictions, labels):
    found = scored(names, predictions, labels).values
    return [value for name, value in found.items() if name != "worst_class"]


def pairs_of(classes):
    return st.lists(st.tuples(classes, classes), min_size=1).map(lambda pairs: list(zip(*pairs, strict=True)))


@pytest.fixture(scope="module")
def sklearn():
    return import_required("sklearn.metrics")


@quick
@given(pairs_of(st.integers(-1, 4)) | pairs_of(st.sampled_from(["cat", "dog", "hen"])))
def test_averaged_ratios(sklearn, pairs):
    guesses, labels = pairs
    for average in ("macro", "micro", "weighted"):
        expected = sklearn.precision_recall_fscore_support(labels, guesses, average=average, zero_division=0)
        names = " ".join(f"{name}_{average}" for name in RATIOS)
        assert values(names, guesses, labels) == pytest.approx(expected[:3])


@quick
@given(pairs_of(st.integers(0, 1)))
def test_binary_ratios_from_classes_booleans_and_scores(sklearn, pairs):
    guesses, labels = pairs
    expected = sklearn.precision_recall_fscore_support(labels, guesses, average="binary", zero_division=0)
    for form in (guesses, np.array(guesses, bool), np.eye(2)[list(guesses)]):
        assert values(" ".join(RATIOS), form, np.array(labels, bool)) == pytest.approx(expected[:3])


@quick
@given(seeds, st.integers(0, 40))
def test_auc_with_ties_from_one_score_or_two(sklearn, rng, count):
    labels = [0, 1, *rng.integers(0, 2, count)]
    logits = rng.integers(0, 6, (len(labels), 2)).astype(np.uint8)
    probabilities = 1 / (1 + np.exp(logits[:, 0] - logits[:, 1].astype(float)))
    expected = pytest.approx([sklearn.roc_auc_score(labels, probabilities)])
    for form in (logits, probabilities, np.column_stack([1 - probabilities, probabilities])):
        assert values("auc", form, labels) == expected


@quick
@given(seeds, st.integers(1, 9), st.sampled_from([1, 3]))
def test_mae_and_rmse_are_over_all_values(sklearn, rng, count, width):
    guesses, labels = rng.integers(0, 256, (2, count, width)).astype(np.uint8)
    flat = labels.ravel().astype(float), guesses.ravel().astype(float)
    expected = [sklearn.mean_absolute_error(*flat), sklearn.root_mean_squared_error(*flat)]
    assert values("mae rmse", guesses[:, None], labels) == pytest.approx(expected)


@quick
@given(seeds, st.integers(2, 7), st.sampled_from([255, -1]))
def test_miou_from_masks_or_scores_leaves_out_void_pixels(sklearn, rng, classes, void):
    scores = rng.random((3, classes + 1, 5, 6))
    masks, labels = scores.argmax(1), rng.choice([*range(classes), void], (3, 5, 6))
    labels[0, 0, 0] = 1
    kept = labels != void
    expected = pytest.approx([sklearn.jaccard_score(labels[kept], masks[kept], average="macro")])
    for form in (masks, masks[:, None].astype(np.float32), scores, scores.transpose(0, 2, 3, 1)):
        assert values("miou", form, labels) == expected


def test_255_is_a_class_where_there_are_higher_ones():
    assert values("miou", [[255, 300, 300]], [[255, 255, 300]]) == [0.5]


def test_neither_outputs_nor_labels_are_held():
    scorer = Scorer(["miou", "mae"], None)
    outputs, label = np.ones((1, 4, 4)), np.ones((4, 4))
    held = weakref.ref(outputs), weakref.ref(label)
    scorer.add(Batch({}, 1, [label], [{"id": "#0"}]), {"y": outputs})
    del outputs, label
    assert [each() for each in held] == [None, None]
    assert scorer.finish().values == {"miou": 1, "mae": 0, "worst_class": 1}


@pytest.mark.parametrize(
    ("answer", "label", "exact", "f1"),
    [
        ("The  Eiffel Tower!", "eiffel tower", 1, 1),
        ("a tall iron tower", ["bridge", "the iron tower of Paris"], 0, 4 / 7),
        ("tower tower", {"text": ["tower"], "answer_start": [3]}, 0, 2 / 3),
        ("theatre", [{"text": "atre"}], 0, 0),
        ("1,066", 1066, 1, 1),
        ("", [], 1, 1),
        ("Paris", {"text": []}, 0, 0),
        ("", ["the", "Paris"], 0, 0),
    ],
)
def test_answers(answer, label, exact, f1):
    scores = scored("exact_match squad_f1", [answer], [label])
    assert scores.values == {"exact_match": exact, "squad_f1": pytest.approx(f1)}
    assert scores.per_sample["exact_match"].table.tolist() == [[exact]]


def box(bbox=(0, 0, 10, 10), kind=1, **more):
    return {"bbox": list(bbox), "category_id": kind, **more}


def test_map_by_hand_in_both_forms():
    # An IoU of 0.72 passes five of the ten thresholds.
    records = [box((5, 5, 10, 7.2), "cat", score=0.9)], [box((5, 5, 10, 10), "cat")]
    arrays = (
        {"boxes": np.array([[5, 5, 15, 12.2]]), "labels": np.array(["cat"]), "scores": [0.9]},
        {"boxes": [[5, 5, 15, 15]], "labels": ["cat"]},
    )
    for prediction in (records[0], arrays[0]):
        for label in (records[1], arrays[1]):
            figures = values("map map50 map75 map_small mar1", [prediction], [label])
            assert figures == pytest.approx([0.5, 1, 0, 0.5, 0.5])


def test_map_with_crowds_empty_images_and_no_detections(capsys):
    labels = [[box(), box((50, 50, 40, 40), iscrowd=1)], []]
    in_crowd = [box((55, 55, 5, 5), score=0.9), box(score=0.5), box(kind=7, score=1)]
    assert values("map", [in_crowd, []], labels) == pytest.approx([1])
    assert values("map", [in_crowd, [box(score=0.7)]], labels) == pytest.approx([0.5])
    nothing = scored("map", [[], {"boxes": [], "labels": [], "scores": []}], labels)
    assert nothing.values == {"map": 0, "worst_class": 0}
    assert "labels' units" in nothing.notes[0]
    assert capsys.readouterr().out == ""


def test_sizes_given_as_corners_get_a_note():
    prediction = {"boxes": [[50, 50, 10, 10]], "labels": [1], "scores": [1]}
    assert "negative width" in scored("map", [prediction], [[box((50, 50, 10, 10))]]).notes[0]


@pytest.mark.parametrize(
    ("name", "prediction", "label", "explanation"),
    [
        ("mAP", [], [], "Did you mean 'map'?"),
        ("f1", 2, 1, "f1 cannot score sample #0. f1 alone is for the classes 0 and 1"),
        ("f1", "Paris", "Paris", "use squad_f1"),
        ("recall", 0.7, 1, "turn its output into a class"),
        ("f1_macro", np.array([0.1, 0.9]), "cat", "an array of shape [2]"),
        ("auc", np.ones(3), 1, "auc is for two classes"),
        ("auc", 0.5, 2, "Label each sample 0 or 1"),
        ("auc", 0.5, 1, "every label is 1"),
        ("auc", float("nan"), 1, "NaN or infinity"),
        ("mae", np.ones(3), 1.0, "shape [3] and the label []"),
        ("rmse", 1.0, "one", "not made of numbers"),
        ("miou", np.ones((3, 4, 4)), np.ones((8, 8)), "of the label's size"),
        ("miou", np.ones((4, 4, 4)), np.ones((4, 4)), "either end"),
        ("miou", np.full((4, 4), 0.3), np.ones((4, 4)), "fractions"),
        ("miou", [0, 1], [0, 255], "Label the foreground 1"),
        ("miou", [0, 1], [255, 255], "no pixel to score"),
        ("squad_f1", np.ones(3), "Paris", "Return the answer's text"),
        ("exact_match", "Paris", None, "list of right answers"),
        ("map", np.ones((2, 6)), [box()], "Detections are"),
        ("map", [box()], [box()], "has no 'score'"),
        ("map", {"boxes": [], "scores": []}, [box()], "has no 'labels'"),
        ("map", {"boxes": np.ones((2, 6)), "labels": [], "scores": []}, [box()], "not 4 numbers each"),
        ("map", {"boxes": np.ones((2, 4)), "labels": [1], "scores": [1, 1]}, [box()], "2 boxes and 1 in"),
        ("map", [box(kind=0.5, score=1)], [box()], "the class 0.5"),
        ("map", [], {"boxes": [[5, 5, 1, 1]], "labels": [1]}, "negative width"),
        ("map", [], [], "no label holds a box"),
        ("map_large", [], [box()], "no label holds a large box"),
    ],
)
def test_what_cannot_be_scored_is_explained(name, prediction, label, explanation):
    with pytest.raises(InputError, match=re.escape(explanation)):
        scored(name, [prediction], [label])


def test_a_missing_extra_is_named_before_anything_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    with pytest.raises(InputError, match="the extra `coco`"):
        Scorer(["map"], None)


def test_limits_baselines_and_the_table_follow_each_direction(suite, monkeypatch):
    onnx_models.identity(suite.path / "model.onnx", width=2)
    suite.test("""
        import os

        ROWS, SHIFT = np.eye(2, dtype=np.float32)[[0, 1] * 5], float(os.environ["SHIFT"])
        pytestmark = pytest.mark.infer(model="model.onnx", batches=[4])

        def shifted(outputs, meta):
            return outputs["y"] + [SHIFT, 0]

        @pytest.mark.infer(dataset=Dataset.from_arrays(ROWS, [0, 1] * 5))
        @pytest.mark.infer_limits(min_f1=0.9)
        def test_classes(infer):
            infer.accuracy("f1", "auc", "top1", postprocess=shifted, better="lower")

        @pytest.mark.infer(dataset=Dataset.from_arrays(ROWS, ROWS))
        def test_numbers(infer):
            infer.accuracy("mae", postprocess=shifted)
    """)
    monkeypatch.setenv("SHIFT", "0")
    run = suite.run("--infer-save-baseline=base")
    run.assert_outcomes(passed=2)
    assert [row["better"] for row in run.results] == [
        {"top1": "higher", "f1": "higher", "auc": "higher", "worst_class": "higher"},
        {"mae": "lower"},
    ]
    run.stdout.re_match_lines(["case +top1 +f1 +auc"])
    monkeypatch.setenv("SHIFT", "2")
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(failed=2)
    for text in ("f1 is 0, below the limit min_f1=0.9", "f1 regressed: 0 ", "mae regressed: 1.000 "):
        assert text in run.text
    assert "auc regressed" not in run.text
