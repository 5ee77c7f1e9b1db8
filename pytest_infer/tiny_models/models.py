"""The kit's ONNX models. They use only layers that every accelerator has, except where that is the point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

Shapes = Mapping[str, Sequence[int]]

IMAGE = (3, 16, 16)
LARGE_IMAGE = (3, 56, 56)
RARE_LAYER = "rare"


class _Builder:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []

    def add(self, kind: str, *inputs: str, name: str | None = None) -> str:
        name = name or f"{kind.lower()}{len(self._nodes)}"
        padding = {"pads": [1] * 4} if kind == "Conv" else {}
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **padding))  # type: ignore[arg-type]
        return name

    def conv(self, source: str, before: int, after: int, name: str | None = None) -> str:
        values = self._random.standard_normal((after, before, 3, 3)) * np.sqrt(2 / (9 * before))
        self._weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{len(self._weights)}"))
        return self.add("Conv", source, self._weights[-1].name, name=name)

    def save(self, path: Path, inputs: Shapes, outputs: Shapes) -> Path:
        declared = [
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
                for name, shape in side.items()
            ]
            for side in (inputs, outputs)
        ]
        graph = helper.make_graph(self._nodes, path.stem, declared[0], declared[1], self._weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), path)
        return path


def stack(
    path: Path, *, width: int = 64, depth: int = 2, image: Sequence[int] = IMAGE, rare: bool = False
) -> Path:
    """Convolutions from `x` to `y`. `rare` puts a layer among them that few accelerators have."""
    model = _Builder()
    tensor = model.add("Relu", model.conv("x", 3, width))
    if rare:
        tensor = model.add("Erf", tensor, name=RARE_LAYER)
    for _ in range(depth):
        tensor = model.add("Relu", model.conv(tensor, width, width))
    model.conv(tensor, width, 4, "y")
    return model.save(path, {"x": image}, {"y": (4, *image[1:])})


def two_by_two(path: Path) -> Path:
    """Like shapes, names out of order, and awkward characters in them, so that a mix-up shows."""
    model = _Builder()
    left, right = model.conv("z:0", 3, 64), model.conv("a/b", 3, 64)
    model.conv(model.add("Relu", model.add("Sub", left, right)), 64, 4, "second/out:0")
    model.conv(model.add("Relu", right), 64, 4, "first")
    result = (4, *IMAGE[1:])
    return model.save(path, {"z:0": IMAGE, "a/b": IMAGE}, {"second/out:0": result, "first": result})
