"""Is the network still accurate enough and fast enough, in PyTorch and exported to ONNX?"""

import pytest
from stripes.data import images, preprocess
from stripes.model import trained

from pytest_infer import Dataset, Model


@pytest.mark.infer(
    model=Model(trained, name="stripes"),
    dataset=Dataset.from_samples(images(400, seed=0), preprocess=preprocess),
    backends=["torch", "cpu"],
    batches=[8],
)
@pytest.mark.infer_limits(min_top1=0.95, min_qps=200)
def test_stripes(infer, infer_backend):
    infer.accuracy()
    infer.benchmark()
    if infer_backend != "torch":
        # The reference is the module itself, in eager fp32.
        assert infer.agreement().sqnr_db > 80
