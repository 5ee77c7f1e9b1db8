"""What ships around the model: decoding, letterboxing and non-maximum suppression."""

import io

import numpy as np
from PIL import Image

HEIGHT, WIDTH, STRIDE = 96, 128, 2
SIDES = (11, 17, 25)
MIN_SCORE, MAX_OVERLAP = 0.4, 0.2


def detect(inputs, run):
    """Takes a batch of JPEG files. Gives each one's rows of x1, y1, x2, y2, score and class."""
    images, scales = zip(*map(letterboxed, inputs["input"]), strict=True)
    maps = run({"image": np.stack(images)})["scores"]
    return {"rows": [boxes_in(each, scale) for each, scale in zip(maps, scales, strict=True)]}


def letterboxed(file):
    photo = Image.open(io.BytesIO(file)).convert("RGB")
    scale = min(WIDTH / photo.width, HEIGHT / photo.height)
    canvas = Image.new("RGB", (WIDTH, HEIGHT), "gray")
    canvas.paste(photo.resize((round(photo.width * scale), round(photo.height * scale))))
    return np.asarray(canvas, np.float32).transpose(2, 0, 1) / 255, scale


def boxes_in(scores, scale):
    channels, rows, columns = np.nonzero(scores > MIN_SCORE)
    centres, halves = (
        STRIDE * np.column_stack([columns, rows]) + 0.5,
        np.take(SIDES, channels % 3)[:, None] / 2,
    )
    boxes = np.hstack([centres - halves, centres + halves]) / scale
    return suppressed(np.column_stack([boxes, scores[channels, rows, columns], channels // 3]))


def suppressed(rows):
    """Keeps the best box, drops those that cover much of it or lie within it, and goes on with the rest."""
    rows, kept = rows[np.argsort(-rows[:, 4])], []
    while len(rows):
        kept.append(best := rows[0])
        shared = (
            (np.minimum(rows[:, 2:4], best[2:4]) - np.maximum(rows[:, :2], best[:2])).clip(0).prod(axis=1)
        )
        areas = (rows[:, 2:4] - rows[:, :2]).prod(axis=1)
        rows = rows[shared <= MAX_OVERLAP * np.minimum(areas, areas[0])]
    return np.reshape(kept, (-1, 6))
