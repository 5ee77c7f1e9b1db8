"""Reads from /proc what processes are doing. On a system without it, no process is found."""

from __future__ import annotations

import ctypes
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PROC = Path("/proc")
_PR_SET_CHILD_SUBREAPER = 36
_adopters: set[int] = set()


@dataclass(frozen=True)
class Process:
    """One process, as it was when it was listed. Times are in the kernel's clock ticks."""

    pid: int
    parent: int
    group: int
    start_ticks: int
    cpu_ticks: int
    """What it has computed, with the children that have ended."""

    def written_bytes(self) -> int:
        fields = self._read("io").split()
        return int(fields[fields.index(b"wchar:") + 1]) if b"wchar:" in fields else 0

    def has_variable(self, name: str) -> bool:
        """True if it was started with this environment variable."""
        return self.is_marked(f"{name}=")

    def is_marked(self, start: str) -> bool:
        """True if it was started with a variable whose `NAME=value` begins so."""
        return f"\0{start}".encode() in b"\0" + self._read("environ")

    def peak_rss_mb(self) -> float:
        fields = self._read("status").split()
        return int(fields[fields.index(b"VmHWM:") + 1]) * 1024 / 1e6 if b"VmHWM:" in fields else 0.0

    def sockets(self) -> set[int]:
        """The inodes of its sockets. Those of another user's process cannot be seen."""
        inodes = set()
        with suppress(OSError):
            for descriptor in (_PROC / str(self.pid) / "fd").iterdir():
                with suppress(OSError):
                    if (target := str(descriptor.readlink())).startswith("socket:["):
                        inodes.add(int(target[len("socket:[") : -1]))
        return inodes

    def _read(self, name: str) -> bytes:
        try:
            return (_PROC / str(self.pid) / name).read_bytes()
        except OSError:
            return b""


def running() -> dict[int, Process]:
    """Every process, by its id."""
    found = {}
    with suppress(OSError):
        for folder in (each for each in _PROC.iterdir() if each.name.isdecimal()):
            with suppress(OSError, IndexError):
                # The name comes before these, in brackets, and may hold anything.
                fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                pid = int(folder.name)
                found[pid] = Process(
                    pid, int(fields[1]), int(fields[2]), int(fields[19]), sum(map(int, fields[11:15]))
                )
    return found


def family(pid: int, among: Mapping[int, Process]) -> list[Process]:
    """A process and all its descendants."""
    children = defaultdict(list)
    for process in among.values():
        children[process.parent].append(process)
    found = [among[pid]] if pid in among else []
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


def adopt_orphans() -> None:
    """Makes this process the parent of its descendants that lose theirs, so that a daemon stays one."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        _adopters.add(os.getpid())


def adopted() -> list[Process]:
    """All descendants, if this process has called `adopt_orphans`."""
    return family(os.getpid(), running())[1:] if os.getpid() in _adopters else []


def service_mark(engine_group: int) -> str:
    """The start of a variable that the processes of a service inherit from the engine that starts it."""
    return f"PYTEST_INFER_SERVICE={engine_group};"


def marked_family(pid: int, mark: str) -> list[Process]:
    """A process and its descendants, also those that have left it, as a daemon does, and kept the mark."""
    among = running()
    roots = [pid, *(each.pid for each in among.values() if each.is_marked(mark))]
    return list(dict.fromkeys(each for root in roots for each in family(root, among)))
