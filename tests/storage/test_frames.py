import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from pytest_infer.storage import frames

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=60)

dtypes = hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.byte_string_dtypes()
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | arrays,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


def encoded(*items):
    wire = io.BytesIO()
    for item in items:
        frames.write(wire.write, item)
    return wire.getvalue()


def comparable(value):
    if isinstance(value, np.ndarray):
        content = comparable(value.tolist()) if value.dtype == object else value.tobytes()
        return value.dtype.str, value.shape, content
    if isinstance(value, dict):
        return [(key, comparable(item)) for key, item in value.items()]
    return [comparable(item) for item in value] if isinstance(value, list) else (type(value), value)


class Trickle(io.BytesIO):
    def readinto(self, buffer):
        return super().readinto(buffer[:3])


@repeatable
@given(values, values)
def test_frames_come_back_in_order_through_short_reads(first, second):
    source = Trickle(encoded(first, second))
    assert comparable([frames.read(source), frames.read(source)]) == comparable([first, second])
    assert source.read() == b""


@repeatable
@given(arrays)
def test_views_arrive_by_value_and_writable(array):
    view = array.T[::-2] if array.ndim else array
    received = frames.read(io.BytesIO(encoded(view)))
    assert comparable(received) == comparable(view)
    assert received.flags.writeable


@repeatable
@given(values, st.data())
def test_a_frame_cut_short_is_never_read(value, data):
    wire = encoded(value)
    with pytest.raises(EOFError):
        frames.read(io.BytesIO(wire[: data.draw(st.integers(0, len(wire) - 1))]))


def test_object_arrays_may_hold_text_bytes_and_ragged_arrays():
    value = [np.array(["a", b"\xff\0", np.arange(2), np.ones(3)], object), np.arange(4)]
    assert comparable(frames.read(io.BytesIO(encoded(value)))) == comparable(value)


@pytest.mark.parametrize("bad", [object(), {1}, np.zeros(1, "i4,i4"), np.array([object()])])
def test_nothing_is_sent_of_a_value_with_no_encoding(bad):
    sent = []
    with pytest.raises(TypeError):
        frames.write(sent.append, [np.ones(2), bad])
    assert sent == []


def test_a_file_is_read_to_its_end(tmp_path):
    (tmp_path / "frames").write_bytes(encoded(np.int64(1), (2, 3), None))
    assert list(frames.read_all(tmp_path / "frames")) == [1, [2, 3], None]
