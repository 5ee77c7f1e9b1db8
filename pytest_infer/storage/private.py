"""Makes folders that only their user can enter.

The files in them keep their usual modes, so one that is linked into a baseline is as readable as the rest.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def user_id() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0


def make(folder: Path) -> None:
    """Makes a private folder. One that exists keeps its mode, and those above it get the usual one."""
    folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)


def restrict(folder: Path) -> None:
    """Makes an existing folder private, unless it is another user's or is on a read-only disk."""
    with suppress(OSError):
        status = folder.stat()
        if status.st_mode & _OTHERS and status.st_uid == user_id():
            folder.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
