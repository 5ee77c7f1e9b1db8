"""Limits relative to fp32, and the keep_float that a breach suggests."""

import re

import numpy as np
import onnx_models
import pytest


def spoilt(path, kind, layers=10, bad=(3, 7), width=12):
    """A chain that keeps each sample's largest value in place. A `bad` layer reads one huge extra channel."""
    lines, weights, last = [], {}, "x"
    for at in range(layers):
        weight, bias = np.eye(width + 1, dtype="f"), np.zeros(width + 1, "f")
        weight[-1, -1], bias[-1] = 0, 3000 * (at + 1 in bad)
        weights |= {f"w{at}": weight[..., None] if kind == "Conv" else weight, f"b{at}": bias}
        lines += [f"[layer{at}] c{at} = {kind}({last}, w{at}, b{at}) {(last := f'r{at}')} = Relu(c{at})"]
    shape = f"N,{width + 1}" + ",1" * (kind == "Conv")
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ {' '.join(lines)} y = Identity({last}) }}"
    onnx_models.parsed(path, text, **weights)
    rng = np.random.default_rng(0)
    labels = rng.integers(1, width, 40)
    x = np.eye(width + 1, dtype="f")[labels] + rng.random((40, width + 1), "f") / 2
    x[:, -1] = 0
    np.savez("data.npz", x=x[..., None] if kind == "Conv" else x, labels=labels)


@pytest.mark.parametrize(
    ("kind", "limit", "call"),
    [("Conv", "max_top1_drop=0.01", "accuracy"), ("Gemm", "min_cosine=0.99", "agreement")],
)
def test_the_suggested_keep_float_passes(suite, kind, limit, call):
    spoilt("m.onnx", kind)

    def run(line="", *arguments):
        suite.test(f"""
            @pytest.mark.infer(model=Model("m.onnx", {line}), dataset="data.npz", precisions=["fp32", "int8"])
            @pytest.mark.infer_limits({limit})
            def test_it(infer):
                infer.{call}()
        """)
        return suite.run(*arguments)

    failed = run()
    failed.assert_outcomes(passed=1, failed=1)
    message = failed.rows["test_it[cpu-int8-b1]"]["message"]
    assert re.search(r"the time of a call changes by [-+]\d+%", message)
    line = re.search(r"keep_float=\[.*?]", message)[0]
    assert sorted(re.findall(r"layer\d", line)) == ["layer3", "layer7"]
    run(line).assert_outcomes(passed=2)
    assert "raise --infer-max-duration" in run("", "--infer-max-duration=0.01").text


@pytest.mark.usefixtures("workers_in_full_tier")
def test_a_drop_of_any_score_in_its_own_direction(suite, workers):
    suite.write(
        "m.py",
        """
        def load(case):
            def run(inputs):
                y = inputs["input"].copy()
                if case.precision == "int8" and y[0, 0]:
                    y = y[:, ::-1]
                return {"y": y}
            return run
        """,
    )
    suite.test("""
        LABELS = [0] + [1] * 99
        DATA = Dataset.from_arrays(np.eye(2, dtype="f")[LABELS], LABELS)
        pytestmark = pytest.mark.infer(model="m.py", precisions=["fp32", "int8"], dataset=DATA)

        def wrong(predictions, labels):
            return sum(np.not_equal(predictions, labels))

        @pytest.mark.infer_limits(max_top1_drop=0.01, max_own_wrong_drop=1, max_own_f1_drop=0.01)
        def test_within(infer):
            infer.accuracy()
            infer.accuracy("f1", wrong, better="lower", label="own")

        @pytest.mark.infer_limits(max_top1_drop=0.005)
        def test_beyond(infer):
            infer.accuracy()

        @pytest.mark.infer_limits(max_top1_drop=2)
        def test_recorded(infer):
            infer.accuracy()
            infer.record("top1_drop", 1.5)

        @pytest.mark.infer_limits(max_top1_drop=1)
        def test_in_points(infer):
            infer.accuracy()

        @pytest.mark.infer_limits(max_top1_drop=0.01)
        def test_unscored(infer):
            infer.agreement()
    """)
    rows = {name.replace("[python-", " ")[:-4]: row for name, row in suite.run(workers).rows.items()}
    passed = {name for name, row in rows.items() if row["outcome"] == "passed"}
    assert passed == {
        "test_beyond fp32",
        *(f"test_{n} {p}" for n in ("within", "recorded") for p in ("fp32", "int8")),
    }
    metrics = rows["test_within int8"]["metrics"]
    assert (metrics["top1_drop"], metrics["own_wrong_drop"]) == (0.01, 1)
    assert "top1 is 0.9900, and that of the reference" in rows["test_beyond int8"]["message"]
    assert "One point is 0.01" in rows["test_in_points int8"]["message"]
    assert "Call infer.accuracy()" in rows["test_unscored int8"]["message"]


def test_a_backend_that_cannot_honour_keep_float_says_so(laptop):
    onnx_models.small_cnn("m.onnx")
    laptop.test("""
        MODEL = Model("m.onnx", keep_float=["conv0"])

        @pytest.mark.infer(model=MODEL, backends=["tensorrt"], precisions=["fp16"])
        def test_it(infer):
            infer.agreement()
    """)
    assert "keep_float has no effect" in laptop.run("--infer-missing=emulate").text
