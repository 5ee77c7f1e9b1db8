"""Writes a file atomically: a reader sees the old content or the new, even if the writer is killed."""

from __future__ import annotations

import os
import re
import tempfile
import uuid
from pathlib import Path


def partial_in(folder: Path) -> Path:
    """A unique path for a file that is still being written."""
    return folder / f".{uuid.uuid4().hex}.partial"


def is_partial(path: Path) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]{32}\.partial", path.name))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, content: bytes) -> None:
    path = path.resolve()
    partial = partial_in(path.parent)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """Makes the folder, and raises OSError if a file cannot be made in it."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
