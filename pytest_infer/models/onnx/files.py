"""Loads and saves whole ONNX models, for the tools that rewrite them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto

# A protobuf file cannot exceed 2 GiB. This limit leaves room for what the tools add to a model.
INLINE_LIMIT_BYTES = 1_500_000_000


def load(path: Path) -> ModelProto:
    """Loads a model, and removes its weights from its inputs.

    Old exporters list weights as inputs too, and the tools do not convert such weights.
    """
    import onnx

    model = onnx.load(path, format="protobuf")
    weights = {weight.name for weight in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)  # From version 4 on, a weight need not be an input.
    return model


def save(model: ModelProto, path: Path, is_large: bool | None = None) -> None:
    import onnx

    if is_large is None:
        is_large = sum(weight.ByteSize() for weight in model.graph.initializer) > INLINE_LIMIT_BYTES
    onnx.save(model, path, format="protobuf", save_as_external_data=is_large, location=f"{path.name}.weights")
