"""Reads the two markers."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from pytest_infer import settings
from pytest_infer.errors import InputError, suggest
from pytest_infer.models.model import Model, as_model
from pytest_infer.verdicts.limits import LimitSet
from pytest_infer.verdicts.tolerances import require_sensible

_SETTINGS = {setting.name: setting for setting in settings.SETTINGS if setting.marker}
_KEYS = ("model", "models", "dataset", "calibration", "backends", "options", "tolerances", *_SETTINGS)


def read_infer(node: pytest.Item) -> dict[str, Any]:
    """The `infer` markers of a test, merged so that the closest wins, by attribute of `Settings`."""
    merged: dict[str, Any] = {}
    for owner in node.listchain():
        marks = [mark for mark in owner.own_markers if mark.name == "infer"]
        # Decorators are listed from the `def` upwards, so there the first is the closest.
        for mark in reversed(marks) if owner is node else marks:
            values = _read(mark, node.path.parent)
            if "options" in values and "option_sets" in merged:
                merged["option_sets"] = [each | values["options"] for each in merged["option_sets"]]
            for key in values.keys() & {"options", "tolerances"}:
                values[key] = merged.get(key, {}) | values[key]
            if values.keys() & {"model", "models"}:
                merged.pop("model", None)
                merged.pop("models", None)
            merged.update(values)
    return {key: value for key, value in merged.items() if value is not None}


def _read(mark: pytest.Mark, folder: Path) -> dict[str, Any]:
    _require_keywords(mark, 'model="model.onnx"')
    if mark.kwargs.get("model") is not None and mark.kwargs.get("models") is not None:
        raise InputError("infer takes model= or models=, not both.")
    values: dict[str, Any] = {}
    for key, value in mark.kwargs.items():
        where = f"infer({key}=)"
        if key not in _KEYS:
            limit = key.startswith(("min_", "max_")) and "Limits go in the infer_limits marker."
            raise InputError(f"infer has no argument {key!r}. {limit or suggest(key, _KEYS)}")
        if key in _SETTINGS:
            values[_SETTINGS[key].key] = None if value is None else _SETTINGS[key].read(value, where, folder)
        elif key == "options" and isinstance(value, list | tuple) and value:
            values["option_sets"] = settings.checked(settings.option_sets, value, where)
        elif key == "options":
            values[key] = settings.checked(settings.backend_options, value or {}, where)
        elif key == "tolerances":
            values[key] = settings.checked(settings.tolerances, value or {}, where)
            require_sensible(values[key])
        elif value is None or key in ("dataset", "calibration"):
            values[key] = value
        elif key == "backends":
            values[key] = settings.checked(settings.names, value, where)
        else:
            values[key] = as_model(value, folder) if key == "model" else _zoo(value, folder)
    return values


def _zoo(value: object, folder: Path) -> list[Model]:
    if isinstance(value, str) or not isinstance(value, Iterable) or not (entries := list(value)):
        raise InputError(f"infer(models=) cannot be {value!r}: give a list of at least one model.")
    models = [as_model(entry, folder) for entry in entries]
    names = [model.name for model in models]
    models = [_with_port(model) if names.count(model.name) > 1 else model for model in models]
    names = [model.name for model in models]
    if twins := [name for name in names if names.count(name) > 1]:
        raise InputError(f"infer(models=) has two models named {twins[0]!r}. Name them with Model(name=).")
    return sorted(models, key=lambda model: model.name) if isinstance(value, set) else models


def _with_port(model: Model) -> Model:
    """Only their ports tell two servers of this machine apart."""
    from pytest_infer.models import server_url
    from pytest_infer.models.model import changed

    url = str(model.path)
    is_unnamed = server_url.is_url(url) and model.name == server_url.name_of(url)
    return changed(model, name=server_url.with_port(url)) if is_unnamed else model


def read_limits(item: pytest.Item) -> dict[str, LimitSet]:
    found = {}
    for owner, mark in item.iter_markers_with_node("infer_limits"):
        _require_keywords(mark, "min_top1=0.75")
        limits = LimitSet.parse(mark.kwargs)
        found[f"{limits} on {owner.nodeid.partition('[')[0]}"] = limits
    return found


def require_spelling(item: pytest.Item) -> None:
    """pytest only warns of an unknown marker, and the test would pass without its limits."""
    for mark in item.iter_markers():
        if mark.name != "infer_limits" and difflib.get_close_matches(mark.name, ["infer_limits"], cutoff=0.9):
            raise InputError(f"There is no marker {mark.name!r}. Did you mean 'infer_limits'?")


def _require_keywords(mark: pytest.Mark, example: str) -> None:
    if mark.args:
        raise InputError(f"{mark.name} takes keyword arguments only, such as {example}.")
