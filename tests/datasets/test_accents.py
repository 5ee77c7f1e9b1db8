import numpy as np
import pytest

from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import Batch, SampleStore
from pytest_infer.measure.scores.accuracy import Scorer

JOINED, APART = "caf\u00e9", "cafe\u0301"


def labels_of(dataset, folder):
    store = SampleStore(folder / ".scratch")
    samples = store.open(dataset)
    labels = next(samples.batches(samples.subset(None), len(samples))).labels
    store.close()
    return labels


@pytest.mark.parametrize(("written", "read"), [([JOINED, APART] * 2, JOINED), ([APART] * 4, APART)])
@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("t.csv", "x,label\n", "1,%s\n"), ("t.jsonl", "", '{"x": 1, "label": "%s"}\n')],
)
def test_a_table_gives_each_label_in_one_form(tmp_path, written, read, name, header, row):
    (tmp_path / name).write_text(header + "".join(row % label for label in written), encoding="utf-8")
    assert labels_of(Dataset.from_table(tmp_path / name), tmp_path) == [read] * 4


def test_two_forms_are_one_class_of_images(tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (1, 1))
    for at, name in enumerate((JOINED, APART, "tea")):
        (tmp_path / name).mkdir(exist_ok=True)
        image.save(tmp_path / name / f"{at}.png")
    assert labels_of(Dataset.from_images(tmp_path), tmp_path) == [0, 0, 1]
    assert labels_of(Dataset.from_images(tmp_path, classes=["tea", APART]), tmp_path) == [1, 1, 0]
    (tmp_path / "l.txt").write_text(f"tea/2.png {JOINED}\ntea/2.png {APART}\n", encoding="utf-8")
    assert labels_of(Dataset.from_images(tmp_path / "l.txt"), tmp_path) == [JOINED] * 2


def test_scores_take_both_forms_for_the_same_text():
    names = ["top1", "f1_macro", "exact_match", "squad_f1"]
    scorer = Scorer(names, lambda outputs, meta: JOINED)
    scorer.add(Batch(np.zeros(2), 2, [JOINED, APART], [{"id": 0}, {"id": 1}]), {"y": np.zeros((2, 1))})
    assert scorer.finish().values == dict.fromkeys([*names, "worst_class"], 1)
