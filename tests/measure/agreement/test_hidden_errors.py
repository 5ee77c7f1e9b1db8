"""Agreement sees what large values, whole numbers, text and infinities would hide."""

import numpy as np
import onnx_models
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_infer.errors import EngineError
from pytest_infer.measure.agreement.distributions import Distributions
from pytest_infer.measure.agreement.outputs import Agreement


def agreed(ours, theirs):
    agreement = Agreement()
    for start in range(0, len(ours), 4):
        ids = {"y": [f"s{at}" for at in range(len(ours))[start : start + 4]]}
        agreement.add({"y": ours[start : start + 4]}, {"y": theirs[start : start + 4]}, (), ids)
    return agreement


def large_places(kind):
    large = np.zeros((12, 6, 50), bool)
    if kind == "scattered":
        large = np.random.default_rng(1).random(large.shape) < 0.005
    else:
        large[{"rows": np.s_[:, :4], "columns": np.s_[..., :40], "one value": (3, 2, 1)}[kind]] = True
    return large


@pytest.mark.parametrize("kind", ["rows", "columns", "one value", "scattered"])
@pytest.mark.parametrize("damage", [np.zeros_like, np.negative, lambda values: 1 - values])
def test_large_values_do_not_hide_the_rest(kind, damage):
    small = np.random.default_rng(0).random((12, 6, 50))
    large = 640 * small if kind in ("rows", "columns") else -1e4
    theirs, ours = (np.where(large_places(kind), large, each) for each in (small, damage(small)))
    agreement = agreed(ours, theirs)
    assert np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.9999
    assert agreement.worst()[0]["cosine"] < 0.6
    assert agreement.worst()[0]["sqnr_db"] < 3
    assert "has lost its small values" in agreement.notes()[0]


SOUND = {
    "normal": lambda rng: rng.standard_normal((8, 200)),
    "sparse": lambda rng: (rng.standard_normal((8, 200)) - 1).clip(0) * 3,
    "heavy tails": lambda rng: rng.standard_t(5, (8, 200)),
    "probabilities": lambda rng: rng.dirichlet(np.full(200, 0.01), 8),
    "dead channels": lambda rng: rng.random((8, 200)) * np.where(np.arange(200) % 20, 5, 1e-3),
    "silence": lambda rng: rng.standard_normal((8, 200)) * np.linspace(0, 1, 200) ** 2,
}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(list(SOUND)), st.integers(0, 999))
def test_plain_rounding_to_eight_bits_loses_nothing(kind, seed):
    theirs = SOUND[kind](np.random.default_rng(seed))
    step = np.ptp(theirs) / 255
    agreement = agreed(np.round(theirs / step) * step, theirs)
    assert not agreement.notes()


def test_the_worst_sample_is_named():
    theirs = np.random.default_rng(0).standard_normal((1000, 8))
    ours = theirs.copy()
    ours[613] *= -1
    agreement = agreed(ours, theirs)
    assert agreement.worst()[0]["cosine"] > 0.99
    assert agreement.worst()[0]["worst_sample_cosine"] == pytest.approx(-1)
    assert agreement.differences()["y"]["worst_sample"] == "s613"


def test_text_and_whole_numbers_agree_only_where_they_are_equal():
    text = agreed(np.array(["a", "b", "c", "d"]), np.array([b"a", b"b", b"c", b"x"]))
    assert text.worst()[0] == {"top1_agreement": 0.75, "equal_share": 0.75}
    assert text.worst_sample() == (0, "s3")
    numbers = agreed(np.array([998, 5]), np.array([999, 5]))
    assert numbers.worst()[0]["equal_share"] == 0.5
    assert numbers.notes() == ["1 of the 2 whole numbers of output 'y' differ from the reference's"]


def test_infinities_must_be_in_the_same_places():
    theirs = np.array([[1, 2, -np.inf], [np.inf, 1, 0]])
    metrics = agreed(theirs + 0.5, theirs).worst()[0]
    assert (metrics["max_abs_diff"], metrics["top1_agreement"]) == (0.5, 1)
    with pytest.raises(EngineError, match="infinite in different places"):
        agreed(-theirs, theirs)


def test_which_infinities_fail_a_run(suite):
    ends = "g (float[N,4] x) => (float[N,4] y)"
    constants = {"low": np.float32("-inf"), "zero": np.float32(0)}
    onnx_models.parsed("mask.onnx", f"{ends} {{ on = Greater(x, zero) y = Where(on, x, low) }}", **constants)
    onnx_models.parsed("log.onnx", f"{ends} {{ y = Log(x) }}")
    onnx_models.parsed("finite.onnx", f"{ends} {{ y = Relu(x) }}")
    onnx_models.parsed("nan.onnx", f"{ends} {{ y = Div(x, x) }}")
    suite.test("""
        def on(model, **more):
            data = Dataset.from_arrays(np.eye(4, dtype="f"), range(4))
            return pytest.mark.infer(model=model, dataset=data, **more)

        @on("mask.onnx")
        def test_mask(infer):
            assert infer.accuracy().top1 == 1
            infer.benchmark()

        @on("log.onnx")
        def test_shared(infer):
            assert infer.agreement("mask.onnx").max_abs_diff == 1

        @on("log.onnx", allow_infinity=True)
        def test_allowed(infer):
            assert infer.accuracy().top1 == 1
            infer.benchmark()

        @on("log.onnx")
        def test_unexpected(infer):
            infer.benchmark()

        @on("log.onnx")
        def test_not_shared(infer):
            infer.agreement("finite.onnx")

        @on("nan.onnx", allow_infinity=True)
        def test_nan(infer):
            infer.agreement()
    """)
    run = suite.run()
    advised = {
        name[5:-13]: "allow_infinity=True" in row["message"]
        for name, row in run.rows.items()
        if "message" in row
    }
    assert advised == {"unexpected": True, "not_shared": True, "nan": False}


def test_an_infinite_logit_does_not_hide_the_divergence_of_other_rows():
    totals = Distributions()
    totals.add(np.array([[np.inf, 0], [0, np.log(3)]], "f"), np.array([[np.inf, 0], [0, 0]], "f"))
    assert totals.metrics()["kl_divergence"] == pytest.approx(np.log(4 / 3) / 4)
