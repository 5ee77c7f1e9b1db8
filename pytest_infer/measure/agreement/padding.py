"""Finds the axis of an output that runs over a text's positions, so that its padding can be left out."""

from __future__ import annotations

import re
from typing import Any

from numpy.typing import NDArray

_OF_POSITIONS = re.compile(r"start|end|token|tag", re.IGNORECASE)


def token_axis(name: str, values: NDArray[Any], mask: NDArray[Any]) -> int | None:
    """None for an output that has no value for each position. Axis 0 is the batch."""
    if values.ndim < 2 or len(values) != len(mask):
        return None
    if values.ndim == 2:
        # An embedding or a row of classes may be as long as the text by chance, and must not be cut.
        is_by_position = values.dtype.kind != "f" or _OF_POSITIONS.search(name)
        return 1 if values.shape == mask.shape and is_by_position else None
    # A decoder's cache and its attention have their heads before their positions.
    return next(
        (axis for axis in ((1,) if values.ndim == 3 else (2, 1)) if values.shape[axis] == mask.shape[1]), None
    )
