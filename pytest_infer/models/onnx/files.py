"""Loads and saves whole ONNX models, for the tools that rewrite them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto

# Protobuf ends at 2 GiB, and the tools add to a model.
INLINE_LIMIT_BYTES = 1_500_000_000


def load(path: Path) -> ModelProto:
    """Old exporters list the weights as inputs too, and the tools then leave them as they are."""
    import onnx

    model = onnx.load(path, format="protobuf")
    weights = {weight.name for weight in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)  # The first to allow a weight that is not an input.
    return model


def save(model: ModelProto, path: Path, is_large: bool | None = None) -> None:
    import onnx

    if is_large is None:
        is_large = sum(weight.ByteSize() for weight in model.graph.initializer) > INLINE_LIMIT_BYTES
    onnx.save(model, path, format="protobuf", save_as_external_data=is_large, location=f"{path.name}.weights")
