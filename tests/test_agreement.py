import numpy as np
import onnx_models
import pytest

from pytest_infer.errors import InputError
from pytest_infer.measure.agreement import Agreement


def worst(outputs, reference):
    agreement = Agreement()
    agreement.add(outputs, reference)
    return agreement.worst()


@pytest.mark.parametrize("batch", [1, 4, 10])
def test_metrics_come_from_totals_whatever_the_batch_size(batch):
    rng = np.random.default_rng(0)
    theirs = rng.standard_normal((10, 6))
    ours = theirs + rng.standard_normal((10, 6))
    agreement = Agreement()
    for start in range(0, 10, batch):
        agreement.add({"y": ours[start : start + batch]}, {"y": theirs[start : start + batch]})
    norm = np.linalg.norm
    assert agreement.worst()[0] == pytest.approx(
        {
            "cosine": np.vdot(ours, theirs) / norm(ours) / norm(theirs),
            "sqnr_db": 20 * np.log10(norm(theirs) / norm(ours - theirs)),
            "max_abs_diff": np.abs(ours - theirs).max(),
            "mean_abs_diff": np.abs(ours - theirs).mean(),
            "top1_agreement": np.mean(ours.argmax(1) == theirs.argmax(1)),
        }
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "cosine", "sqnr_db"), [(1, 1, 1, 200), (0, 0, 1, 200), (0, 1, 0, 0), (1, 0, 0, -200)]
)
def test_equal_and_zero_outputs_give_finite_figures(ours, theirs, cosine, sqnr_db):
    metrics, _ = worst({"y": np.full((2, 3), ours)}, {"y": np.full((2, 3), theirs)})
    assert (metrics["cosine"], metrics["sqnr_db"]) == (cosine, sqnr_db)


def test_unsigned_outputs_do_not_wrap_around():
    assert worst({"y": np.uint8([1])}, {"y": np.uint8([3])})[0]["max_abs_diff"] == 2


def test_a_large_good_output_does_not_hide_a_small_bad_one():
    large, small = np.full((1, 1000), 100.0), np.array([[0.1, 0.2]])
    metrics, name = worst({"large": large, "small": -small}, {"small": small, "large": large})
    assert (metrics["cosine"], metrics["top1_agreement"], name) == (pytest.approx(-1), 0, "small")


def test_renamed_outputs_are_matched_by_order():
    one, two = np.ones(2), np.zeros(2)
    assert worst({"a": one, "b": two}, {"out0": one, "out1": two})[0]["max_abs_diff"] == 0


@pytest.mark.parametrize(
    ("outputs", "reference", "explanation"),
    [
        ({"y": np.ones((2, 1))}, {"y": np.ones(2)}, "has shape"),
        ({"y": np.ones(2), "z": np.ones(2)}, {"y": np.ones(2)}, "Choose one that both have"),
        ({"y": np.array(["a"])}, {"y": np.array(["a"])}, "no numbers to compare"),
    ],
)
def test_outputs_that_cannot_be_compared_are_explained(outputs, reference, explanation):
    with pytest.raises(InputError, match=explanation):
        worst(outputs, reference)


def test_agreement_with_fp32_and_with_another_model(suite):
    onnx_models.small_cnn(suite.path / "cnn.onnx")
    onnx_models.identity(suite.path / "identity.onnx")
    onnx_models.identity(suite.path / "fixed.onnx", batch=2)
    suite.write("double.py", "load = lambda case: lambda inputs: {'out': 2 * next(iter(inputs.values()))}")
    suite.test("""
        IMAGES = Dataset.from_arrays(np.random.default_rng(0).random((10, 3, 8, 8)))
        pytestmark = pytest.mark.infer(model="identity.onnx", batches=[4])

        @pytest.mark.infer(model="cnn.onnx", dataset=IMAGES, precisions=["int8"])
        def test_int8(infer):
            assert 0.98 < infer.agreement().cosine < 1

        @pytest.mark.infer(dataset=Dataset.from_arrays(np.arange(5.0)[:, None] * np.ones(4)))
        def test_padding_is_left_out(infer):
            assert infer.agreement("double.py").mean_abs_diff == 2

        def test_random_inputs(infer):
            assert infer.agreement().max_abs_diff == 0

        def test_a_reference_that_cannot_run_is_no_skip(infer):
            infer.agreement("fixed.onnx")
    """)
    run = suite.run()
    run.assert_outcomes(passed=3, failed=1)
    assert "cannot be compared with" in run.text
    assert "random inputs" in run.rows["test_random_inputs[cpu-fp32-b4]"]["notes"][0]
