"""One accuracy pass over a list of images, by the plugin and by hand. Each time includes the load."""

import time
from pathlib import Path

import numpy as np
import pytest
from harness import job, note

from pytest_infer import Dataset, imagenet_preprocess

JOB, BATCH, REPEATS = job(), 4, 4
PREPROCESS = imagenet_preprocess(resize=235, interpolation="bicubic")
LIST = Path(JOB["labels"])
ROWS = [line.split("\t")[:2] for line in LIST.read_text().splitlines()[1:]] * REPEATS
SAMPLES = [(LIST.parent / name, int(label)) for name, label in ROWS]


def prepared(path):
    from PIL import Image

    return PREPROCESS(Image.open(path).convert("RGB"))


@pytest.mark.infer(
    model=JOB["model"], dataset=Dataset.from_samples(SAMPLES, preprocess=prepared), batches=[BATCH]
)
def test_plugin(infer):
    start_s = time.perf_counter()
    top1 = infer.accuracy().top1
    note(s=time.perf_counter() - start_s, top1=top1)


@pytest.mark.parametrize("threads", [1, 2])
def test_by_hand(threads):
    import onnxruntime

    start_s, options, right = time.perf_counter(), onnxruntime.SessionOptions(), 0
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(JOB["model"], options)
    for start in range(0, len(SAMPLES), BATCH):
        paths, labels = zip(*SAMPLES[start : start + BATCH], strict=True)
        (scores,) = session.run(None, {session.get_inputs()[0].name: np.stack(list(map(prepared, paths)))})
        right += int((scores.argmax(1) == labels).sum())
    note(s=time.perf_counter() - start_s, top1=right / len(SAMPLES))
