"""Loads a model as a test would, and finds a precision, inputs and batch sizes with which it runs."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

from pytest_infer.backends import fitting
from pytest_infer.backends.protocol import Tensor
from pytest_infer.backends.stored_precision import OTHER_PRECISION
from pytest_infer.cli.init.dummy_inputs import GUESSES, GuessedInput, guess_inputs
from pytest_infer.engine import binding, dummy_inputs
from pytest_infer.engine.progress import Progress
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.session import Session
from pytest_infer.engine.spec import CaseSpec, is_onnx
from pytest_infer.errors import EngineError, InputError, Unsupported
from pytest_infer.models import batch_axes, model_files
from pytest_infer.models.batch_axes import Axis, BatchAxes, Stated, require_known_names
from pytest_infer.models.factory import is_factory
from pytest_infer.models.model import Model, changed
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.models.onnx.signature import read_signature
from pytest_infer.settings import Settings

_FAILURES = (EngineError, InputError, Unsupported)
_TRIED_BATCHES, _TRIED_AXES = 2, 4
# The suite may allow a larger cache than the default, so a trial evicts nothing.
_SETTINGS = Settings(cache_size_bytes=sys.maxsize)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How a model is to be tested."""

    batches: tuple[int, ...]
    precision: str | None = None
    """None for the backend's default."""
    inputs: tuple[GuessedInput, ...] = ()
    batch_axis: Stated = "auto"
    notes: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why the test will not pass as it is."""


class _Waiting(Progress):
    """Says only that it waits for a device, and says so once."""

    _said = False

    def waiting(self, text: str) -> None:
        if not self._said:
            print(text, file=sys.stderr)
            self._said = True


def fit(
    model: Model,
    backend: str,
    options: Mapping[str, Any],
    batches: tuple[int, ...],
    hints: Mapping[str, Sequence[int]],
) -> Fit:
    """Raises if the model does not load. `hints` are shapes to use where they fit an input."""
    with ExitStack() as stack:
        session = stack.enter_context(closing(Session(_SETTINGS, uuid.uuid4().hex, _Waiting())))
        allocator = session.allocator(_SETTINGS, backend)
        stack.callback(allocator.release)
        runner = stack.enter_context(closing(Runner(session, allocator, _SETTINGS)))
        offered = session.inventory.backend(backend).precisions
        spec, tensors, axes = _open(runner, CaseSpec(model, backend, offered[0], 1, options), offered)
        given = {t.name: hints[t.name] for t in tensors if _suits(t, hints.get(t.name), axes)} | model.shapes
        fits = []
        for chosen in islice(_choices(axes, tensors), _TRIED_AXES):
            fits.append(_find_inputs(runner, _with_axes(spec, axes, chosen), tensors, chosen, batches, given))
            if fits[-1].batches == batches and not fits[-1].problem:
                break
        found = min(fits, key=lambda each: (each.problem is not None, -len(each.batches)))
        return replace(
            found,
            precision=None if spec.precision == offered[0] else spec.precision,
            notes=[*_axis_notes(axes, found), *found.notes],
            problem=f"{axes.question} Run init again with --batch-axis." if axes.question else found.problem,
        )


def _open(
    runner: Runner, spec: CaseSpec, offered: Sequence[str]
) -> tuple[CaseSpec, Sequence[Tensor], BatchAxes]:
    """The spec at the precision that the model is stored in, its inputs, and their batch axes."""
    path = model_files.locate(spec.model.path)
    if outline := read_outline(path) if path.is_file() else None:
        offered = offered[:1] if outline.precisions == ["fp32"] else outline.precisions[:1]
    refusals = []
    for precision in offered:
        stored = replace(spec, precision=precision)
        try:
            return stored, *_declared_inputs(runner, stored)
        except _FAILURES as error:
            if not isinstance(error, Unsupported) and OTHER_PRECISION not in str(error):
                raise
            refusals.append(error)
    raise refusals[0]


def _declared_inputs(runner: Runner, spec: CaseSpec) -> tuple[Sequence[Tensor], BatchAxes]:
    # `load` would refuse a model whose fixed batch size is not the one asked for.
    with closing(runner.load_unchecked(runner.build(spec))) as engine:
        if (tensors := engine.reported.inputs) is None:
            return [Tensor(name, "float32", None) for name in spec.model.shapes], engine.axes
    axes = engine.axes
    # A backend that compiles for fixed shapes shows those of this one build, and not the model's.
    declared = None if is_factory(spec.source) else read_signature(spec.model_file())
    if declared and axes.signature != declared and declared.inputs.keys() == {each.name for each in tensors}:
        tensors = [replace(each, shape=declared.inputs[each.name] or each.shape) for each in tensors]
        axes = batch_axes.find(declared, spec.model.batch_axis, spec.batch)
    require_known_names(axes.signature, spec.model.batch_axis)
    binding.sized(tensors, spec.model.shapes, axes)
    return tensors, axes


def _choices(axes: BatchAxes, tensors: Sequence[Tensor]) -> Iterator[dict[str, Axis]]:
    """The batch axes to try. A recurrent state's only dynamic axis is likely the batch, even with no name."""

    def candidates(tensor: Tensor) -> list[Axis]:
        likeliest, *others = axes.of_input(tensor.name)
        return [likeliest] if axes.question else [*filter(None, others), likeliest]

    for chosen in product(*map(candidates, tensors)):
        yield {tensor.name: axis for tensor, axis in zip(tensors, chosen, strict=True)}


def _with_axes(spec: CaseSpec, axes: BatchAxes, chosen: Mapping[str, Axis]) -> CaseSpec:
    """States in the model what its declarations do not settle."""
    stated = spec.model.batch_axis
    if axes.is_unbatched and axes.note:
        stated = None
    elif found := {name: axis for name, axis in chosen.items() if axis != axes.of_input(name)[0]}:
        stated = {**stated, **found} if isinstance(stated, Mapping) else found
    return replace(spec, model=changed(spec.model, batch_axis=stated))


def _axis_notes(axes: BatchAxes, found: Fit) -> list[str]:
    notes = []
    if axes.is_unbatched and axes.note:
        notes.append(
            "The model seems to have no batch axis, so a call is one sample. If it has, give --batch-axis."
        )
    elif axes.note:
        notes.append(
            "The first axis is taken for the batch, though its name does not say so. See --batch-axis."
        )
    if later := [f"{each.name} on axis {each.batch_axis}" for each in found.inputs if each.batch_axis]:
        notes.append(f"The batch is not first in every input: it is in {', '.join(later)}.")
    lengths = (each for each in found.inputs if each.length_of)
    return notes + [f"{each.name} is {each.value}, the length of {each.length_of}." for each in lengths]


def _find_inputs(
    runner: Runner,
    spec: CaseSpec,
    tensors: Sequence[Tensor],
    axes: Mapping[str, Axis],
    batches: tuple[int, ...],
    given: Mapping[str, Sequence[int]],
) -> Fit:
    candidates = list(dict.fromkeys(guess_inputs(tensors, axes, given, *guess) for guess in GUESSES))
    notes, stated = [], spec.model.batch_axis
    sizes = [each.shape[each.batch_axis] for each in candidates[0] if each.batch_axis is not None]
    if sizes and None not in sizes and sizes[0] and batches != (sizes[0],):
        batches = (sizes[0],)
        offer = " To run it at others, give pytest --infer-rebatch." if is_onnx(spec.model_file()) else ""
        notes.append(f"The model's batch size is fixed at {sizes[0]}.{offer}")
    elif tensors and not sizes:
        batches = (1,)
    smallest, *larger = sorted(batches)[:_TRIED_BATCHES]
    problems = []
    for inputs in candidates:
        if (problem := _try(runner, replace(spec, batch=smallest), inputs)) is None:
            break
        problems.append(problem)
    else:
        return Fit(batches=batches, inputs=candidates[0], batch_axis=stated, notes=notes, problem=problems[0])
    if len(candidates) > 1:
        guessed = ", ".join(f"{each.name} {each.sample_shape}" for each in inputs if each.sized)
        notes.append(f"Sizes that the model leaves open were guessed: {guessed}. Set those of your data.")
    for batch in larger:
        if _try(runner, replace(spec, batch=batch), inputs):
            batches = (smallest,)
            notes.append(f"The model fails at batch size {batch}, so only {smallest} is tested.")
    return Fit(batches=batches, inputs=inputs, batch_axis=stated, notes=notes)


def _suits(tensor: Tensor, shape: Sequence[int] | None, axes: BatchAxes) -> bool:
    try:
        return shape is not None and bool(binding.sized([tensor], {tensor.name: shape}, axes))
    except InputError:
        return False


def _try(runner: Runner, spec: CaseSpec, inputs: Sequence[GuessedInput]) -> str | None:
    """Makes one call, and returns what went wrong."""
    try:
        with closing(runner.load(runner.build(spec))) as engine:
            arrays = dummy_inputs.generate(inputs, spec.batch)
            engine.run(fitting.bind(arrays, engine.info.inputs))
    except (*_FAILURES, MemoryError) as error:
        return str(error)
    return None
