"""Lays out a test's cases: model by backend by precision by batch size by threads by options."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from pytest_infer.backends import registry, selection
from pytest_infer.errors import InputError, suggest
from pytest_infer.fixtures.stash import Plan
from pytest_infer.hooks.option_axis import OptionSet, option_sets
from pytest_infer.models.model import PRECISIONS, Model, is_python_file
from pytest_infer.settings import Settings, Sources
from pytest_infer.settings import name as backend_name

_NOT_SETTINGS = ("model", "models", "dataset", "calibration")


@dataclass(frozen=True)
class _Test:
    """What decides a test's cases."""

    sources: Sources
    marker: Mapping[str, Any]
    taken: Set[str]
    """The axes' fixtures that the test parametrizes itself."""

    def settings(self, model: Model | None) -> Settings:
        return self._resolve(model) if model and model.batches else self._usual

    @cached_property
    def _usual(self) -> Settings:
        return self._resolve(None)

    def _resolve(self, model: Model | None) -> Settings:
        given = {key: value for key, value in self.marker.items() if key not in _NOT_SETTINGS}
        return self.sources.resolve(given | ({"batches": model.batches} if model and model.batches else {}))


_Chosen = Mapping[str, Any]


@dataclass(frozen=True)
class Axis:
    """Something that a test can sweep. A new axis is a row of `AXES` and a field of `Plan`."""

    name: str
    """Its field in `Plan`, or in `Settings`."""
    values: Callable[[_Test, _Chosen], Sequence[Any]]
    """Its values, given those chosen on the earlier axes."""
    labels: Callable[[_Test, Any], Sequence[str | None]] = lambda test, value: [value]
    """A value's parts of the case's id."""
    is_setting: bool = False
    """True for one that ends up in the case's `Settings`. It has no fixture, and one value has no label."""

    @property
    def fixture(self) -> str | None:
        return None if self.is_setting else f"infer_{self.name}"


def _models(test: _Test, chosen: _Chosen) -> Sequence[Model | None]:
    return test.marker.get("models") or [test.marker.get("model")]


def _backends(test: _Test, chosen: _Chosen) -> Sequence[str]:
    """The backends that the marker lists, or else those of the run's that take this kind of model."""
    model, listed = chosen["model"], test.settings(chosen["model"]).backends
    if model is None:
        return (registry.DEFAULT,) if listed is None else listed
    default = selection.default_for(model.path)
    if listed is None:
        return (default,)
    if is_python_file(model.path):
        # A file that says that it uses a GPU must lease one.
        listed = tuple(default if name == registry.DEFAULT_FOR_CODE else name for name in listed)
    listed = tuple(dict.fromkeys(selection.for_model(name, model.path) for name in listed))
    if "backends" in test.marker:
        return listed
    by_flag = "backends" in test.sources.flags
    if is_python_file(model.path):
        return (default,) if default in listed or not by_flag else ()
    fit = [name for name in listed if selection.suits(name, model.path)]
    return [default] if not (fit or by_flag) and selection.only_backends_for(model.path) else fit


def _precisions(test: _Test, chosen: _Chosen) -> Sequence[str | None]:
    if (listed := test.settings(chosen["model"]).precisions) is not None:
        return listed
    return [None if "infer_backend" in test.taken else precisions_of(chosen["backend"])[0]]


def _threads(test: _Test, chosen: _Chosen) -> Sequence[int]:
    return test.settings(None).thread_counts


def _options(test: _Test, chosen: _Chosen) -> Sequence[OptionSet]:
    return option_sets(test.settings(None), chosen["backend"])


AXES = (
    Axis("model", _models, lambda test, model: [model.name] if "models" in test.marker else []),
    Axis("backend", _backends),
    Axis("precision", _precisions),
    Axis(
        "batch", lambda test, chosen: test.settings(chosen["model"]).batches, lambda test, size: [f"b{size}"]
    ),
    Axis(
        "threads",
        _threads,
        lambda test, count: [f"t{count}"] if len(_threads(test, {})) > 1 else [],
        is_setting=True,
    ),
    Axis("options", _options, lambda test, chosen: chosen.labels, is_setting=True),
)


def plans(sources: Sources, marker: Mapping[str, Any], taken: Set[str]) -> Iterator[tuple[str, Plan]]:
    """Each case and its id. `taken` are the fixtures that the test parametrizes itself."""
    for source in (marker, sources.flags, sources.ini):
        _require_known(source, sources, marker)
    test = _Test(sources, marker, taken)
    cases: list[dict[str, Any]] = [{}]
    for axis in AXES:
        # The test's own parameter replaces the value, so one case is enough.
        most = 1 if axis.fixture in taken else None
        cases = [case | {axis.name: value} for case in cases for value in axis.values(test, case)[:most]]
    listed = (
        source.get(axis) or ()
        for source in (marker, sources.flags, sources.ini)
        for axis in ("precisions", "backends")
    )
    has_variants = any(len(values) > 1 for values in listed) or any(case["options"].labels for case in cases)
    for case in cases:
        model = case["model"]
        dataset = model.dataset if model and model.dataset is not None else marker.get("dataset")
        labels = {axis: axis.labels(test, case[axis.name]) for axis in AXES if axis.fixture not in taken}
        own = replace(test.settings(model), threads=case.pop("threads"), options=case.pop("options").options)
        swept = tuple(str(label) for axis, parts in labels.items() if axis.is_setting for label in parts)
        plan = Plan(
            own,
            dataset=dataset,
            calibration=marker.get("calibration"),
            swept=swept,
            has_variants=has_variants,
            **case,
        )
        yield "-".join(label for parts in labels.values() for label in parts if label) or "infer", plan


@cache
def precisions_of(backend: str) -> tuple[str, ...]:
    return tuple(registry.create(backend).precisions)


def _require_known(source: Mapping[str, Any], sources: Sources, marker: Mapping[str, Any]) -> None:
    for backend in source.get("backends", ()):
        registry.address_of(backend)
    for key in itertools.chain(source.get("options", ()), *source.get("option_sets", ())):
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
