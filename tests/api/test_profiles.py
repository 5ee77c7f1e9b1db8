import numpy as np
import onnx_models
import pytest
from onnx.helper import make_node
from onnx_models import tensor
from prerequisites import require_module

from pytest_infer.api.returns import Profile
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import Layer

CNN_MACS = {"conv0": 2 * 8 * 8 * 8 * 27, "conv1": 2 * 8 * 8 * 8 * 72, "gemm": 2 * 8 * 10}


def deep(path, wide_layer=None, kernel=3):
    """30 convolutions. `wide_layer` gets a larger kernel."""
    rng, nodes, weights, source = np.random.default_rng(0), [], {}, "x"
    for index in range(30):
        size = kernel if index == wide_layer else 3
        weights[f"w{index}"] = (rng.standard_normal((16, 16, size, size)) / (3 * size)).astype(np.float32)
        nodes += [
            make_node("Conv", [source, f"w{index}"], [f"c{index}"], f"layer{index}", pads=[size // 2] * 4),
            make_node("Relu", [f"c{index}"], [source := f"r{index}"], f"relu{index}"),
        ]
    shape = ["N", 16, 16, 16]
    return onnx_models.save(path, nodes, [tensor("x", shape)], [tensor(source, shape)], weights)


@pytest.mark.parametrize(("backend", "min_passed"), [("cpu", 3), ("openvino", 2)])
def test_layers_have_the_models_own_names_and_arithmetic(suite, backend, min_passed):
    if backend == "openvino":
        require_module("openvino")
    onnx_models.small_cnn(suite.path / "cnn.onnx")
    suite.test("""
        data = Dataset.from_arrays(np.random.default_rng(0).random((8, 3, 8, 8), np.float32))

        @pytest.mark.infer(model="cnn.onnx", dataset=data, batches=[2])
        @pytest.mark.infer(precisions=["fp32", "fp16", "int8"])
        def test_profile(infer):
            profile = infer.profile()
            assert sum(layer.share for layer in profile) == pytest.approx(1)
            assert profile["conv1"].shapes == "2x8x8x8 -> 2x8x8x8"
            assert profile.by_type()["Conv"].macs == profile["conv0"].macs + profile["conv1"].macs
    """)
    run = suite.run(f"--infer-backend={backend}")
    passed = [row for row in run.results if row["outcome"] == "passed"]
    assert (run.ret, len(passed) >= min_passed) == (0, True)
    for row in passed:
        assert {layer["name"]: layer["macs"] for layer in row["layers"] if "macs" in layer} == CNN_MACS
        assert {layer["device"] for layer in row["layers"]} == {"cpu"}


def test_dynamic_quantisation_and_unnamed_layers(suite):
    onnx_models.mlp(suite.path / "mlp.onnx")
    product = [make_node("MatMul", ["x", "x"], ["y"])]
    onnx_models.save(suite.path / "bare.onnx", product, [tensor("x", [1, 6, 6])], [tensor("y", [1, 6, 6])])
    suite.write("plain.py", "load = lambda case: dict")
    suite.test("""
        @pytest.mark.infer(model="mlp.onnx", precisions=["fp32", "int8"])
        def test_mlp(infer):
            profile = infer.profile()
            assert (profile["matmul0"].macs, profile["matmul1"].macs) == (16 * 32, 32 * 10)

        @pytest.mark.infer(model="bare.onnx")
        def test_unnamed(infer):
            assert infer.profile()["MatMul_y"].macs == 6**3

        @pytest.mark.infer(model="plain.py")
        def test_code(infer):
            infer.profile()
    """)
    run = suite.run()
    run.assert_outcomes(passed=3, skipped=1)
    assert "gives no profile" in run.text


@pytest.mark.full_tier
def test_a_regression_and_a_comparison_name_the_slower_layer(suite):
    suite.test("""
        pytestmark = pytest.mark.infer(model="deep.onnx")

        def test_speed(infer):
            infer.benchmark()

        def test_compare(infer):
            first = infer.compare("old.onnx", layers=True).layers[0]
            assert (first.name, first.kind) == ("layer17", "slower")
    """)
    deep(suite.path / "deep.onnx")
    deep(suite.path / "old.onnx")
    suite.run("--infer-save-baseline=base", "-k", "speed")
    deep(suite.path / "deep.onnx", wide_layer=17, kernel=21)
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(passed=1, failed=1)
    assert "The layers behind it, largest first: layer17 (Conv) slower" in run.text


def test_failed_agreement_names_the_layer_with_the_spoilt_scale(suite):
    deep(suite.path / "deep.onnx")
    suite.test("""
        import onnx, onnxruntime.quantization as tools

        samples = np.random.default_rng(0).random((4, 16, 16, 16), np.float32)

        @pytest.fixture(params=[3, 17])
        def infer_model(request):
            class Samples:
                get_next = iter([{"x": samples}, None]).__next__

            tools.quantize_static(
                "deep.onnx", "q.onnx", Samples(), activation_type=tools.QuantType.QUInt8, reduce_range=True
            )
            model = onnx.load("q.onnx")
            (scale,) = [each for each in model.graph.initializer if each.name == f"r{request.param}_scale"]
            scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * 100, scale.name))
            onnx.save(model, f"q{request.param}.onnx")
            return Model("deep.onnx", variants={"int8": f"q{request.param}.onnx"})

        @pytest.mark.infer(dataset=Dataset.from_arrays(samples), precisions=["int8"], batches=[2])
        @pytest.mark.infer_limits(min_cosine=0.9999)
        def test_agrees(infer):
            infer.agreement()
    """)
    for row, layer in zip(suite.run().results, ["layer3", "layer17"], strict=True):
        assert f"the first layer to diverge from the reference is {layer} (Conv)" in row["message"]
        assert f"those that lose most are {layer} (" in row["message"]


def test_a_non_finite_output_names_the_layer_where_it_starts(suite):
    nodes = [
        make_node("Neg", ["x"], ["a"], "negate"),
        make_node("Sqrt", ["a"], ["b"], "root"),
        make_node("Tanh", ["b"], ["y"], "squash"),
    ]
    onnx_models.save(suite.path / "nan.onnx", nodes, [tensor("x", ["N", 2])], [tensor("y", ["N", 2])])
    suite.test("""
        @pytest.mark.infer(model="nan.onnx", batches=[3])
        def test_nan(infer):
            infer.run(np.float32([[-1, -1], [-1, -1], [-1, 1]]))
    """)
    message = suite.run().results[0]["message"]
    assert "The first layer that is not finite is root (Sqrt). It spreads to 1 more" in message


@pytest.mark.parametrize("backend", ["tensorrt", "dla", "trtexec"])
def test_tensorrt_profiles(doubles, backend):
    onnx_models.small_cnn(doubles.path / "cnn.onnx")
    doubles.test(f"""
        @pytest.mark.infer(model="cnn.onnx", batches=[2], options={{"dla:gpu_fallback": True}})
        def test_profile(infer):
            assert infer.profile().macs == {sum(CNN_MACS.values())}
    """)
    run = doubles.run(f"--infer-backend={backend}")
    run.assert_outcomes(passed=1)
    assert ("dla" in {layer["device"] for layer in run.results[0]["layers"]}) == (backend == "dla")


def test_the_mace_log_shows_eltwise_as_the_type_that_int8_made_slower(suite, shared):
    suite.test(f"""
        def test_phones(infer):
            log = {str(shared / "logs/mace-benchmark-two-phones.log")!r}
            old, new = (infer.profile(log, select=run) for run in (3, 4))
            worst = new.changes(old, by="type")[0]
            assert (worst.name, round(worst.old_ms, 1), round(worst.ms, 1)) == ("Eltwise", 1.5, 14.0)
    """)
    suite.run().assert_outcomes(passed=1)


def layer(name, ms, device="dla"):
    return Layer(name=name, type="Conv", ms=ms, device=device, macs=10**6)


def test_changes_are_slower_added_or_moved_and_noise_is_left_out():
    old = [layer("a", 1), layer("b", 1), layer("c", 50), layer("d", 1), layer("gone", 1), layer("e", 1)]
    new = [
        layer("a", 9),
        layer("b", 2, "gpu"),
        layer("c", 52),
        layer("d", 1.2),
        layer("f", 3),
        layer("e", 0.5),
    ]
    assert layer_changes.describe(layer_changes.changes(new, old)) == [
        "a (Conv) slower: 1 to 9 ms",
        "f (Conv) added: 3 ms",
        "b (Conv) moved from dla to gpu: 1 to 2 ms",
    ]
    assert layer_changes.describe(layer_changes.changes(old, old)) == []


def test_a_profile_is_indexed_by_rank_or_name():
    profile = Profile([layer("a", 1), layer("b", 3, "gpu")])
    assert (profile[0].name, profile[0].share, profile["a"].gmac_per_s) == ("b", 0.75, 1)
    assert (profile.by_type()["Conv"].device, profile.macs) == ("dla+gpu", 2 * 10**6)
    with pytest.raises(KeyError, match="Did you mean 'Conv'"):
        profile.by_type()["conv"]
