"""Is the Fashion-MNIST classifier still accurate enough and fast enough?"""

import numpy as np
import pytest

from pytest_infer import Dataset


def preprocess(image):
    """Turn one uint8 image [28, 28] into the model's input: float32 [1, 28, 28], from 0 to 1."""
    return image[np.newaxis].astype(np.float32) / 255


def worst_recall(predictions, labels):
    """The share of its images that the weakest class gets right."""
    predictions, labels = np.asarray(predictions), np.asarray(labels)
    return min(float(np.mean(predictions[labels == label] == label)) for label in np.unique(labels))


# No `backends` here, so that --infer-backend can run the same suite on any device.
pytestmark = pytest.mark.infer(
    model="models/fashion_cnn.onnx",
    dataset=Dataset.from_npz("data/test.npz", preprocess=preprocess),
    calibration=Dataset.from_npz("data/calibration.npz", preprocess=preprocess),
    precisions=["fp32", "fp16", "int8"],
    # A DLA has no Flatten, the model's last layer, so the GPU must be allowed to run it.
    options={"dla:gpu_fallback": True, "trtexec-dla:gpu_fallback": True},
)


# The timing limits are loose enough for any laptop. Tighten them for the device that you ship on.
@pytest.mark.infer_limits(min_qps=200, max_p99_ms=100)
@pytest.mark.infer_limits(precision=["fp32", "fp16"], min_top1=0.93)
@pytest.mark.infer_limits(precision="int8", min_top1=0.91)
@pytest.mark.infer_limits(min_coverage=0.9)
def test_classifier(infer):
    infer.accuracy()
    infer.benchmark()


# Agreement needs no labels: the reference is the fp32 model on the CPU.
@pytest.mark.infer(precisions=["int8"])
@pytest.mark.infer_limits(min_top1_agreement=0.96, min_cosine=0.99)
def test_int8_agrees(infer):
    infer.agreement()


# A good average can hide one bad class. A metric of your own takes limits under its function's name.
@pytest.mark.infer_limits(min_worst_recall=0.72)
def test_every_class(infer):
    infer.accuracy(worst_recall)
