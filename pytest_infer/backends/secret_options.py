"""Refuses a key among a server's options, since that backend takes its key from the environment."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_infer.backends import registry
from pytest_infer.backends.info import SERVERS
from pytest_infer.errors import InputError
from pytest_infer.settings.secrets import is_secret


def refuse_secrets(backend: str, option_names: Iterable[str]) -> None:
    """Raises InputError if an option of a server's backend is named like a key or a password."""
    if registry.info(backend).takes in SERVERS and any(map(is_secret, option_names)):
        raise InputError(
            "A server's key cannot be an option. Put it in the environment variable OPENAI_API_KEY."
        )
