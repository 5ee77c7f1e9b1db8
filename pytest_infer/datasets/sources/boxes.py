"""The base of the datasets whose images are labelled with boxes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_infer.datasets.sources.images import ImageFiles, class_number, class_numbers

Box = dict[str, Any]
"""One of COCO's records: `bbox` as x, y, width and height in pixels, `category_id`, `area` and `iscrowd`."""


class BoxSource(ImageFiles):
    """Images whose label is a list of boxes, which is empty for an image that holds nothing."""

    labelled = True

    def _number_classes(self, names: Mapping[int, str], classes: Any, file: Path) -> dict[int, int]:
        """Notes the `names` of the classes that have boxes. Returns the model's number for each of those."""
        numbers = {number: number for number in names}
        if classes is not None:
            by_name = class_numbers(classes, None)
            numbers = {number: class_number(name, by_name, str(file)) for number, name in names.items()}
        uses = Counter({numbers[number]: name for number, name in names.items()}.values())
        self.class_names = {
            numbers[number]: name if uses[name] == 1 else f"{name} ({number})"
            for number, name in names.items()
        }
        return numbers
