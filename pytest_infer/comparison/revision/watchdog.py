"""Tells a fixture of the other side that is blocked, as on a lock, from one that is only slow."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

from pytest_infer.processes import Process

# A loop that polls for a lock computes for far less of its time than this.
_BUSY_SHARE = 0.05
# A download computes little, and a line in a log for each attempt at a lock stays below this.
_BUSY_BYTES = 1 << 20


class Watchdog:
    """Watches one request. The other side names in `step_file` the user's code that it is running.

    `family` has its pytest first, and then that one's descendants.
    """

    def __init__(self, step_file: Path, timeout_s: float, family: Sequence[Process]) -> None:
        self._step_file, self._timeout_s = step_file, timeout_s
        # An earlier case's server may spin while it idles, and would then hide a blocked fixture.
        self._earlier = {process.pid for process in family[1:]}
        self._step = ""
        self._since_s = time.monotonic()
        self._cpu_ticks = self._written_bytes = 0

    def blocked_step(self, family: Sequence[Process]) -> str | None:
        """The step that has done next to nothing for the whole timeout, if there is one."""
        step = self._step_file.read_text(encoding="utf-8", errors="replace")
        working = [process for process in family if process.pid not in self._earlier]
        cpu_ticks = sum(process.cpu_ticks for process in working)
        written_bytes = sum(process.written_bytes() for process in working)
        cpu_s = abs(cpu_ticks - self._cpu_ticks) / os.sysconf("SC_CLK_TCK")
        is_busy = cpu_s >= _BUSY_SHARE * self._timeout_s or written_bytes - self._written_bytes >= _BUSY_BYTES
        if is_busy or step != self._step or not (step and working):
            self._step, self._since_s = step, time.monotonic()
            self._cpu_ticks, self._written_bytes = cpu_ticks, written_bytes
        return step if time.monotonic() - self._since_s > self._timeout_s else None
