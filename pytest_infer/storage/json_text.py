"""Parses users' JSON, and refuses repeated keys and deep nesting, which the standard parser mishandles."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

_MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"


def loads(content: bytes | str, **hooks: Any) -> Any:
    """As `json.loads`, but a repeated key or deep nesting raises ValueError too."""
    try:
        value = json.loads(content, object_pairs_hook=_without_repeats, **hooks)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if isinstance(content, str) and content.count("[") + content.count("{") <= _MAX_DEPTH:
        return value
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(_MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    if level:
        raise ValueError(_TOO_DEEP)
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} comes twice in one object")
    return found
