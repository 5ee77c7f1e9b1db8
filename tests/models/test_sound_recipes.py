"""Deriving a precision does not itself ruin a model."""

import numpy as np
import onnx
import onnx_models
import pytest
from build_job import Job, case
from onnx import helper
from onnx_models import parsed

from pytest_infer.backends.onnxruntime.build import model_for
from pytest_infer.backends.onnxruntime.cpu import CpuBackend
from pytest_infer.errors import EngineError, InputError
from pytest_infer.models.derive.recipes import SYMMETRIC_INT8
from pytest_infer.models.onnx.outline import read_outline

BACKEND = CpuBackend()


def samples(*shape):
    return np.random.default_rng(1).standard_normal((16, *shape)).astype(np.float32)


@pytest.fixture
def derive(tmp_path, monkeypatch):
    """Gives the derived model's first output, the reference's, and the derived file."""
    monkeypatch.chdir(tmp_path)

    def run(path, x, precision="int8", keep_float=(), symmetric=False):
        job = Job(path.absolute(), tmp_path / "cache", x, precision=precision, keep_float=keep_float)
        built = model_for(job, int8=SYMMETRIC_INT8 if symmetric else None)
        onnx.checker.check_model(built)
        sides = (BACKEND.load(built, case(precision)), BACKEND.load(path, case()))
        return *(next(iter(engine.run({"x": x}).values())) for engine in sides), built

    return run


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("symmetric", [False, True])
def test_scores_beside_boxes_survive(derive, symmetric):
    ours, theirs, built = derive(onnx_models.detector("m.onnx"), samples(3, 16, 16), symmetric=symmetric)
    assert error(ours[:, 4:], theirs[:, 4:]) < 0.02
    assert read_outline(built).quantised_share("int8") == 1


@pytest.mark.parametrize("head", ["y = Conv(r, head)", "f = Flatten(r) y = Gemm<transB=1>(f, head)"])
def test_one_layer_that_gives_unlike_quantities_is_not_rounded(derive, head):
    weights = samples(8)[:4] * np.float32([[1000], [1000], [1], [1]])
    weights = weights[..., None, None] if "Conv" in head else weights
    shape = "N,4,1,1" if "Conv" in head else "N,4"
    text = f"g (float[N,3,4,4] x) => (float[{shape}] y) {{ c = Conv(x, w) r = Relu(c) {head} }}"
    ours, theirs, _ = derive(parsed("m.onnx", text, w=(8, 3, 4, 4), head=weights), samples(3, 4, 4))
    assert error(ours[:, 2:], theirs[:, 2:]) < 0.05


def test_a_layer_that_reads_a_join_of_unlike_quantities_stays_in_float(derive):
    text = """g (float[N,3,4,4] x) => (float[N,2,4,4] y) {
        a = Conv(x, large) b = Conv(x, small) j = Concat<axis=1>(a, b) r = Relu(j) y = Conv(r, w) }"""
    w = np.float32([[1e-3, 1e-3, 1, 1], [0, 0, 1, -1]])[..., None, None]
    small = samples(3, 1, 1)[:2]
    ours, theirs, _ = derive(parsed("m.onnx", text, large=small * -1000, small=small, w=w), samples(3, 4, 4))
    assert error(ours, theirs) < 0.05


@pytest.mark.parametrize("low", [-1e4, np.finfo("f").min, -np.inf])
@pytest.mark.parametrize(
    "masked",
    [
        "m = Add(c, mask) p = Softmax(m)",
        "b = Equal(mask, zero) m = Where(b, c, low) p = Softmax(m)",
        "m = Add(c, mask) p = Sigmoid(m)",
        "m = Add(c, mask) p = MaxPool<kernel_shape=[6]>(m)",
    ],
)
def test_a_mask_does_not_set_the_scale(derive, masked, low):
    text = f"g (float[N,4,6] x) => (float[N,2,?] y) {{ c = Conv(x, w) {masked} y = Conv(p, head) }}"
    constants = {"mask": np.float32([0, 0, 0, 0, low, low]), "low": np.float32(low), "zero": np.float32(0)}
    ours, theirs, _ = derive(parsed("m.onnx", text, w=(8, 4, 1), head=(2, 8, 1), **constants), samples(4, 6))
    assert error(ours, theirs) < 0.05


BRANCH = "() => (float[N,4] {0}) {{ {1} }}"
LAYERS = {
    "constant": "y = MatMul(x, w)",
    "transposed": "t = Transpose(v) y = MatMul(x, t)",
    "scaled": "i = Identity(w) t = Mul(i, i) y = Gemm(x, t)",
    "function": "y = local.Dense(x, v)",
    "branch": "y = If(yes) <then_branch = a {}, else_branch = b {}>".format(
        BRANCH.format("p", "t = Transpose(v) p = MatMul(x, t)"),
        BRANCH.format("q", "q = Gemm<transB=1>(x, v)"),
    ),
    "convolutions in a branch": "u = Unsqueeze(x, last) "
    "y = If(yes) <then_branch = a {}, else_branch = b {}>".format(
        *(BRANCH.format(name, f"c{name} = Conv(u, k) {name} = Flatten(c{name})") for name in "pq")
    ),
    "a branch after a convolution": "u = Unsqueeze(x, last) c = Conv(u, wide) f = Flatten(c) "
    "y = If(yes) <then_branch = a {}, else_branch = b {}>".format(
        *(BRANCH.format(name, f"{name} = MatMul(f, w)") for name in "pq")
    ),
}


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("kind", LAYERS)
def test_weights_are_found_wherever_they_are(derive, kind, precision):
    function = (
        '<domain: "local", opset_import: ["" : 17]> Dense (a, b) => (c) { t = Transpose(b) c = MatMul(a, t) }'
    )
    text = f"g (float[N,8] x) => (float[N,4] y) {{ {LAYERS[kind]} }}" + function * (kind == "function")
    weights = {"w": (8, 4), "v": (4, 8), "k": (4, 8, 1), "wide": (8, 8, 1), "yes": True, "last": [2]}
    path = parsed("m.onnx", text, domains=', "local" : 1', **weights)
    if kind == "constant":
        model = onnx.load(path)
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=model.graph.initializer[0]))
        del model.graph.initializer[:]
        onnx.save(model, path)
    ours, theirs, built = derive(path, samples(8), precision)
    assert 0 < error(ours, theirs) < 0.05
    assert read_outline(built).quantised_share(precision) in (None, 1)


@pytest.mark.parametrize(
    "layers",
    [
        "c = Conv(x, large) y = BatchNormalization(c, one, one, one, variance)",
        "c = Conv(x, large) s = Sqrt(variance) u = Reshape(s, channels) y = Div(c, u)",
        "c = Conv(x, w) m = Mul(c, million) y = Div(m, million)",
        "c = Conv(x, square) m = Mul(c, thousand) y = Conv(m, tiny)",
    ],
)
def test_weights_beyond_fp16_stay_in_fp32(derive, layers):
    w = samples(3, 1, 1)[:2]
    weights = {"w": w, "large": w * 2000, "tiny": w * 1e-8, "one": np.ones(2, "f"), "channels": [2, 1, 1]}
    weights["square"] = samples(3, 1, 1)[:3]
    weights |= {"variance": np.float32([2e7, 3e7]), "million": np.float32(1e6), "thousand": np.float32(1e3)}
    text = f"g (float[N,3,4,4] x) => (float[N,2,4,4] y) {{ {layers} }}"
    ours, theirs, built = derive(parsed("m.onnx", text, **weights), samples(3, 4, 4), "fp16")
    assert error(ours, theirs) < 0.002
    assert "fp16 cannot hold the weights of" in read_outline(built).metadata["pytest_infer.note"]


@pytest.mark.parametrize(
    ("model", "keep_float", "share"),
    [
        ("small_cnn", ["conv1"], 2 / 3),
        ("small_cnn", ["conv"], 1 / 3),
        ("small_cnn", ["gemm", "conv0"], 1 / 3),
        ("mlp", ["matmul1"], 1 / 2),
    ],
)
def test_keep_float_takes_names_and_types(derive, model, keep_float, share):
    path, x = getattr(onnx_models, model)("m.onnx"), samples(*((16,) if model == "mlp" else (3, 8, 8)))
    ours, theirs, built = derive(path, x, keep_float=keep_float)
    assert error(ours, theirs) < 0.05
    assert read_outline(built).quantised_share("int8") == pytest.approx(share)
    halved = onnx.load(derive(path, x, "fp16", keep_float)[2]).graph.initializer
    kinds = [each.data_type == onnx.TensorProto.FLOAT16 for each in halved if each.name.startswith("w")]
    assert np.mean(kinds) == pytest.approx(share)


def test_keep_float_with_a_wrong_name_or_with_every_layer(derive):
    path = onnx_models.mlp("m.onnx")
    with pytest.raises(InputError, match="Did you mean 'matmul1'"):
        derive(path, samples(16), keep_float=["matmul_1"])
    with pytest.raises(EngineError, match=r"converted nothing: .* keep_float"):
        derive(path, samples(16), keep_float=["MatMul"])
