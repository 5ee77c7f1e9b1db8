"""What an ONNX graph shows about the meaning of its outputs."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import onnx

from pytest_infer.models.onnx.dataflow import range_of, stored_tensors

# These put a constant's minus infinity into their result, or carry it on.
_CARRYING = {
    "Where",
    "Add",
    "Pad",
    "Concat",
    "ScatterND",
    "ScatterElements",
    "LogSoftmax",
    "Min",
    "Cast",
    "CastLike",
}
_CARRYING |= {
    "Identity",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Expand",
    "Tile",
    "Trilu",
}
_CARRYING |= {"Slice", "Split", "Gather", "GatherElements", "TopK"}


def masked_outputs(path: Path) -> set[str]:
    """The outputs that a constant of minus infinity reaches, as when a policy rules an action out."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    stored = stored_tensors(model)
    masked = {name for name, tensor in stored.items() if range_of(tensor)[0] == -math.inf}
    for node in model.graph.node:
        # A temperature scales masked logits, and they stay masked.
        is_scaled = node.op_type in ("Div", "Mul", "Sub") and node.input[0] in masked - stored.keys()
        if is_scaled or (node.op_type in _CARRYING and masked.intersection(node.input)):
            masked.update(node.output)
    return masked & {value.name for value in model.graph.output}


def mapped_classes(path: Path) -> dict[str, list[Any]]:
    """For each result of a ZipMap, its keys in sorted order."""
    classes: dict[str, list[Any]] = {}
    for node in onnx.load(path, format="protobuf", load_external_data=False).graph.node:
        if node.op_type == "ZipMap":
            keys = [key for each in node.attribute for key in (*each.ints, *map(bytes.decode, each.strings))]
            classes[node.output[0]] = sorted(keys)
        elif node.op_type == "Identity" and node.input[0] in classes:
            classes[node.output[0]] = classes[node.input[0]]
    return classes
