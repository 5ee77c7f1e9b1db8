"""The specs that a case is compared with: a variant for `compare()`, a reference for `agreement()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_infer import settings
from pytest_infer.backends.abilities import HasReference, has
from pytest_infer.backends.python import is_code
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import CaseSpec, is_onnx
from pytest_infer.models import model_files
from pytest_infer.models.model import Model


def variant(
    runner: Runner, model: Model, backend: str | None, precision: str | None, options: Mapping[str, Any]
) -> CaseSpec:
    """The case, with whatever is given here in place of its own."""
    own, given = runner.spec, runner.settings.options
    if backend is None and is_code(model.path) != is_code(own.model.path):
        backend = "python" if is_code(model.path) else "cpu"
    backend = settings.name(backend or own.backend)
    if backend != own.backend:
        # Options with no backend's name before them were written for the case's backend.
        given = {key: value for key, value in given.items() if ":" in key}
    inherited = settings.options_for(backend, given)
    return CaseSpec(
        model, backend, settings.name(precision or own.precision), own.batch, {**inherited, **options}
    )


def reference(runner: Runner, model: Model, options: Mapping[str, Any] | None) -> CaseSpec:
    """The model in fp32 on the CPU, or as the case's backend says if ONNX Runtime cannot read it.

    It does not get the case's options, or one that changes the answers would be compared with itself.
    """
    own, options = runner.spec, options or {}
    if is_code(model.path):
        # Options that name backend python are meant for the reference, unless the case runs there too.
        addressed = {} if own.backend == "python" else variant(runner, model, "python", "fp32", {}).options
        return CaseSpec(model, "python", "fp32", own.batch, {**addressed, **options})
    backend = runner.session.inventory.backend(own.backend)
    if has(backend, HasReference) and not is_onnx(model_files.locate(model.path)):
        name, precision, declared = backend.reference
        return CaseSpec(model, name, precision, own.batch, {**own.options, **declared, **options})
    return CaseSpec(model, "cpu", "fp32", own.batch, options)
