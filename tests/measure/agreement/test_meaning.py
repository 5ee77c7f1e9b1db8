"""Agreement gives only the metrics that have a meaning for an output, and none counts padding."""

import numpy as np
import pytest

from pytest_infer.measure.agreement.outputs import Agreement
from pytest_infer.measure.logits import Tokens

MASK = np.arange(6) < np.array([[2], [6], [4]])
IDS = ["a", "b", "c"]


def agreed(ours, theirs, tokens=None, **options):
    agreement = Agreement(**options)
    agreement.add(ours, theirs, (), dict.fromkeys(ours, IDS), tokens)
    return agreement


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("logits", (3, 6, 50), 1),
        ("tags", (3, 6, 4), 1),
        ("last_hidden_state", (3, 6, 16), 1),
        ("start_logits", (3, 6), 1),
        ("present.0.key", (3, 2, 6, 4), 2),
    ],
)
def test_padding_counts_in_no_metric(name, shape, axis):
    rng = np.random.default_rng(0)
    exact = rng.normal(size=shape)
    noisy = exact + rng.normal(0, 0.5, shape)
    real = MASK.reshape([size if at in (0, axis) else 1 for at, size in enumerate(shape)])
    tokens = Tokens(MASK * 30, MASK)
    plain, spoilt = (
        agreed({name: each}, {name: exact}, tokens) for each in (noisy, np.where(real, noisy, 99))
    )
    assert plain.worst() == spoilt.worst()
    assert plain.worst()[0]["mean_abs_diff"] == pytest.approx(np.abs(noisy - exact).mean(where=real))
    assert plain.per_sample(3).keys() == plain.scores.keys() & plain.worst()[0].keys()


def test_an_output_that_is_as_long_as_the_text_by_chance_is_not_cut():
    exact = np.ones((3, 6))
    found = agreed({"y": exact * MASK}, {"y": exact}, Tokens(MASK * 1, MASK))
    assert found.worst()[0]["max_abs_diff"] == 1


@pytest.mark.parametrize(
    ("name", "width", "form", "has_classes"),
    [
        ("sentence_embedding", 10, "raw", False),
        ("y", 10, "unit", False),
        ("y", 384, "raw", False),
        ("y", 1000, "raw", True),
        ("logits", 384, "raw", True),
        ("features", 384, "softmax", True),
    ],
)
def test_an_embedding_has_no_best_class(name, width, form, has_classes):
    raw = np.random.default_rng(0).normal(size=(3, width))
    values = {
        "raw": raw,
        "unit": raw / np.linalg.norm(raw, axis=1, keepdims=True),
        "softmax": np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True),
    }[form]
    metrics = agreed({name: values}, {name: values}).worst()[0]
    assert ["top1_agreement" in metrics, "kl_divergence" in metrics] == [has_classes] * 2


def test_a_limit_settles_what_only_the_width_leaves_open():
    outputs = {"y": np.random.default_rng(0).normal(size=(3, 128))}
    assert agreed(outputs, outputs, classes_expected=True).worst()[0]["top1_agreement"] == 1


def test_an_output_of_one_value_has_no_cosine_of_its_own():
    exact, wrong = np.array([[0.95], [0.05], [0.95]]), np.array([[0.05], [0.05], [0.95]])
    alone = agreed({"p": wrong}, {"p": exact})
    assert ("worst_sample_cosine" in alone.worst()[0], alone.worst_sample()) == (False, None)
    assert "one value" in alone.left_out()["worst_sample_cosine"]
    vectors = {"v": np.ones((3, 4))}
    beside = [
        agreed(vectors | {"p": each}, vectors | {"p": exact}).worst()[0] for each in (wrong, exact + 0.001)
    ]
    assert [each["worst_sample_cosine"] > 0.99 for each in beside] == [False, True]


def test_a_single_number_has_no_cosine():
    agreement = Agreement()
    agreement.add({"p": np.array([0.05])}, {"p": np.array([0.95])})
    assert "cosine" not in agreement.worst()[0]
