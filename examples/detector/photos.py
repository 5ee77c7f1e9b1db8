"""Draws JPEG files of coloured tiles on a noisy ground, in three formats, with their boxes."""

import io

import numpy as np
from detect import HEIGHT, SIDES, WIDTH
from PIL import Image

COLOURS = ["red", "green", "blue"]
FORMATS = [(480, 640), (360, 640), (640, 480)]


def photo(seed):
    rng = np.random.default_rng(seed)
    height, width = FORMATS[seed % 3]
    pixels, cell = rng.normal(110, 12, (height, width, 3)), round(36 / min(WIDTH / width, HEIGHT / height))
    corners = [(x, y) for x in range(0, width - cell + 1, cell) for y in range(0, height - cell + 1, cell)]
    label = {"boxes": [], "labels": []}
    for x, y in rng.permutation(corners)[: rng.integers(1, 4)].tolist():
        side, colour = round(rng.choice(SIDES) * rng.uniform(0.95, 1.05) * cell / 36), rng.integers(3)
        x, y = (int(start + rng.integers(cell // 9, cell - side - cell // 9 + 1)) for start in (x, y))
        pixels[y : y + side, x : x + side] = 40 + 190 * np.eye(3)[colour]
        label["boxes"].append([x, y, x + side, y + side])
        label["labels"].append(COLOURS[colour])
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG")
    return file.getvalue(), label
