"""`accuracy()` and a plain loop take turns. Each loads the model, and decodes every image afresh."""

import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from harness import job, note
from PIL import Image
from workloads import Bare

from pytest_infer import Dataset, imagenet_preprocess

JOB = job()
BATCH = 8
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
KEPT = Dataset.from_images("labels.tsv", preprocess=imagenet_preprocess())
pytestmark = pytest.mark.infer(model=JOB["model"])


def load(file):
    with Image.open(file) as image:
        width, height = (side * 256 // min(image.size) for side in image.size)
        image = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    pixels = np.asarray(image.crop((left, top, left + 224, top + 224)), np.float32)
    return ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)


def plain_loop():
    bare, files, classes = Bare(JOB["model"]), JOB["files"], []
    for start in range(0, len(files), BATCH):
        batch = np.stack([load(file) for file in files[start : start + BATCH]])
        classes += bare.session.run(None, {bare.input.name: batch})[0].argmax(1).tolist()
    return classes


def seconds_of(work):
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


@pytest.fixture
def infer_dataset():
    """The labels are the plain loop's answers, so a score of 1 shows that both did the same work."""
    labels = Path("labels.tsv")
    if not labels.exists():
        labels.write_text("".join(map("{}\t{}\n".format, JOB["files"], plain_loop())))
    return Dataset.from_images(labels, preprocess=imagenet_preprocess())


@pytest.mark.infer(batches=[BATCH])
@pytest.mark.infer_limits(min_top1=0.98)
@pytest.mark.parametrize("pair", range(JOB["pairs"]))
def test_pair(infer, pair):
    sides = [("s", infer.accuracy), ("plain_s", plain_loop)]
    note(**{name: seconds_of(work) for name, work in (sides if pair % 2 else sides[::-1])})


class TestDecoding:
    @pytest.fixture
    def infer_dataset(self):
        return KEPT

    @pytest.mark.infer(batches=[4, 8, 16], samples=32)
    def test_count(self, infer):
        with mock.patch.object(Image, "open", wraps=Image.open) as opened:
            infer.accuracy()
        note(decodes=opened.call_count)
