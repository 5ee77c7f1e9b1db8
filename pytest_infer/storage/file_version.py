"""Tells when what was read from a file may be remembered."""

from __future__ import annotations

import time
from pathlib import Path

_COARSEST_TIMESTAMP_NS = 2_000_000_000


def version_of(path: Path) -> tuple[int, ...] | None:
    """A value that changes whenever the file does. None for a file so new that it could change unseen."""
    stat = path.stat()
    if time.time_ns() - stat.st_ctime_ns < _COARSEST_TIMESTAMP_NS:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
