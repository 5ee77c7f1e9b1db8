import onnx
import pytest
from onnx import parser

from pytest_infer.models.onnx.outline import NOTE_KEY, read_outline

CONSTANTS = "float[2,2] w = {1,0,0,1}, int8[2,2] q = {1,0,0,1}, float s = {0.1}, int8 z = {0}"
INPUT = "xq = QuantizeLinear(x, s, z) a = DequantizeLinear(xq, s, z)"
STORED = "d = DequantizeLinear(q, s, z)"
BRANCH = "g () => (float[1,2] o) {{ o = MatMul(a, {}) }}"


def write(path, body, metadata=None):
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "own": 1]>
        net (float[N,2] x) => (float[N,2] y) <{CONSTANTS}> {{ {INPUT} {body} }}
        <domain: "own", opset_import: ["": 17]> dense (i, k) => (o) {{ o = MatMul(i, k) }}""")
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("body", "share", "precision"),
    [
        ("y = MatMul(a, w)", 0, "fp32"),
        ("y = Relu(a)", None, "int8"),
        ("y = MatMul(a, a)", None, "int8"),
        (f"{STORED} y = Gemm(a, d)", 1, "int8"),
        (f"{STORED} t = Transpose(d) b = MatMul(a, t) y = MatMul(b, w)", 0.5, "int8"),
        ("p = QuantizeLinear(w, s, z) d = DequantizeLinear(p, s, z) y = Conv(a, d)", 1, "int8"),
        ("c = Cast<to=1>(q) d = Mul(c, s) y = MatMul(a, d)", 1, "int8"),
        ("y = MatMulInteger(xq, q)", 1, "int8"),
        ("y = QLinearConv(xq, s, z, q, s, z, s, z)", 1, "int8"),
        ("c = Constant<value = float[1,1] {1}>() y = LSTM(a, c, c)", 0, "fp32"),
        ("y = Gather(q, x)", 1, "int8"),
        ("y = Gather(w, x)", 0, "fp32"),
        ("e = Gather(w, x) y = MatMulInteger(xq, q)", 1, "int8"),
        (
            f"{STORED} y = If<then_branch={BRANCH.format('d')}, else_branch={BRANCH.format('w')}>(x)",
            0.5,
            "int8",
        ),
        (f"{STORED} b = own.dense(a, d) y = own.dense(b, w)", 0.5, "int8"),
    ],
)
def test_the_share_counts_layers_whose_weights_are_quantised(tmp_path, body, share, precision):
    outline = read_outline(write(tmp_path / "m.onnx", body))
    assert (outline.quantised_share("int8"), outline.precisions) == (share, [precision])
    assert outline.quantised_share("fp32") is None


def test_a_derived_model_stays_int8_whatever_its_share(tmp_path):
    outline = read_outline(write(tmp_path / "m.onnx", "y = MatMul(a, w)", {NOTE_KEY: "derived"}))
    assert (outline.quantised_share("int8"), outline.precisions) == (0, ["int8"])


def test_float_layers_fail_as_int8_and_a_share_is_reported(suite):
    write(suite.path / "float.onnx", "y = MatMul(a, w)")
    write(suite.path / "half.onnx", f"{STORED} b = MatMul(a, d) y = MatMul(b, w)")
    suite.test("""
        @pytest.mark.infer(model="float.onnx", precisions=["fp32", "int8"])
        def test_float(infer): infer.benchmark()

        @pytest.mark.infer(model="half.onnx", precisions=["int8"])
        @pytest.mark.infer_limits(model="half.onnx", min_quantised_share=0.9)
        def test_half(infer): infer.benchmark()
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, failed=2)
    assert "float.onnx is not an int8 model" in run.rows["test_float[cpu-int8-b1]"]["message"]
    half = run.rows["test_half[cpu-int8-b1]"]
    assert "quantised_share is 0.5" in half["message"]
    assert "50% of the weighted layers are quantised; the others are float" in half["notes"]
