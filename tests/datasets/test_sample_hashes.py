"""Each sample's own hash."""

import base64

import numpy as np
import pytest

from pytest_infer import Dataset
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.results.measurement import HASH_BYTES


@pytest.fixture
def hashes(tmp_path):
    store = SampleStore(tmp_path)

    def of(dataset):
        samples = store.open(dataset)
        data = base64.b64decode(samples.hashes(range(len(samples))))
        return [data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)]

    yield of
    store.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda values, labels, **keys: Dataset.from_arrays(np.array(values), np.array(labels), **keys),
        lambda values, labels, **keys: Dataset.from_arrays(
            np.array(["x" * n for n in values]), labels, **keys
        ),
        lambda values, labels, **keys: Dataset.from_samples(
            [({"b": value, "a": 0}, label) for value, label in zip(values, labels, strict=True)], **keys
        ),
    ],
    ids=["numbers", "texts", "mappings"],
)
def test_a_hash_covers_the_content_and_the_label_alone(hashes, make):
    first, second = hashes(make([1, 2], [0, 1]))
    edited = hashes(make([2, 9, 1, 1], [1, 0, 1, 0], preprocess=str, label_offset=1))
    assert (edited[0], edited[3]) == (second, first)
    assert len(set(edited)) == 4


def test_a_hash_covers_the_file_that_a_sample_names(hashes, tmp_path):
    paths = [tmp_path / name for name in ("a.txt", "b.txt", "c.txt")]
    for path, text in zip(paths, "xxy", strict=True):
        path.write_text(text)
    one, same, other = hashes(Dataset.from_arrays(paths, [0, 0, 0]))
    assert one == same != other
