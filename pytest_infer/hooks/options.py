"""Registers the flags, ini keys and markers with pytest, and reads their values."""

from __future__ import annotations

import re
import warnings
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
    """Removes the quotes that people write from habit, which an ini file keeps as part of the value."""
    match = re.fullmatch(r"""(["'])([^"']*)\1""", text.strip())
    return match[2] if match else text


def _ini_value(config: pytest.Config, key: str) -> Any:
    try:
        with warnings.catch_warnings():
            # pytest warns about a list in `ini_options`, since the key is registered as a string.
            warnings.simplefilter("ignore", pytest.PytestDeprecationWarning)
            return config.getini(key)
    except (TypeError, pytest.UsageError):
        return _native_value(config, key)


def _native_value(config: pytest.Config, key: str) -> Any:
    """The value as pytest 9 parsed it from TOML, before it checked the type.

    None of pytest's ini types accepts both "4,8" and [4, 8], or a list of numbers at all.
    """
    # pytest 9.0.2 renamed `inicfg` to `_inicfg`, and deprecated the old name.
    parsed = vars(config).get("_inicfg") or vars(config)["inicfg"]
    return parsed[key].value
