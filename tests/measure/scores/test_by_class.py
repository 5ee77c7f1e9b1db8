"""The values of single classes, against pycocotools' and scikit-learn's."""

import json

import numpy as np
import pytest
from prerequisites import import_required

from pytest_infer.datasets.samples import Batch
from pytest_infer.measure.scores.accuracy import Scorer
from pytest_infer.measure.scores.groups import groups_of


def by_class(metrics, predictions, labels):
    scorer = Scorer(metrics, lambda outputs, meta: outputs["y"])
    scorer.add(Batch({}, len(labels), labels, [{"id": ""}] * len(labels)), {"y": predictions})
    scores = scorer.finish()
    rows = scores.per_sample["worst_class"]
    return scores, {group.title: group.of(rows).value() for group in groups_of(rows, None)}


def test_each_classes_ap_is_that_of_pycocotools(shared):
    coco, cocoeval = (import_required(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    truth = coco.COCO(str(shared / "data/coco/instances_val2014_100.json"))
    found = json.loads((shared / "data/coco/instances_val2014_fakebbox100_results.json").read_text())
    predictions = [[dict(each) for each in found if each["image_id"] == image] for image in truth.imgs]
    names = ["map", "map50", "map75", "map_small", "map_large", "mar1", "mar10", "mar_medium"]
    scores, values = by_class(names, predictions, [truth.imgToAnns[image] for image in truth.imgs])

    truth.dataset.setdefault("info", {})
    evaluation = cocoeval.COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    means = evaluation.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    expected = {
        f"class {kind}": mean for kind, mean in zip(evaluation.params.catIds, means, strict=True) if mean >= 0
    }
    assert values == pytest.approx(expected, abs=1e-9)
    assert scores.values["worst_class"] == pytest.approx(min(expected.values()))
    assert [scores.per_sample[name].value() for name in names] == pytest.approx(
        [scores.values[n] for n in names]
    )


def test_each_classes_iou_is_that_of_scikit_learn():
    jaccard_score = import_required("sklearn.metrics").jaccard_score
    predictions, labels = np.random.default_rng(0).integers(4, size=(2, 12, 5, 5))
    expected = jaccard_score(labels.ravel(), predictions.ravel(), average=None)
    assert list(by_class(["miou"], predictions, list(labels))[1].values()) == pytest.approx(expected)
