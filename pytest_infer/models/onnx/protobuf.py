"""Walks the fields of a protobuf message in place, with no schema and no copy of its bytes."""

from __future__ import annotations

import mmap
from collections.abc import Iterator


def fields(data: mmap.mmap, span: slice) -> Iterator[tuple[int, int | slice]]:
    """Each field's number, with its integer value or the span of its bytes."""
    position = span.start
    while position < span.stop:
        tag, position = _varint(data, position)
        number, wire_type = divmod(tag, 8)
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise ValueError("not protobuf")
        if wire_type == 0:
            value, position = _varint(data, position)
            yield number, value
            continue
        size, position = _varint(data, position) if wire_type == 2 else (8 if wire_type == 1 else 4, position)
        if position + size > span.stop:
            raise ValueError("cut short")
        yield number, slice(position, position + size)
        position += size


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("not protobuf")
