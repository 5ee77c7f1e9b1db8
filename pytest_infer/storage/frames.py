"""Encodes JSON values that may hold bytes and numpy arrays, without pickle, for pipes and temporary files.

A frame is the length of a JSON header, the header, and then the content of each array and bytes object.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

_LENGTH = struct.Struct("<Q")
_ARRAY = "\0array"
_BYTES = "\0bytes"
_TYPE = "\0type"
_CONSTRUCTORS: dict[str, Callable[[Any], object]] = {
    "tuple": tuple,
    "dict": dict,
    "scalar": lambda array: array[()],
    "path": Path,
}


class Readable(Protocol):
    """A binary stream that frames are read from, such as a file or a socket."""

    def readinto(self, buffer: Any, /) -> int | None: ...


def write(send: Callable[[Any], object], value: object) -> None:
    """Sends one frame. Raises TypeError, with nothing sent, for a value that has no encoding."""
    buffers: list[Any] = []

    def encode(item: object) -> object:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, bytes):
            buffers.append(np.frombuffer(item, np.uint8))
            return {_BYTES: len(item)}
        if not isinstance(item, np.ndarray) or item.dtype.kind == "V":
            raise TypeError(f"a {type(item).__name__} is neither a plain array nor a JSON value")
        if item.dtype.kind == "O":
            return {_ARRAY: "O", "shape": item.shape, "items": item.ravel().tolist()}
        buffers.append(np.ascontiguousarray(item).reshape(-1).view(np.uint8))
        return {_ARRAY: item.dtype.str, "shape": item.shape}

    header = json.dumps(value, default=encode).encode()
    send(_LENGTH.pack(len(header)) + header)
    for buffer in buffers:
        if buffer.size:
            send(buffer.data)


def exact(value: Any, dict_types: Sequence[type] = ()) -> Any:
    """Tags a value for `write`, so that `read` gives back the same types.

    Without tags, a tuple comes back as a list, a numpy scalar as a Python one, and a dict's keys as
    strings. `dict_types` lists the subclasses of dict to allow. Any other type raises TypeError.
    """
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind == "O":
        items = (exact(item, dict_types) for item in value.flat)
        return np.fromiter(items, object, value.size).reshape(value.shape)
    if (
        value is None
        or kind in (bool, int, float, str, bytes)
        or (kind is np.ndarray and value.dtype.kind != "V")
    ):
        return value
    if kind is list:
        return [exact(item, dict_types) for item in value]
    if kind is tuple:
        return {_TYPE: "tuple", "value": exact(list(value), dict_types)}
    if kind is dict or kind in dict_types:
        return {_TYPE: kind.__name__, "value": exact(list(map(list, value.items())), dict_types)}
    if isinstance(value, np.number | np.bool_):
        return {_TYPE: "scalar", "value": np.asarray(value)}
    if isinstance(value, Path):
        return {_TYPE: "path", "value": str(value)}
    raise TypeError(f"a {kind.__name__} cannot be stored exactly")


def read(source: Readable, dict_types: Sequence[type] = ()) -> Any:
    """Reads one frame, given the `dict_types` that `exact` had. Raises EOFError if the source ends first."""
    constructors = _CONSTRUCTORS | {kind.__name__: kind for kind in dict_types}

    def decode(item: dict[str, Any]) -> object:
        if _TYPE in item:
            return constructors[item[_TYPE]](item["value"])
        if _BYTES in item:
            return bytes(_read_bytes(source, item[_BYTES]))
        if _ARRAY not in item:
            return item
        array = np.empty(item["shape"], item[_ARRAY])
        flat = array.reshape(-1)
        if "items" in item:
            for index, element in enumerate(item["items"]):
                flat[index] = element
        else:
            _fill(source, flat.view(np.uint8).data)
        return array

    (header_bytes,) = _LENGTH.unpack(_read_bytes(source, _LENGTH.size))
    return json.loads(_read_bytes(source, header_bytes), object_hook=decode)


def read_all(path: Path) -> Iterator[Any]:
    """Streams every frame of a file."""
    with path.open("rb") as file:
        while file.peek(1):
            yield read(file)


def _read_bytes(source: Readable, count: int) -> bytearray:
    content = bytearray(count)
    _fill(source, memoryview(content))
    return content


def _fill(source: Readable, view: memoryview) -> None:
    while view.nbytes:
        count = source.readinto(view)
        if not count:
            raise EOFError
        view = view[count:]
