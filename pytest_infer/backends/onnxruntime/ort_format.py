"""Summarises a `.ort` file, the format that ONNX Runtime saves for its small builds."""

from __future__ import annotations

import struct
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from pytest_infer.errors import InputError
from pytest_infer.models.onnx.outline import PRECISIONS_BY_TYPE, OnnxOutline

_IDENTIFIER = b"ORTM"


def is_ort_format(path: Path) -> bool:
    """Checks the magic bytes, because baseline files have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8)[4:] == _IDENTIFIER


def read_ort_outline(path: Path) -> OnnxOutline:
    # The schema's modules import each other from this folder. Importing the folder would also import torch.
    folder = str(Path(str(import_module("onnxruntime").__file__)).parent / "tools" / "ort_format_model")
    sys.path.extend({folder} - set(sys.path))
    schema = import_module("ort_flatbuffers_py.fbs.InferenceSession")
    outline = OnnxOutline()
    try:
        _visit(schema.InferenceSession.GetRootAs(path.read_bytes(), 0).Model().Graph(), outline)
    except (struct.error, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is cut short or damaged. Convert or download it again.") from None
    return outline


def _visit(graph: Any, outline: OnnxOutline) -> None:
    for tensor in map(graph.Initializers, range(graph.InitializersLength())):
        if tensor.DataType() in PRECISIONS_BY_TYPE and any(
            tensor.Dims(at) != 1 for at in range(tensor.DimsLength())
        ):
            outline.weight_precisions.add(PRECISIONS_BY_TYPE[tensor.DataType()])
    for node in map(graph.Nodes, range(graph.NodesLength())):
        outline.operators.add(node.OpType().decode())
        for attribute in map(node.Attributes, range(node.AttributesLength())):
            if branch := attribute.G():
                _visit(branch, outline)
