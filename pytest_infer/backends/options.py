"""Parses a backend's options, which come from `--infer-option` as text, or from a marker as values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pytest_infer import settings
from pytest_infer.errors import InputError, suggest

Parsers = Mapping[str, Callable[[Any], Any]]
"""A function for each option, which returns its value or raises ValueError.

A name such as `delegate.*` stands for every option with that prefix.
"""


def parse_options(options: Mapping[str, Any], parsers: Parsers, owner: str) -> dict[str, Any]:
    """The options with their values parsed. `owner`, such as "Backend mace", is named in errors."""
    parsed = {}
    for key, value in options.items():
        parse = next((parse for name, parse in parsers.items() if fnmatchcase(key, name)), None)
        if parse is None:
            about_threads = "thread" in key.lower()
            advice = "Set threads with --infer-threads=N." if about_threads else suggest(key, parsers)
            raise InputError(f"{owner} has no option {key!r}. {advice}")
        parsed[key] = settings.checked(parse, value, f"The option {key}")
    return parsed


def with_prefix(options: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The options that start with `prefix`, under their names without it."""
    return {key.removeprefix(prefix): value for key, value in options.items() if key.startswith(prefix)}
