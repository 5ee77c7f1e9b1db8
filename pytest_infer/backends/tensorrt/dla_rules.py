"""Which operators TensorRT can place on a Jetson's DLA, by NVIDIA's documented restrictions.

Each rule returns why an operator cannot run there, or nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_infer.models.onnx.graph import Operator

CHIPS = ("orin", "xavier")
_MAX_BATCH, _MAX_AXIS = 4096, 8192
_ORIN_ONLY = {"Softmax", "Div", "Pow", "Sin", "Cos", "Atan", "Greater", "Less", "ReduceMax", "GlobalMaxPool"}
# Of JetPack 7, only the releases from 7.2.2 on have a compiler for the DLA.
JETPACKS = ("6.1", "6.2", "7", "6.0", "5")
# Orin's DLA has these from TensorRT 8.6.12 on, and JetPack 6.0 has 8.6.2.
_AFTER_JETPACK_6_0 = {"Div", "Pow", "Greater", "Less", "Sin", "Cos", "GlobalMaxPool"}
_INT8_ONLY = {"Equal", "Greater", "Less"}

_Shape = tuple[int, ...]
_Rule = Callable[["Operator", _Shape, _Shape], "str | None"]


def fallbacks(
    operators: Sequence[Operator], chip: str, precision: str, jetpack: str = JETPACKS[0]
) -> dict[str, str]:
    """The operators that need the GPU, each with the reason."""
    reasons = {operator.name: _reason(operator, chip, precision, jetpack) for operator in operators}
    return {name: reason for name, reason in reasons.items() if reason}


def _reason(operator: Operator, chip: str, precision: str, jetpack: str) -> str | None:
    kind = operator.type
    if kind not in _RULES:
        return f"the DLA has no {kind}"
    if chip == "xavier" and kind in _ORIN_ONLY:
        return f"Xavier's DLA has no {kind}"
    if chip == "xavier" and kind == "AveragePool" and not operator.attributes.get("count_include_pad"):
        return "Xavier's DLA averages only with count_include_pad=1"
    if jetpack in ("5", "6.0") and kind in _AFTER_JETPACK_6_0:
        return f"the DLA has {kind} only from JetPack 6.1 on"
    if precision != "int8" and kind in _INT8_ONLY:
        return f"the DLA has {kind} in int8 only"
    inputs = [value for value in operator.inputs if value and not value.constant]
    shapes = [value.shape for value in (*inputs, *operator.outputs) if value.shape is not None]
    if len(shapes) < len(inputs) + len(operator.outputs) or not inputs:
        return f"the shapes of this {kind} are not known before it runs"
    if any(value.dtype not in ("float32", "float16") for value in inputs):
        return f"{kind} on integers"
    for shape in shapes:
        split = max(1, len(shape) - 3)
        if math.prod(shape[:split]) > _MAX_BATCH:
            return f"{kind} has a batch of {math.prod(shape[:split])}, above {_MAX_BATCH}"
        # A dense layer's input is the flattened form of a tensor that fits.
        if max(shape[split:], default=1) > _MAX_AXIS and not (
            kind in ("Gemm", "MatMul") and shape is shapes[0]
        ):
            return f"{kind} has an axis of {max(shape[split:])}, above {_MAX_AXIS}"
    problem = _RULES[kind](operator, shapes[0], shapes[len(inputs)])
    return f"{kind} {problem}" if problem else None


def _above(what: str, sizes: Iterable[int], most: int) -> str | None:
    largest = max(sizes, default=0)
    return f"has {what} of {largest}, above {most}" if largest > most else None


def _image(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    return None if len(source) == len(result) == 4 else "needs 4-D tensors"


def _pointwise(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    # TensorRT keeps the 2-D output of a dense layer as N x C x 1 x 1.
    return None if len(result) in (2, 4) else "needs two spatial axes"


def _constant(operator: Operator, what: str) -> str | None:
    return (
        None
        if all(value is None or value.constant for value in operator.inputs[1:])
        else f"needs constant {what}"
    )


def _kernel(operator: Operator) -> Sequence[int]:
    weights = operator.inputs[1]
    return operator.attributes.get("kernel_shape") or ((weights and weights.shape) or ())[2:]


def _conv(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    kernel, get = _kernel(operator), operator.attributes.get
    overhang = any(pad >= size for pad, size in zip(get("pads", ()), [*kernel, *kernel], strict=False))
    return (
        _image(operator, source, result)
        or _constant(operator, "weights")
        or _above("a kernel", kernel, 32)
        or _above("a stride", get("strides", ()), 8)
        or _above("a dilation", get("dilations", ()), 32)
        or ("has padding that is not less than its kernel" if overhang else None)
    )


def _deconv(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    kernel, get = _kernel(operator), operator.attributes.get
    long_line = sorted(kernel) in ([1, 64], [1, 96], [1, 128])
    return (
        _image(operator, source, result)
        or _constant(operator, "weights")
        or (None if long_line else _above("a kernel", kernel, 22 if len(set(kernel)) == 1 else 32))
        or _above("padding", get("pads", ()), 0)
        or _above("a group count", [get("group", 1)], 1)
        or _above("a dilation", get("dilations", ()), 1)
    )


def _dense(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    return _constant(operator, "weights") or (None if len(source) == 2 else "needs a 2-D input")


def _pool(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    get = operator.attributes.get
    return (
        _image(operator, source, result)
        or _above("a window", get("kernel_shape", ()), 8)
        or _above("padding", get("pads", ()), 7)
        or _above("a stride", get("strides", ()), 16)
    )


def _clip(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    given = [value.values[0] if value and value.values else None for value in operator.inputs[1:]]
    low, high = [*given, None][:2] if given else (operator.attributes.get(end) for end in ("min", "max"))
    fits = low == 0 and (high is None or 1 <= high <= 127)
    return _pointwise(operator, source, result) if fits else "must clip from 0 to between 1 and 127"


def _lrn(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    return None if operator.attributes["size"] in (3, 5, 7, 9) else "needs a window of 3, 5, 7 or 9"


def _concat(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    on_channels = operator.attributes["axis"] % len(result) == 1 and len(operator.inputs) > 1
    return _image(operator, source, result) or (None if on_channels else "joins along the channels only")


def _resize(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    mode = operator.attributes.get("mode", b"nearest").decode()
    scales = [after / before for before, after in zip(source, result, strict=True)]
    if scales[:2] != [1, 1] or any(scale % 1 for scale in scales) or mode == "cubic":
        return "needs whole scales on height and width only, nearest or bilinear"
    return _image(operator, source, result) or _above(
        "a scale", map(int, scales), 32 if mode == "nearest" else 4
    )


def _within_a_sample(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    moves_batch = source[:1] != result[:1] or operator.attributes.get("perm", [0])[0] != 0
    return (
        _image(operator, source, result)
        or _constant(operator, "arguments")
        or ("cannot change the batch axis" if moves_batch else None)
    )


def _softmax(operator: Operator, source: _Shape, result: _Shape) -> str | None:
    length = source[operator.attributes.get("axis", -1)]
    alone = math.prod(source[1:]) == length
    return _pointwise(operator, source, result) or (None if alone else _above("an axis", [length], 1024))


_RULES: dict[str, _Rule] = {
    "Conv": _conv,
    "ConvTranspose": _deconv,
    "Clip": _clip,
    "LRN": _lrn,
    "Concat": _concat,
    "Softmax": _softmax,
    "PRelu": lambda operator, *shapes: _constant(operator, "slopes") or _pointwise(operator, *shapes),
    **dict.fromkeys(("Gemm", "MatMul"), _dense),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(
        ("Reshape", "Transpose", "Slice", "Split", "ReduceMax", "GlobalMaxPool"), _within_a_sample
    ),
    **dict.fromkeys(("Relu", "LeakyRelu", "Sigmoid", "Tanh", "BatchNormalization", "Abs"), _pointwise),
    **dict.fromkeys(("Add", "Sum", "Sub", "Mul", "Div", "Pow", "Max", "Min"), _pointwise),
    **dict.fromkeys(("Sin", "Cos", "Atan", *_INT8_ONLY), _pointwise),
}
