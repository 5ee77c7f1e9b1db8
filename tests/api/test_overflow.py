"""An fp16 case that the CPU computes in fp32 is checked for overflow."""

import json
import platform
import re

import numpy as np
import onnx_models
import pytest
from prerequisites import require_module

from pytest_infer import Dataset, EngineError, Infer, Model

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="this CPU computes in fp16")

EYE = np.eye(4, dtype=np.float32)
SMALL, LARGE = EYE[:1] * 0.5, EYE[:1] * 90
GROWS = "g ({0}[N, 4] x) => ({0}[N, 4] y) {{ large = MatMul(x, up) \n y = Tanh(large) }}"


@pytest.fixture
def grows(case):
    """A case whose hidden values are 1000 times its inputs. No output shows an overflow."""
    onnx_models.parsed(case.model, GROWS.format("float"), up=EYE * 1000)
    case.precision = "fp16"
    return case


def running(inputs):
    return lambda infer: infer.run(inputs)


@pytest.mark.parametrize("body", [Infer.accuracy, Infer.agreement, Infer.benchmark])
def test_an_overflow_on_a_late_sample_fails(grows, body):
    grows.body, grows.dataset = body, Dataset.from_arrays(np.vstack([SMALL] * 5 + [-LARGE]), [0] * 6)
    with pytest.raises(EngineError, match=r"overflows at layer MatMul_large \(MatMul\): it reaches 90000"):
        grows.run()
    grows.dataset = Dataset.from_arrays(np.vstack([SMALL, EYE[:1] * 65]), [0, 0])
    assert grows.run().passed


@pytest.mark.parametrize(
    "body",
    [
        running(LARGE),
        lambda infer: infer.profile(inputs=LARGE),
        lambda infer: infer.compare(precision="fp32", inputs=LARGE),
    ],
)
def test_the_inputs_that_a_test_gives_are_checked(grows, body):
    grows.body = body
    with pytest.raises(EngineError, match="fp16 overflows"):
        grows.run(max_duration_s=0.1)


@pytest.mark.parametrize(
    "layers",
    [
        "large = MatMul(x, up) \n y = Tanh(large)",
        "large = MatMul(x, up) \n more = Relu(large) \n y = MatMul(more, down)",
        "large = MatMul(x, up) \n y = MatMul(large, down)",
    ],
)
def test_the_keep_float_that_the_failure_prints_passes(grows, layers):
    text = f"g (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) {{ {layers} \n z = MatMul(x, one) }}"
    onnx_models.parsed(grows.model, text, up=EYE * 1000, down=EYE / 1000, one=EYE)
    grows.body = running(LARGE)
    with pytest.raises(EngineError, match="keep_float=") as failure:
        grows.run()
    grows.model = Model(grows.model, keep_float=json.loads(re.search(r"=(\[.*\])", str(failure.value))[1]))
    assert grows.run().passed


@pytest.mark.parametrize(("backend", "options"), [("cpu", {}), ("onnxruntime", {"provider": "cpu"})])
def test_a_variant_of_the_users_own_is_checked(grows, backend, options):
    half = onnx_models.parsed(grows.folder / "half.onnx", GROWS.format("float16"), up=np.float16(EYE * 1000))
    grows.model, grows.body = Model(grows.model, variants={"fp16": half}), running(LARGE)
    grows.backend, grows.options = backend, options
    with pytest.raises(
        EngineError, match=r'Keep \["MatMul_large", "Tanh_y"\] in fp32 in a file that you convert'
    ):
        grows.run()


def test_the_layers_after_a_runtimes_own_operator_are_checked(grows):
    text = GROWS.format("float16").replace(
        "large = MatMul(x", "a = com.microsoft.Gelu(x) \n large = MatMul(a"
    )
    onnx_models.parsed(grows.model, text, domains=', "com.microsoft" : 1', up=np.float16(EYE * 1000))
    grows.body = running(LARGE)
    with pytest.raises(EngineError, match="overflows at layer MatMul_large"):
        grows.run()


@pytest.mark.parametrize("fill", [-65504, -np.inf, -1e9])
@pytest.mark.parametrize(
    "layers",
    [
        "y = Softmax(masked)",
        "twice = Add(masked, mask) \n turned = Transpose(twice) \n y = Softmax<axis = 0>(turned)",
        "y = Exp(masked)",
    ],
)
def test_a_mask_is_no_overflow_and_hides_none(grows, fill, layers):
    text = f"g (float[N, 4] x) => (float[A, B] y) {{ a = MatMul(x, w) \n masked = Add(a, mask) \n {layers} }}"
    onnx_models.parsed(grows.model, text, w=EYE * 1000, mask=np.float32([0, 0, fill, fill]))
    grows.body = running(np.float32([[0, 0, -1, -1]]))
    assert grows.run().passed
    grows.body = running(np.float32([[-90, 0, 0, 0]]))
    with pytest.raises(EngineError, match="overflows at layer MatMul_a"):
        grows.run()


def test_litert_is_checked(grows):
    require_module("ai_edge_litert")
    from pytest_infer.tiny_models import to_litert

    text = "g (float[N, 4, 1, 1] x) => (float[N, 4, 1, 1] y) { large = Conv(x, up) \n y = Tanh(large) }"
    onnx_models.parsed(grows.model, text, up=EYE.reshape(4, 4, 1, 1) * 1000)
    grows.model, grows.backend = to_litert.convert(grows.model), "litert"
    grows.body = running(SMALL.reshape(1, 4, 1, 1))
    assert grows.run().passed
    grows.body = running(LARGE.reshape(1, 4, 1, 1))
    with pytest.raises(EngineError, match=r"overflows at layer \w+ \(CONV_2D\): it reaches 90000"):
        grows.run()


@pytest.mark.full_tier
def test_the_failure_names_the_sample_and_the_fp32_case_passes(suite):
    onnx_models.parsed(suite.path / "model.onnx", GROWS.format("float"), up=EYE * 1000)
    np.savez(suite.path / "val.npz", x=np.vstack([SMALL, SMALL, LARGE]), labels=[0, 0, 0])
    suite.test("""
        @pytest.mark.infer(model="model.onnx", dataset="val.npz", precisions=["fp32", "fp16"])
        def test_it(infer):
            infer.accuracy()
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=1)
    assert re.search(r"on sample \S*2: fp16 overflows", run.rows["test_it[cpu-fp16-b1]"]["message"])
