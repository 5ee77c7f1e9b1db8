"""Makes a small picture of a sample that is an image, or that holds one."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional

_SIDE_PIXELS = 160
_MIN_SIDE_PIXELS = 4
_CHANNELS = (3, 4)


def thumbnail(sample: Any) -> str:
    """A JPEG file in base64, or "" if the sample shows nothing."""
    for part in sample.values() if isinstance(sample, Mapping) else [sample]:
        is_image = hasattr(part, "getbands")
        if (pixels := np.asarray(part.convert("RGB")) if is_image else _as_pixels(part)) is not None:
            pillow = import_optional(
                "PIL.Image", "Pillow", extra="images", needed_by="--infer-show-samples", error=InputError
            )
            image, file = pillow.fromarray(pixels), io.BytesIO()
            image.thumbnail((_SIDE_PIXELS, _SIDE_PIXELS))
            image.save(file, "JPEG")
            return base64.b64encode(file.getvalue()).decode()
    return ""


def _as_pixels(part: Any) -> Any:
    """An array of an image's shape as bytes, with its channels last and its full range of values."""
    values = np.asarray(part).squeeze() if hasattr(part, "shape") else np.empty(0)
    if values.ndim == 3 and values.shape[0] in _CHANNELS and values.shape[2] not in _CHANNELS:
        values = np.moveaxis(values, 0, 2)
    is_image = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _CHANNELS)
    if not is_image or values.dtype.kind not in "fiub" or min(values.shape[:2]) < _MIN_SIDE_PIXELS:
        return None
    values = values[..., :3] if values.ndim == 3 else values
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    return (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
