"""Fits a user's arrays to a model's inputs, or says how they differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_infer.backends.protocol import Arrays, Tensor
from pytest_infer.errors import InputError, suggest
from pytest_infer.models.batch_axes import described

if TYPE_CHECKING:
    # JetPack 5 has numpy 1.17, which lacks this module.
    from numpy.typing import NDArray


def bind(inputs: object, tensors: Sequence[Tensor] | None) -> Arrays:
    """An array, or a dict of arrays, under the model's names and in its types."""
    if tensors is None:
        named = inputs if isinstance(inputs, Mapping) else {"input": inputs}
        return {str(name): _as_array(name, value) for name, value in named.items()}
    if not isinstance(inputs, Mapping):
        if len(tensors) != 1:
            raise InputError(
                f"One array was given for {len(tensors)} inputs. Give a dict. {expects(tensors)}"
            )
        inputs = {tensors[0].name: inputs}
    for tensor in tensors:
        if tensor.name not in inputs:
            spare = [str(name) for name in inputs if name not in {known.name for known in tensors}]
            advice = f" {suggest(tensor.name, spare)} Rename it." if len(spare) > 1 else ""
            raise InputError(
                f"No array was given for input {tensor.name!r}; the data has {list(inputs)}.{advice} "
                f"{expects(tensors)}"
            )
    return {tensor.name: _fitted(_as_array(tensor.name, inputs[tensor.name]), tensor) for tensor in tensors}


def bind_batch(inputs: object, tensors: Sequence[Tensor] | None) -> Arrays:
    """As `bind`, but a dataset's only array goes to the only input, whatever its name."""
    if tensors is not None and len(tensors) == 1 and isinstance(inputs, Mapping) and len(inputs) == 1:
        (inputs,) = inputs.values()
    return bind(inputs, tensors)


def _as_array(name: object, value: object) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"Input {name!r} is not an array: {error}") from None


def _fitted(values: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    if not fits(values.shape, tensor.shape):
        raise InputError(
            f"Input {tensor.name!r} has shape {list(values.shape)}, but the model expects "
            f"{described_tensor(tensor)}. {_shape_advice(values.shape, tensor.shape or ())}"
        )
    wanted = np.dtype(tensor.dtype)
    kinds = values.dtype.kind + wanted.kind
    if values.dtype == wanted:
        return values
    if kinds == "SO":
        # ONNX Runtime would take the repr of each bytes object for its text.
        return np.char.decode(values, "utf-8", "replace").astype(wanted)
    if kinds in ("ff", "UO"):
        return values.astype(wanted)
    if set(kinds) <= set("iub") and np.array_equal(converted := values.astype(wanted), values):
        return converted
    # Pixels cast to float with no scaling would run, and score at chance.
    raise InputError(
        f"Input {tensor.name!r} is {values.dtype}, but the model expects {described_tensor(tensor)}. "
        f"Convert it in preprocess=, with the scaling that the model was trained on."
    )


def fits(shape: Sequence[object], wanted: Sequence[object] | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(size == want for size, want in zip(shape, wanted, strict=True) if isinstance(want, int))
    )


def _shape_advice(shape: tuple[int, ...], wanted: Sequence[object]) -> str:
    if len(shape) >= 3 and fits((shape[0], shape[-1], *shape[1:-1]), wanted):
        return "The data is channels-last (NHWC) and the model channels-first (NCHW): transpose it."
    if len(shape) >= 3 and fits((shape[0], *shape[2:], shape[1]), wanted):
        return "The data is channels-first (NCHW) and the model channels-last (NHWC): transpose it."
    if shape[1:2] == (1,) and fits((shape[0], *shape[2:]), wanted):
        return "Each sample has an axis too many: preprocess= returns one sample, with no batch axis."
    if shape and fits((shape[0], 1, *shape[1:]), wanted):
        return "The data lacks an axis of size 1, such as the channel: add it."
    if len(shape) + 1 == len(wanted) and fits(shape, wanted[1:]):
        return "The data lacks the batch axis: add it."
    if shape[:1] == (1,) and fits(shape[1:], wanted):
        return "A sample fills the whole input. If the model has no batch axis, say Model(batch_axis=None)."
    return "Resize or reshape it, in preprocess= for a dataset."


def described_tensor(tensor: Tensor) -> str:
    return f"{tensor.name!r}: {tensor.dtype} {described(tensor.shape)}"


def expects(tensors: Sequence[Tensor]) -> str:
    return f"The model expects {', '.join(map(described_tensor, tensors)) or 'no inputs'}."
