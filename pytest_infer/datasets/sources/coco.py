"""Datasets in COCO's format: a folder of images, and one JSON file of their boxes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_infer.datasets.sources.base import RawSample
from pytest_infer.datasets.sources.boxes import Box, BoxSource
from pytest_infer.datasets.sources.images import FileFinder
from pytest_infer.errors import InputError
from pytest_infer.storage import json_text
from pytest_infer.storage.text import LFS_POINTER, lfs_pointer, unreadable

_MAX_BYTES = 10**9
_PARTS = ("images", "annotations", "categories")


class CocoSource(BoxSource):
    """The samples of `from_coco`, in the order of their ids."""

    def __init__(self, path: Path, labels: Path, classes: Any, decodes: bool) -> None:
        self._file = labels
        content = _read(labels)
        with self._reading("images"):
            images = self._by_id(content["images"], "image")
            self._records = sorted(images.values(), key=lambda each: (len(str(each["id"])), str(each["id"])))
        with self._reading("categories"):
            categories = self._by_id(content["categories"], "category")
            names = {int(each["id"]): str(each.get("name", each["id"])) for each in categories.values()}
        boxes: dict[str, list[Box]] = {key: [] for key in images}
        with self._reading("annotations"):
            for each in content["annotations"]:
                for key, known in (("image_id", images), ("category_id", categories)):
                    if _key(each[key]) not in known:
                        raise ValueError(f"one has the {key} {each[key]!r:.60}, which the file does not list")
                boxes[_key(each["image_id"])].append(_box(each))
        with self._reading("annotations"):
            _require_pixels([(box, images[key]) for key, own in boxes.items() for box in own])
        used = sorted({box["category_id"] for each in boxes.values() for box in each})
        numbers = self._number_classes({number: names[number] for number in used}, classes, labels)
        for box in (box for each in boxes.values() for box in each):
            box["category_id"] = numbers[box["category_id"]]
        finder = FileFinder(path)
        with self._reading("images"):
            entries = [(self._locate(finder, each), boxes[_key(each["id"])]) for each in self._records]
        if len({name for name, _ in entries}) < len(entries):
            raise InputError(
                f"{labels} lists one file as two images, so each lacks the other's boxes. Merge them."
            )
        super().__init__(labels.name, path, entries, decodes)

    def read(self, index: int) -> RawSample:
        raw, record = super().read(index), self._records[index]
        # The label is a copy, since a user's metric may change it.
        label = [dict(box) for box in raw.label]
        row = {key: cell for key, cell in record.items() if key != "id"}
        return replace(raw, label=label, meta={**raw.meta, "image_id": record["id"], "row": row})

    def decode(self, raw: RawSample) -> tuple[Any, dict[str, Any]]:
        image, meta = super().decode(raw)
        stated = tuple(meta["row"].get(side) for side in ("width", "height"))
        if "size" in meta and all(stated) and tuple(map(_key, stated)) != tuple(map(_key, meta["size"])):
            raise InputError(
                f"{meta['path']} is {image.width} by {image.height} pixels when upright, and {self._file} "
                f"has its boxes for {stated[0]} by {stated[1]}. Give the images that were annotated, without "
                f"a later resizing or an EXIF rotation."
            )
        return image, meta

    def _locate(self, finder: FileFinder, record: Mapping[str, Any]) -> str:
        written = str(record.get("file_name") or record["coco_url"]).replace("\\", "/")
        # Tools write the path that the image had on their own machine, so its leading folders may be gone.
        parts = [part for part in written.split("/") if part not in ("", ".", "..")]
        for start in range(len(parts)):
            if name := finder.find("/".join(parts[start:])):
                return name
        raise InputError(
            f"{self._file} lists the image {written!r:.200}, which is not in {finder.folder}. Give from_coco "
            "the folder of the images first, and the annotations second."
        )

    def _by_id(self, records: list[Any], kind: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in records:
            if found.setdefault(_key(each["id"]), each) != each:
                raise InputError(
                    f"{self._file} gives the id {each['id']} to more than one {kind}. Renumber them."
                )
        return found

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"one has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{self._file} has {part} that are not in COCO's format: {problem}. Fix or export it again."
            ) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(
                f"{path} is larger than {_MAX_BYTES // 10**9} GB. Give a part of the annotations."
            )
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    if data.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    try:
        content = json_text.loads(data)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON in UTF-8 ({error}). Export it again.") from None
    if isinstance(content, list):
        raise InputError(f"{path} is a list, as COCO's results are. Give the file of annotations.")
    if lacking := [
        part for part in _PARTS if not (isinstance(content, dict) and isinstance(content.get(part), list))
    ]:
        raise InputError(
            f"{path} has no list {lacking[0]!r}. Give COCO's annotations of boxes, with {_PARTS}."
        )
    return dict(content)


def _key(number: object) -> str:
    """The same for 7, 7.0 and "7", since tools differ in how they write a number."""
    return str(number).removesuffix(".0")


def _require_pixels(boxes: Sequence[tuple[Box, Mapping[str, Any]]]) -> None:
    """Refuses boxes, each with its image's record, that all follow another convention than COCO's."""

    def fits_only_as_corners(box: Box, image: Mapping[str, Any]) -> bool:
        left, top, right, bottom = box["bbox"]
        width, height = (float(image.get(side) or math.inf) for side in ("width", "height"))
        overhangs = left + right > 1.1 * width or top + bottom > 1.1 * height
        has_that_area = left + top > 0 and math.isclose(
            box["area"], (right - left) * (bottom - top), rel_tol=1e-3
        )
        return (overhangs or has_that_area) and right <= width + 1 and bottom <= height + 1

    if boxes and all(max(box["bbox"]) <= 1 < float(image.get("width") or 0) for box, image in boxes):
        raise ValueError("every bbox holds shares from 0 to 1, and not pixels")
    are_ordered = all(box["bbox"][0] < box["bbox"][2] and box["bbox"][1] < box["bbox"][3] for box, _ in boxes)
    if are_ordered and any(fits_only_as_corners(*each) for each in boxes):
        raise ValueError("every bbox holds two corners, and not x, y, width and height")


def _box(record: Mapping[str, Any]) -> Box:
    box = [float(each) for each in record["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise ValueError(f"the bbox {record['bbox']!r:.80} is not x, y, width and height")
    area = record.get("area")
    return {
        "bbox": box,
        "category_id": int(_key(record["category_id"])),
        "area": box[2] * box[3] if area is None else float(area),
        "iscrowd": int(record.get("iscrowd") or 0),
    }
