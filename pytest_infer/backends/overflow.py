"""Decides whether a layer's values overflow fp16, and words the failure."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_infer.errors import EngineError

FP16_OVERFLOW = 65520
"""Values from here on round to infinity in fp16."""


@dataclass(frozen=True)
class Peak:
    """The largest magnitude in one tensor, in one call."""

    place: str
    """Such as "layer fc1 (MatMul)", or "input x"."""
    value: float
    layers: Sequence[str] = ()
    """The layers that write or read the tensor."""
    can_keep_float: bool = False
    """True if naming those layers in `keep_float` makes the tensor fp32."""

    @property
    def overflows(self) -> bool:
        """An infinity that a layer gives in fp32 too is the model's own, such as a mask's."""
        return FP16_OVERFLOW <= self.value < math.inf

    def error(self, fix: str) -> EngineError:
        return EngineError(
            f"fp16 overflows at {self.place}: it reaches {self.value:.6g}, and fp16 ends at 65504. {fix}"
        )


def require_no_overflow(peaks: Sequence[Peak]) -> None:
    """Names the first of `peaks` that overflows, and all the layers that must stay in fp32."""
    if not (found := [peak for peak in peaks if peak.overflows]):
        return
    layers = json.dumps(
        list(dict.fromkeys(name for peak in found for name in peak.layers)), ensure_ascii=False
    )
    fix = (
        f"Add the layers that hold such values to Model(..., keep_float={layers})"
        if all(peak.can_keep_float for peak in found)
        else f"Keep {layers} in fp32 in a file that you convert yourself (keep_float covers only the hidden "
        "values of a model that is derived from ONNX)"
    )
    raise found[0].error(
        f"This CPU computes in fp32, which hides that, and a device with fp16 does not. {fix}, or rescale "
        "that layer or the inputs."
    )
