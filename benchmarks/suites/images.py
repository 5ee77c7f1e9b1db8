"""One accuracy pass over a folder of images, from listing it to its fingerprint."""

import time

import numpy as np
import pytest
from harness import job, note

from pytest_infer import Dataset, imagenet_preprocess

JOB = job()
SIDE, BATCH = JOB["side"], 32
IMAGES = Dataset.from_images(JOB["images"], preprocess=imagenet_preprocess(resize=SIDE, crop=SIDE))


@pytest.mark.infer(model=JOB["model"], dataset=IMAGES, batches=[BATCH], duration=0.01)
def test_pass(infer):
    # Starting the engine is a fixed cost, which would flatter the growth.
    infer.run(np.zeros((BATCH, 3, SIDE, SIDE), np.float32))
    start_s = time.perf_counter()
    assert infer.accuracy().samples == JOB["count"]
    note(s=time.perf_counter() - start_s, engine_mb=infer.benchmark().peak_rss_mb)
