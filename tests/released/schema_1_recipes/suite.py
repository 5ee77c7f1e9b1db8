import numpy as np
import pytest

pytestmark = pytest.mark.infer(dataset="data.npz", precisions=["int8"])


@pytest.mark.infer(model="detector.onnx")
def test_derived(infer):
    infer.accuracy("mae", postprocess=lambda outputs, meta: outputs["y"][4:].mean())
    infer.agreement()
    infer.benchmark()
    infer.record("best_score", infer.run(np.load("data.npz")["x"][:1])["y"][0, 4:].max(), "lower")


@pytest.mark.infer(model="detector.onnx")
def test_scored_alone(infer):
    infer.accuracy("mae", postprocess=lambda outputs, meta: outputs["y"][4:].mean())
