import gc
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_infer.datasets import sample_cache
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.errors import InputError

WORKER = """
import os, sys, numpy as np
from pathlib import Path
from pytest_infer.datasets import sample_cache
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import SampleStore

def die_mid_write(file, data):
    file.write(data[:5])
    os._exit(9)

def double(x):
    print(x[0], flush=True)
    if x[0] == int(sys.argv[2]):
        sample_cache._write_all = die_mid_write
    return x * 2

dataset = Dataset.from_arrays(np.arange(200)[:, None], preprocess=double)
batches = SampleStore(Path(sys.argv[1])).open(dataset, "shared").batches(range(200), 4)
assert [x for batch in batches for x in batch.inputs[:, 0]] == list(range(0, 400, 2))
"""


@dataclass
class Box:
    side: int


@pytest.fixture
def store(tmp_path):
    store = SampleStore(tmp_path / "scratch")
    yield store
    store.close()


def doubling(calls):
    def double(x):
        calls.append(int(x[0]))
        x *= 2
        return x

    return Dataset.from_arrays(np.arange(10)[:, None], np.arange(10), preprocess=double)


def values(samples, indices, size):
    return [batch.inputs[:, 0].tolist() for batch in samples.batches(indices, size)]


def test_plain_arrays_are_padded_and_not_stored(store, tmp_path):
    samples = store.open(
        Dataset.from_arrays(np.arange(5)[:, None], np.arange(5, dtype="u1"), label_offset=-1)
    )
    first, last = samples.batches(range(5), 3)
    assert first.labels == [-1, 0, 1]
    assert (last.inputs.tolist(), last.count, last.labels) == ([[3], [4], [4]], 2, [2, 3])
    assert last.metas == [{"index": 3, "id": "#3"}, {"index": 4, "id": "#4"}]
    assert not (tmp_path / "scratch").exists()


def test_only_wanted_samples_are_preprocessed_and_only_once(store):
    calls = []
    dataset = doubling(calls)
    next(store.open(dataset).batches(range(10), 2))
    assert calls == [0, 1]
    assert values(store.open(dataset), range(5), 3) == [[0, 2, 4], [6, 8, 8]]
    assert values(store.open(dataset), [1, 4], 1) == [[2], [8]]
    assert calls == [0, 1, 2, 3, 4]


def test_files_go_with_their_dataset(store, tmp_path):
    dataset = doubling([])
    values(store.open(dataset), range(3), 1)
    assert list((tmp_path / "scratch").iterdir())
    del dataset
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def test_workers_share_samples_and_survive_one_that_dies_writing(tmp_path):
    command = [sys.executable, "-c", WORKER, str(tmp_path)]
    assert subprocess.run([*command, "6"], capture_output=True, timeout=60).returncode == 9
    workers = [subprocess.Popen([*command, "-1"], stdout=subprocess.PIPE) for _ in range(2)]
    calls = [int(call) for worker in workers for call in worker.communicate(timeout=60)[0].split()]
    assert [worker.returncode for worker in workers] == [0, 0]
    assert sorted(calls) == list(range(6, 200))


@pytest.mark.parametrize("trouble", ["low", "full", "no folder"])
def test_a_pass_goes_on_without_scratch_space(store, tmp_path, monkeypatch, trouble):
    def refuse(file, data):
        raise OSError(28, "No space left on device")

    if trouble == "low":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**11, free=10**8))
    elif trouble == "full":
        monkeypatch.setattr(sample_cache, "_write_all", refuse)
    else:
        (tmp_path / "scratch").touch()
    calls = []
    samples = store.open(doubling(calls), "shared")
    assert values(samples, range(3), 3) == values(samples, range(3), 3) == [[0, 2, 4]]
    assert calls == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("thing", [Box(2), (1, 2), {3: {4}}, {5: b"x"}, np.float32(0.1), Path("a"), None])
def test_labels_and_meta_come_back_as_they_were(tmp_path, thing):
    calls = []
    dataset = Dataset.from_samples([(1, thing)], preprocess=lambda x: (calls.append(x) or x, {"it": thing}))
    for store in SampleStore(tmp_path), SampleStore(tmp_path):
        calls.clear()
        for _ in range(2):
            (batch,) = store.open(dataset, "shared").batches([0], 1)
            for found in batch.labels[0], batch.metas[0]["it"]:
                assert (found, type(found)) == (thing, type(thing))
        assert len(calls) <= 1
        store.close()


def test_ragged_samples_need_collate(store):
    def pad(items):
        longest = max(len(item["ids"]) for item in items)
        return {"ids": [np.pad(item.pop("ids"), (0, longest))[:longest] for item in items]}

    options = {"sequence": [("abc", 0), ("d", 1)], "preprocess": lambda text: {"ids": list(text.encode())}}
    with pytest.raises(InputError, match=r"#0 is \(3,\) and #1 is \(1,\).*collate="):
        list(store.open(Dataset.from_samples(**options)).batches([0, 1], 2))
    (batch,) = store.open(Dataset.from_samples(**options, collate=pad)).batches([0, 1], 3)
    assert batch.inputs["ids"].tolist() == [[97, 98, 99], [100, 0, 0], [100, 0, 0]]


def test_a_preprocess_that_returns_nothing_is_explained(store):
    with pytest.raises(InputError, match=r"preprocess, on sample #0 .* is a NoneType"):
        list(store.open(Dataset.from_arrays([1], preprocess=lambda x: None)).batches([0], 1))


def test_an_error_in_preprocess_is_raised_as_itself(store):
    samples = store.open(Dataset.from_arrays([1, 0], preprocess=lambda x: 1 / x))
    with pytest.raises(ZeroDivisionError) as raised:
        list(samples.batches([0, 1], 2))
    if sys.version_info >= (3, 11):
        assert raised.value.__notes__ == ["Raised in preprocess, on sample #1 of arrays."]


def test_the_subset_is_fixed_for_good(store):
    samples = store.open(Dataset.from_arrays(np.zeros(100)))
    assert samples.subset(5) == [39, 49, 51, 55, 65]
    assert set(samples.subset(5)) < set(samples.subset(6))
    assert samples.subset(None) == samples.subset(101) == list(range(100))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(rows=st.lists(st.integers(0, 99), min_size=2, max_size=6), as_pairs=st.booleans())
def test_the_fingerprint_covers_just_the_raw_samples_and_labels(tmp_path_factory, rows, as_pairs):
    store = SampleStore(tmp_path_factory.mktemp("scratch"))

    def fingerprint(rows, label, preprocess=None):
        x, y = np.array(rows)[:, None], [Box(label)] * len(rows)
        pairs = list(zip(x, y, strict=True))
        make, data = (Dataset.from_samples, [pairs]) if as_pairs else (Dataset.from_arrays, [x, y])
        samples = store.open(make(*data, preprocess=preprocess))
        list(samples.batches([0], 1))
        return samples.fingerprint([0, 1])

    original = fingerprint(rows, 0)
    assert original == fingerprint([*rows, 5], 0, preprocess=lambda x: x + 1)
    assert original != fingerprint(rows, 1)
    assert original != fingerprint([rows[0] + 1, *rows[1:]], 0)
    store.close()
