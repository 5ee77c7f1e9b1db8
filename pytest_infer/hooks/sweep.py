"""Lays out a test's cases: model by backend by precision by batch size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from functools import cache
from typing import Any

from pytest_infer.backends import registry
from pytest_infer.backends.python import is_code
from pytest_infer.errors import InputError, suggest
from pytest_infer.fixtures.stash import Plan
from pytest_infer.models.model import PRECISIONS, Model
from pytest_infer.settings import Settings, Sources
from pytest_infer.settings import name as backend_name

_NOT_SETTINGS = ("model", "models", "dataset", "calibration")


def plans(sources: Sources, marker: Mapping[str, Any], taken: Set[str]) -> Iterator[tuple[str, Plan]]:
    """Each case and its id. `taken` are the fixtures that the test parametrizes itself."""
    given = {key: value for key, value in marker.items() if key not in _NOT_SETTINGS}
    for source in (given, sources.flags, sources.ini):
        _require_known(source, sources, given)
    for model in marker.get("models") or [marker.get("model")]:
        own = {"batches": model.batches} if model and model.batches else {}
        settings = sources.resolve(given | own)
        dataset = model.dataset if model and model.dataset is not None else marker.get("dataset")
        backends = _backends(settings, model, listed="backends" in given, asked="backends" in sources.flags)
        for backend in backends[: 1 if "infer_backend" in taken else None]:
            default = None if "infer_backend" in taken else precisions_of(backend)[0]
            precisions = (default,) if settings.precisions is None else settings.precisions
            for precision in precisions[: 1 if "infer_precision" in taken else None]:
                for batch in settings.batches[: 1 if "infer_batch" in taken else None]:
                    parts = {
                        "infer_model": model.name if "models" in marker else None,
                        "infer_backend": backend,
                        "infer_precision": precision,
                        "infer_batch": f"b{batch}",
                    }
                    name = "-".join(part for axis, part in parts.items() if part and axis not in taken)
                    plan = Plan(
                        settings, backend, precision, batch, model, dataset, marker.get("calibration")
                    )
                    yield name or "infer", plan


def _backends(settings: Settings, model: Model | None, *, listed: bool, asked: bool) -> tuple[str, ...]:
    """Unless a marker lists backends, code runs on `python` alone, and nothing else does."""
    names = ("cpu",) if settings.backends is None else settings.backends
    if listed or model is None:
        return names
    if is_code(model.path):
        return ("python",) if "python" in names or not asked else ()
    return tuple(name for name in names if name != "python")


@cache
def precisions_of(backend: str) -> tuple[str, ...]:
    return tuple(registry.create(backend).precisions)


def _require_known(source: Mapping[str, Any], sources: Sources, marker: Mapping[str, Any]) -> None:
    for backend in source.get("backends", ()):
        registry.address_of(backend)
    for key in source.get("options", ()):
        if owner := key.rpartition(":")[0]:
            registry.address_of(backend_name(owner))
    for precision in source.get("precisions", ()):
        if precision not in PRECISIONS:
            backends = [
                name for each in (marker, sources.flags, sources.ini) for name in each.get("backends", ())
            ]
            known = {*PRECISIONS, *(name for backend in backends for name in precisions_of(backend))}
            if precision not in known:
                raise InputError(f"There is no precision {precision!r}. {suggest(precision, known)}")
