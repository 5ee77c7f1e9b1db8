"""Shared and exclusive locks on a folder, which need no right to write there."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def folder_lock(folder: Path, *, shared: bool) -> Iterator[bool]:
    """Locks a folder. A shared lock waits. An exclusive lock yields False if the folder is already locked."""
    granted = True
    with ExitStack() as stack:
        # filelock cannot take a shared lock in a read-only folder, so this calls flock directly.
        if sys.platform != "win32":
            import fcntl

            try:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # Other errors mean a missing folder, or no support for flock.
                granted = not isinstance(error, BlockingIOError)
        yield granted
