import pytest
from detect import detect
from photos import COLOURS, photo

from pytest_infer import Dataset, Model


def detections(outputs, meta):
    rows = outputs["rows"].reshape(-1, 6)
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": [COLOURS[int(each)] for each in rows[:, 5]]}


@pytest.mark.infer(
    model=Model("tiles.onnx", pipeline=detect),
    dataset=Dataset.from_samples([photo(seed) for seed in range(45)]),
    precisions=["fp32", "int8"],
)
@pytest.mark.infer_limits(min_map=0.6, max_p90_ms=100)  # Nine frames in ten must be in time for 10 a second.
@pytest.mark.infer_limits(precision="int8", max_map_drop=0.03)
def test_tiles(infer):
    infer.accuracy("map", postprocess=detections)
    infer.benchmark()
