"""Datasets in YOLO's format: a YAML file, folders of images, and a text file of boxes for each image."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_infer.datasets.imagenet import upright_size
from pytest_infer.datasets.sources.base import RawSample
from pytest_infer.datasets.sources.boxes import BoxSource
from pytest_infer.datasets.sources.images import FileFinder, images_under
from pytest_infer.errors import InputError, suggest
from pytest_infer.extras import import_optional
from pytest_infer.storage.text import TextFile, fold

_MAX_YAML_CHARACTERS = 10**7
# Tools round, and let a box reach a little past the image's edge.
_MOST_OVERHANG = 0.5
_VALIDATION = ("val", "valid", "validation")
_Row = tuple[int, float, float, float, float]
"""A class, and then a box's left, top, width and height as shares of the image's size."""


class YoloSource(BoxSource):
    """The samples of `from_yolo`."""

    def __init__(self, path: Path, split: str, classes: Any, decodes: bool) -> None:
        self._file, self._settings = path, _read(path)
        names = self._names()
        images = list(dict.fromkeys(self._images(split)))
        finder = FileFinder(Path(path.anchor))
        files = [_label_file(image, finder) for image in images]
        labelled = {image.parent for image, file in zip(images, files, strict=True) if file}
        if images and not labelled:
            raise InputError(
                f"No image of {path} has a file of labels, such as {_usual_label_file(images[0])}. Put them "
                "in a folder `labels` beside the folder `images`."
            )
        for image in (image for image, file in zip(images, files, strict=True) if not file):
            if not (expected := _usual_label_file(image).parent).is_dir() and image.parent not in labelled:
                raise InputError(
                    f"No image in {image.parent} has labels, and there is no folder {expected}. Put them "
                    f"there, or make it empty if those images hold nothing."
                )
        rows = [list(dict.fromkeys(self._rows(file, names))) if file else [] for file in files]
        used = sorted({row[0] for each in rows for row in each})
        self._numbers = self._number_classes({number: names[number] for number in used}, classes, path)
        folder = Path(os.path.commonpath([image.parent for image in images] or [path.parent]))
        entries = [
            (image.relative_to(folder).as_posix(), each) for image, each in zip(images, rows, strict=True)
        ]
        super().__init__(path.name, folder, entries, decodes)

    def read(self, index: int) -> RawSample:
        raw = super().read(index)
        width, height = upright_size(raw.content, raw.meta["path"])
        boxes = [
            {"bbox": [x * width, y * height, w * width, h * height], "category_id": self._numbers[kind]}
            for kind, x, y, w, h in raw.label
        ]
        return replace(raw, label=boxes)

    def _names(self) -> dict[int, str]:
        names, count = self._settings.get("names"), self._settings.get("nc", "")
        try:
            if isinstance(names, list | dict):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): str.strip(name) for number, name in pairs}
            return {number: str(number) for number in range(min(int(count), 100_000))}
        except (TypeError, ValueError):
            raise InputError(
                f"{self._file} does not name its classes. Write a line such as `names: [person, car]`."
            ) from None

    def _images(self, split: str) -> Iterator[Path]:
        keys = _VALIDATION if fold(split) in _VALIDATION else (fold(split),)
        places = next(filter(None, map(self._settings.get, keys)), None)
        if not places:
            raise InputError(
                f"{self._file} has no split {split!r}. "
                f"{suggest(split, filter(self._settings.get, self._settings))}"
            )
        for written in places if isinstance(places, list) else [places]:
            if not isinstance(written, str):
                raise InputError(f"{self._file} gives {split!r} no path. Write `{split}: images/{split}`.")
            place = self._find(written, self._roots(), str(self._file))
            if place.is_dir():
                yield from (place / name for name in images_under(place))
                continue
            for number, line in TextFile(place).lines():
                if line.strip():
                    yield self._find(line.strip(), [place.parent, *self._roots()], f"{place}, line {number}")

    def _roots(self) -> list[Path]:
        """Where a split may start. `path` is often right only on the machine that wrote the file."""
        folder, root = self._file.parent, str(self._settings.get("path") or "").replace("\\", "/")
        return [folder / os.path.expanduser(root), folder]  # noqa: PTH111 - Path's version raises on an unknown user.

    @staticmethod
    def _find(written: str, roots: list[Path], where: str) -> Path:
        name = written.replace("\\", "/")
        # Roboflow writes ../valid/images for a folder that is beside the file.
        places = [root / each for each in (name, name.removeprefix("../")) for root in roots]
        if found := next(filter(os.path.exists, places), None):
            return Path(os.path.abspath(found))  # noqa: PTH100 - A linked image has its labels beside the link.
        raise InputError(
            f"{where} names {written!r:.200}, and there is no {places[0]}. Fix that, or `path:`."
        )

    def _rows(self, file: Path, names: dict[int, str]) -> Iterator[_Row]:
        for number, line in TextFile(file).lines():
            if not line.strip():
                continue
            where = f"{file}, line {number}"
            try:
                kind, *values = map(float, line.split())
            except ValueError:
                kind, values = 0, []
            values = values[:4] if "kpt_shape" in self._settings else values
            if (
                len(values) % 3 == 1
                and len(values) > 7
                and {*values[6::3]} <= {0, 1, 2}
                and {*values} - {0, 1}
            ):
                raise InputError(
                    f"{where} has keypoints, so {self._file.name} needs a line such as `kpt_shape: [17, 3]`."
                )
            if len(values) < 4 or len(values) % 2:
                raise InputError(
                    f"{where}: {line.strip()!r:.60} is no box. Write the class, the centre's x and y, the "
                    f"width and the height, with spaces between them, decimal points, and no confidence."
                )
            if kind not in names:
                raise InputError(f"{where}: {self._file.name} names no class {kind:g}. Number them from 0.")
            if not all(-_MOST_OVERHANG <= each <= 1 + _MOST_OVERHANG for each in values):
                raise InputError(
                    f"{where}: these are not shares from 0 to 1. Divide them by the image's size."
                )
            if len(values) == 4:
                x, y, width, height = values
                yield int(kind), x - width / 2, y - height / 2, width, height
            else:
                # These are the corners of an outline.
                xs, ys = values[::2], values[1::2]
                yield int(kind), min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _read(path: Path) -> dict[str, Any]:
    yaml = import_optional("yaml", "PyYAML", extra="yolo", needed_by="Dataset.from_yolo", error=InputError)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises if a parent folder is not readable.
        raise InputError(f"{path} is a folder. Give from_yolo its YAML file, such as data.yaml.")
    text = "\n".join(line for _, line in TextFile(path).lines())
    try:
        # This loader leaves every value as text, so that a class named `no` does not become False.
        content = yaml.load(text, yaml.BaseLoader) if len(text) <= _MAX_YAML_CHARACTERS else None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a dataset of YOLO's. That has keys such as `val:` and `names:`.")
    return {fold(key): value for key, value in content.items()}


def _usual_label_file(image: Path) -> Path:
    folders = list(image.parent.parts)
    if places := [at for at, name in enumerate(folders) if name.lower() == "images"]:
        folders[places[-1]] = "labels"
    return Path(*folders, f"{image.stem}.txt")


def _label_file(image: Path, finder: FileFinder) -> Path | None:
    """None for an image that has no file of labels, which holds nothing."""
    places = [_usual_label_file(image), image.with_suffix(".txt")]
    # Some tools keep the image's suffix in that name.
    places += [each.with_name(f"{image.name}.txt") for each in places]
    names = (finder.find(place.relative_to(finder.folder).as_posix()) for place in places)
    return next((finder.folder / name for name in names if name), None)
