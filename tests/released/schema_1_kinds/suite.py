"""The tests that wrote the baseline beside them, as test_model.py. It is never written again."""

import numpy as np
import pytest

from pytest_infer import Dataset

pytestmark = pytest.mark.infer(
    tolerance="900%", tail_tolerance="9000%", stored_tolerance="900000%", accuracy_tolerance=0.2
)
colours = pytest.mark.infer(model="colours.onnx", batches=[2], max_duration=2)

IMAGES = Dataset.from_images("images", preprocess=lambda image: np.float32(image).mean(axis=(0, 1)))
PAIRS = Dataset.from_samples([(np.eye(3, dtype="float32")[n % 3] * (n + 1), n % 3) for n in range(6)])
MAPPINGS = Dataset.from_samples([{"x": [0.5, float(n), 1.5], "label": 1 + (n < 2)} for n in range(6)])


@colours
@pytest.mark.infer(dataset="commas.csv")
def test_csv(infer):
    infer.accuracy("top1")


@colours
@pytest.mark.infer(dataset="rows.jsonl")
def test_json_lines(infer):
    infer.accuracy("top1")


@colours
@pytest.mark.infer(dataset=IMAGES)
def test_images(infer):
    infer.accuracy("top1")


@colours
@pytest.mark.infer(dataset=PAIRS)
def test_pairs(infer):
    infer.accuracy("top1")


@colours
@pytest.mark.infer(dataset=MAPPINGS)
def test_mappings(infer):
    infer.accuracy("top1")


@colours
def test_labelled(infer):
    infer.benchmark(label="cold")


@colours
def test_server(infer):
    infer.benchmark(scenario="server", queries_per_s=200)


def test_imported(infer):
    infer.ingest("trtexec.log")
