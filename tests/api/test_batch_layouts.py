"""Whole runs on models whose batch is not simply first."""

import numpy as np
import pytest
from onnx_models import parsed

TIME_MAJOR = """g (float[{0},{1},3] x) => (float[{1},3] y, float[{0},{1},3] all) {{
    y = ReduceSum<keepdims=0>(x, zero) all = Identity(x) }}"""
DATA = """
X = np.random.default_rng(0).random((10, 4, 3), np.float32)
DATA = Dataset.from_arrays(X, X.sum(1).argmax(1))
def counts_samples(infer, batch, inputs=None):
    timed = infer.benchmark(inputs)
    assert timed.qps == pytest.approx(1000 * batch / timed.mean_ms)
"""


def failures(run):
    return {name: row["message"] for name, row in run.rows.items() if row["outcome"] != "passed"}


@pytest.mark.parametrize(("names", "stated"), [(("time", "batch"), "auto"), (("?", "?"), {"x": 1, "all": 1})])
def test_time_major_where_the_batch_is_as_long_as_the_sequence(suite, names, stated):
    parsed("m.onnx", TIME_MAJOR.format(*names), zero=[0])
    suite.test(f"""{DATA}
pytestmark = pytest.mark.infer(model=Model("m.onnx", batch_axis={stated!r}), dataset=DATA, batches=[1, 4])

def test_it(infer, infer_batch):
    assert infer.accuracy(output="y").top1 == 1
    assert infer.accuracy(postprocess=lambda outputs, meta: outputs["all"].sum(0), label="all").top1 == 1
    assert infer.agreement().worst_sample_cosine == 1
    counts_samples(infer, infer_batch)

def test_given(infer, infer_batch):
    counts_samples(infer, infer_batch, np.ones((7, infer_batch, 3), "f"))
    with pytest.raises(InputError, match="holds 7 samples"):
        infer.benchmark(np.ones((infer_batch, 7, 3), "f"), label="swapped")
""")
    suite.run().assert_outcomes(passed=4)
    suite.run("--infer-save-baseline=base", "-k", "test_it")
    parsed("m.onnx", TIME_MAJOR.format(*names), zero=[0], unused=[1])
    run = suite.run("--infer-baseline=base", "-k", "test_it", "--infer-tolerance=300%")
    assert all(
        any(check["kind"] == "paired" and check["verdict"] == "ok" for check in row["checks"])
        for row in run.results
    )


def test_a_doubt_fails_with_the_question(suite):
    parsed("m.onnx", TIME_MAJOR.format("time", "?"), zero=[0])
    suite.test(f"""{DATA}
pytestmark = pytest.mark.infer(model="m.onnx", batches=[4])
def test_given(infer):
    infer.benchmark(np.ones((4, 4, 3), "f"))
@pytest.mark.infer(dataset=DATA)
def test_data(infer):
    infer.accuracy(output="y")
@pytest.mark.infer(model=Model("m.onnx", batch_axis={{"xx": 1}}))
def test_misspelt(infer):
    infer.benchmark()
""")
    given, data, misspelt = failures(suite.run()).values()
    assert "Model(batch_axis=)" in given
    assert "Model(batch_axis=)" in data
    assert "Did you mean 'x'?" in misspelt


def test_state_scalars_and_an_empty_cache_from_a_dataset(suite):
    text = """g (float[?,4] x, float[2,?,4] state, float gain, float[?,2,past,4] cache) => (float[?,4] y) {
        second = Gather(state, one) total = Add(x, second) y = Mul(total, gain) }"""
    parsed("m.onnx", text, one=np.int64(1))
    rng = np.random.default_rng(0)
    x, state = rng.random((6, 4), np.float32), rng.random((6, 2, 4), np.float32)
    arrays = {"x": x, "state": state, "cache": np.ones((6, 2, 0, 4), "f"), "labels": 2 * (x + state[:, 1])}
    np.savez("same.npz", gain=np.full(6, 2, "f"), **arrays)
    np.savez("varied.npz", gain=np.arange(6, dtype="f"), **arrays)
    suite.test("""
        @pytest.mark.infer(model="m.onnx", dataset="same.npz", batches=[1, 2, 4])
        def test_same(infer):
            assert infer.accuracy("mae").mae < 1e-6
            infer.benchmark()

        @pytest.mark.infer(model="m.onnx", dataset="varied.npz", batches=[2])
        def test_varied(infer):
            infer.accuracy("mae")
    """)
    (message,) = failures(suite.run()).values()
    assert "'gain' has no batch axis, so the samples of a batch must share its value" in message


def test_a_model_with_no_batch_axis_is_one_sample_a_call(suite):
    text = """g (float[3,16,16] x) => (float[4] y) {
        one = Unsqueeze(x, zero) c = Conv(one, w) p = GlobalAveragePool(c) y = Reshape(p, flat) }"""
    parsed("m.onnx", text, zero=[0], flat=[-1], w=np.eye(4, 3, dtype="f")[..., None, None])
    suite.write("m.py", "load = lambda case: lambda inputs: {'y': inputs['input'].mean((1, 2))}")
    suite.test(f"""{DATA}
PICTURES = Dataset.from_arrays(np.eye(3, dtype="f")[..., None, None] * np.ones((16, 16), "f"), range(3))

@pytest.mark.infer(model="m.onnx", dataset=PICTURES, batches=[1, 3], precisions=["fp32", "int8"])
def test_file(infer):
    assert infer.accuracy().top1 == infer.agreement().top1_agreement == 1
    counts_samples(infer, 1)

@pytest.mark.infer(model=Model("m.py", batch_axis=None), dataset=PICTURES, batches=[1, 3])
def test_code(infer):
    assert infer.accuracy().top1 == 1
""")
    run = suite.run()
    run.assert_outcomes(passed=3, skipped=3)
    assert all("has no batch axis" in message and "-b3" in name for name, message in failures(run).items())


@pytest.mark.parametrize("name", ["hits", "?", "N"])
def test_rows_of_detections_are_never_dealt_out_to_the_samples(suite, name):
    parsed("m.onnx", f"g (float[N,3] x) => (int64[{name},2] y) {{ at = NonZero(x) y = Transpose(at) }}")
    suite.test("""
        X = np.float32([[1, 0, 1], [0, 0, 0], [0, 0, 0], [0, 1, 1]])

        @pytest.mark.infer(model="m.onnx", dataset=Dataset.from_arrays(X, X.sum(1)), batches=[1, 2])
        def test_it(infer):
            assert infer.accuracy("mae", postprocess=lambda outputs, _: outputs["y"].size / 2).mae == 0
    """)
    assert ["cannot be split by sample" in message for message in failures(suite.run()).values()] == [True]


def test_postprocess_gets_a_time_major_output_without_its_batch_axis(suite):
    parsed("m.onnx", "g (float[batch,4,3] x) => (float[4,batch,3] y) { y = Transpose<perm=[1,0,2]>(x) }")
    suite.test(f"""{DATA}
@pytest.mark.infer(model="m.onnx", dataset=DATA)
def test_alone(infer):
    assert infer.accuracy(postprocess=lambda outputs, _: outputs["y"].T.sum(1)).top1 == 1

@pytest.mark.infer(model="m.onnx", dataset=DATA, batches=[1, 4])
def test_swept(infer):
    assert infer.accuracy(postprocess=lambda outputs, _: outputs["y"].T.sum(1)).top1 == 1
""")
    suite.run().assert_outcomes(passed=3)


def test_the_shape_of_a_sample_leaves_out_the_batch_axis_and_no_other(suite):
    parsed("m.onnx", "g (float[2,batch,width] x) => (float[2,batch,width] y) { y = Relu(x) }")
    suite.test("""
        @pytest.mark.infer(model=Model("m.onnx", shapes={"x": (2, 5)}))
        def test_right(infer):
            infer.benchmark()

        @pytest.mark.infer(model=Model("m.onnx", shapes={"x": (1, 5)}))
        def test_wrong(infer):
            infer.benchmark()
    """)
    ((name, message),) = failures(suite.run()).items()
    assert "test_wrong" in name
    assert "is not that of one sample, without the batch axis" in message


def test_a_compiler_gets_the_batch_on_the_right_axis(laptop):
    parsed("m.onnx", "g (float[time,batch,3,3] x) => (float[time,batch,3,3] y) { y = Relu(x) }")
    laptop.test(f"""{DATA}
@pytest.mark.infer(model=Model("m.onnx", shapes={{"x": (4, 3, 3)}}), batches=[2], backends=["dla"])
def test_it(infer):
    assert infer.agreement().cosine > 0.999
""")
    laptop.run("--infer-missing=emulate").assert_outcomes(passed=1)
