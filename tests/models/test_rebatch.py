"""A model with a fixed batch runs at others with the same answers, or the layer that prevents it is named."""

import numpy as np
import onnx
import pytest

from pytest_infer import InputError
from pytest_infer.models.derive import rebatch
from pytest_infer.models.onnx.stepping import run_model

GRAPHS = {
    "flattened": """(float[1,2,4] x) => (float[1,8] y) <int64[2] s = {1,-1}> { y = Reshape(x, s) }""",
    "time first": """(float[1,2,4] x) => (float[1,2,4] y)
        <int64[3] heads = {2,2,2}, int64[3] back = {2,1,4}> {
            t = Transpose<perm=[1,0,2]>(x)  h = Reshape(t, heads)  q = Transpose<perm=[1,0,2]>(h)
            k = Transpose<perm=[1,2,0]>(h)  a = MatMul(q, k)  p = Softmax(a)  v = MatMul(p, q)
            u = Transpose<perm=[1,0,2]>(v)  w = Reshape(u, back)  y = Transpose<perm=[1,0,2]>(w) }""",
    "class token": """(float[1,2,4] x) => (float[1,3,4] y) <float[1,1,4] c = {1,2,3,4}> {
        y = Concat<axis=1>(c, x) }""",
    "resized": """(float[1,1,2,4] x) => (float[1,1,4,8] y) <int64[4] s = {1,1,4,8}> {
        y = Resize(x, , , s) }""",
    "squeezed": """(float[1,8] x) => (float[8] y) { y = Squeeze(x) }""",
    "indexed": """(float[1,8] x) => (float[1,2] y) <int64[1,2,2] i = {0,5,0,1}> { y = GatherND(x, i) }""",
    "any length": """(float[1,n] x) => (float[1,m,2] y) <int64[3] s = {1,-1,2}> { y = Reshape(x, s) }""",
    "fixed at two": """(float[2,4] x) => (float[2,4] y) <int64[2] s = {4,2}, int64[2] b = {2,4}> {
        r = Reshape(x, s)  p = Softmax(r)  y = Reshape(p, b) }""",
}


def saved(folder, graph):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}'), folder / "m.onnx"
    )
    shape = [
        dim.dim_value or 6 for dim in onnx.load(folder / "m.onnx").graph.input[0].type.tensor_type.shape.dim
    ]
    return folder / "m.onnx", shape


@pytest.mark.parametrize("name", GRAPHS)
def test_a_batch_gives_what_its_samples_give_alone(tmp_path, name):
    source, shape = saved(tmp_path, GRAPHS[name])
    equal = [{"x": np.zeros(shape, np.float32)}]
    rebatch.free_batch(
        source, tmp_path / "f.onnx", {"x": 0}, shape[0], rebatch.different_calls(equal, {"x": 0}, 3)
    )
    calls = [{"x": each} for each in np.random.default_rng(1).random((5, *shape), np.float32)]
    rebatch.require_same_outputs(source, tmp_path / "f.onnx", {"x": 0}, calls, 5)
    (together,) = run_model(str(tmp_path / "f.onnx"), [{"x": np.concatenate([each["x"] for each in calls])}])
    alone = np.array([each["y"] for each in run_model(str(source), calls)])
    np.testing.assert_allclose(together["y"].reshape(alone.shape), alone, rtol=1e-5)


@pytest.mark.parametrize(
    "layer", ["ReduceMean(x)", "ReduceMax<axes=[0]>(x)", "Slice(x, zero, one, zero)", "Softmax<axis=0>(x)"]
)
def test_a_layer_that_mixes_samples_is_named(tmp_path, layer):
    constants = "<int64[1] zero = {0}, int64[1] one = {1}>"
    source, shape = saved(
        tmp_path, f"(float[1,8] x) => (float[1,8] y) {constants} {{ m = {layer}  y = Sub(x, m) }}"
    )
    calls = rebatch.different_calls([{"x": np.ones(shape, np.float32)}], {"x": 0}, 3)
    with pytest.raises(InputError, match=rf"\({layer[:5]}\w*\), which mixes"):
        rebatch.free_batch(source, tmp_path / "f.onnx", {"x": 0}, 1, calls)


def test_the_flag_is_named_and_then_works_on_the_dla(laptop):
    saved(laptop.path, GRAPHS["flattened"].replace("y = Reshape(x, s)", "r = Reshape(x, s)  y = Relu(r)"))
    laptop.test("""
        EYE = Dataset.from_arrays(np.eye(8, dtype="f").reshape(8, 2, 4), np.arange(8))

        @pytest.mark.infer(model="m.onnx", dataset=EYE)
        def test_it(infer):
            assert infer.accuracy().top1 == 1
    """)
    arguments = ["--infer-backend=cpu,dla", "--infer-batches=3", "--infer-missing=emulate"]
    arguments.append("--infer-option=dla:gpu_fallback=true")
    assert "give --infer-rebatch" in laptop.run(*arguments).text
    run = laptop.run(*arguments, "--infer-rebatch")
    run.assert_outcomes(passed=2)
    assert [row["rebatched_from"] for row in run.results] == [1, 1]


def test_mnist_keeps_its_published_score(suite, shared):
    suite.test(f"""
        import gzip
        from pathlib import Path

        def read(pattern, skipped):
            (file,) = Path("{shared}/data/mnist").glob(pattern)
            return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=skipped)

        DATA = Dataset.from_arrays(read("t10k-im*", 16).reshape(-1, 1, 28, 28) / 255, read("t10k-la*", 8))

        @pytest.mark.infer(model="{shared}/data/mnist/mnist-12.onnx", dataset=DATA, batches=[16])
        @pytest.mark.infer(rebatch=True)
        def test_it(infer):
            assert infer.accuracy().top1 == 0.989
    """)
    suite.run().assert_outcomes(passed=1)


def test_a_run_of_equal_ids_cannot_hide_a_layer_that_mixes_samples():
    given = [{"x": np.array([[each]])} for each in [7] * 20 + [8, 9]]
    assert [int(each["x"][0, 0]) for each in rebatch.different_calls(given, {"x": 0}, 3)] == [7, 8, 9]
    with pytest.raises(InputError, match="all equal"):
        rebatch.different_calls(given[:20], {"x": 0}, 3)
