"""Does ResNet-18 give the same answers in int8 on your own photos, and does int8 pay off?"""

import os
from pathlib import Path

import pytest
import resnet18

from pytest_infer import Dataset, imagenet_preprocess

FOLDER = Path(os.environ.get("PHOTOS", "")).absolute()
LABELS = FOLDER / "labels.tsv"

pytestmark = [
    pytest.mark.skipif(not os.environ.get("PHOTOS"), reason="set PHOTOS to a folder of images"),
    pytest.mark.infer(
        dataset=Dataset.from_images(
            FOLDER,
            labels=LABELS if LABELS.exists() else None,
            preprocess=imagenet_preprocess(resize=235, interpolation="bicubic"),
        ),
        batches=[4],
    ),
]


@pytest.fixture(scope="session")
def infer_model(tmp_path_factory):
    """The repository has weights and no ONNX file, so the model is exported at test time."""
    return resnet18.export(tmp_path_factory.mktemp("export") / "resnet18.onnx")


@pytest.mark.skipif(not LABELS.exists(), reason="the folder has no labels.tsv")
@pytest.mark.infer(precisions=["fp32", "int8"])
@pytest.mark.infer_limits(min_top1=0.6, min_qps=2)
def test_classes(infer):
    infer.accuracy()
    infer.benchmark()


@pytest.mark.infer(precisions=["int8"])
@pytest.mark.infer_limits(min_cosine=0.98, min_top1_agreement=0.7)
def test_resnet_int8(infer):
    infer.agreement()
    infer.compare(precision="fp32")
