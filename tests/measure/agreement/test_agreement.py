import numpy as np
import onnx_models
import pytest

from pytest_infer.errors import InputError
from pytest_infer.measure.agreement.class_axis import class_axis
from pytest_infer.measure.agreement.outputs import Agreement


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
    p, q = (np.exp(side) / np.exp(side).sum(1, keepdims=True) for side in (theirs, ours))
    assert agreement.worst()[0] == pytest.approx(
        {
            "kl_divergence": (p * np.log(p / q)).sum(1).mean(),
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


def test_errors_are_counted_by_decade_for_each_output():
    agreement = Agreement()
    for errors in ([0, 0, 2e-5, 0.001, -0.0011], [1, 1000, 1001, 0.5]):
        zeros = np.zeros(len(errors))
        agreement.add({"y": np.array(errors), "z": zeros}, {"y": zeros, "z": zeros})
    differences = agreement.differences()
    counts = {"0": 2, "0.0001": 1, "0.001": 1, "0.01": 1, "1": 2, "1000": 1, "10000": 1}
    assert list(differences["y"]["counts"].items()) == list(counts.items())
    assert differences["y"]["metrics"]["max_abs_diff"] == 1001
    assert differences["z"]["counts"] == {"0": 9}


@pytest.mark.parametrize(
    ("output", "image", "axis"),
    [
        ((1, 21, 520, 520), (1, 3, 520, 520), 1),
        ((1, 150, 128, 128), (1, 3, 512, 512), 1),
        ((1, 19, 65, 129), (1, 3, 513, 1025), 1),
        ((1, 257, 257, 21), (1, 257, 257, 3), 3),
        ((1, 64, 128, 19), (1, 3, 512, 1024), 3),
        ((1, 19, 64, 128), (1, 512, 1024, 3), 1),
        ((1, 32, 32, 32), (1, 3, 256, 256), 1),
        ((1, 32, 32, 32), (1, 256, 256, 3), 3),
        ((1, 3, 128, 128, 128), (1, 1, 128, 128, 128), 1),
        ((1, 1, 320, 320), (1, 3, 320, 320), None),
        ((1, 1000, 1, 1), (1, 3, 224, 224), 1),
        ((1, 1, 1, 2), (1, 3, 224, 224), 3),
        ((1, 100, 92), (1, 3, 800, 800), 2),
        ((1, 4, 128, 9), (1, 128), 3),
        ((4, 1), (4, 8), None),
    ],
)
def test_the_classes_of_a_map_are_its_channels(output, image, axis):
    assert class_axis(output, [(1,), image]) == axis


def test_renamed_outputs_are_matched_by_order():
    one, two = np.ones(2), np.zeros(2)
    assert worst({"a": one, "b": two}, {"out0": one, "out1": two})[0]["max_abs_diff"] == 0


@pytest.mark.parametrize(
    ("outputs", "reference", "explanation"),
    [
        ({"y": np.ones((2, 1))}, {"y": np.ones(2)}, "has shape"),
        ({"y": np.ones(2), "z": np.ones(2)}, {"y": np.ones(2)}, "Choose one that both have"),
        ({"y": np.ones(0)}, {"y": np.ones(0)}, "no numbers to compare"),
        ({"y": np.array(["a"])}, {"y": np.ones(1)}, "the reference's is float64"),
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
    suite.write(
        "masks.py",
        """
        import numpy as np

        def load(case):
            # Adding the same to every class of a pixel leaves its best class as it is.
            ramp = np.arange(8) * 10 * (case.precision == "int8")
            return lambda inputs: {"scores": inputs["input"] + ramp}
        """,
    )
    suite.test("""
        IMAGES = Dataset.from_arrays(np.random.default_rng(0).random((10, 3, 8, 8)))
        pytestmark = pytest.mark.infer(model="identity.onnx", batches=[4])

        @pytest.mark.infer(model="cnn.onnx", dataset=IMAGES, precisions=["int8"])
        def test_int8(infer):
            assert 0.98 < infer.agreement().cosine < 1

        @pytest.mark.infer(dataset=Dataset.from_arrays(np.arange(5.0)[:, None] * np.ones(4)))
        def test_padding_is_left_out(infer):
            assert infer.agreement("double.py").mean_abs_diff == 2

        @pytest.mark.infer(model="masks.py", dataset=IMAGES, precisions=["int8"])
        def test_masks(infer):
            assert infer.agreement(label="mask").top1_agreement == 1

        def test_random_inputs(infer):
            assert infer.agreement().max_abs_diff == 0

        def test_a_reference_that_cannot_run_is_no_skip(infer):
            infer.agreement("fixed.onnx")
    """)
    run = suite.run()
    run.assert_outcomes(passed=4, failed=1)
    differences = run.rows["test_masks[python-int8-b4]"]["differences"]["mask_scores"]
    assert differences["counts"]["0"] * 8 == sum(differences["counts"].values()) == 10 * 3 * 8 * 8
    assert differences["metrics"]["max_abs_diff"] == pytest.approx(70)
    assert "cannot be compared with" in run.text
    assert "random inputs" in run.rows["test_random_inputs[cpu-fp32-b4]"]["notes"][0]
