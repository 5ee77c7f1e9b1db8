"""Backend litert on the real runtime. Only the library of an accelerator's delegate is a double."""

from pathlib import Path

import numpy as np
from command import refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from locations import DOUBLES
from prerequisites import require_module

from conftest import compile_library
from pytest_infer.backends.litert.engine import dequantised, quantised
from pytest_infer.backends.litert.model import LiteRtTensor

MODELS = """
import os
from pathlib import Path
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest_infer.backends.litert.build import packed
from pytest_infer.tiny_models import models, to_litert

def pytest_sessionstart():
    net = to_litert.convert(models.stack(Path("net.onnx"), width=int(os.environ.get("WIDTH", 8))))
    np.savez("data.npz", x=np.random.default_rng(0).random((8, *models.IMAGE), np.float32))
    Path("cut.tflite").write_bytes(net.read_bytes()[:900])

    # One RELU on uint8, with a batch of 1 and no signature.
    writer = to_litert._Writer()
    writer.add("RELU", writer.activation([4]))
    model = schema.ModelT.InitFromPackedBuf(writer.packed({"x": 0}, {"y": 1}), 0)
    model.signatureDefs = None
    for tensor, zero_point in zip(model.subgraphs[0].tensors, (100, 10)):
        tensor.type, tensor.shapeSignature = schema.TensorType.UINT8, None
        tensor.quantization = to_litert._table("QuantizationParameters", scale=[0.5], zeroPoint=[zero_point])
    Path("relu.tflite").write_bytes(packed(model))
"""


def test_the_real_runtime_passes_the_kit(suite):
    require_module("ai_edge_litert")
    run = suite.run_kit("--infer-backend=litert")
    run.assert_outcomes(passed=16, skipped=3)
    assert {row["source"] for row in run.results} == {"measured"}
    assert {row.get("computed_in") for row in run.results if row["precision"] == "fp16"} == {"fp32"}


def test_quantised_ports_and_mistakes(suite):
    require_module("ai_edge_litert")
    suite.write("conftest.py", MODELS)
    suite.test("""
        from pathlib import Path
        from pytest_infer.backends.litert import model as litert_model

        pytestmark = pytest.mark.infer(model="relu.tflite", backends=["litert"], precisions=["int8"])

        @pytest.mark.infer(batches=[1, 2])
        def test_real_numbers(infer):
            (values,) = infer.run(np.array([[-3, 1.4, 20, 500]])).values()
            assert values.dtype == np.float32
            assert values.tolist() == [[0, 1.5, 20, 77.5]]
            assert infer.benchmark().calls > 0

        @pytest.mark.infer(options={"raw_io": True})
        def test_raw(infer):
            (values,) = infer.run(np.array([[0, 100, 101, 255]], np.uint8)).values()
            assert values.dtype == np.uint8
            assert values.tolist() == [[10, 10, 11, 165]]

        def test_scaled_twice(infer):
            infer.run(np.array([[0, 0, 128, 255]], np.uint8))

        def test_no_reference(infer):
            infer.agreement()

        def test_nan(infer):
            infer.run(np.full((1, 4), np.nan))

        @pytest.mark.infer(models=["relu.tflite", "net.onnx", "cut.tflite"], precisions=["fp32"])
        def test_wrong(infer):
            infer.benchmark()

        @pytest.mark.infer(model="net.tflite", precisions=["int16"])
        def test_not_derived(infer):
            infer.benchmark()

        @pytest.mark.infer(model="net.tflite", options={"signature": "serving"})
        def test_signature(infer):
            infer.benchmark()

        @pytest.mark.infer(options={"delegat": "none"})
        def test_option(infer):
            infer.benchmark()

        def test_a_file_cut_anywhere_is_read_right_or_refused(tmp_path):
            content = Path("net.tflite").read_bytes()
            whole = litert_model.read(Path("net.tflite"), None)
            for size in np.random.default_rng(0).integers(len(content), size=100):
                (tmp_path / "cut").write_bytes(content[:size])
                try:
                    assert litert_model.read(tmp_path / "cut", None) == whole
                except InputError:
                    pass
    """)
    run = suite.run()
    run.assert_outcomes(passed=3, skipped=2, failed=8)
    for name, text in {
        "test_real_numbers[litert-int8-b2]": "batch size fixed at 1",
        "test_scaled_twice[litert-int8-b1]": "is uint8, but the model expects 't0': float32",
        "test_no_reference[litert-int8-b1]": "as its reference=",
        "test_nan[litert-int8-b1]": "which uint8 cannot hold",
        "test_wrong[relu-litert-fp32-b1]": 'Set precisions=["int8"]',
        "test_wrong[net-litert-fp32-b1]": "Run it on backend cpu",
        "test_wrong[cut-litert-fp32-b1]": "cut short or damaged",
        "test_not_derived[litert-int16-b1]": "int16 cannot be derived",
        "test_signature[litert-int8-b1]": "Did you mean 'serving_default'?",
        "test_option[litert-int8-b1]": "Did you mean 'delegate'?",
    }.items():
        assert text in run.rows[name]["message"]


def test_a_delegate(suite):
    require_module("ai_edge_litert")
    compile_library(suite.path / "libdouble.so", DOUBLES / "litert_delegate.c")
    suite.write("conftest.py", MODELS)
    suite.test("""
        pytestmark = pytest.mark.infer(model="net.tflite", dataset="data.npz", backends=["litert"])
        SMALL = {"delegate": "./libdouble.so", "delegate.max_batch": 2}

        @pytest.mark.infer(options=SMALL, batches=[2, 4], precisions=["fp32", "fp16"])
        def test_taken(infer):
            assert infer.agreement().sqnr_db > 45

        @pytest.mark.infer(options=SMALL)
        def test_dropped_later(infer):
            infer.run(np.zeros((3, 3, 16, 16)))

        @pytest.mark.infer(options={"delegate": "./libabsent.so"})
        def test_absent(infer):
            infer.benchmark()

        @pytest.mark.infer(options={"delegate": "./libdouble.so", "delegate.colour": "red"})
        def test_refused(infer):
            infer.benchmark()
    """)
    run = suite.run()
    run.assert_outcomes(passed=2, failed=5)
    for precision in ("fp32", "fp16"):
        row = run.rows[f"test_taken[litert-{precision}-b2]"]
        assert round(row["metrics"]["coverage"] * 9, 6) == 3
        assert {name.rpartition("_")[0] for name in row["fallbacks"]} == {"CONV_2D", "TRANSPOSE"}
        assert row["machine"]["device"] == "libdouble.so"
        assert "took no operator" in run.rows[f"test_taken[litert-{precision}-b4]"]["message"]
    assert "the delegate leaves RELU_2" in run.rows["test_dropped_later[litert-fp32-b1]"]["message"]
    assert "libabsent.so cannot be loaded" in run.rows["test_absent[litert-fp32-b1]"]["message"]
    assert "the double has no such option" in run.rows["test_refused[litert-fp32-b1]"]["message"]


def test_a_baselines_model_is_loaded_again(suite, monkeypatch):
    require_module("ai_edge_litert")
    suite.write("conftest.py", MODELS)
    suite.test("""
        @pytest.mark.infer(model="net.tflite", backends=["litert"], max_duration=0.5)
        def test_speed(infer):
            infer.benchmark()
    """)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    monkeypatch.setenv("WIDTH", "4")
    (row,) = suite.run("--infer-baseline=base").results
    assert any(check["kind"] == "paired" and check.get("pairs") for check in row["checks"])


def test_a_converters_int8_model_follows_its_float_one(suite, shared):
    require_module("ai_edge_litert")
    folder = shared / "data/tflite"
    suite.test(f"""
        pixels = np.random.default_rng(0).integers(256, size=(32, 4, 4, 3)).repeat(8, 1).repeat(8, 2)

        @pytest.mark.infer(
            model=Model(
                "{folder}/pretrainedResnet.tflite",
                variants={{"int8": "{folder}/pretrainedResnet_quant.tflite"}},
            ),
            dataset=Dataset.from_arrays(pixels.astype(np.float32)),
            backends=["litert"],
            precisions=["fp32", "fp16", "int8"],
            batches=[1, 4],
        )
        def test_it(infer, infer_precision):
            assert infer.agreement().cosine > (0.9 if infer_precision == "int8" else 0.999)
    """)
    suite.run().assert_outcomes(passed=6)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.sampled_from(["int8", "uint8", "int16"]),
    st.floats(1e-3, 10),
    st.integers(0, 127),
    st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=8),
)
def test_scaling_gives_the_nearest_value_in_range(dtype, scale, zero_point, values):
    port, limits = LiteRtTensor("x", 0, dtype, None, scale, zero_point), np.iinfo(dtype)
    nearest = np.clip(values, (limits.min - zero_point) * scale, (limits.max - zero_point) * scale)
    back = dequantised(quantised(np.array(values), port), port)
    np.testing.assert_allclose(back, nearest, rtol=1e-6, atol=scale / 2)


def test_a_stale_signature_runs_and_init_gives_the_true_reason(suite):
    require_module("ai_edge_litert")
    from ai_edge_litert import schema_py_generated as schema

    from pytest_infer.backends.litert.build import packed
    from pytest_infer.tiny_models import to_litert

    writer = to_litert._Writer()
    writer.add("RELU", writer.add("RELU", writer.activation([4])))
    model = schema.ModelT.InitFromPackedBuf(writer.packed({"x": 0}, {"y": 2}), 0)
    model.signatureDefs[0].inputs[0].tensorIndex = model.signatureDefs[0].outputs[0].tensorIndex = 1
    Path("stale.tflite").write_bytes(packed(model))
    for tensor in model.subgraphs[0].tensors:
        tensor.type = schema.TensorType.INT8
        tensor.quantization = to_litert._table("QuantizationParameters", scale=[0.5], zeroPoint=[0])
    for code in model.operatorCodes:
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode = b"some-npu"
    Path("npu.tflite").write_bytes(packed(model))
    suite.test("""
        @pytest.mark.infer(model="stale.tflite", backends=["litert"])
        def test_it(infer):
            assert infer.run({"x": np.float32([[1, -1, 2, -2]])})["y"].tolist() == [[1, 0, 2, 0]]
    """)
    suite.run().assert_outcomes(passed=1)
    assert "unresolved custom op: some-npu" in refusal("init", "npu.tflite")
