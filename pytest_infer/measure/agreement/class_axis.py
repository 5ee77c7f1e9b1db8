"""Finds the axis of an output that runs over the classes."""

from __future__ import annotations

from collections.abc import Sequence

Shape = tuple[int, ...]

_IMAGE_RANK = 4


def class_axis(output: Shape, inputs: Sequence[Shape]) -> int | None:
    """The channels of a map of the input image, else the last axis longer than 1. Axis 0 is the batch."""
    long_axes = [axis for axis in range(1, len(output)) if output[axis] > 1]
    image = next((shape for shape in inputs if len(shape) == len(output) >= _IMAGE_RANK and all(shape)), None)
    if image is None or len(long_axes) < 2:
        return long_axes[-1] if long_axes else None
    image_is_channels_first = image[1] < image[-1]
    size = image[2:] if image_is_channels_first else image[1:-1]
    first, last = _is_scaled(output[2:], size), _is_scaled(output[1:-1], size)
    if not (first or last):
        return long_axes[-1]
    axis = 1 if first and (image_is_channels_first or not last) else len(output) - 1
    return axis if axis in long_axes else None


def _is_scaled(size: Shape, original: Shape) -> bool:
    """Whether one factor, with rounding either way, takes every side of `original` to that of `size`."""
    sides = list(zip(size, original, strict=True))
    return max((side - 1) / whole for side, whole in sides) < min((side + 1) / whole for side, whole in sides)
