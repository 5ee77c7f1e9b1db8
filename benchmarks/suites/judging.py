"""A classifier and a detector that cost almost nothing, so that scoring and judging are all of the time."""

import time

import harness
import numpy as np
import pytest

from pytest_infer import Dataset

JOB = harness.job()
COUNT = JOB["count"]
MODEL = """
import numpy as np
ANSWERS = np.load({answers!r})
def load(case):
    return lambda inputs: {{"y": {output}}}
"""


def model(folder, answers, output):
    np.save(folder / "answers.npy", answers)
    (folder / "model.py").write_text(MODEL.format(answers=str(folder / "answers.npy"), output=output))
    return folder / "model.py"


@pytest.fixture
def task(request, tmp_path):
    data, own = np.random.default_rng(0), np.random.default_rng(1 + JOB["seed"])
    if request.function is test_classes:
        # Three in four are right, and two seeds differ on one in ten.
        labels, right = (
            data.integers(1000, size=COUNT),
            data.normal(size=COUNT) + own.normal(0, 0.3, COUNT) < 0.7,
        )
        answers = np.where(right, labels, own.integers(1000, size=COUNT))
        output = 'np.sin(np.arange(1000, dtype="f")) + 2 * (np.arange(1000) == ANSWERS[inputs["i"], None])'
        return model(tmp_path, answers, output), Dataset.from_arrays({"i": np.arange(COUNT)}, labels)
    # As in COCO, an image has about 7 boxes of a few of 80 classes, and the detector gives 100.
    kinds = np.take_along_axis(data.integers(80, size=(COUNT, 20)), data.integers(3, size=(COUNT, 7)), 1)
    corners = data.uniform(0, 500, (COUNT, 100, 2))
    boxes = np.dstack([corners, corners + data.uniform(20, 140, corners.shape)])
    found = np.hstack(
        [kinds, np.where(own.random((COUNT, 93)) < 0.7, kinds[:, :1], own.integers(80, size=(COUNT, 93)))]
    )
    scores = np.hstack([own.beta(2, 1, (COUNT, 7)), own.beta(1, 8, (COUNT, 93))])
    rows = np.dstack([boxes + own.normal(0, 4, boxes.shape), scores, found])
    samples = [({"i": np.array(at)}, {"boxes": boxes[at, :7], "labels": kinds[at]}) for at in range(COUNT)]
    return model(tmp_path, rows, 'ANSWERS[inputs["i"]]'), Dataset.from_samples(samples)


@pytest.fixture
def infer_model(task):
    return task[0]


@pytest.fixture
def infer_dataset(task):
    return task[1]


def timed(score):
    start_s = time.perf_counter()
    score()
    harness.note(s=time.perf_counter() - start_s)


@pytest.mark.infer(batches=[50])
def test_classes(infer):
    timed(infer.accuracy)


def detections(outputs, meta):
    return {"boxes": outputs["y"][:, :4], "scores": outputs["y"][:, 4], "labels": outputs["y"][:, 5]}


@pytest.mark.infer(batches=[50])
def test_boxes(infer):
    timed(lambda: infer.accuracy("map", postprocess=detections))
