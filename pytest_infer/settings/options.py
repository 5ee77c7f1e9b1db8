"""Picks one backend's options out of a test's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_infer.settings.values import name


def options_for(backend: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of one backend: the plain keys, and those written `BACKEND:KEY`."""
    addressed = {key: key.rpartition(":") for key in options}
    own = {plain: options[key] for key, (owner, _, plain) in addressed.items() if name(owner) == backend}
    return {key: value for key, value in options.items() if ":" not in key} | own
