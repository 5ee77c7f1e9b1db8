import onnx_models
import pytest
from prerequisites import import_required

openvino = import_required("openvino")

HAS_BF16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def test_it_passes_the_conformance_kit(suite):
    run = suite.run_kit("--infer-backend=openvino")
    assert run.ret == 0
    passed = {row["precision"] for row in run.results if row["outcome"] == "passed"}
    assert passed >= {"fp32", "int8"} | ({"bf16"} if HAS_BF16 else set())


def test_report_17_fp32_is_never_computed_in_less(suite):
    onnx_models.small_cnn(suite.path / "cnn.onnx", channels=32)
    onnx_models.mlp(suite.path / "mlp.onnx")
    suite.test("""
        import onnxruntime.quantization as tools
        pytestmark = pytest.mark.infer(model="cnn.onnx", backends=["openvino"])

        @pytest.mark.infer_limits(min_sqnr_db=90)
        def test_default(infer):
            infer.agreement()

        @pytest.mark.infer(options={"inference_precision_hint": "bf16"})
        def test_overridden(infer):
            assert infer.agreement().sqnr_db > 90

        @pytest.mark.infer(options={"NUM_STREAM": 2})
        def test_mistyped(infer):
            infer.benchmark()

        class TestQuantisedFileAsFloat:
            @pytest.fixture
            def infer_model(self):
                class Samples:
                    get_next = iter([{"x": np.ones((1, 3, 8, 8), np.float32)}, None]).__next__

                tools.quantize_static("cnn.onnx", "q.onnx", Samples(), activation_type=tools.QuantType.QUInt8)
                return "q.onnx"

            def test_it(self, infer):
                infer.benchmark()
    """)
    rows = {name.partition("[")[0]: row for name, row in suite.run().rows.items()}
    assert rows["test_default"]["outcome"] == "passed"
    # A CPU with no way to compute in bf16 ignores the hint.
    if HAS_BF16 or rows["test_overridden"]["outcome"] != "passed":
        assert "asked for precision fp32 and got bf16" in rows["test_overridden"]["message"]
    assert "Did you mean 'NUM_STREAMS'?" in rows["test_mistyped"]["message"]
    assert (
        "stored in int8, so it cannot be measured as fp32"
        in rows["TestQuantisedFileAsFloat::test_it"]["message"]
    )


@pytest.mark.parametrize("suffix", [".xml", ".onnx"])
def test_a_baseline_keeps_the_model_and_pairs_with_it(suite, suffix):
    def export(seed):
        path = onnx_models.small_cnn(suite.path / "cnn.onnx", seed=seed)
        openvino.save_model(openvino.Core().read_model(path), suite.path / "cnn.xml", False)

    suite.test(f"""
        @pytest.mark.infer(model="cnn{suffix}", backends=["openvino"], max_duration=2)
        @pytest.mark.infer(tolerance="900%", tail_tolerance="9000%", stored_tolerance="9000%")
        def test_cnn(infer):
            assert infer.agreement().sqnr_db > 90
            infer.benchmark()
    """)
    export(0)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    export(1)
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(passed=1)
    assert any(check.get("pairs") for check in run.results[0]["checks"])


def test_an_ir_file_with_compressed_weights_is_fp32(suite):
    onnx_models.mlp(suite.path / "mlp.onnx")
    openvino.save_model(openvino.Core().read_model(suite.path / "mlp.onnx"), suite.path / "mlp.xml")
    suite.test("""
        @pytest.mark.infer(model="mlp.xml", backends=["openvino"])
        def test_it(infer):
            infer.benchmark()
    """)
    suite.run().assert_outcomes(passed=1)
