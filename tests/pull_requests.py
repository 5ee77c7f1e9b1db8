"""Models and data whose right answers are known, for tests that edit a suite as a pull request does."""

import numpy as np
import onnx_models
from onnx.helper import make_node

MAIN = ("--infer-baseline=base", "--infer-save-baseline=base")
PULL_REQUEST = ("--infer-baseline=base",)


def classifier(path, *, ruined=False, scale=1.0, batch="N"):
    """It gets every sample of `one_hot` right, or none if it is ruined."""
    weight = scale * np.roll(np.eye(10, dtype=np.float32), int(ruined), 0)
    ends = [onnx_models.tensor("x", [batch, 10])], [onnx_models.tensor("y", [batch, 10])]
    return onnx_models.save(path, [make_node("MatMul", ["x", "w"], ["y"])], *ends, {"w": np.float32(weight)})


def one_hot(path, count=40, start=0):
    labels = np.arange(start, start + count) % 10
    np.savez(path, x=np.eye(10, dtype=np.float32)[labels], labels=labels)
