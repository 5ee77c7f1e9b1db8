"""Notes which files a process opens, so that a comparison knows what each side really loaded.

Python reports each `open` to an audit hook, and Linux lists the files that are mapped, such as native
libraries. Neither shows a file that native code reads and closes.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_read: set[str] = set()
_written: set[str] = set()


def restart() -> None:
    """Starts a new log in this process."""
    _install()
    _read.clear()
    _written.clear()


def read() -> list[str]:
    """The files that this process has tried to read since the log began, and those that it has mapped."""
    mapped: list[bytes] = []
    with suppress(OSError):
        mapped = Path("/proc/self/maps").read_bytes().splitlines()
    names = {os.fsdecode(line[line.index(b"/") :]) for line in mapped if b"/" in line}
    return sorted(name for name in names | _read.copy() if not is_installed(name))


def written() -> list[str]:
    return sorted(_written.copy())


def is_installed(file: str) -> bool:
    """True for a file of the system, the interpreter or an installed package, and for compiled Python."""
    return file.startswith(_installations()) or "-packages/" in file or "/__pycache__/" in file


@cache
def _installations() -> tuple[str, ...]:
    system = ("/proc", "/sys", "/dev", "/etc", "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/share")
    python = (f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix))
    return tuple(f"{folder}/" for folder in (*system, *python, Path(__file__).parents[1]))


@cache
def _install() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    # An error here would fail the user's own call, as when the working folder has been deleted.
    with suppress(OSError, TypeError, ValueError):
        file = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 - It must not follow links.
        if not arguments[2] & os.O_WRONLY:
            _read.add(file)
        if arguments[2] & (os.O_WRONLY | os.O_TRUNC):
            _written.add(file)
