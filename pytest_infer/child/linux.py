"""What an engine's process needs of the operating system. Calls that only Linux has are guarded here."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_LINUX = sys.platform == "linux"
_HELD = {"threads": "task", "files": "fd"}
_PR_SET_PDEATHSIG = 1

serves_itself = True
"""False while the engine is a server's client. Its waits for a core are then the server's work, and count."""


def follow_parent(parent_pid: int) -> None:
    """Makes this process end with its parent, even while it is suspended."""
    # In its own group it gets no Ctrl-C, and the kernel sends it SIGHUP if it is orphaned while stopped.
    os.setpgid(0, 0)
    # When memory runs out, the kernel should kill the engine and not pytest.
    _write("/proc/self/oom_score_adj", "800")
    end_with_parent(parent_pid)


def end_with_parent(parent_pid: int) -> None:
    if _LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


class GroupGuard:
    """Has the kernel kill a process group when the process that made this object ends, however it ends.

    The guard holds both ends of a pipe. When either closes, Linux signals the owner of the other, and the
    signal is set to SIGKILL. No code has to run for that, so it also ends a suspended or stuck group.
    """

    def __init__(self, group: int) -> None:
        self._ends: list[int] = []
        if sys.platform == "linux":
            import fcntl

            self._ends += os.pipe()
            _guards.add(self)
            # Some sandboxes lack these calls. The engine itself still ends there, through `follow_parent`.
            with suppress(OSError):
                for end in self._ends:
                    fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                    fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        _guards.discard(self)
        while self._ends:
            os.close(self._ends.pop())


_guards: set[GroupGuard] = set()


def _close_inherited_guards() -> None:
    """A fork of pytest, such as a data loader's worker, would keep the pipes open after pytest ends."""
    for guard in list(_guards):
        guard.close()


if _LINUX:
    os.register_at_fork(after_in_child=_close_inherited_guards)


def pin(cpus: Sequence[int]) -> None:
    """Confines every thread of this process, and those that it starts later, to these CPUs."""
    if _LINUX and cpus:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1


def release_memory() -> None:
    """Hands freed memory back, so that the next load starts on fresh pages."""
    if _LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def reset_peak_rss() -> None:
    _write("/proc/self/clear_refs", "5")


def memory_mb(field: str) -> float | None:
    """`VmRSS` or `VmHWM` of this process, or None where the system does not say."""
    with suppress(OSError):
        if match := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024 / 1e6
    return None


def footprint() -> dict[str, int]:
    counts = {name: len(list(Path("/proc/self", folder).glob("*"))) for name, folder in _HELD.items()}
    return {"pid": os.getpid(), **counts}


def cpu_waits_ns() -> dict[str, int]:
    """For each thread, how long it has been ready to run without a CPU to run on."""
    waits_ns = {}
    for stat in Path("/proc/self/task").glob("*/schedstat") if serves_itself else ():
        with suppress(OSError):
            waits_ns[stat.parent.name] = int(stat.read_text().split()[1])
    return waits_ns


@contextmanager
def foreign_waits() -> Iterator[Callable[[], int]]:
    """Gives a function: the ns since its last call that this thread waited for other processes.

    A wait that the process's own threads could have caused is the engine's own cost, and is not counted.
    """
    stat = None
    with suppress(OSError):
        stat = os.open("/proc/thread-self/schedstat", os.O_RDONLY) if serves_itself else None
    if stat is None:
        yield lambda: 0
        return

    def totals_ns() -> int:
        return int(os.pread(stat, 100, 0).split()[1]) + time.thread_time_ns() - time.process_time_ns()

    last_ns = totals_ns()

    def since_last_ns() -> int:
        nonlocal last_ns
        before_ns, last_ns = last_ns, totals_ns()
        return max(0, last_ns - before_ns)

    try:
        yield since_last_ns
    finally:
        os.close(stat)


def cpu_usage_of(call: Callable[[], object]) -> tuple[int, int]:
    """The ns for which a call computed, and how often its thread blocked or was suspended meanwhile."""
    if sys.platform != "linux":
        raise NotImplementedError
    import resource

    switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    thread_ns, process_ns = time.thread_time_ns(), time.process_time_ns()
    call()
    # The calling thread is off its core while other threads of the engine have it.
    used_ns = max(time.thread_time_ns() - thread_ns, (time.process_time_ns() - process_ns) // cpu_count())
    return used_ns, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - switches


def _write(path: str, text: str) -> None:
    with suppress(OSError):
        Path(path).write_text(text)
