"""The batch axis is found from a model's declarations, and asked for where they leave a doubt."""

import numpy as np
import onnx_models
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_infer import InputError, Model
from pytest_infer.backends.protocol import Tensor
from pytest_infer.datasets.samples import Batch
from pytest_infer.engine.binding import bind_samples
from pytest_infer.measure.dataset_pass import by_sample
from pytest_infer.models.batch_axes import Signature, find
from pytest_infer.models.onnx.signature import read_signature


def axes_of(inputs, outputs=(), stated="auto", batch=1, selects=False):
    named = [
        {f"{role}{at}": shape for at, shape in enumerate(side)}
        for role, side in (("x", inputs), ("y", outputs))
    ]
    return find(Signature(*named, selects), stated, batch)


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ([("N", 3, 8, 8)], [("N", 4)], [0]),
        ([(None, None, 8)], [(None, 4)], [0]),
        ([("unk__3", "unk__4")], [("unk__9", 4)], [0]),
        ([(1, "N", 3)], [(1, 4)], [0]),
        ([("B", "N", 3)], [("B", 4)], [0]),
        ([(3, 16)], [(3, 4)], [0]),
        ([(4, 3, 32, 32)], [("hits", 6)], [0]),
        ([("time", "batch", 8)], [("batch", 4)], [1]),
        ([("T", "N", 8)], [("N", 4)], [1]),
        ([(20, "Batch Size", 8)], [], [1]),
        ([("batch", 16), (2, "batch", 8), ()], [], [0, 1, None]),
        ([("n", 16), (2, "n", 8)], [], [0, 1]),
        ([("batch", "phonemes"), ("batch",), (3,)], [], [0, 0, None]),
        ([("batch", "seq"), ("seq", 64)], [], [0, None]),
        ([("batch", "seq"), ("n", "seq")], [], [0, 0]),
        ([(3, 32, 32)], [(4,)], [None]),
        ([(3, 32, 32)], [(3,)], [None]),
        ([(3, "h", "w")], [("boxes", 4)], [None]),
        ([(480, 640, 3)], [(1000,)], [None]),
        ([("height", "width", 3)], [(10,)], [None]),
        ([(16000,)], [(1, 521)], [None]),
        ([(40,)], [(3,)], [None]),
    ],
)
def test_the_axis_of_each_input(inputs, outputs, expected):
    axes = axes_of(inputs, outputs)
    assert (list(axes.likeliest.values()), axes.question) == (expected, None)
    assert bool(axes.note) == axes.is_unbatched


@pytest.mark.parametrize(
    ("shape", "output"),
    [
        (("time", None, 8), (None, 4)),
        (("seq_len", 1, 8), ("seq_len", 1, 4)),
        (("frames", 80), (10,)),
        (("a", "items", 8), ("items", 4)),
        ((20, 4, 8), (4, 10)),
    ],
)
def test_a_doubt_is_a_question_until_it_is_answered(shape, output):
    with pytest.raises(InputError, match=r"Input 'x0' is .* Model\(batch_axis=\)"):
        axes_of([shape], [output]).require_answer()
    assert axes_of([shape], [output], stated=1).question is None


def test_a_picture_that_stays_a_picture_follows_the_case_and_says_so():
    one, three = (axes_of([(3, 32, 32)], [(3, 64, 64)], batch=batch) for batch in (1, 3))
    assert (one.likeliest, three.likeliest) == ({"x0": None}, {"x0": 0})
    assert "no batch axis" in one.note
    assert "is taken for the batch" in three.note


@pytest.mark.parametrize(
    ("declared", "shape", "selects", "expected"),
    [
        (("time", "batch", 4), (2, 2, 4), False, [1]),
        ((2, None, 4), (2, 2, 4), False, [1]),
        ((1, 10), (2, 10), False, [0]),
        (("Gemm_dim_0", 10), (2, 10), False, [0]),
        (("output_size", 10), (2, 10), False, [0]),
        (("hits", 6), (2, 6), True, []),
        (("batch", 100, 6), (2, 100, 6), True, [0]),
        ((), (), False, []),
    ],
)
def test_the_axis_of_an_output(declared, shape, selects, expected):
    assert axes_of([("batch", 8)], [declared], selects=selects).of_output("y0", shape, 2) == expected


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3), st.data())
def test_each_sample_comes_back_as_it_went_in_whatever_sizes_coincide(sample, size, data):
    axis = data.draw(st.integers(0, len(sample)))
    declared = (*sample[:axis], "batch", *sample[axis:])
    axes = axes_of([declared], [declared], batch=size)
    stacked = np.arange(size * np.prod(sample), dtype=np.float32).reshape(size, *sample)
    batch = Batch(stacked, size, [None] * size, [{}] * size)
    inputs = bind_samples(batch, [Tensor("x0", "float32", declared)], axes)
    assert np.array_equal(by_sample({"y0": inputs["x0"]}, batch, size, axes)["y0"], stacked)


def test_the_signature_of_a_file(tmp_path):
    text = "g (float[time,?,8] x, int64 rate, float[8] w) => (float[] y, seq(float[2]) z) { y = NonZero(x) }"
    path = onnx_models.parsed(tmp_path / "m.onnx", text, w=np.ones(8, np.float32))
    assert read_signature(path) == Signature(
        {"x": ("time", None, 8), "rate": ()}, {"y": None, "z": None}, True
    )


@pytest.mark.parametrize("value", [True, 1.5, "first", [0], {"x": "1"}, {0: 1}])
def test_a_wrong_batch_axis_is_refused(value):
    with pytest.raises(InputError, match="batch_axis must be"):
        Model("m.onnx", batch_axis=value)
