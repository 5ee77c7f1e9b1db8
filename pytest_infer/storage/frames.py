"""A pickle-free encoding of JSON values with numpy arrays inside, for pipes and scratch files.

A frame is the length of a JSON header, the header, and then the bytes of each array.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

_LENGTH = struct.Struct("<Q")
_ARRAY = "\0array"
_BYTES = "\0bytes"


class Source(Protocol):
    def readinto(self, buffer: Any, /) -> int | None: ...


def write(send: Callable[[Any], object], value: object) -> None:
    """Sends one frame. Raises TypeError, with nothing sent, for a value that has no encoding."""
    buffers: list[Any] = []

    def encode(item: object) -> object:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, bytes):
            return {_BYTES: item.decode("latin-1")}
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


def read(source: Source) -> Any:
    """Reads one frame. Tuples come back as lists. Raises EOFError if the source ends first."""

    def decode(item: dict[str, Any]) -> object:
        if _BYTES in item:
            return item[_BYTES].encode("latin-1")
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

    prefix = bytearray(_LENGTH.size)
    _fill(source, memoryview(prefix))
    header = bytearray(_LENGTH.unpack(prefix)[0])
    _fill(source, memoryview(header))
    return json.loads(header, object_hook=decode)


def read_all(path: Path) -> Iterator[Any]:
    """Streams every frame of a file."""
    with path.open("rb") as file:
        while file.peek(1):
            yield read(file)


def _fill(source: Source, view: memoryview) -> None:
    while view.nbytes:
        count = source.readinto(view)
        if not count:
            raise EOFError
        view = view[count:]
