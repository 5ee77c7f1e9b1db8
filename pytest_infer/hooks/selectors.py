"""Finds the selectors of `infer_limits` that can never match, which would switch their limits off."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import pytest

from pytest_infer import settings
from pytest_infer.backends import registry
from pytest_infer.errors import InputError, suggest
from pytest_infer.fixtures.stash import NOT_OVERRIDDEN_FIXTURE, PLAN_FIXTURE
from pytest_infer.hooks.markers import read_infer
from pytest_infer.hooks.sweep import precisions_of
from pytest_infer.models.model import PRECISIONS, Model, is_selected
from pytest_infer.verdicts.limits import LimitSet

_SYNONYMS = {
    "fp32": ("float32", "f32", "float", "single"),
    "fp16": ("float16", "f16", "half"),
    "bf16": ("bfloat16",),
    "fp8": ("float8", "f8"),
    "int8": ("i8", "qint8"),
}
# A precision such as int2 or uint8 is spelt much like ours, but another backend may well offer it.
_NUMBER_FORMAT = re.compile(r"(u?int|fp|nf)(1|2|4|8|16|32|64)")


def impossible(items: Sequence[pytest.Item], *, all_collected: bool) -> Iterator[tuple[str, str]]:
    """Each mistake, with the id of its test. `items` must include the tests that this run deselects.

    Without `all_collected`, the marker of a class or module may be meant for a test that is not here.
    """
    marked: dict[tuple[str, int], tuple[pytest.Mark, bool, list[pytest.Item]]] = {}
    for item in items:
        for owner, mark in item.iter_markers_with_node("infer_limits"):
            # One marker object may decorate several tests, and is right if it suits any of them.
            marked.setdefault((str(item.path), id(mark)), (mark, owner is item, []))[2].append(item)
    for mark, on_a_test, tests in marked.values():
        try:
            limits = LimitSet.parse(mark.kwargs)
            if limits.selectors.keys() & {"backend", "precision", "model"}:
                _require_possible(limits, tests, all_models_known=on_a_test or all_collected)
        except InputError as error:
            yield str(error), tests[0].nodeid


def _require_possible(limits: LimitSet, tests: list[pytest.Item], *, all_models_known: bool) -> None:
    functions = list({test.nodeid.partition("[")[0]: test for test in tests}.values())
    markers = [read_infer(test) for test in functions]
    models = [marker.get("models") or [marker.get("model")] for marker in markers]
    own_model = list(map(_gives_its_own_model, functions))
    # The names in a log can be anything, and a test with no model can only read one.
    if any(each == [None] and not own for each, own in zip(models, own_model, strict=True)):
        return
    problem = _misspelt_name(limits, tests, markers)
    if not problem and all_models_known and not any(own_model):
        problem = _absent_model(limits, [model for each in models for model in each if model], tests[0])
    if problem and not any(map(_may_ingest, functions)):
        raise InputError(problem)


def _absent_model(limits: LimitSet, models: list[Model], test: pytest.Item) -> str | None:
    for selector in limits.models:
        if not any(is_selected(model, selector, test.path.parent) for model in models):
            shown = selector.name if isinstance(selector, Model) else str(selector)
            advice = suggest(shown, (model.name for model in models))
            return f"infer_limits(model=) names {shown!r}, which no test under this marker runs. {advice}"
    return None


def _misspelt_name(limits: LimitSet, tests: list[pytest.Item], markers: list[dict[str, Any]]) -> str | None:
    """A name that is far from every known one may belong to a backend that is not installed here."""
    params = [getattr(getattr(test, "callspec", None), "params", {}) for test in tests]
    backends = {plan.backend for each in params if (plan := each.get(PLAN_FIXTURE))}
    backends |= {name for marker in markers for name in marker.get("backends", ())}
    backends |= {settings.name(str(each["infer_backend"])) for each in params if "infer_backend" in each}
    for backend in map(str, limits.selectors.get("backend", ())):
        if ":" not in backend and (meant := _near_miss(backend, {*registry.names(), *backends})):
            return f"infer_limits(backend=): there is no backend {backend!r}. Did you mean {meant!r}?"
    for precision in map(str, limits.selectors.get("precision", ())):
        if precision in PRECISIONS or _NUMBER_FORMAT.fullmatch(precision):
            continue
        known = {*PRECISIONS, *_offered(backends | set(registry.third_party_names()))}
        synonym = next((name for name, others in _SYNONYMS.items() if precision in others), None)
        if precision not in known and (meant := synonym or _near_miss(precision, known)):
            return f"infer_limits(precision=): there is no precision {precision!r}. Did you mean {meant!r}?"
    return None


def _offered(backends: Iterable[str]) -> Iterator[str]:
    for backend in backends:
        with contextlib.suppress(InputError):  # A broken backend is reported by the tests that use it.
            yield from precisions_of(backend)


def _near_miss(word: str, known: set[str]) -> str | None:
    """The known name that this is a typing slip for. "npu" is not one for "cpu", but "cpuu" and "cup" are."""
    if word in known:
        return None
    alike = sorted(name for name in known if abs(len(name) - len(word)) <= 1)
    shuffled = [name for name in alike if sorted(name) == sorted(word)]
    return next(iter(shuffled or difflib.get_close_matches(word, alike, n=1, cutoff=0.8)), None)


def _gives_its_own_model(test: pytest.Item) -> bool:
    """True if the test parametrizes or overrides `infer_model`."""
    definitions = _fixture_definitions(test).get("infer_model", ())
    return len(definitions) > 1 or NOT_OVERRIDDEN_FIXTURE not in getattr(test, "fixturenames", ())


def _fixture_definitions(test: pytest.Item) -> dict[str, Any]:
    return getattr(getattr(test, "_fixtureinfo", None), "name2fixturedefs", {})


def _may_ingest(test: pytest.Item) -> bool:
    """True if the test, one of its fixtures or a function that they call mentions `ingest`."""
    fixtures = [each.func for definitions in _fixture_definitions(test).values() for each in definitions]
    waiting, seen = [getattr(test, "function", None), *fixtures], set()
    while waiting:
        function = inspect.unwrap(waiting.pop() or object)
        code = getattr(function, "__code__", None)
        if code is None or code in seen or str(function.__module__).startswith("pytest_infer."):
            continue
        seen.add(code)
        names = set(_names_in(code))
        if "ingest" in names:
            return True
        values = [function.__globals__.get(name) for name in names]
        holders = [getattr(test, "cls", None), *filter(inspect.ismodule, values)]
        values += [vars(holder).get(name) for holder in holders if holder for name in names]
        waiting += filter(inspect.isfunction, values)
    return False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
