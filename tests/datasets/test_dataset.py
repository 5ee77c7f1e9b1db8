import gc
import subprocess
import sys
import tracemalloc
import weakref
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prerequisites import import_required

from pytest_infer.datasets.dataset import Dataset, as_dataset
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.errors import InputError


@pytest.fixture
def store(tmp_path):
    store = SampleStore(tmp_path / "scratch")
    yield store
    store.close()


def whole(store, dataset):
    samples = store.open(dataset)
    return next(samples.batches(samples.subset(None), len(samples)))


def test_making_a_dataset_reads_nothing_and_imports_no_numpy():
    code = (
        "import sys; from pytest_infer.datasets import dataset, imagenet;"
        "assert dataset.Dataset.from_images('absent', preprocess=imagenet.imagenet_preprocess());"
        "assert not {'numpy', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["absent.npz", "absent.csv", "absent.jsonl", "absent"])
def test_a_missing_file_is_reported_when_read(tmp_path, name):
    dataset = as_dataset(name, tmp_path)
    assert dataset is as_dataset(name, tmp_path)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        len(dataset)


@pytest.mark.parametrize("value", [3, np.zeros(2), "data.xlsx", ""])
def test_other_values_are_no_dataset(tmp_path, value):
    with pytest.raises(InputError):
        as_dataset(value, tmp_path)


def test_relative_paths_start_at_the_folder_and_nothing_leaks(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((3, 2)))
    dataset = Dataset.from_npz("a.npz")
    located = as_dataset(dataset, tmp_path)
    assert located is as_dataset(dataset, tmp_path) is as_dataset(located, tmp_path)
    assert len(located) == len(dataset) == 3
    alive = weakref.ref(located)
    del dataset, located
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Dataset.from_arrays(np.zeros((3, 2)), [0, 1]), "inputs has 3, labels has 2"),
        (Dataset.from_arrays(np.zeros((0, 2))), "has no samples"),
        (Dataset.from_arrays(5), "no axis of samples"),
        (Dataset.from_arrays([[1], [2]], ["a", "b"], label_offset=1), "needs numbers"),
        (Dataset.from_samples(iter([])), r"list\(\)"),
        (Dataset.from_samples([(1, 2, 3)]), "tuple of 3"),
        (Dataset.from_samples([{"x": 1, "target": 0}], label="targt"), "Did you mean 'target'"),
        (Dataset.from_samples([{"x": 1, "label": 0}, {"x": 1}]), "#0 and #1"),
    ],
)
def test_bad_data_is_explained(store, dataset, message):
    with pytest.raises(InputError, match=message):
        whole(store, dataset)


def test_samples_may_be_pairs_mappings_or_bare(store):
    pairs = whole(store, Dataset.from_samples([([1, 2], np.array(4)), ([0.5, 3], np.array(5))]))
    assert (pairs.inputs.tolist(), pairs.inputs.dtype, pairs.labels) == (
        [[1, 2], [0.5, 3]],
        "float32",
        [4, 5],
    )
    rows = whole(store, Dataset.from_samples([{"ids": [7, 8], "label": 3}], label_offset=-1))
    assert (list(rows.inputs), rows.inputs["ids"].dtype, rows.labels) == (["ids"], "int64", [2])
    assert not store.open(Dataset.from_samples([[0.1, 0.2]])).labelled


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    save=st.sampled_from([np.savez, np.savez_compressed]),
    order=st.sampled_from("CF"),
    dtype=st.sampled_from(["u1", "<f4", ">i4"]),
    indices=st.lists(st.integers(0, 19), min_size=1, max_size=12),
    size=st.integers(1, 5),
)
def test_npz_gives_the_rows_that_were_saved(tmp_path_factory, save, order, dtype, indices, size):
    folder = tmp_path_factory.mktemp("npz")
    x = (np.arange(20 * 15_000).reshape(20, 3, -1) % 251).astype(dtype, order=order)
    save(folder / "a.npz", x=x, mask=x[:, 0, 0], labels=np.arange(20) * 2)
    store = SampleStore(folder)
    batches = list(store.open(Dataset.from_npz(folder / "a.npz")).batches(indices, size))
    store.close()
    assert {len(batch.inputs["mask"]) for batch in batches} == {size}
    assert np.array_equal(np.concatenate([b.inputs["x"][: b.count] for b in batches]), x[indices])
    assert [label for batch in batches for label in batch.labels] == [2 * index for index in indices]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_streamed(tmp_path, store, save):
    save(tmp_path / "a.npz", x=np.ones((400, 50_000), np.uint8))
    tracemalloc.start()
    try:
        samples = store.open(Dataset.from_npz(tmp_path / "a.npz"))
        assert sum(batch.count for batch in samples.batches(range(400), 7)) == 400
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_npz_with_pickles_or_damage_is_refused(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=np.array([{}, {}]))
    with pytest.raises(InputError, match="'x' holds pickled objects"):
        len(Dataset.from_npz(path))
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=r"not a valid \.npz"):
        len(Dataset.from_npz(path))


@pytest.mark.parametrize(
    ("shape", "column_major", "message"),
    [
        ((10**15, 0), False, "rows hold nothing"),
        ((-1, 2), False, "rows hold nothing"),
        ((1, 10**10), False, "4 GB or more"),
        ((10**5, 10**5), True, "4 GB or more"),
        ((10**15, 1), False, "cut short"),
    ],
)
def test_an_npz_header_is_checked_before_anything_is_allocated(tmp_path, shape, column_major, message):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": column_major, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match=message):
        len(Dataset.from_npz(tmp_path / "a.npz"))


def test_a_data_frame_gives_its_rows(store):
    pandas = import_required("pandas")
    rows = whole(
        store, Dataset.from_samples(pandas.DataFrame({"a": [0.5, 1.5], "label": [3, 4]}, index=[7, 2]))
    )
    assert (rows.inputs["a"].tolist(), rows.labels) == ([0.5, 1.5], [3, 4])
