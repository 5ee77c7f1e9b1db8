"""Registers the flags, ini keys and markers with pytest, and reads their values."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_infer.errors import suggest
from pytest_infer.settings import SETTINGS, Setting, Sources, name

_MARKERS = (
    "infer(model=, models=, dataset=, calibration=, backends=, batches=, precisions=, options=, ...): "
    "what the infer fixtures measure, and the axes to sweep.",
    "infer_limits(min_<metric>=, max_<metric>=, backend=, precision=, batch=, threads=, options=, model=, "
    "target=): fail the cases that the selectors cover if a metric is out of bounds.",
)

# The first branch passes over quoted text. The "#" in a label such as "board #2" starts no comment.
_QUOTED_OR_COMMENT = re.compile(r"""(?<![^\s=,\[])(?:"[^"]*"|'[^']*')|(?<!\S)(?P<mark>#(?![0-9])|;)""")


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
            value = _ini_value(config, key)
            # TOML has taken its own comments out, and the value of -o has none.
            if (
                value
                and config.inipath
                and config.inipath.suffix != ".toml"
                and key not in _overridden(config)
            ):
                value = "\n".join(_uncommented(line, setting) for line in str(value).splitlines()).strip()
            if value in (None, "", []):
                continue
            if setting.form == "repeated":
                lines = map(str, value) if isinstance(value, list) else str(value).splitlines()
                value = [_unquoted(line) for line in lines if line.strip()]
            elif isinstance(value, str):
                value = _unquoted(value)
            ini[setting.key] = setting.read(value, key, ini_folder)
    return Sources(flags, ini)


def misspelt_ini_keys(config: pytest.Config) -> Iterator[str]:
    """A message for each key that is meant for this plugin and that no plugin has. pytest only warns."""
    import difflib

    ours = [key for setting in SETTINGS for key in _ini_keys(setting)]
    for key in dict.fromkeys([*_parsed_ini(config), *_overridden(config)]):
        plain = key.lower().lstrip("-").replace("-", "_")
        is_meant = plain.startswith("infer_") or difflib.get_close_matches(plain, ours, cutoff=0.92)
        if is_meant and key not in ours and not _is_registered(config, key):
            yield f"There is no ini key {key!r}. {suggest(plain, ours)}"


def _is_registered(config: pytest.Config, key: str) -> bool:
    # getini() cannot tell, since it raises the same error for another plugin's key that has a bad value.
    parser = config._parser
    return key in parser._inidict or key in getattr(parser, "_ini_aliases", ())


def _overridden(config: pytest.Config) -> list[str]:
    return [entry.partition("=")[0] for entry in config.getoption("override_ini", None) or ()]


def _uncommented(line: str, setting: Setting) -> str:
    """Removes a comment from the end of a line, which an ini file keeps as part of the value."""
    for match in _QUOTED_OR_COMMENT.finditer(line):
        if match["mark"] == "#" or (match["mark"] and not _goes_on(line[match.end() :], setting)):
            return line[: match.start()].rstrip()
    return line


def _goes_on(rest: str, setting: Setting) -> bool:
    """True if the text after a semicolon is more of a list, as in `4 ; 8`."""
    words = re.findall(r"""[^\s,"'\]]+""", re.split("[#;]", rest)[0])
    if setting.name in ("backend", "precisions"):
        from pytest_infer.backends.registry import names
        from pytest_infer.models.model import PRECISIONS

        return bool(words) and all(name(w) in (*names(), *PRECISIONS) or ":" in w.strip(":") for w in words)
    return (
        setting.name in ("batches", "threads", "devices") and bool(words) and all(map(str.isdecimal, words))
    )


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
    return _parsed_ini(config)[key].value


def _parsed_ini(config: pytest.Config) -> dict[str, Any]:
    # pytest 9.0.2 renamed `inicfg` to `_inicfg`, and deprecated the old name.
    return vars(config).get("_inicfg") or vars(config).get("inicfg") or {}
