"""Has Linux refuse every write to some folders, also by native code and by the programs that this one starts.

Landlock grants rights to whole folders and cannot take one back below them. So each neighbour on the way to a
protected folder gets the rights, and nothing new can be made directly in the folders above that one.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# Bits 4 to 13: to remove, to make each kind of entry, and to move between folders.
_CHANGE_FOLDER = (1 << 14) - (1 << 4)


def protect(protected: Sequence[Path], writable: Sequence[Path]) -> None:
    """Restricts this thread, and all that it starts. Without Landlock, it does nothing.

    `writable` are exceptions inside the protected folders.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    # The first version would refuse every move between two folders.
    if (version := libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)) < 2:
        return
    on_files = _WRITE_FILE | (_TRUNCATE if version > 2 else 0)
    on_folders = on_files | _CHANGE_FOLDER
    rules = libc.syscall(_CREATE_RULESET, struct.pack("Q", on_folders), ctypes.c_size_t(8), 0)
    beside = [folder for folder in writable if not any(path.is_relative_to(folder) for path in protected)]
    for path in (*beside, *_neighbours(protected)):
        with suppress(OSError):
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            rule = struct.pack("=Qi", on_folders if path.is_dir() else on_files, descriptor)
            libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)


def _neighbours(protected: Sequence[Path]) -> Iterator[Path]:
    above = {folder for path in protected for folder in path.parents}
    for folder in above:
        if not any(map(folder.is_relative_to, protected)):
            with suppress(OSError):
                yield from set(folder.iterdir()) - above - set(protected)
