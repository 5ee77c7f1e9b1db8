"""Flags, ini keys and marker names."""

from __future__ import annotations

import re
import sys
import warnings
from importlib import import_module
from typing import Any

import pytest

from pytest_infer.settings import SETTINGS, Setting, Sources

_MARKERS = (
    "infer(model=, models=, dataset=, calibration=, backends=, batches=, precisions=, options=, ...): "
    "what the infer fixtures measure, and the axes to sweep.",
    "infer_limits(min_<metric>=, max_<metric>=, backend=, precision=, batch=, model=, target=): "
    "fail the cases that the selectors cover if a metric is out of bounds.",
)


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("infer", "accuracy and speed of ML models")
    for setting in SETTINGS:
        keys = _ini_keys(setting)
        how: dict[str, Any] = {"action": "append" if setting.form == "repeated" else "store"}
        how = {"action": "store_true"} if setting.form == "switch" else {**how, "metavar": setting.metavar}
        flags = ["--" + key.replace("_", "-") for key in keys]
        group.addoption(
            *flags, dest=setting.ini_key, default=None, help=setting.help.replace("%", "%%"), **how
        )
        for key in keys:
            parser.addini(key, f"default for {setting.flag}", default=None)


def _ini_keys(setting: Setting) -> list[str]:
    return [setting.ini_key, "infer_backends"] if setting.name == "backend" else [setting.ini_key]


def add_markers(config: pytest.Config) -> None:
    for line in _MARKERS:
        config.addinivalue_line("markers", line)


def read_sources(config: pytest.Config) -> Sources:
    flags, ini = {}, {}
    ini_folder = config.inipath.parent if config.inipath else config.rootpath
    for setting in SETTINGS:
        if (value := config.getoption(setting.ini_key)) is not None:
            flags[setting.key] = setting.read(value, setting.flag, config.invocation_params.dir)
        for key in _ini_keys(setting):
            if (value := _ini_value(config, key)) in (None, "", []):
                continue
            if setting.form == "repeated":
                lines = map(str, value) if isinstance(value, list) else str(value).splitlines()
                value = [_unquoted(line) for line in lines if line.strip()]
            elif isinstance(value, str):
                value = _unquoted(value)
            ini[setting.key] = setting.read(value, key, ini_folder)
    return Sources(flags, ini)


def _unquoted(text: str) -> str:
    """An ini file keeps the quotes that people write from habit."""
    match = re.fullmatch(r"""(["'])([^"']*)\1""", text.strip())
    return match[2] if match else text


def _ini_value(config: pytest.Config, key: str) -> Any:
    try:
        with warnings.catch_warnings():
            # pytest warns of a list here; once it refuses one, the fallback takes over.
            warnings.simplefilter("ignore", pytest.PytestDeprecationWarning)
            return config.getini(key)
    except (TypeError, pytest.UsageError):
        return _native_value(config, key)


def _native_value(config: pytest.Config, key: str) -> Any:
    """In TOML pytest allows a key one type only, where both "4,8" and [4, 8] are natural."""
    toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    assert config.inipath
    document = toml.loads(config.inipath.read_text(encoding="utf-8"))
    table = document["pytest"] if config.inipath.stem.lstrip(".") == "pytest" else document["tool"]["pytest"]
    return table.get("ini_options", table)[key]
