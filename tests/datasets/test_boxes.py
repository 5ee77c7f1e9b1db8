"""Datasets in COCO's and YOLO's formats give the same boxes, however their files are spelt."""

import json
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from pytest_infer import Dataset, InputError
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.measure.scores.accuracy import Scorer
from pytest_infer.measure.scores.coco import CocoBoxes

NAMES = {1: "person", 3: "no", 7: "car"}
SIZE = (80, 40)


@pytest.fixture
def coco(tmp_path):
    """Twelve images in both formats. Every fourth holds nothing."""
    rng, images, boxes = np.random.default_rng(0), [], []
    for folder in ("images/val", "labels/val"):
        (tmp_path / folder).mkdir(parents=True)
    for number in range(12):
        Image.new("RGB", SIZE, number).save(tmp_path / f"images/val/{number:02}.png")
        images.append({"id": number, "file_name": f"{number:02}.png", "width": 80, "height": 40, "site": "a"})
        lines = []
        for _ in range(number % 4):
            (x, y, w, h), kind = rng.integers(5, 20, 4).tolist(), int(rng.integers(3))
            boxes.append({"image_id": number, "category_id": list(NAMES)[kind], "bbox": [x, y, w, h]})
            lines.append(f"{kind} {(x + w / 2) / 80} {(y + h / 2) / 40} {w / 80} {h / 40}\n")
        if lines:
            (tmp_path / f"labels/val/{number:02}.txt").write_text("".join(lines))
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: [person, no, car]\n")
    categories = [{"id": number, "name": name} for number, name in NAMES.items()]
    return {"images": images, "annotations": boxes, "categories": categories}


def from_coco(folder, content, encoding="utf-8", **arguments):
    (folder / "a.json").write_text(json.dumps(content), encoding=encoding)
    return Dataset.from_coco(folder / "images/val", folder / "a.json", **arguments)


def read(dataset, folder):
    with closing(SampleStore(folder)) as store:
        samples = store.open(dataset)
        return list(samples.batches(samples.subset(None), 1)), samples.class_names


def boxes_of(dataset, folder):
    batches, names = read(dataset, folder)
    return [
        [(names[e["category_id"]], np.round(e["bbox"], 4).tolist()) for e in b.labels[0]] for b in batches
    ]


def scored(dataset, folder, detect, metrics=("map",)):
    batches, names = read(dataset, folder)
    scorer = Scorer(metrics, lambda outputs, meta: detect(meta))
    scorer.name_classes(names)
    for batch in batches:
        scorer.add(batch, {"y": np.zeros(1)})
    return scorer.finish()


def detector(coco, class_of):
    def detect(meta):
        own = [each for each in coco["annotations"] if each["image_id"] == int(meta["path"].stem)]
        found = [
            {
                "bbox": np.add(e["bbox"], [1.3, 0, 0, 0]),
                "category_id": class_of(e["category_id"]),
                "score": 0.5,
            }
            for e in own
        ]
        return found or [{"bbox": [0, 0, 9, 9], "category_id": class_of(1), "score": 0.9}]

    return detect


def test_both_formats_give_one_map_with_numbers_or_names(coco, tmp_path):
    by_place, yolo = detector(coco, list(NAMES).index), Dataset.from_yolo(tmp_path / "data.yaml")
    results = [
        scored(from_coco(tmp_path, coco), tmp_path, detector(coco, int)),
        scored(from_coco(tmp_path, coco), tmp_path, detector(coco, lambda number: NAMES[number].upper())),
        scored(from_coco(tmp_path, coco, classes=list(NAMES.values())), tmp_path, by_place),
        scored(yolo, tmp_path, by_place),
    ]
    assert 0.3 < results[0].values["map"] < 0.9
    assert [each.values["map"] for each in results] == pytest.approx([results[0].values["map"]] * 4)
    assert {each.per_sample["map"].names for each in results} == {("person", "no", "car")}


def test_one_class_under_another_number_is_refused(coco, tmp_path):
    coco["annotations"] = [each | {"category_id": 1} for each in coco["annotations"]]
    with pytest.raises(InputError, match=r"Class 1 is found as 0.*classes="):
        scored(from_coco(tmp_path, coco), tmp_path, detector(coco, lambda number: 0))


def test_cocos_twelve_figures(shared, tmp_path):
    folder = shared / "data/coco"
    content = json.loads((folder / "instances_val2014_100.json").read_text())
    found = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    for each in content["images"]:
        Image.new("L", (each["width"], each["height"])).save(tmp_path / each["file_name"])
    dataset = Dataset.from_coco(tmp_path, folder / "instances_val2014_100.json", preprocess=lambda image: [0])
    scores = scored(
        dataset,
        tmp_path,
        lambda meta: [e for e in found if e["image_id"] == meta["image_id"]],
        CocoBoxes.offers,
    )
    expected = json.loads((folder / "pycocotools_bbox_stats.json").read_text())
    assert [scores.values[name] for name in CocoBoxes.offers] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("images", lambda each: {"file_name": "C:\\set\\val\\" + each["file_name"].upper()}),
        ("images", lambda each: {"id": str(each["id"]), "width": 80.0, "height": "40"}),
        ("annotations", lambda each: {"bbox": list(map(str, each["bbox"])), "iscrowd": False, "area": None}),
        ("annotations", lambda each: {"category_id": float(each["category_id"])}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_spellings_of_coco(coco, tmp_path, part, change, encoding):
    clean = boxes_of(from_coco(tmp_path, coco), tmp_path)
    coco[part] = [each | change(each) for each in coco[part]]
    coco["images"].reverse()
    assert boxes_of(from_coco(tmp_path, coco, encoding), tmp_path) == clean
    assert clean[0] == []


@pytest.mark.parametrize(
    ("part", "change", "said"),
    [
        ("images", {"file_name": "gone.png"}, "'gone.png', which is not in"),
        ("images", {"file_name": "01.png"}, "one file as two images"),
        ("images", {"id": 1}, "more than one image"),
        ("images", {"width": 40, "height": 80}, "boxes for 40 by 80"),
        ("annotations", {"image_id": 99}, "image_id 99"),
        ("annotations", {"category_id": 2}, "category_id 2"),
        ("annotations", {"bbox": [9, 9, -1, 2]}, "not x, y, width and height"),
        ("annotations", {"bbox": None}, "not in COCO's format"),
    ],
)
def test_faults_of_coco_are_named(coco, tmp_path, part, change, said):
    coco[part][0] |= change
    with pytest.raises(InputError, match=said):
        read(from_coco(tmp_path, coco), tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffpath: /content/elsewhere\r\nVal: images\\val\r\nnames:\r\n  0: person\r\n  1: no\r\n  2: "
        "car\r\n",
        "valid: ../images/val\nnc: 3\nnames: ['person', 'no', 'car']",
        "path: images\nval: [val]\nnames: [person, no, car]",
        "val: val.txt\nnames: [person, no, car]",
    ],
)
def test_other_spellings_of_yolo(coco, tmp_path, text):
    (tmp_path / "data.yaml").write_bytes(text.encode())
    (tmp_path / "val.txt").write_text("".join(f"./images/val/{number:02}.png\n\n" for number in range(12)))
    for file in list(tmp_path.glob("labels/val/*")):
        rows = file.read_text().replace(" ", "\t")
        file.unlink()
        file.with_suffix(".TXT").write_bytes(("\ufeff" + rows + "\n" + rows).replace("\n", "\r\n").encode())
    (tmp_path / "labels/val/00.txt").touch()
    expected = boxes_of(from_coco(tmp_path, coco), tmp_path)
    assert boxes_of(Dataset.from_yolo(tmp_path / "data.yaml"), tmp_path) == expected


def test_an_outline_gives_its_box_and_a_rotated_image_its_upright_size(coco, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 80)).save(tmp_path / "images/val/00.png", exif=exif)
    (tmp_path / "labels/val/00.txt").write_text("2 0.1 0.5 0.5 0.25 0.3 0.75")
    assert boxes_of(Dataset.from_yolo(tmp_path / "data.yaml"), tmp_path)[0] == [("car", [8, 10, 32, 20])]


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("labels/val/01.txt", "0 40 20 10 10", "line 1: these are not shares"),
        ("labels/val/01.txt", "3 0.5 0.5 0.1 0.1", "names no class 3"),
        ("labels/val/01.txt", "0 0,5 0,5 0,1 0,1", "decimal points"),
        ("labels/val/01.txt", "0 0.5 0.5 0.1 0.1 0.9", "no confidence"),
        ("data.yaml", "train: images/val\nnames: [a]", "has no split 'val'"),
        ("data.yaml", "val: images/gone\nnames: [a]", "there is no"),
        ("data.yaml", "val: images/val", "does not name its classes"),
        ("data.yaml", "val: [", "not valid YAML"),
    ],
)
def test_faults_of_yolo_are_named(coco, tmp_path, file, text, said):
    (tmp_path / file).write_text(text)
    with pytest.raises(InputError, match=said):
        read(Dataset.from_yolo(tmp_path / "data.yaml"), tmp_path)


def test_labels_that_are_nowhere_do_not_pass_for_empty_images(coco, tmp_path):
    (tmp_path / "labels").rename(tmp_path / "boxes")
    with pytest.raises(InputError, match=r"No image of .* has a file of labels"):
        read(Dataset.from_yolo(tmp_path / "data.yaml"), tmp_path)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (lambda x, y, w, h: [x / 80, y / 40, w / 80, h / 40], "shares from 0 to 1"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "two corners"),
    ],
)
def test_boxes_of_another_convention_are_refused(coco, tmp_path, written, said):
    for box in coco["annotations"]:
        box["bbox"] = written(*box["bbox"])
    with pytest.raises(InputError, match=said):
        read(from_coco(tmp_path, coco), tmp_path)


def test_no_yolo_labels_are_lost_in_silence(coco, tmp_path):
    def boxes():
        return boxes_of(Dataset.from_yolo(tmp_path / "data.yaml"), tmp_path)

    expected = boxes()
    (tmp_path / "labels/val/01.txt").rename(tmp_path / "labels/val/01.png.txt")
    assert boxes() == expected
    (tmp_path / "images/more").mkdir()
    Image.new("RGB", SIZE).save(tmp_path / "images/more/a.png")
    (tmp_path / "data.yaml").write_text("val: [images/val, images/more]\nnames: [person, no, car]\n")
    with pytest.raises(InputError, match="there is no folder"):
        boxes()
    (tmp_path / "labels/more").mkdir()
    assert boxes() == [*expected, []]
    (tmp_path / "labels/more/a.txt").write_text("0 0.5 0.5 0.2 0.2 0.4 0.4 1 0.6 0.6 0\n")
    with pytest.raises(InputError, match="kpt_shape"):
        boxes()
