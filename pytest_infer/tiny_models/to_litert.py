"""Writes one of the kit's ONNX models as a LiteRT model. It knows the kit's operators only."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from pytest_infer.backends.litert import build
from pytest_infer.backends.litert import model as litert_model

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erf.
_ERF_P = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _table(kind: str, **fields: object) -> Any:
    table = getattr(litert_model.import_schema(), kind + "T")()
    vars(table).update(fields)
    return table


class _Writer:
    """A tensor is known by its index."""

    def __init__(self) -> None:
        self._schema = litert_model.import_schema()
        self._buffers = [_table("Buffer")]
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: list[int] = []

    def activation(self, sample: Sequence[int]) -> int:
        return self._tensor(shape=[1, *sample], shapeSignature=[-1, *sample])

    def constant(self, values: Any, dtype: str = "float32") -> int:
        array = np.ascontiguousarray(values, dtype)
        self._buffers.append(_table("Buffer", data=array.reshape(-1).view(np.uint8)))
        kind = getattr(self._schema.TensorType, dtype.upper())
        return self._tensor(shape=list(array.shape), type=kind, buffer=len(self._buffers) - 1)

    def add(self, kind: str, *inputs: int, sample: Sequence[int] = (), **options: object) -> int:
        """The result has the first input's shape, unless `sample` gives another."""
        code = getattr(self._schema.BuiltinOperator, kind)
        if code not in self._codes:
            self._codes.append(code)
        result = self.activation(sample or self._tensors[inputs[0]].shape[1:])
        operator = _table("Operator", opcodeIndex=self._codes.index(code), inputs=inputs, outputs=[result])
        if kind in ("ADD", "CONV_2D", "DIV", "MUL", "SUB"):
            name = kind.title().replace("_", "") + "Options"
            operator.builtinOptionsType = getattr(self._schema.BuiltinOptions, name)
            operator.builtinOptions = _table(name, **options)
        self._operators.append(operator)
        return result

    def transpose(self, source: int, axes: Sequence[int]) -> int:
        sample = [self._tensors[source].shape[axis] for axis in axes[1:]]
        return self.add("TRANSPOSE", source, self.constant(axes, "int32"), sample=sample)

    def conv(self, source: int, weights: Any) -> int:
        kernel, bias = self.constant(weights.transpose(_CHANNELS_LAST)), self.constant(np.zeros(len(weights)))
        sample = [*self._tensors[source].shape[1:3], len(weights)]
        return self.add("CONV_2D", source, kernel, bias, sample=sample, strideW=1, strideH=1)

    def erf(self, x: int) -> int:
        """LiteRT has no such operator."""

        def by(kind: str, source: int, number: float) -> int:
            return self.add(kind, source, self.constant(number))

        divisor = by("ADD", by("MUL", self.add("ABS", x), _ERF_P), 1)
        series = by("MUL", x, 0)
        for term in _ERF_TERMS:
            series = self.add("DIV", by("ADD", series, term), divisor)
        tail = self.add("MUL", series, self.add("EXP", self.add("NEG", self.add("SQUARE", x))))
        return self.add("MUL", self.add("SIGN", x), by("ADD", self.add("NEG", tail), 1))

    def packed(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> bytes:
        sides = {"inputs": inputs, "outputs": outputs}
        indexes = {side: list(ports.values()) for side, ports in sides.items()}
        named = {
            side: [_table("TensorMap", name=name, tensorIndex=index) for name, index in ports.items()]
            for side, ports in sides.items()
        }
        # The old field is one byte, and 127 in it points to the new one.
        codes = [
            _table("OperatorCode", builtinCode=n, deprecatedBuiltinCode=min(n, 127)) for n in self._codes
        ]
        model = _table(
            "Model",
            version=3,
            operatorCodes=codes,
            subgraphs=[_table("SubGraph", tensors=self._tensors, operators=self._operators, **indexes)],
            buffers=self._buffers,
            signatureDefs=[_table("SignatureDef", signatureKey="serving_default", **named)],
        )
        return build.packed(model)

    def _tensor(self, **fields: object) -> int:
        self._tensors.append(_table("Tensor", name=f"t{len(self._tensors)}", **fields))
        return len(self._tensors) - 1


def convert(path: Path) -> Path:
    source, writer = onnx.load(path).graph, _Writer()
    weights = {weight.name: numpy_helper.to_array(weight) for weight in source.initializer}
    inputs = {
        port.name: writer.activation([dim.dim_value for dim in port.type.tensor_type.shape.dim[1:]])
        for port in source.input
    }
    values = {name: writer.transpose(index, _CHANNELS_LAST) for name, index in inputs.items()}
    for node in source.node:
        operands = [values[name] for name in node.input if name not in weights]
        if node.op_type == "Conv":
            values[node.output[0]] = writer.conv(operands[0], weights[node.input[1]])
        elif node.op_type == "Erf":
            values[node.output[0]] = writer.erf(*operands)
        else:
            values[node.output[0]] = writer.add(node.op_type.upper(), *operands)
    outputs = {port.name: writer.transpose(values[port.name], _CHANNELS_FIRST) for port in source.output}
    target = path.with_suffix(".tflite")
    target.write_bytes(writer.packed(inputs, outputs))
    return target
