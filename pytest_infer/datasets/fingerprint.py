"""Hashes any Python value by its content, with the same result in every process."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Set
from pathlib import PurePath
from typing import Any

import numpy as np

_MAX_DEPTH = 32
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest(value: object) -> bytes:
    hasher = hashlib.sha256()
    _feed(hasher.update, value, ())
    return hasher.digest()


def _feed(update: Callable[[Any], None], value: Any, parents: tuple[int, ...]) -> None:
    def chunk(tag: str, data: bytes) -> None:
        update(f"{tag}:{len(data)}:".encode())
        update(data)

    def nested(tag: str, items: list[Any]) -> None:
        update(f"{tag}:{len(items)}:".encode())
        if id(value) not in parents and len(parents) < _MAX_DEPTH:
            for item in items:
                _feed(update, item, (*parents, id(value)))

    if isinstance(value, np.generic) and value.dtype.kind in "biufSU" and value.dtype != np.longdouble:
        value = value.item()
    if isinstance(value, str):
        chunk("str", value.encode("utf-8", "surrogatepass"))
    elif value is None or isinstance(value, int | float):
        chunk("scalar", repr(value).encode())
    elif isinstance(value, bytes | bytearray):
        chunk("bytes", bytes(value))
    elif isinstance(value, list | tuple):
        nested("list", list(value))
    elif isinstance(value, Mapping):
        nested("map", sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, Set):
        nested("set", sorted(map(digest, value)))
    elif isinstance(value, PurePath):
        # The folder differs from one checkout to the next.
        chunk("path", value.name.encode("utf-8", "surrogatepass"))
    elif (array := _as_array(value)) is not None:
        if array.dtype.hasobject:
            nested(f"objects{array.shape}", array.ravel().tolist())
        else:
            chunk(f"{array.dtype.str}{array.shape}", array.tobytes())
    elif dataclasses.is_dataclass(value):
        nested("fields", [getattr(value, field.name, None) for field in dataclasses.fields(value)])
    elif hasattr(value, "__dict__") and vars(value) and not callable(value):
        nested(type(value).__name__, [vars(value)])
    else:
        chunk("repr", _ADDRESS.sub("", repr(value)).encode("utf-8", "surrogatepass"))


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    if not (hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")):
        return None
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError):  # A tensor on a GPU, or of a type that numpy lacks.
        return np.asarray(value.tolist()) if hasattr(value, "tolist") else None
