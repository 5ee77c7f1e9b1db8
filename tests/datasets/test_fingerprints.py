import json
from pathlib import Path

import numpy as np
import pytest

from pytest_infer.datasets import named_files
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import SampleStore


def zeros(sample):
    return np.zeros(1)


@pytest.fixture
def prints(tmp_path):
    """A dataset's fingerprint, which must be the same before and after any process preprocesses it.

    The samples must also match `first`, which is the fingerprint that the first release gave them.
    """
    names = iter(range(1000))

    def of(dataset, first=None):
        name, stores = str(next(names)), [SampleStore(tmp_path / "scratch") for _ in range(3)]
        unread, writer, reader = stores[0].open(dataset), *(each.open(dataset, name) for each in stores[1:])
        indices = unread.subset(None)
        found = unread.fingerprint(indices)
        list(writer.batches(indices, 1))
        assert writer.fingerprint(indices) == reader.fingerprint(indices) == found
        if first:
            assert reader.has_fingerprint(indices, first, 1)
            assert reader.has_fingerprint(indices, first, 2) == (first == found)
        for store in stores:
            store.close()
        return found

    return of


def table(path, text, **arguments):
    path.write_text(text, encoding="utf-8", newline="")
    return Dataset.from_table(path, **arguments)


@pytest.mark.parametrize(
    "make",
    [
        lambda file: Dataset.from_samples([(file, 0)], preprocess=zeros),
        lambda file: Dataset.from_samples([(str(file), 0)], preprocess=zeros),
        lambda file: Dataset.from_samples([((1, [str(file)]), 0)], preprocess=zeros),
        lambda file: Dataset.from_samples([{"image": str(file), "label": 0}], preprocess=zeros),
        lambda file: Dataset.from_samples([(np.zeros(1), file)]),
        lambda file: Dataset.from_arrays([file], [0], preprocess=zeros),
        lambda file: Dataset.from_arrays(np.array([[str(file)]]), [0], preprocess=zeros),
        lambda file: table(file.with_name("t.csv"), f"file,label\n{file},0\n", preprocess=zeros),
        lambda file: table(file.with_name("t.jsonl"), json.dumps({"file": file.name}), preprocess=zeros),
    ],
)
def test_a_named_file_counts_by_its_content_and_not_its_folder(tmp_path, prints, make):
    found = []
    for folder, content in [("home", "same"), ("elsewhere", "same"), ("changed", "other")]:
        (tmp_path / folder).mkdir()
        (file := tmp_path / folder / "a.npy").write_text(content)
        found.append(prints(make(file)))
    assert found[0] == found[1] != found[2]


def test_text_stays_text_whichever_files_exist(tmp_path, prints, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = ["LICENSE", "a/b " * 500, "x" * 9000 + ".txt", "nul\0.txt", "gone.png", "", ".", "\ud800.png"]
    dataset = Dataset.from_samples([(text, 0) for text in texts], preprocess=zeros)
    before = prints(dataset)
    Path("LICENSE").write_text("terms")
    assert prints(dataset) == before
    Path("gone.png").write_text("back")
    assert prints(dataset, first=before) != before


def test_a_file_is_read_once_and_only_for_a_fingerprint(tmp_path, monkeypatch):
    (file := tmp_path / "video.mp4").write_text("frames")
    opened, real = [], Path.open
    monkeypatch.setattr(named_files.Path, "open", lambda path, *a: opened.append(path) or real(path, *a))
    store = SampleStore(tmp_path / "scratch")
    samples = store.open(Dataset.from_samples([((file, at), 0) for at in range(9)], preprocess=zeros))
    list(samples.batches(range(9), 3))
    assert not opened
    assert samples.fingerprint(range(9)) != samples.fingerprint(range(8))
    assert opened == [file]
    store.close()


def test_column_order_counts_where_the_model_can_see_it(tmp_path, prints):
    def of(text, first=None, **arguments):
        return prints(table(tmp_path / "t.csv", text, **arguments), first)

    plain, swapped = (of(text, "2e9a3adaf1591c2e") for text in ("a,b,label\n1,2,0\n", "b,a,label\n2,1,0\n"))
    assert plain != swapped
    assert plain == of("label,a,b\n0,1,2\n") == of("\ufeffA;b;label\r\n1;2;0\r\n")
    assert plain == of("a,b,label\n1,2,0\n", preprocess=zeros) != of("label,a,b\n0,1,2\n", preprocess=zeros)
    assert of("t,a,b,label\nx,1,2,0\n") == of("a,b,t,label\n1,2,x,0\n")


def test_key_order_counts_only_where_the_users_code_can_see_it(prints):
    one, other = [({"a": 1, "b": 2}, 0)], [({"b": 2, "a": 1}, 0)]
    assert prints(Dataset.from_samples(one)) == prints(Dataset.from_samples(other))
    assert prints(Dataset.from_samples(one)) == "d20c56cf7bebc2de"
    for code in ({"preprocess": zeros}, {"collate": zeros}):
        first, second = (
            prints(Dataset.from_samples(each, **code), "d20c56cf7bebc2de") for each in (one, other)
        )
        assert first != second


def test_arrays_keep_the_fingerprint_that_stored_baselines_hold(prints):
    dataset = Dataset.from_arrays({"b": np.eye(2), "a": np.eye(2)}, ["cat", "dog"], preprocess=zeros)
    assert prints(dataset) == "5eae570fe1335491"
