"""The test that wrote the files beside it. They are never written again."""

import pytest


@pytest.mark.infer(model="cnn.onnx", dataset="data.npz", precisions=["fp32", "int8"], batches=[2])
@pytest.mark.infer(tolerance="900%", tail_tolerance="9000%", stored_tolerance="9000%", max_duration=2)
@pytest.mark.infer(accuracy_tolerance=0.2)
@pytest.mark.infer_limits(min_top1=0.5)
def test_cnn(infer):
    infer.accuracy()
    infer.agreement()
    infer.benchmark()
    infer.profile()
    infer.record("size_mb", 0.01, better="lower")
