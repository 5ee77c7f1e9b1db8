"""Streams the arrays of an `.npz` file. `numpy.load` would read each one whole."""

from __future__ import annotations

import contextlib
import math
import struct
import zipfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pytest_infer.datasets.sources.arrays import ArrayReader, ArraySource, MemoryReader
from pytest_infer.datasets.sources.base import IndexedStream
from pytest_infer.errors import InputError
from pytest_infer.storage.text import fold, unreadable

_BLOCK_BYTES = 256 << 10
# A zip member's header ends with the lengths of the two fields that come before its data.
_MEMBER_HEADER = struct.Struct("<26xHH")
_MAX_HELD_BYTES = 4 * 10**9


def open_npz(path: Path) -> ArraySource:
    with _explained(path), zipfile.ZipFile(path) as archive:
        columns = {
            member.filename.removesuffix(".npy"): _column(path, archive, member)
            for member in archive.infolist()
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
        }
    labels = next((columns.pop(key) for key in list(columns) if fold(key) == "labels"), None)
    if columns and not any(
        column.take(range(min(1, len(column)))).size or not len(column) for column in columns.values()
    ):
        raise InputError(f"{path}: in every input array, the rows hold nothing. Save the samples' values.")
    return ArraySource(path.name, columns, labels, named=len(columns) > 1)


def _column(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> ArrayReader:
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        where = f"{path}: the array {member.filename.removesuffix('.npy')!r}"
        if dtype.hasobject:
            raise InputError(
                f"{where} holds pickled objects, which are never loaded. "
                "Save plain arrays, or use Dataset.from_samples."
            )
        if not shape:
            raise InputError(f"{where} is a single value. Save only arrays with one row a sample.")
        if min(shape) < 0 or not dtype.itemsize:
            raise InputError(f"{where} has the shape {shape}, so its rows hold nothing. Leave it out.")
        if not (row_bytes := math.prod(shape[1:]) * dtype.itemsize):
            # Such as a decoder's cache before its first token.
            return MemoryReader(np.empty(shape, dtype))
        if row_bytes * (shape[0] if column_major else 1) > _MAX_HELD_BYTES:
            raise InputError(
                f"{where} would have to be read {_MAX_HELD_BYTES / 1e9:g} GB or more at a time. Give it one "
                "row a sample, and save it in C order, with numpy.ascontiguousarray."
            )
        header_bytes = file.tell()
        if member.file_size - header_bytes < shape[0] * row_bytes:
            raise EOFError(f"{member.filename} is cut short")
        if column_major:  # Each row is spread over the whole member, so it cannot stream.
            return MemoryReader(np.frombuffer(file.read(), dtype).reshape(shape, order="F"))
    return _MemberReader(path, member, header_bytes, shape, dtype)


class _MemberReader:
    """An ArrayReader that reads one member of the archive a block of rows at a time."""

    def __init__(
        self, path: Path, member: zipfile.ZipInfo, header_bytes: int, shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._path, self._member, self._header_bytes = path, member, header_bytes
        self._shape, self._dtype = shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._block_rows = max(1, _BLOCK_BYTES // self._row_bytes)
        self._inflated = IndexedStream(self._inflate, str(path))
        self._held: tuple[int, NDArray[Any]] | None = None

    def __len__(self) -> int:
        return self._shape[0]

    def take(self, indices: Sequence[int]) -> NDArray[Any]:
        rows = np.empty((len(indices), *self._shape[1:]), self._dtype.newbyteorder("="))
        for at, index in enumerate(indices):
            number, row = divmod(index, self._block_rows)
            if self._held is None or self._held[0] != number:
                stored = self._member.compress_type == zipfile.ZIP_STORED
                self._held = number, self._seek(number) if stored else self._inflated.get(number)
            rows[at] = self._held[1][row]
        return rows

    def close(self) -> None:
        self._inflated.close()

    def _seek(self, number: int) -> NDArray[Any]:
        with _explained(self._path), self._path.open("rb") as file:
            file.seek(self._member.header_offset)
            skipped_bytes = sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))) + self._header_bytes
            file.seek(skipped_bytes + number * self._block_rows * self._row_bytes, 1)
            return self._read_block(file, number)

    def _inflate(self) -> Generator[NDArray[Any], None, None]:
        with (
            _explained(self._path),
            zipfile.ZipFile(self._path) as archive,
            archive.open(self._member.filename) as file,
        ):
            file.read(self._header_bytes)
            for number in range(math.ceil(len(self) / self._block_rows)):
                yield self._read_block(file, number)

    def _read_block(self, file: IO[bytes], number: int) -> NDArray[Any]:
        count = min(self._block_rows, len(self) - number * self._block_rows)
        return np.frombuffer(file.read(count * self._row_bytes), self._dtype).reshape(count, *self._shape[1:])


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zipfile, its codecs and numpy's header parser raise a dozen kinds.
        # A damaged offset or bzip2 stream is an OSError too, but names no file.
        if isinstance(error, OSError) and error.filename:
            raise unreadable(path, error) from None
        raise InputError(
            f"{path} is not a valid .npz file ({error}). Write it again with numpy.savez, "
            "or run `git lfs pull` if it is kept in Git LFS."
        ) from None
