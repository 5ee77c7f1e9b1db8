"""The same model on two runtimes, in one table."""

from importlib.util import find_spec

import numpy as np
import pytest

from pytest_infer import Dataset

images = Dataset.from_npz("data/test.npz", preprocess=lambda image: image[np.newaxis] / np.float32(255))


@pytest.mark.skipif(not find_spec("openvino"), reason="needs pytest-infer's extra `openvino`")
@pytest.mark.infer(model="models/fashion_cnn.onnx", dataset=images, backends=["cpu", "openvino"])
@pytest.mark.infer_limits(min_top1=0.93, min_qps=200)
def test_runtimes(infer):
    infer.accuracy()
    infer.benchmark()
