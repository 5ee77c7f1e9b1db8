"""Keeps a server's key out of the options, which test ids, results and baselines all store."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pytest_infer.backends import registry
from pytest_infer.backends.info import Takes
from pytest_infer.errors import InputError

_SECRET = re.compile(r"(key|token|auth\w*|password)\Z", re.IGNORECASE)


def refuse_secrets(backend: str, option_names: Iterable[str]) -> None:
    """Raises InputError if an option of a server's backend is named like a key or a password."""
    if registry.info(backend).takes is Takes.SERVER and any(map(_SECRET.search, option_names)):
        raise InputError(
            "A server's key cannot be an option, since results and baselines store those. "
            "Put it in the environment variable OPENAI_API_KEY."
        )
