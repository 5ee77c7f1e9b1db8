"""Loads a model as a test would, and finds a precision, inputs and batch sizes with which it runs."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from pytest_infer.backends.protocol import Tensor
from pytest_infer.cli.init.dummy_inputs import GUESSES, GuessedInput, guess_inputs
from pytest_infer.engine import binding, dummy_inputs
from pytest_infer.engine.progress import Progress
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.session import Session
from pytest_infer.engine.spec import CaseSpec
from pytest_infer.errors import EngineError, InputError, Unsupported
from pytest_infer.models import model_files
from pytest_infer.models.model import Model
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.settings import Settings

_FAILURES = (EngineError, InputError, Unsupported)
_TRIED_BATCHES = 2
# The suite may allow a larger cache than the default, so a trial evicts nothing.
_SETTINGS = Settings(cache_size_bytes=sys.maxsize)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How a model is to be tested."""

    batches: tuple[int, ...]
    precision: str | None = None
    """None for the backend's default."""
    inputs: tuple[GuessedInput, ...] = ()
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


def fit(model: Model, backend: str, batches: tuple[int, ...], hints: Mapping[str, Sequence[int]]) -> Fit:
    """Raises if the model does not load. `hints` are shapes to use where they fit an input."""
    with ExitStack() as stack:
        session = stack.enter_context(closing(Session(_SETTINGS, uuid.uuid4().hex, _Waiting())))
        allocator = session.allocator(_SETTINGS, backend)
        stack.callback(allocator.release)
        runner = stack.enter_context(closing(Runner(session, allocator, _SETTINGS)))
        offered = session.inventory.backend(backend).precisions
        spec, tensors = _open(runner, CaseSpec(model, backend, offered[0], 1), offered)
        found = _find_inputs(runner, spec, tensors, batches, hints)
        return replace(found, precision=None if spec.precision == offered[0] else spec.precision)


def _open(runner: Runner, spec: CaseSpec, offered: Sequence[str]) -> tuple[CaseSpec, Sequence[Tensor]]:
    """The spec at the precision that the model is stored in, and its inputs."""
    path = model_files.locate(spec.model.path)
    if outline := read_outline(path) if path.is_file() else None:
        offered = offered[:1] if outline.precisions == ["fp32"] else outline.precisions[:1]
    elif path.suffix.lower() in (".onnx", ".py"):
        offered = offered[:1]
    failures = []
    for precision in offered:
        stored = replace(spec, precision=precision)
        try:
            return stored, _declared_inputs(runner, stored)
        except _FAILURES as error:
            failures.append(error)
    raise failures[0]


def _declared_inputs(runner: Runner, spec: CaseSpec) -> Sequence[Tensor]:
    # `load` would refuse a model whose fixed batch size is not the one asked for.
    with closing(runner.load_unchecked(runner.build(spec))) as engine:
        if (tensors := engine.info.inputs) is None:
            return [Tensor(name, "float32", None) for name in spec.model.shapes]
    binding.sized(tensors, spec.model.shapes)
    return tensors


def _find_inputs(
    runner: Runner,
    spec: CaseSpec,
    tensors: Sequence[Tensor],
    batches: tuple[int, ...],
    hints: Mapping[str, Sequence[int]],
) -> Fit:
    given = {t.name: hints[t.name] for t in tensors if _suits(t, hints.get(t.name))} | spec.model.shapes
    candidates = list(dict.fromkeys(guess_inputs(tensors, given, *guess) for guess in GUESSES))
    notes = []
    leading = [each.shape[0] for each in candidates[0] if each.shape]
    if leading and None not in leading and leading[0] and batches != (leading[0],):
        batches = (leading[0],)
        notes.append(f"The model's batch size is fixed at {leading[0]}.")
    smallest, *larger = sorted(batches)[:_TRIED_BATCHES]
    problems = []
    for inputs in candidates:
        if (problem := _try(runner, replace(spec, batch=smallest), inputs)) is None:
            break
        problems.append(problem)
    else:
        return Fit(batches=batches, inputs=candidates[0], notes=notes, problem=problems[0])
    if len(candidates) > 1:
        sizes = ", ".join(f"{each.name} {each.shape[1:]}" for each in inputs if each.sized)
        notes.append(f"Sizes that the model leaves open were guessed: {sizes}. Set those of your data.")
    for batch in larger:
        if _try(runner, replace(spec, batch=batch), inputs):
            batches = (smallest,)
            notes.append(f"The model fails at batch size {batch}, so only {smallest} is tested.")
    return Fit(batches=batches, inputs=inputs, notes=notes)


def _suits(tensor: Tensor, shape: Sequence[int] | None) -> bool:
    try:
        return shape is not None and bool(binding.sized([tensor], {tensor.name: shape}))
    except InputError:
        return False


def _try(runner: Runner, spec: CaseSpec, inputs: Sequence[GuessedInput]) -> str | None:
    """Makes one call, and returns what went wrong."""
    try:
        with closing(runner.load(runner.build(spec))) as engine:
            arrays = dummy_inputs.generate(inputs, spec.batch)
            engine.run(binding.bind(arrays, engine.info.inputs))
    except (*_FAILURES, MemoryError) as error:
        return str(error)
    return None
