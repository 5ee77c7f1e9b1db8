"""Finds the axis of each input and output that runs over the samples of a batch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_infer.errors import InputError, suggest

Axis = int | None
"""None stands for a tensor that has no batch axis."""
Stated = Axis | Mapping[str, Axis] | Literal["auto"]
"""What `Model(batch_axis=)` takes."""
Shape = Sequence[int | str | None] | None
"""A dynamic axis is its name or None. The shape is None where even the rank is unknown."""

ADVICE = (
    "Say where the batch is with Model(batch_axis=): a number, None for no batch axis, or a dict by name."
)

# An expression such as "batch*beams" is not the batch.
_BATCH = re.compile(r"(?i)[\w .-]*batch[\w -]*|bs|bsz|b")
_NOT_BATCH = re.compile(r"(?i).* x .*|.*_x_.*|.*times.*")
_TIME = re.compile(
    r"(?i)[tl]|(.*[_ ])?(time|timesteps?|seq|seqlen|sequence|steps|frames|tokens|len|length)([_ ].*)?"
)
_PICTURE_AXIS = re.compile(r"(?i)[hc]|(.*_)?(height|channels?)")
# Exporters make such names up, so they say nothing about an axis.
_GENERATED = re.compile(r"(?i).*(unk|dynamic|dim|\d|none|\?).*|")
_MIN_SIDE = 16
_MIN_SIGNAL = 65


@dataclass(frozen=True)
class Signature:
    """The shapes that a model declares, by the name of each input and output."""

    inputs: Mapping[str, Shape] = field(default_factory=dict)
    outputs: Mapping[str, Shape] = field(default_factory=dict)
    selects: bool = False
    """True if it has an operator such as NonMaxSuppression, whose count of results depends on the data."""


@dataclass(frozen=True)
class BatchAxes:
    """Where one model has its batch. Get one from `find`. The default has it first in every tensor."""

    signature: Signature = field(default_factory=Signature)
    stated: Stated = "auto"
    inputs: Mapping[str, tuple[Axis, ...]] = field(default_factory=dict)
    """Each input's axis. Where its declaration leaves several, the likeliest comes first."""
    question: str | None = None
    """Set if not even the count of samples in a call can be told from the declarations."""
    note: str | None = None
    """What was assumed."""

    def of_input(self, name: str, rank: int | None = None) -> tuple[Axis, ...]:
        """`rank` is that of the whole batch, and serves a model that declares no shapes."""
        if name in self.inputs:
            return self.inputs[name]
        axis = _stated_for(self.stated, name)
        axis = 0 if isinstance(axis, str) else axis
        if axis is None or rank is None:
            return (axis,)
        return (axis % rank if -rank <= axis < rank else None,)

    @property
    def likeliest(self) -> dict[str, Axis]:
        return {name: axes[0] for name, axes in self.inputs.items()}

    @property
    def is_unbatched(self) -> bool:
        """True if a call is always one sample."""
        axes = set(self.likeliest.values())
        return (axes == {None} and not self.question) if axes else self.stated is None

    @property
    def fixed_size(self) -> int | None:
        """The only batch size that the declarations allow, if there is one."""
        if self.is_unbatched:
            return 1
        sizes = [
            (self.signature.inputs[name] or [None] * (axis + 1))[axis]
            for name, axis in self.likeliest.items()
            if axis is not None
        ]
        fixed = [size for size in sizes if isinstance(size, int)]
        return fixed[0] if fixed and fixed == sizes else None

    def require_answer(self) -> None:
        if self.question:
            raise InputError(f"{self.question} {ADVICE}")

    def is_stated_for(self, name: str) -> bool:
        return isinstance(self.stated, Mapping) and name in self.stated

    def of_output(self, name: str, shape: Sequence[int], batch: int) -> list[int]:
        """The axes of an output of this shape that may run over the samples. There may be none."""
        declared = self.signature.outputs.get(name)
        declared = declared if declared and len(declared) == len(shape) else ()
        axes: Sequence[int]
        if self.is_stated_for(name):
            axis = _stated_for(self.stated, name)
            axes = [axis % len(shape)] if isinstance(axis, int) and -len(shape) <= axis < len(shape) else []
        elif self.is_unbatched:
            axes = []
        elif named := [axis for axis, size in enumerate(declared) if self._is_batch_name(size)]:
            axes = named[:1]
        elif self.may_count_findings(name) and not _GENERATED.fullmatch(str(declared[0] if declared else "")):
            axes = []
        else:
            axes = self._unnamed_output_axes(declared)
        return [axis for axis in axes if axis < len(shape) and shape[axis] == batch]

    def may_count_findings(self, name: str) -> bool:
        """True for an output whose first axis may have a row for each detection, whatever its name."""
        declared = self.signature.outputs.get(name) or [None]
        return self.signature.selects and not self.is_stated_for(name) and not isinstance(declared[0], int)

    def _unnamed_output_axes(self, declared: Sequence[int | str | None]) -> list[int]:
        dynamic = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        # Many exports declare a first axis of 1 that does follow the batch.
        if dynamic and dynamic[0] and declared[0] != 1 and not (self.fixed_size or self.signature.selects):
            return dynamic
        used = {axis for axis in self.likeliest.values() if axis is not None}
        used = used or {axis for axis in _stated_axes(self.stated) if axis >= 0}
        axes = [0] if 0 in used else [*sorted(used), 0]
        return [axis for axis in axes if axis in dynamic] or axes if len(axes) > 1 else axes

    def _is_batch_name(self, size: int | str | None) -> bool:
        if not isinstance(size, str):
            return False
        shapes = self.signature.inputs
        own = [(shapes[name] or ())[at : at + 1] for name, (at, *_) in self.inputs.items() if at is not None]
        return _says_batch(size) or any(size in each for each in own)


def find(signature: Signature, stated: Stated, batch: int) -> BatchAxes:
    """`batch` is the case's size, which settles whether a fixed first axis is a batch where both may hold."""
    known = _stated_inputs(signature, stated)
    shapes = {name: shape for name, shape in signature.inputs.items() if shape and name not in known}
    inputs: dict[str, tuple[Axis, ...]] = {
        name: (known.get(name, 0 if shape is None else None),) for name, shape in signature.inputs.items()
    }
    names = _batch_names(signature, known)
    for name, shape in list(shapes.items()):
        if found := [axis for axis, size in enumerate(shape) if size in names]:
            inputs[name] = (found[0],)
            del shapes[name]
    # An unnamed dynamic first axis is the batch by convention.
    for name, shape in list(shapes.items()):
        if _is_open(shape[0]) and not (names and isinstance(shape[0], str)):
            inputs[name] = (0,)
            del shapes[name]
    if not shapes or any(axes != (None,) for axes in inputs.values()):
        inputs |= {name: _beside_a_batch(shape) for name, shape in shapes.items()}
        return _doubted_by_outputs(BatchAxes(signature, stated, inputs))
    if all(isinstance(shape[0], int) for shape in shapes.values()):
        return _with_fixed_first_axes(BatchAxes(signature, stated, inputs), shapes, batch)
    return _with_no_batch_name(BatchAxes(signature, stated, inputs), shapes)


def require_known_names(signature: Signature, stated: Stated) -> None:
    if isinstance(stated, Mapping) and signature.inputs and signature.outputs:
        names = [*signature.inputs, *signature.outputs]
        for name in sorted(stated.keys() - set(names)):
            raise InputError(
                f"Model(batch_axis=) names {name!r}, which is no input or output. {suggest(name, names)}"
            )


def described(shape: Shape) -> str:
    if shape is None:
        return "of any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _stated_for(stated: Stated, name: str) -> Axis | Literal["auto"]:
    return stated.get(name, "auto") if isinstance(stated, Mapping) else stated


def _stated_axes(stated: Stated) -> list[int]:
    return [
        axis for axis in (stated.values() if isinstance(stated, Mapping) else [stated]) if type(axis) is int
    ]


def _stated_inputs(signature: Signature, stated: Stated) -> dict[str, Axis]:
    """One number for the whole model leaves out the inputs that have too few axes for it."""
    known: dict[str, Axis] = {}
    for name, shape in signature.inputs.items():
        if isinstance(axis := _stated_for(stated, name), str):
            continue
        if axis is None or (shape is None and axis >= 0):
            known[name] = axis
        elif shape and -len(shape) <= axis < len(shape):
            known[name] = axis % len(shape)
        elif isinstance(stated, Mapping):
            raise InputError(
                f"Model(batch_axis=) gives {name!r} the axis {axis}, and it is {described(shape)}."
            )
    if isinstance(stated, int) and signature.inputs and not known:
        raise InputError(f"Model(batch_axis={stated}) fits no input, since none has that many axes.")
    return known


def _says_batch(size: int | str | None) -> bool:
    return isinstance(size, str) and bool(_BATCH.fullmatch(size)) and not _NOT_BATCH.fullmatch(size)


def _is_open(size: int | str | None) -> bool:
    """True for a dynamic axis that its name does not rule out as the batch."""
    return size is None or (
        isinstance(size, str) and not _TIME.fullmatch(size) and not _PICTURE_AXIS.fullmatch(size)
    )


def _batch_names(signature: Signature, known: Mapping[str, Axis]) -> set[str]:
    shapes = {name: shape for name, shape in signature.inputs.items() if shape}
    stated = [shapes[name][axis] for name, axis in known.items() if axis is not None and name in shapes]
    unstated = [shape for name, shape in shapes.items() if name not in known]
    candidates = (
        stated + [size for shape in unstated for size in shape if _says_batch(size)],
        # PyTorch's documents call a time-major input [T, N, C] or [L, N, H].
        [s[1] for s in unstated if _TIME.fullmatch(str(s[0])) and s[1:2] and s[1] in ("N", "n")],
        [shape[0] for shape in unstated if _is_open(shape[0])],
    )
    return next((names for each in candidates if (names := {n for n in each if isinstance(n, str)})), set())


def _beside_a_batch(shape: Sequence[int | str | None]) -> tuple[Axis, ...]:
    """The candidates for an input that lacks the batch's name. A sample's rank tells them apart."""
    if isinstance(shape[0], int):
        return (None, *(axis for axis, size in enumerate(shape) if _is_open(size)), 0)
    return (0, None) if _is_open(shape[0]) else (None, 0)


def _doubted_by_outputs(axes: BatchAxes) -> BatchAxes:
    """Asks if the outputs drop the first axis of the only input, and lead with its second."""
    signature = axes.signature
    if axes.stated != "auto" or len(signature.inputs) != 1:
        return axes
    ((name, shape),) = signature.inputs.items()
    outputs = [each for each in signature.outputs.values() if each]
    if not shape or len(shape) < 2 or axes.inputs[name] != (0,) or _says_batch(shape[0]) or shape[0] == "N":
        return axes
    leads = isinstance(shape[1], str) and any(each[0] == shape[1] for each in outputs)
    if not leads or shape[0] == shape[1] or any(shape[0] in each for each in outputs):
        return axes
    return BatchAxes(signature, axes.stated, {name: (0, 1)}, _question(name, shape))


def _question(name: str, shape: Shape) -> str:
    return f"Input {name!r} is {described(shape)}, which does not show which axis, if any, is the batch."


def _is_picture(shape: Shape) -> bool:
    if not shape or len(shape) != 3:
        return False
    sides = shape[1:] if shape[0] == 3 else shape[:2] if shape[2] == 3 else [0]
    return all(not isinstance(side, int) or side >= _MIN_SIDE for side in sides)


def _with_fixed_first_axes(
    axes: BatchAxes, shapes: Mapping[str, Sequence[int | str | None]], batch: int
) -> BatchAxes:
    name, shape = next(iter(shapes.items()))
    size, outputs = int(shape[0] or 0), list(axes.signature.outputs.values())
    carrying = [each for each in outputs if each and each[0] == size]
    could_carry = not outputs or any(
        each is None or (each and not isinstance(each[0], int)) for each in outputs
    )
    is_signal = len(shape) == 1 and size >= _MIN_SIGNAL
    is_one_sample = is_signal or (
        _is_picture(shape) and all(_is_picture(each) or len(each) == 1 for each in carrying)
    )

    def result(*candidates: Axis, question: str | None = None, note: str | None = None) -> BatchAxes:
        inputs = {
            key: candidates if each[0] == size else _beside_a_batch(each) for key, each in shapes.items()
        }
        return BatchAxes(axes.signature, axes.stated, {**axes.inputs, **inputs}, question, note)

    if size == 1 or not (is_one_sample or not (carrying or could_carry)):
        others = {key: (0,) for key, each in shapes.items() if each[0] == batch}
        note = _first_axis_note(name, shape) if size != 1 and _is_picture(shape) else None
        return BatchAxes(axes.signature, axes.stated, {**result(0).inputs, **others}, note=note)
    if (
        not is_one_sample
        and len(shape) > 1
        and any(each and each[1:] and each[0] == shape[1] for each in outputs)
    ):
        return result(1, None, question=_question(name, shape))
    if batch == size and not (is_one_sample and outputs and not carrying):
        return result(0, note=_first_axis_note(name, shape))
    return result(None, note=_no_batch_note(name, shape))


def _with_no_batch_name(axes: BatchAxes, shapes: Mapping[str, Sequence[int | str | None]]) -> BatchAxes:
    """Every dynamic first axis is named as time is, or as a picture's side or channels."""
    name, shape = next((key, each) for key, each in shapes.items() if not isinstance(each[0], int))
    inputs = {**axes.inputs, **{key: _beside_a_batch(each) for key, each in shapes.items()}}
    if fixed := {key: (0,) for key, each in shapes.items() if each[0] == 1 and each[1:]}:
        inputs |= {name: (0, 1, None) if len(shape) > 1 else (0, None), **fixed}
        return BatchAxes(axes.signature, axes.stated, inputs)
    if _PICTURE_AXIS.fullmatch(str(shape[0])) and len(shape) == 3:
        return BatchAxes(axes.signature, axes.stated, inputs, note=_no_batch_note(name, shape))
    outputs = axes.signature.outputs.values()
    keeps_rows = not outputs or any(
        each is None or (each and not isinstance(each[0], int)) for each in outputs
    )
    time_major = len(shape) in (2, 3) and (_is_open(shape[1]) or (shape[1] == 1 and len(shape) == 3))
    inputs[name] = (0, 1, None) if time_major else (0, None)
    if time_major or not keeps_rows:
        return BatchAxes(axes.signature, axes.stated, inputs, _question(name, shape))
    note = _first_axis_note(name, shape)
    return BatchAxes(axes.signature, axes.stated, inputs, note=note)


def _first_axis_note(name: str, shape: Shape) -> str:
    return (
        f"the first axis of {name!r}, {described(shape)}, is taken for the batch; "
        "Model(batch_axis=0) confirms that"
    )


def _no_batch_note(name: str, shape: Shape) -> str:
    return (
        f"{name!r}, {described(shape)}, is taken to have no batch axis, so a call is one sample; "
        "Model(batch_axis=None) confirms that"
    )
