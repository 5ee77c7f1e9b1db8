"""A percentile or entropy keeps int8's range from a rare outlier, and the advice finds that."""

import numpy as np
import onnx_models
import pytest
from onnx.helper import make_node

from pytest_infer import InputError, Model
from pytest_infer.models.derive.ranges import Histogram

TEST = """
    rng = np.random.default_rng(0)
    x = rng.random((64, 4, 32, 32), np.float32) + rng.random((64, 4, 1, 1), np.float32)
    DATA = Dataset.from_arrays(x, x.mean((2, 3)).argmax(1))
    spiked = x.copy()
    spiked[40, 0, 0, 0] = 300

    @pytest.mark.infer(model=Model("m.onnx", {}), dataset=DATA, calibration=Dataset.from_arrays(spiked))
    @pytest.mark.infer_limits({})
    def test_it(infer):
        infer.accuracy()
"""


@pytest.fixture
def run(doubles):
    nodes = [
        make_node("Conv", ["x", "w"], ["c"]),
        make_node("GlobalAveragePool", ["c"], ["p"]),
        make_node("Flatten", ["p"], ["y"]),
    ]
    ends = [onnx_models.tensor("x", ["N", 4, 32, 32])], [onnx_models.tensor("y", ["N", 4])]
    onnx_models.save(doubles.path / "m.onnx", nodes, *ends, {"w": np.eye(4, dtype="f")[..., None, None]})

    def with_settings(model, limit, *arguments):
        doubles.test(TEST.format(model, limit))
        return doubles.run("--infer-precisions=int8", "--infer-batches=32", *arguments)

    return with_settings


def test_the_advice_names_a_calibrator_and_that_passes(run):
    assert 'Model(..., calibrator="percentile") passes, with top1' in run("", "min_top1=0.95").text
    run("calibrator='percentile'", "min_top1=0.95").assert_outcomes(passed=1)


def test_where_nothing_passes_the_best_is_printed(run):
    assert "The best was Model(..., calibrator=" in run("", "min_top1=0.95, max_top1_drop=-0.5").text


@pytest.mark.parametrize("backend", ["tensorrt", "trtexec"])
def test_tensorrt_gets_the_percentiles_scales(run, backend):
    run("calibrator='percentile'", "min_top1=0.95", f"--infer-backend={backend}").assert_outcomes(passed=1)


@pytest.mark.parametrize("seed", range(5))
def test_ranges(seed):
    values, histogram = np.random.default_rng(seed).normal(size=200_000).astype("f"), Histogram()
    values[7] = 30
    for part in np.split(values, 4):
        histogram.add(part)
    assert histogram.range("minmax") == (values.min(), 30)
    assert histogram.range("percentile:99")[1] == pytest.approx(np.percentile(abs(values), 99), rel=0.01)
    assert 2.5 < histogram.range("entropy")[1] < 8


def test_spellings():
    for given in ("Percentile:99.9", ("percentile", 99.9), "percentile=99.9", "percentile(99.90)"):
        assert Model("m.onnx", calibrator=given).calibrator == "percentile:99.9"
    for given in ("percentile:0.999", "kl", None):
        with pytest.raises(InputError, match="calibrator cannot be"):
            Model("m.onnx", calibrator=given)
