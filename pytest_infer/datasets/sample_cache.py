"""Keeps preprocessed samples in temporary files, which several processes may share.

Records are appended to a data file. A sample's slot in the index file is filled only after its
record is whole, so a writer that dies leaves nothing but unused bytes. Readers take no lock.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytest_infer.datasets.sources.delimited import Row
from pytest_infer.storage import frames

# A slot holds the record's offset and length and the raw sample's digest, followed by a checksum.
_SLOT = struct.Struct("<QQ32s")
_SLOT_BYTES = _SLOT.size + 4
_MAX_RESERVE_BYTES = 2 << 30
_DISK_CHECK_BYTES = 16 << 20
_LOCK_POLL_S = 0.002

DICT_TYPES = (Row,)
"""The subclasses of dict that a record may hold."""


class SampleCache:
    """The preprocessed samples of one dataset, on disk, by position.

    Its files are named after `stem`. They are deleted on `close`, unless they are `shared` with other
    processes. If the disk fills or cannot be written, the cache stops storing and raises no error.
    """

    def __init__(self, stem: Path, *, shared: bool) -> None:
        self._stem, self._shared = stem, shared
        self._lock = FileLock(stem.with_suffix(".lock")) if shared else None
        self._files: tuple[io.FileIO, io.FileIO] | None = None
        self._writable = True
        self._unchecked_bytes = _DISK_CHECK_BYTES

    def get(self, index: int) -> Any:
        """A sample's record, or None if it is not stored."""
        slot = self._slot(index)
        if slot is None or self._files is None:
            return None
        data = self._files[1]
        try:
            data.seek(slot[0])
            return frames.read(data, DICT_TYPES)
        except (OSError, EOFError, ValueError):
            return None

    def digest(self, index: int) -> bytes | None:
        slot = self._slot(index)
        return None if slot is None else slot[2]

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes other writers wait. The system releases the lock of a process that dies."""
        with contextlib.ExitStack() as held:
            if self._lock is not None and self._writable:
                try:
                    held.enter_context(self._lock.acquire(poll_interval=_LOCK_POLL_S))
                except (OSError, NotImplementedError):
                    self._writable = False
            yield

    def put(self, index: int, record: object, digest: bytes) -> bool:
        """Stores a record, and returns whether there was room. Call it inside `writing`."""
        if not self._writable or (files := self._open()) is None:
            return False
        slots, data = files
        parts: list[Any] = []
        frames.write(parts.append, record)
        length = sum(map(len, parts))
        try:
            self._check_room(length)
            offset = data.seek(0, os.SEEK_END)
            for part in parts:
                _write_all(data, part)
            slot = _SLOT.pack(offset, length, digest)
            slots.seek(index * _SLOT_BYTES)
            _write_all(slots, slot + _checksum(slot))
        except OSError:
            self._writable = False
        return self._writable

    def close(self) -> None:
        self._writable = False
        for file in self._files or ():
            file.close()
            if not self._shared:
                with contextlib.suppress(OSError):
                    Path(file.name).unlink()
        self._files = None

    def _open(self) -> tuple[io.FileIO, io.FileIO] | None:
        if self._files is None and self._writable:
            paths = self._stem.with_suffix(".index"), self._stem.with_suffix(".data")
            try:
                self._stem.parent.mkdir(parents=True, exist_ok=True)
                for path in paths:
                    path.touch()
                self._files = io.FileIO(str(paths[0]), "r+"), io.FileIO(str(paths[1]), "r+")
            except OSError:
                self._writable = False
        return self._files

    def _slot(self, index: int) -> tuple[int, int, bytes] | None:
        if (files := self._open()) is None:
            return None
        files[0].seek(index * _SLOT_BYTES)
        stored = files[0].read(_SLOT_BYTES)
        slot = stored[: _SLOT.size]
        return _SLOT.unpack(slot) if stored[_SLOT.size :] == _checksum(slot) else None

    def _check_room(self, length: int) -> None:
        """Raises OSError before the disk is full, because the rest of the run needs space too."""
        self._unchecked_bytes += length
        if self._unchecked_bytes >= _DISK_CHECK_BYTES:
            self._unchecked_bytes = 0
            disk = shutil.disk_usage(self._stem.parent)
            if disk.free - length - _DISK_CHECK_BYTES < min(_MAX_RESERVE_BYTES, disk.total // 4):
                raise OSError("the disk is nearly full")


def _checksum(slot: bytes) -> bytes:
    return zlib.crc32(slot).to_bytes(4, "little")


def _write_all(file: io.FileIO, data: Any) -> None:
    view = memoryview(data)
    while view.nbytes:
        view = view[file.write(view) :]
