"""Imports a library that may not be installed, or says how to get it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from pytest_infer.errors import InferError, Unavailable


def import_optional(
    module: str,
    title: str,
    *,
    extra: str = "",
    advice: str = "",
    needed_by: str = "",
    error: type[InferError] = Unavailable,
) -> Any:
    """Returns the module, or raises `error` with a message that calls the library `title`.

    `extra` is the extra of pytest-infer that installs the library, and `advice` is any other way to fix it.
    `needed_by` names what the user asked for, where that is not obvious from the title.
    """
    try:
        return import_module(module)
    except ImportError as cause:
        subject = f"{needed_by} needs {title}, which" if needed_by else title
        fixes = [extra and f"Install the extra `{extra}` of pytest-infer.", advice]
        raise error(" ".join([f"{subject} cannot be imported ({cause}).", *filter(None, fixes)])) from None
