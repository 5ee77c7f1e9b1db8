"""Keeps a Python process of the other revision from changing the user's files.

The other side reaches untracked files through links in folders of its own. Before it writes to one, the link
becomes a copy, and a linked folder becomes a folder of links. A write by any other route is refused.
Like `sitecustomize`, which loads it, it must work in any interpreter.
"""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

__tracebackhide__ = True

# For each event that changes a file: the positions of its paths, and of their folders' descriptors.
_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
    "open": ((0, None),),
    "os.truncate": ((0, None),),
    "os.chmod": ((0, 2),),
    "os.chown": ((0, 3),),
    "os.utime": ((0, 3),),
    "os.mkdir": ((0, 2),),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.rename": ((0, 2), (1, 3)),
    "shutil.rmtree": ((0, None),),
}
# These act on a link itself, and not on the file that it names.
_ON_THE_NAME = ("os.link", "os.symlink", "os.remove", "os.rename")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SCRATCH_SUFFIXES = (".lock", ".pid", ".log")


def is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def own_folders(path: Path, own: Sequence[Path]) -> Path:
    """Turns each linked folder above `path` into a folder of links, and returns the path without links.

    Only links that lie in one of the `own` folders, and lead out of them, are replaced.
    """
    folder = Path(path.anchor)
    for name in path.parent.parts[1:]:
        folder = folder.parent if name == ".." else folder / name
        if is_borrowed(folder, own) and folder.is_dir():
            unfold(folder)
        folder = Path(os.path.realpath(folder)) if folder.is_symlink() else folder
    return folder / path.name


def is_borrowed(path: Path, own: Sequence[Path]) -> bool:
    return is_under(path, own) and path.is_symlink() and not is_under(Path(os.path.realpath(path)), own)


def unfold(link: Path) -> None:
    """Replaces a link to a folder by a folder with a link to each of its entries."""
    source = link.parent / link.readlink()
    draft = link.with_name(f".{link.name}.{os.getpid()}")
    draft.mkdir()
    for entry in source.iterdir():
        (draft / entry.name).symlink_to(entry)
    try:
        link.unlink()
        draft.rename(link)
    except OSError:  # Another process has done the same.
        shutil.rmtree(draft)


class WriteGuard:
    """`own` are the other side's folders, `protected` the user's, and `caches` those that both may fill."""

    def __init__(self, own: list[str], protected: list[str], caches: list[str]) -> None:
        self._own, self._protected, self._caches = (
            list(map(Path, each)) for each in (own, protected, caches)
        )
        self._made: set[Path] = set()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES or (event == "open" and not arguments[2] & _WRITING):
            return
        flags = arguments[2] if event == "open" else 0
        for at, folder_at in _CHANGES[event]:
            if not isinstance(arguments[at], int):
                folder = -1 if folder_at is None else arguments[folder_at]
                path = _absolute(arguments[at], folder)
                # /dev/stdout may lead to a file, which is not the user's.
                if path and not str(path).startswith(("/dev/", "/proc/")):
                    self._before(event, own_folders(path, self._own), flags)

    def _before(self, event: str, path: Path, flags: int) -> None:
        if event not in _ON_THE_NAME:
            if is_borrowed(path, self._own):
                _replace_link(path, keeps_content=not flags & os.O_TRUNC)
            path = Path(os.path.realpath(path))
        if is_under(path, self._own) or path in self._made or (event == "os.mkdir" and path.exists()):
            return
        if self._is_the_users(path, flags):
            raise PermissionError(
                errno.EACCES,
                "The other revision may only read this file, since it is yours and the candidate's too. "
                "Write to tmp_path, or to a path relative to __file__",
                str(path),
            )
        if not os.path.lexists(path):
            self._made.add(path)

    def _is_the_users(self, path: Path, flags: int) -> bool:
        roots = [root for root in (*self._protected, *self._caches) if path.is_relative_to(root)]
        if roots:
            return max(roots, key=lambda root: len(root.parts)) in self._protected
        # Elsewhere a suite keeps locks and logs, so only a file with content that would be lost counts.
        is_scratch = flags & os.O_APPEND or path.suffix in _SCRATCH_SUFFIXES
        return not is_scratch and path.is_file() and path.stat().st_size > 0


def _absolute(name: Any, folder_descriptor: int | None) -> Path | None:
    with suppress(OSError, TypeError, ValueError):
        path = Path(os.fsdecode(name))
        if folder_descriptor is None or folder_descriptor < 0:
            return path.absolute()
        return Path(f"/proc/self/fd/{folder_descriptor}").readlink() / path
    return None


def _replace_link(link: Path, *, keeps_content: bool) -> None:
    source = Path(os.path.realpath(link))
    if source.is_dir():
        unfold(link)
    elif source.is_file() or not source.exists():
        link.unlink(missing_ok=True)
        if keeps_content and source.exists():
            shutil.copy2(source, link)
