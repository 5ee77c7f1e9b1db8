"""What our code needs on a board and may not find there: parts of Python 3.10, and the library filelock.

This file is sent as it is, so it has to run on Python 3.8, and it imports nothing of ours.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, tee, zip_longest
from pathlib import Path
from typing import Any

_END = object()

cache = functools.lru_cache(maxsize=None)
TypeGuard = Any


def union(left: Any, right: Any) -> Any:
    """`left | right`. For types it gives a tuple, which `isinstance` takes too."""
    if isinstance(left, dict) and isinstance(right, dict):
        return {**left, **right}
    try:
        return left | right
    except TypeError:
        return tuple(type(None) if side is None else side for side in (left, right))


def union_in_place(left: Any, right: Any) -> Any:
    if isinstance(left, dict):
        left.update(right)
    else:
        left |= right
    return left


def removeprefix(text: Any, prefix: Any) -> Any:
    return text[len(prefix) :] if text.startswith(prefix) else text


def removesuffix(text: Any, suffix: Any) -> Any:
    return text[: len(text) - len(suffix)] if text.endswith(suffix) else text


def is_relative_to(path: Path, other: Path | str) -> bool:
    return Path(other) in (path, *path.parents)


def pairwise(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    first, second = tee(items)
    return checked_zip(first, islice(second, 1, None), strict=False)


def checked_zip(*columns: Iterable[Any], strict: bool) -> Iterator[Any]:
    for row in zip_longest(*columns, fillvalue=_END):
        if any(item is _END for item in row):
            if strict:
                raise ValueError("zip() arguments have different lengths")
            return
        yield row


def keyword_dataclass(**options: bool) -> Callable[[type], type]:
    """Without `kw_only`, a required field cannot follow one with a default. So each gets one that raises."""

    def missing(name: str) -> None:
        raise TypeError(f"the argument {name} is missing")

    def decorate(kind: type) -> type:
        for name in getattr(kind, "__annotations__", {}).keys() - vars(kind).keys():
            if not hasattr(kind, name):
                setattr(kind, name, dataclasses.field(default_factory=functools.partial(missing, name)))
        return dataclasses.dataclass(**options)(kind)

    return decorate


class Timeout(TimeoutError):
    """Another process holds the lock."""


class FileLock:
    """What we use of filelock's class. The lock is the same, so it excludes a run on the board itself."""

    def __init__(
        self, path: Path, timeout: float = -1, mode: int = 0o644, thread_local: bool = False
    ) -> None:
        self._path, self._waits, self._mode = path, timeout != 0, mode
        self._held: list[int] = []

    def acquire(self) -> None:
        assert sys.platform != "win32"
        import fcntl

        while not self._held:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, self._mode)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if self._waits else fcntl.LOCK_NB))
            except BlockingIOError:
                os.close(descriptor)
                raise Timeout(str(self._path)) from None
            # A lock on a file that its last holder removed would exclude nobody.
            if os.fstat(descriptor).st_nlink:
                self._held.append(descriptor)
            else:
                os.close(descriptor)

    def release(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()
