"""The specs that a case is compared with: a variant for `compare()`, a reference for `agreement()`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from pytest_infer import settings
from pytest_infer.backends import registry, selection
from pytest_infer.backends.abilities import NOT_PASSED, HasReference, has
from pytest_infer.backends.info import SERVERS, Takes
from pytest_infer.backends.served import SERVED
from pytest_infer.engine.session import Session
from pytest_infer.engine.spec import CaseSpec, is_onnx
from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.models.factory import is_factory
from pytest_infer.models.model import Model, is_python_file, is_torch
from pytest_infer.models.server_url import is_server, is_url, speaks_oip
from pytest_infer.settings import Settings


class RunningTest(Protocol):
    """What this file needs of a test's `Runner`."""

    session: Session
    settings: Settings

    @property
    def spec(self) -> CaseSpec: ...


def variant(
    runner: RunningTest, model: Model, backend: str | None, precision: str | None, options: Mapping[str, Any]
) -> CaseSpec:
    """The case, with whatever is given here in place of its own."""
    own, given = runner.spec, runner.settings.options
    if backend is None and not _runs_on_own_backend(own, model):
        backend = selection.default_for(model.path)
    backend = settings.name(backend or own.backend)
    if backend != own.backend:
        # Options with no backend's name before them were written for the case's backend.
        given = {key: value for key, value in given.items() if ":" in key}
    inherited = settings.options_for(backend, given)
    has_server = any(registry.info(name).takes in SERVERS for name in (backend, own.backend))
    if precision is None and has_server and model != own.model:
        # A server has the precision that it was started with, which says nothing about the other side's.
        precision = runner.session.inventory.backend(backend).precisions[0]
    return CaseSpec(
        model, backend, settings.name(precision or own.precision), own.batch, {**inherited, **options}
    )


def _runs_on_own_backend(own: CaseSpec, model: Model) -> bool:
    takes = registry.info(own.backend).takes
    if is_url(model.path) and speaks_oip(model.path):
        return own.backend == selection.default_for(model.path)
    if selection.only_backends_for(model.path):
        return selection.suits(own.backend, model.path)
    if is_python_file(model.path) or is_python_file(own.model.path):
        both = is_python_file(model.path) and is_python_file(own.model.path)
        if both and own.backend == registry.DEFAULT_FOR_CODE:
            # A file that says that it uses a GPU must lease one.
            return selection.default_for(model.path) == own.backend
        return both
    return is_torch(model.path) if takes is Takes.TORCH else takes not in SERVERS


def reference(runner: RunningTest, model: Model, options: Mapping[str, Any] | None) -> CaseSpec:
    return replace(_reference(runner, model, options), is_reference=bool(runner.settings.remotes))


def _reference(runner: RunningTest, model: Model, options: Mapping[str, Any] | None) -> CaseSpec:
    """The model in fp32 on the CPU, or as the case's backend says if ONNX Runtime cannot read it.

    A PyTorch model runs in eager mode, whatever the case's backend is. The reference does not get the
    case's options, or one that changes the answers would be compared with itself.
    """
    own, options = runner.spec, options or {}
    if is_python_file(model.path):
        # Options that name backend python are meant for the reference, unless the case runs there too.
        is_own = model.path == own.model.path and registry.info(own.backend).takes is Takes.CODE
        name = own.backend if is_own else selection.default_for(model.path)
        addressed = {} if own.backend == name else variant(runner, model, name, "fp32", {}).options
        return CaseSpec(model, name, "fp32", own.batch, {**addressed, **options})
    backend = runner.session.inventory.backend(own.backend)
    if is_server(model.path):
        if model.path == own.model.path and own.precision == SERVED and not options:
            raise InputError(
                "A server has no fp32 form of its own to agree with. Give agreement() a reference, such as "
                'reference="model.onnx".'
            )
        name = own.backend if selection.suits(own.backend, model.path) else selection.default_for(model.path)
        return CaseSpec(model, name, SERVED, own.batch, options)
    # A user's own backend may read PyTorch's files itself, and then names its own reference.
    for_torch = is_torch(model.path)
    if is_factory(model.path) or (for_torch and not has(backend, HasReference)):
        return CaseSpec(model, registry.names_that_take(Takes.TORCH)[0], "fp32", own.batch, options)
    if has(backend, HasReference) and not is_onnx(model_files.locate(model.path)):
        name, precision, declared = backend.reference
        merged = {**own.options, **declared, **options}
        return CaseSpec(
            model, name, precision, own.batch, {k: v for k, v in merged.items() if v is not NOT_PASSED}
        )
    for_loading = registry.info(registry.DEFAULT).options.for_loading
    needed = {key: value for key, value in own.options.items() if key in for_loading}
    return CaseSpec(model, registry.DEFAULT, "fp32", own.batch, {**needed, **options})
