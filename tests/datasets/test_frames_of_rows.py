"""Frames, Hugging Face datasets and Parquet files read as the same table does from CSV."""

import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from prerequisites import import_required

from pytest_infer import Dataset, InputError
from pytest_infer.comparison.revision import samples as sent
from pytest_infer.datasets.dataset import as_dataset
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.storage import frames

COUNT = 70
COLUMNS = {
    "a": [number / 4 for number in range(COUNT)],
    "region": ["north", "south"] * (COUNT // 2),
    "b": list(range(COUNT)),
    "Label": [number % 3 for number in range(COUNT)],
}


def read(dataset, folder):
    with closing(SampleStore(folder)) as store:
        samples = store.open(dataset)
        return next(samples.batches(samples.subset(None), len(samples))), samples.class_names


def shuffled_index():
    return import_required("pandas").DataFrame(COLUMNS, index=np.random.default_rng(0).permutation(COUNT))


def parquet(folder):
    shuffled_index().to_parquet(folder / "t.PARQUET", row_group_size=9)
    return as_dataset("t.PARQUET", folder)


def read_back(folder):
    shuffled_index().to_csv(folder / "t.csv")
    return Dataset.from_frame(import_required("pandas").read_csv(folder / "t.csv"))


KINDS = {
    "pandas": lambda folder: Dataset.from_frame(shuffled_index()),
    "typed": lambda folder: Dataset.from_frame(
        shuffled_index().convert_dtypes().astype({"Label": "category"})
    ),
    "read back": read_back,
    "polars": lambda folder: Dataset.from_frame(import_required("polars").DataFrame(COLUMNS), label="label"),
    "lazy": lambda folder: Dataset.from_frame(import_required("polars").LazyFrame(COLUMNS)),
    "hub": lambda folder: Dataset.from_frame(import_required("datasets").Dataset.from_dict(COLUMNS)),
    "parquet": parquet,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_same_samples(kind, tmp_path):
    batch, _ = read(KINDS[kind](tmp_path), tmp_path)
    assert batch.inputs.tolist() == np.column_stack([COLUMNS["a"], COLUMNS["b"]]).tolist()
    assert batch.labels == COLUMNS["Label"]
    assert [meta["row"]["region"] for meta in batch.metas] == COLUMNS["region"]


def test_images_and_class_names_of_a_hub_dataset_and_of_its_file(tmp_path):
    hub = import_required("datasets")
    features = hub.Features(image=hub.Image(), label=hub.ClassLabel(names=["dog", "cat"]))
    images = [Image.new("RGB", (2, 2), (number, 0, 0)) for number in (5, 9)]
    data = hub.Dataset.from_dict({"image": images, "label": [1, 0]}, features)
    data.to_parquet(tmp_path / "t.parquet")
    for dataset in (
        Dataset.from_frame(data.with_format("numpy")),
        Dataset.from_table(tmp_path / "t.parquet"),
    ):
        batch, names = read(dataset, tmp_path)
        assert (batch.inputs[:, 0, 0, 0].tolist(), batch.labels, names) == (
            [5, 9],
            [1, 0],
            {0: "dog", 1: "cat"},
        )
        assert "image" not in batch.metas[0]["row"]


def test_another_revision_is_sent_the_rows_that_it_needs(tmp_path):
    dataset = Dataset.from_frame(shuffled_index())
    with closing(SampleStore(tmp_path)) as store:
        offered = sent.offer(dataset, store.open(dataset), None, 1)
    sent_bytes = io.BytesIO()
    frames.write(sent_bytes.write, offered)
    received = frames.read(io.BytesIO(sent_bytes.getvalue()))
    assert read(sent.adopt(dataset, received), tmp_path)[0].labels == COLUMNS["Label"]


def test_faults_are_named(tmp_path):
    pandas, hub = import_required("pandas"), import_required("datasets")
    (tmp_path / "t.parquet").write_text("a,label\n1,0\n")
    for dataset, said in [
        (Dataset.from_frame(pandas.DataFrame({"a": [1, 2], "label": [0, None]})), "row 1: 'label' is empty"),
        (Dataset.from_frame(shuffled_index(), label="regoin"), "no column 'regoin'"),
        (Dataset.from_frame(pandas.DataFrame([[1, 2]], columns=["a", "a"])), "two columns called 'a'"),
        (Dataset.from_frame(hub.DatasetDict()), "Pick a split"),
        (Dataset.from_frame(hub.Dataset.from_dict(COLUMNS).to_iterable_dataset()), "without streaming"),
        (Dataset.from_table(tmp_path / "t.parquet"), "no Parquet file"),
    ]:
        with pytest.raises(InputError, match=said):
            read(dataset, tmp_path)


def test_no_feature_is_dropped_or_added_in_silence(tmp_path):
    def inputs(frame):
        with closing(SampleStore(tmp_path)) as store:
            samples = store.open(Dataset.from_frame(frame))
            return next(samples.batches(samples.subset(None), 3)).inputs

    frame = import_required("pandas").DataFrame({"x": ["1", "2.5", "3"], "z": [4, 5, 6], "label": [0, 1, 0]})
    assert inputs(frame).tolist() == [[1, 4], [2.5, 5], [3, 6]]
    with pytest.raises(InputError, match="'x' holds numbers"):
        inputs(frame.replace("3", "?"))
    with pytest.raises(InputError, match="reset_index"):
        inputs(frame.reset_index())
