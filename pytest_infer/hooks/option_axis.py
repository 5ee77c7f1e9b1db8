"""Expands a test's options into the sets that its cases run with, and names each set for an id."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pytest_infer import settings
from pytest_infer.backends import registry
from pytest_infer.backends.secret_options import refuse_secrets
from pytest_infer.errors import InputError
from pytest_infer.settings import Settings, secrets

_MAX_SETS = 256
_MAX_LABEL_CHARS = 24
# On any backend, an option that is named like a path may hold a comma.
_PATHS = ("*_dir", "*_path")


@dataclass(frozen=True)
class OptionSet:
    """The options of one case."""

    options: Mapping[str, Any]
    """They include those that are addressed to other backends, which `compare()` may need."""
    labels: tuple[str, ...]
    """Its parts of the id. There are none if the test has only one set."""


def option_sets(run: Settings, backend: str) -> list[OptionSet]:
    by_own: dict[str, Mapping[str, Any]] = {}
    for options in run.option_sets or [run.options]:
        secrets.remember(options)
        refuse_secrets(backend, settings.options_for(backend, options))
        choices = {key: _values(backend, key, value) for key, value in options.items()}
        for values in itertools.product(*choices.values()):
            chosen = dict(zip(choices, values, strict=True))
            by_own.setdefault(
                json.dumps(_as_labels(settings.options_for(backend, chosen)), sort_keys=True), chosen
            )
            if len(by_own) > _MAX_SETS:
                raise InputError(
                    f"The options make more than {_MAX_SETS} cases of one test. Sweep fewer values."
                )
    labels = _labels([settings.options_for(backend, each) for each in by_own.values()])
    swept = {key for each in labels for key in each if any(other.get(key) != each[key] for other in labels)}
    without_label = ("default",) if swept else ()
    return [
        OptionSet(options, tuple(own[key] for key in own if key in swept) or without_label)
        for options, own in zip(by_own.values(), labels, strict=True)
    ]


def is_among(value: object, backend: str, key: str, given: object) -> bool:
    """True if an option that was given so has a case with this value."""
    return value in secrets.masked({key: list(_values(backend, key, given))})[key]


def _values(backend: str, addressed_key: str, value: Any) -> Sequence[Any]:
    """The values to sweep. A `.py` model or a user's backend gets a list whole, as one value."""
    owner, _, key = addressed_key.rpartition(":")
    known = registry.info(backend).options
    if (owner and settings.name(owner) != backend) or key in known.lists or not _matches(key, known.swept):
        return [value]
    if isinstance(value, str):
        if secrets.is_secret(key, value):
            return [value]
        listed = re.fullmatch(r"\[(.*)]", value)
        if not listed and ("," not in value or _matches(key.lower(), (*known.texts, *_PATHS))):
            return [value]
        words = (word.strip(" \"'") for word in (listed[1] if listed else value).split(","))
        value = [settings.assignments([f"value={word}"])["value"] for word in words if word]
    if value == []:
        raise InputError(f"The option {key} has an empty list, so nothing would run. Give it a value.")
    return value if isinstance(value, list) else [value]


def _matches(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _labels(sets: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """The labels of each set's options. Sets that differ only in their secrets are told apart by a number."""
    shown = [dict(sorted(_as_labels(secrets.masked(each)).items())) for each in sets]
    numbered = []
    for at, (options, labels) in enumerate(zip(sets, shown, strict=True)):
        twins = [each for each, theirs in zip(sets, shown, strict=True) if theirs == labels]
        differing = {key for key in labels if any(twin[key] != options[key] for twin in twins)}
        number = shown[: at + 1].count(labels)
        numbered.append(
            {key: f"{text}{number}" if key in differing else text for key, text in labels.items()}
        )
    return numbered


def _as_labels(options: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: f"{_for_an_id(key, 40)}={_for_an_id(value, _MAX_LABEL_CHARS)}" for key, value in options.items()
    }


def _for_an_id(value: object, most_chars: int) -> str:
    """A value that is long, or that a shell would need quoted, is shortened and gets a digest."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text)
    if plain == text and len(text) <= most_chars:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return f"{plain.strip('_')[len(digest) + 1 - most_chars :]}_{digest}"
