"""A score's values by sample give what scoring those samples afresh would."""

import base64
import zlib

import numpy as np
import pytest

from pytest_infer import InputError
from pytest_infer.datasets.samples import Batch
from pytest_infer.measure.agreement.outputs import Agreement
from pytest_infer.measure.scores.accuracy import Scorer
from pytest_infer.measure.scores.formulas import CLASS_SCORES
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.results.measurement import PackedValues

COUNT = 40


def text(rng):
    return " ".join(rng.choice(["red", "green", "fox", "hen"], rng.integers(1, 5)))


def detections(rng):
    corners, kinds = rng.uniform(0, 60, (4, 2)), rng.choice(["cat", "dog", "owl"], 4).tolist()
    truth = np.hstack([corners, corners + rng.uniform(10, 50, (4, 2))])
    found = np.vstack([truth, truth]) + rng.normal(0, 2.5, (8, 4))
    label = {"boxes": truth, "labels": kinds, "iscrowd": rng.random(4) < 0.15}
    return {"boxes": found, "labels": kinds * 2, "scores": rng.random(8)}, label


def gap(predictions, labels):
    return float(np.mean(np.abs(np.array(predictions) - np.array(labels))))


def hits(predictions, labels):
    return sum(one == other for one, other in zip(predictions, labels, strict=True))


AVERAGED = [name for name in CLASS_SCORES if "_" in name]
TASKS = {
    "classes": (["top1", "top3", *AVERAGED, hits], lambda rng: (rng.normal(size=9), int(rng.integers(9)))),
    "names": ([*AVERAGED, hits], lambda rng: tuple(rng.choice(["cat", "dog", "owl"], 2).tolist())),
    "binary": (
        ["precision", "recall", "f1", "auc"],
        lambda rng: (rng.normal(size=2).round(1), int(rng.integers(2))),
    ),
    "arrays": (["mae", "rmse"], lambda rng: tuple(rng.normal(size=(2, rng.integers(1, 4))))),
    "numbers": ([gap], lambda rng: (rng.normal(size=1), rng.normal())),
    "answers": (["exact_match", "squad_f1"], lambda rng: (text(rng), text(rng))),
    "transcripts": (["wer", "cer"], lambda rng: (text(rng), text(rng))),
    "tokens": (["perplexity"], lambda rng: (rng.normal(size=(3, 6)), rng.choice([-100, 1, 2, 5], 3))),
    "boxes": (["map", "map50", "map75", "map_small", "mar1", "mar100"], lambda rng: detections(rng)),
    "masks": (["miou"], lambda rng: (rng.integers(-1, 30, (2, 2)), rng.choice([255, *range(20)], (2, 2)))),
}


def scored(metrics, pairs):
    scorer = Scorer(metrics, (lambda outputs, meta: outputs["y"]) if "map" in metrics else None)
    for prediction, label in pairs:
        scorer.add(Batch({}, 1, [label], [{"id": ""}]), {"y": np.array([prediction])})
    return scorer.finish()


def stored(rows):
    return SampleValues.unpacked(rows.packed(), COUNT)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", TASKS)
def test_the_value_of_some_rows_is_the_score_of_those_samples(task, seed):
    if task == "transcripts":
        pytest.importorskip("rapidfuzz")
    (metrics, draw), rng = TASKS[task], np.random.default_rng(seed)
    pairs = [draw(rng) for _ in range(COUNT)]
    # Copies of one box would tie.
    chosen = rng.choice(COUNT, 25, replace=task != "boxes").tolist()
    whole, afresh = scored(metrics, pairs), scored(metrics, [pairs[at] for at in chosen])
    values = {name: stored(rows).take(chosen).value() for name, rows in whole.per_sample.items()}
    for name in whole.own.by_name:
        rows = stored(whole.own.per_sample(name, whole.values[name], 0))
        values[name] = whole.own.value_of(name, rows.take(chosen), chosen)
    for each in values, afresh.values:
        each.pop("worst_class", None)
    assert values == pytest.approx(afresh.values, rel=1e-6)


def agreed(pairs):
    agreement = Agreement()
    for ours, theirs in pairs:
        agreement.add_sample(ours, theirs, lambda outputs, meta: outputs, {"id": ""})
    return agreement


def outputs(rng):
    exact = {"a": rng.normal(size=5), "b": rng.normal(size=(2, 3)), "c": rng.integers(2, size=1)}
    noisy = {name: (each + rng.normal(0, 0.5, each.shape)).astype(each.dtype) for name, each in exact.items()}
    return noisy, exact


def boxes(rng):
    counts, shifts = rng.integers(1, 3, size=2), rng.uniform(0, 4, 2)
    return [
        {"boxes": [[x, 0, x + 5, 5]] * count, "labels": [1] * count, "scores": [1] * count}
        for x, count in zip(shifts, counts, strict=True)
    ]


@pytest.mark.parametrize("draw", [outputs, boxes])
def test_the_same_holds_for_agreement(draw):
    rng = np.random.default_rng(0)
    pairs, chosen = [draw(rng) for _ in range(COUNT)], rng.integers(COUNT, size=25).tolist()
    afresh = agreed([pairs[at] for at in chosen])
    values = {
        name: stored(rows).take(chosen).value() for name, rows in agreed(pairs).per_sample(COUNT).items()
    }
    expected = {name: value for name, value in afresh.worst()[0].items() if name in afresh.scores}
    assert values == pytest.approx(expected, rel=1e-5)


def test_a_cosine_of_lost_small_values_has_no_values_by_sample():
    exact = np.tile([1000.0, 0.5], (50, 1))
    agreement = agreed([({"y": exact * [1, 0]}, {"y": exact})] * 3)
    assert agreement.worst()[0]["cosine"] < 0.5
    assert "cosine" not in agreement.per_sample(3)


def test_predicted_texts_are_not_kept():
    rows = scored([hits], [("a secret", "a label")] * 3).own.per_sample("hits", 0, 0)
    assert (rows.names, rows.table.tolist()) == ((), [[0]] * 3)


def deflated(data):
    return base64.b64encode(zlib.compress(data)).decode()


@pytest.mark.parametrize(
    ("formula", "packed", "count"),
    [
        ("mae", "not base64", 1),
        ("mae", "AAAA", 1),
        ("mae", deflated(bytes(5)), 1),
        ("mae", deflated(bytes(10**6)), 1),
        ("mae", deflated(bytes(10))[:-4], 1),
        ("mae", deflated(b"\0\xff\xff\xff\xff" * 2), 1),
        ("mae", deflated(b"[1, []]\n" + b"\0\xff\xff\xff\xff" * 2), 1),
        ("mae", deflated(b"[1, []]\n" + bytes(10)), 2),
        ("mae", deflated(b"[1, [[]]]\n" + bytes(10)), 1),
        ("mae", deflated(b"[" * 10**5 + b"\n"), 1),
        ("f1", deflated(b'[1, ["cat"]]\n' + b"\1\7\0\0\0" * 2), 1),
        ("miou", deflated(b"[1, []]\n" + b"\1\7\0\0\0" * 5), 1),
        ("miou", deflated(b"[1, []]\n" + bytes(15)), 1),
        ("miou", deflated(b""), 1),
        ("right", deflated(bytes(2)), 8),
        ("right", deflated(bytes(1)), 10**30),
    ],
    ids=range(16),
)
def test_damaged_values_are_refused(formula, packed, count):
    with pytest.raises(InputError, match="record of each sample's result is damaged"):
        SampleValues.unpacked(PackedValues(formula, packed), count)
