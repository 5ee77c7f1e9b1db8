"""Finds the files that samples name, so that a fingerprint covers their content and not their folder."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from pytest_infer.storage.text import unreadable

_MAX_PATH_CHARACTERS = 4096
_BLOCK_BYTES = 1 << 20
# A path has a folder or a suffix. So the word "LICENSE" stays text, whichever files happen to exist.
_LIKE_A_PATH = re.compile(r"[/\\]|\.[0-9]?[A-Za-z][A-Za-z0-9]{0,11}\Z")


class NamedFiles:
    """Resolves the paths in one dataset's samples, and hashes each file once.

    A relative path starts at `folder`, which holds the dataset's own file, or else at the working folder.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folders = ["."] if folder is None else [str(folder), "."]
        self._digests: dict[str, bytes] = {}

    def find(self, value: str | os.PathLike[str]) -> str | None:
        """The real path of the file that this value names, or None if it names no file."""
        if isinstance(value, str) and not is_like_a_path(value):
            return None
        for folder in self._folders:
            # Unlike Path's methods, these do not raise on text that no file could be named.
            if os.path.isfile(path := os.path.join(folder, os.fsdecode(value))):  # noqa: PTH113, PTH118
                return os.path.realpath(path)
        return None

    def digest(self, path: str) -> bytes:
        if path not in self._digests:
            hasher = hashlib.sha256()
            try:
                with Path(path).open("rb") as file:
                    while block := file.read(_BLOCK_BYTES):
                        hasher.update(block)
            except (FileNotFoundError, PermissionError):
                # Nothing says that the model needs this file, and preprocess may delete a temporary one.
                hasher.update(os.fsencode(Path(path).name))
            except OSError as error:
                raise unreadable(Path(path), error) from None
            self._digests[path] = hasher.digest()
        return self._digests[path]


def is_like_a_path(text: str) -> bool:
    return len(text) <= _MAX_PATH_CHARACTERS and "\n" not in text and bool(_LIKE_A_PATH.search(text))
