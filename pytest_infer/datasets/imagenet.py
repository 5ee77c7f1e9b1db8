"""Decodes images, and prepares them for ImageNet classifiers. Pillow and numpy are imported late."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.errors import InputError, suggest
from pytest_infer.extras import import_optional
from pytest_infer.storage.text import LFS_POINTER, lfs_pointer

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
_LAYOUTS = ("NCHW", "NHWC")
_ORIENTATION_TAG = 0x0112


def imagenet_preprocess(
    *,
    resize: int = 256,
    crop: int = 224,
    interpolation: str = "bilinear",
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    layout: str = "NCHW",
) -> Callable[[Any], NDArray[Any]]:
    """A `preprocess` that does what torchvision's evaluation recipe does, and gives float32.

    It scales the shorter side to `resize`, cuts out the central `crop` square, divides by 255,
    subtracts `mean` and divides by `std`. It takes a PIL image, or an HWC uint8 array.
    """
    if not (isinstance(resize, int) and isinstance(crop, int) and 0 < crop <= resize):
        raise InputError(f"resize={resize!r}, crop={crop!r}: give whole pixels, with 0 < crop <= resize.")
    for name, value, choices in (
        ("interpolation", interpolation, _INTERPOLATIONS),
        ("layout", layout, _LAYOUTS),
    ):
        if value not in choices:
            raise InputError(f"{name}={value!r} is unknown. {suggest(str(value), choices)}")
    try:
        channels = [(float(mean[at]), float(std[at])) for at in range(max(3, len(mean), len(std)))]
    except (TypeError, ValueError, IndexError):
        channels = []
    if len(channels) != 3 or not all(spread > 0 for _, spread in channels):
        raise InputError(f"mean={mean!r}, std={std!r}: give three numbers each, with std above 0.")

    def preprocess(sample: Any) -> NDArray[Any]:
        import numpy as np

        pillow = _pillow()
        image = _as_rgb(sample if isinstance(sample, pillow.Image) else _from_array(sample))
        width, height = (side * resize // min(image.size) for side in image.size)
        image = image.resize((width, height), pillow.Resampling[interpolation.upper()])
        left, top = round((width - crop) / 2), round((height - crop) / 2)
        pixels = np.asarray(image.crop((left, top, left + crop, top + crop)))
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        planes /= 255
        for plane, (centre, spread) in zip(planes, channels, strict=True):
            plane -= centre
            plane /= spread
        return planes if layout == "NCHW" else np.ascontiguousarray(planes.transpose(1, 2, 0))

    return preprocess


def decode_image(content: bytes, path: Path) -> Image:
    """Decodes an image to RGB, and applies its EXIF rotation."""
    pillow = _pillow()
    from PIL import ImageOps

    if content.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    try:
        with warnings.catch_warnings():
            # Pillow warns of the damaged EXIF data that many valid photos have, and -W error would fail them.
            warnings.simplefilter("ignore")
            image = pillow.open(io.BytesIO(content))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except pillow.UnidentifiedImageError:
        problem = "it is in no format that Pillow knows"
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file.
        problem = str(error)
    raise InputError(f"Cannot decode {path}: {problem}. Replace the image, or take it out of the dataset.")


def upright_size(content: bytes, path: Path) -> tuple[int, int]:
    """The width and height that `decode_image` gives. Only a rotated image is decoded for it."""
    with suppress(Exception), warnings.catch_warnings():  # Decoding explains a damaged file.
        warnings.simplefilter("ignore")
        image = _pillow().open(io.BytesIO(content))
        if image.getexif().get(_ORIENTATION_TAG, 1) == 1:
            return image.width, image.height
    return decode_image(content, path).size


def _as_rgb(image: Image) -> Image:
    import numpy as np

    if image.mode == "F":
        raise InputError("its pixels are floats of unknown range, where 8 or 16 bits are needed")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255, which leaves a white image.
        image = _pillow().fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns if it goes straight to RGB.
    return image if image.mode == "RGB" else image.convert("RGB")


def as_image(sample: Any) -> Image:
    """An RGB image, from one of any mode or from an array."""
    return _as_rgb(sample if hasattr(sample, "getbands") else _from_array(sample))


def _from_array(sample: Any) -> Image:
    import numpy as np

    pixels = np.asarray(sample)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"The image is a {type(sample).__name__} of {pixels.dtype}, shape {pixels.shape}. "
            "Give it a PIL image, or a uint8 array of height, width and channels."
        )
    image: Image = _pillow().fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    return image


def _pillow() -> Any:
    return import_optional(
        "PIL.Image", "Pillow", extra="images", needed_by="Reading images", error=InputError
    )
