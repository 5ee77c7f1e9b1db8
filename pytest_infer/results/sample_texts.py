"""Keeps the long texts about samples, their hashes and their values, once in a file and out of its rows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

KEY = "per_sample"
"""The key of a file under which it has the texts, each by the name that its rows give."""
_NAME_DIGITS = 16


def moved_out(rows: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Puts a name in the place of each text in these rows, and returns the texts by name."""
    names: dict[str, str] = {}
    for holder, key in (place for row in rows for place in _places(row)):
        if (text := holder[key]) not in names:
            names[text] = hashlib.sha256(ascii(text).encode()).hexdigest()[:_NAME_DIGITS]
        holder[key] = names[text]
    return {name: text for text, name in names.items()}


def put_back(row: Mapping[str, Any], texts: Mapping[str, str]) -> None:
    """The reverse of `moved_out`. A row that a program copied without its texts does without them."""
    for holder, key in _places(row):
        holder[key] = texts.get(holder[key])


def leave_out(row: Mapping[str, Any]) -> None:
    for holder, key in _places(row):
        del holder[key]


def _places(row: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for holder in (*row.get("scored_on", {}).values(), *row.get("rescored", {}).values()):
        yield from ((holder, key) for key in ("hashes", "values", "answers", "slices") if key in holder)
