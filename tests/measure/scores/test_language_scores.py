"""Perplexity, KL divergence, error rates and retrieval, against plain reference implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prerequisites import import_required

from pytest_infer import InputError
from pytest_infer.datasets.samples import Batch
from pytest_infer.measure import logits
from pytest_infer.measure.agreement.outputs import Agreement
from pytest_infer.measure.logits import Tokens
from pytest_infer.measure.scores import retrieval
from pytest_infer.measure.scores.accuracy import Scorer

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
LOGITS = np.random.default_rng(0).normal(size=(2, 5, 7)).astype("f")
IDS = np.array([[1, 2, 3, 4, 5], [0, 0, 6, 1, 2]])
MASK = np.array([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1]], bool)
NEXT = np.array([[2, 3, 4, -100, -100], [-100, -100, 1, 2, -100]])


def score(metrics, predictions, labels, tokens=None, metas=None):
    scorer = Scorer(metrics, None)
    metas = [{"id": at, **(metas[at] if metas else {})} for at in range(len(labels))]
    try:
        scorer.add(Batch({}, len(labels), list(labels), metas), {"y": np.asarray(predictions)}, tokens=tokens)
        return scorer.finish().values
    finally:
        scorer.close()


def softmax(values):
    return np.exp(values) / np.exp(values).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "predictions", [LOGITS, LOGITS + 1e3, softmax(LOGITS)], ids=["logits", "large", "shares"]
)
@pytest.mark.parametrize(
    ("labels", "tokens"),
    [
        ([None, None], Tokens(IDS, MASK)),
        (["sport", "news"], Tokens(IDS, MASK)),
        (IDS, Tokens(IDS, MASK)),
        (np.where(MASK, IDS, -100), Tokens(IDS, MASK)),
        (NEXT, Tokens(IDS, MASK)),
        (NEXT, None),
    ],
)
def test_perplexity_is_over_the_tokens_that_follow_another(monkeypatch, predictions, labels, tokens):
    monkeypatch.setattr(logits, "_BLOCK_VALUES", 14)
    shares = [softmax(LOGITS)[at][token] for at, token in np.ndenumerate(NEXT) if token >= 0]
    expected = np.exp(-np.log(shares).mean())
    assert score(["perplexity"], predictions, labels, tokens) == {
        "perplexity": pytest.approx(expected, rel=1e-3)
    }


@pytest.mark.parametrize(
    ("predictions", "labels", "said"),
    [
        (LOGITS, [None, None], "tokens are not known"),
        (LOGITS, IDS + 5, "outside the 7"),
        (LOGITS, IDS[:, :3], r"shape \[5, 7\], for 3 tokens"),
        (LOGITS, np.full((2, 5), -100), "nothing to score"),
        (np.where(np.arange(7) == 2, -np.inf, LOGITS), IDS, "infinite"),
    ],
)
def test_perplexity_refuses_what_it_cannot_score(predictions, labels, said):
    with pytest.raises(InputError, match=said):
        score(["perplexity"], predictions, labels)


def test_the_divergence_is_from_the_reference_and_leaves_out_padding_and_the_cache():
    ours = LOGITS + np.random.default_rng(1).normal(size=LOGITS.shape).astype("f")
    p, q = softmax(LOGITS.astype(float))[MASK], softmax(ours.astype(float))[MASK]
    agreement, cache = Agreement(), np.arange(24, dtype="f").reshape(2, 3, 4)
    agreement.add({"y": ours, "cache": -cache}, {"y": LOGITS, "cache": cache}, tokens=Tokens(IDS, MASK))
    found = agreement.worst()[0]
    assert found["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(-1).mean())
    assert found["top1_agreement"] == (p.argmax(-1) == q.argmax(-1)).mean()
    assert agreement.scores["kl_divergence"] == "lower"


def test_a_baseline_does_not_compare_the_divergence_of_other_outputs():
    agreement = Agreement()
    agreement.add({"y": softmax(LOGITS[0])}, {"y": softmax(LOGITS[1])})
    p, q = softmax(LOGITS[1]), softmax(LOGITS[0])
    assert agreement.worst()[0]["kl_divergence"] == pytest.approx(
        (p * np.log(p / q)).sum(-1).mean(), rel=1e-5
    )
    assert "kl_divergence" not in agreement.scores


def test_error_rates_are_of_totals_without_case_or_punctuation():
    found = score(
        ["wer", "cer"], ["Turn  LEFT, now!", "cafe\u0301", "uh", "66"], ["turn right now", "Café.", "", 66]
    )
    assert found == {"wer": 2 / 5, "cer": (4 + 2) / 20}


@seeded
@given(
    st.lists(
        st.tuples(*[st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1).map(" ".join)] * 2), min_size=1
    )
)
def test_error_rates_are_those_of_jiwer(pairs):
    jiwer = import_required("jiwer")
    guesses, truths = map(list, zip(*pairs, strict=True))
    expected = {"wer": jiwer.wer(truths, guesses), "cer": jiwer.cer(truths, guesses)}
    assert score(["wer", "cer"], guesses, truths) == pytest.approx(expected)


@seeded
@given(st.integers(0, 10**6), st.booleans())
def test_retrieval_is_that_of_a_full_sort(seed, with_roles):
    random = np.random.default_rng(seed)
    vectors, labels = random.normal(size=(30, 4)), random.integers(0, 6, 30)
    roles = ["query" if at < 9 else "document" for at in range(30)]
    units, recalls, ranks = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), [], []
    for query in range(9 if with_roles else 30):
        others = [at for at in range(9 * with_roles, 30) if at != query]
        hits = [
            labels[at] == labels[query] for at in sorted(others, key=lambda at: -units[at] @ units[query])
        ]
        if any(hits):
            recalls.append(sum(hits[:3]) / sum(hits))
            ranks.append(1 / (hits.index(True) + 1))
    metas = [{"row": {"role": role}} for role in roles] if with_roles else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "_BLOCK_ROWS", 7)
        found = score(["recall_at_3", "mrr", "recall@100"], vectors, labels, metas=metas)
    assert found == pytest.approx({"recall@3": np.mean(recalls), "mrr": np.mean(ranks), "recall@100": 1})


def test_embeddings_that_are_all_alike_rank_their_match_last():
    assert score(["recall@1", "mrr"], np.ones((4, 3)), "aabb") == {"recall@1": 0, "mrr": pytest.approx(1 / 3)}


def test_the_new_scores_take_limits_and_are_compared_in_their_own_direction(suite):
    suite.write(
        "model.py", "import os\nload = lambda _: lambda x: {'y': x['y'] * float(os.environ.get('GAIN', 1))}"
    )
    suite.test("""
        TEXT = Dataset.from_arrays({"y": np.eye(3, dtype="f")[None] * 4, "input_ids": np.array([[2, 0, 1]])})
        PAIRS = Dataset.from_arrays({"y": np.eye(2, dtype="f")[[0, 0, 1, 1]]}, ["a", "a", "b", "b"])

        @pytest.mark.infer(model="model.py", dataset=TEXT)
        def test_text(infer):
            infer.accuracy("perplexity")

        @pytest.mark.infer(model="model.py", dataset=PAIRS)
        @pytest.mark.infer_limits(min_recall_at_1=1, **{"min_recall@2": 1})
        def test_search(infer):
            assert infer.accuracy("recall@1", "recall@2").recall_at_1 == 1
    """)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIN", "0.5")
        run = suite.run("--infer-baseline=base")
    run.assert_outcomes(passed=1, failed=1)
    assert "perplexity regressed" in run.text
