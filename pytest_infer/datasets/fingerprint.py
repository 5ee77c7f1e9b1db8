"""Hashes any Python value by its content, with the same result in every process."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from pytest_infer.datasets.named_files import NamedFiles

_MAX_DEPTH = 32
_MAX_ORDER_DEPTH = 4
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class SampleDigest(NamedTuple):
    """The hash of one raw sample and its label. `sample_digest` makes one."""

    content: bytes
    files: Sequence[str] = ()
    """The files whose content belongs to the sample. They may be large, so they are hashed only on demand."""
    unordered: bytes = b""
    """The hash without the order of keys, where `content` has that. Only some code depends on the order."""


class _Paths:
    """Collects the files that one value names, while that value is hashed."""

    def __init__(self, named: NamedFiles) -> None:
        self._named = named
        self.files: list[str] = []
        self.changed_the_hash = False

    def placeholder(self, value: str | os.PathLike[str]) -> bytes | None:
        """What is hashed in place of this value, or None if it is hashed as it is."""
        if file := self._named.find(value):
            self.files.append(file)
            self.changed_the_hash = True
            return b""
        # A folder counts by its name, as it does when it is given as a Path.
        if isinstance(value, str) and os.path.isabs(value) and os.path.isdir(value):  # noqa: PTH112, PTH117
            self.changed_the_hash = True
            return os.fsencode(PurePath(value).name + "/")
        return None

    def names_any(self, texts: np.ndarray[Any, Any]) -> bool:
        return any(map(self._named.find, texts.ravel().tolist()))


def digest(value: object) -> bytes:
    return _digest(value, None)


def sample_digest(sample: object, orders: Sequence[Sequence[str]], named: NamedFiles) -> SampleDigest:
    """Hashes a sample. `orders` are the lists of keys whose order can change what the model gets."""
    paths = _Paths(named)
    content = _digest(sample, paths)
    if orders := [keys for keys in orders if len(keys) > 1]:
        ordered = hashlib.sha256(content + ascii(orders).encode()).digest()
        return SampleDigest(ordered, tuple(paths.files), content)
    return SampleDigest(content, tuple(paths.files))


def names_paths(value: object, named: NamedFiles) -> bool:
    """True if a value names a file or a folder, which then counts in its hash."""
    paths = _Paths(named)
    _digest(value, paths)
    return paths.changed_the_hash


def key_orders(value: object, depth: int = 0) -> Iterator[list[str]]:
    """The keys of each mapping in a value, in their order."""
    if isinstance(value, Mapping):
        yield [key if type(key) is str else digest(key).hex() for key in value]
        value = list(value.values())
    if isinstance(value, list | tuple) and depth < _MAX_ORDER_DEPTH:
        for item in value:
            if not isinstance(item, str | int | float):
                yield from key_orders(item, depth + 1)


def _digest(value: object, paths: _Paths | None) -> bytes:
    hasher = hashlib.sha256()
    _feed(hasher.update, value, (), paths)
    return hasher.digest()


def _feed(update: Callable[[Any], None], value: Any, parents: tuple[int, ...], paths: _Paths | None) -> None:
    def chunk(tag: str, data: bytes) -> None:
        update(f"{tag}:{len(data)}:".encode())
        update(data)

    def nested(tag: str, items: list[Any]) -> None:
        update(f"{tag}:{len(items)}:".encode())
        if id(value) not in parents and len(parents) < _MAX_DEPTH:
            for item in items:
                _feed(update, item, (*parents, id(value)), paths)

    if isinstance(value, np.generic) and value.dtype.kind in "biufSU" and value.dtype != np.longdouble:
        value = value.item()
    if (
        paths
        and isinstance(value, str | os.PathLike)
        and (placeholder := paths.placeholder(value)) is not None
    ):
        chunk("file", placeholder)
    elif isinstance(value, str):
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
        nested("set", sorted(_digest(item, paths) for item in sorted(value, key=str)))
    elif isinstance(value, PurePath):
        # The folder differs from one checkout to the next.
        chunk("path", value.name.encode("utf-8", "surrogatepass"))
    elif (array := _as_array(value)) is not None:
        if array.dtype.hasobject or (paths and array.dtype.kind == "U" and paths.names_any(array)):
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
