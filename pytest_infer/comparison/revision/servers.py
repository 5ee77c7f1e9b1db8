"""Finds out whose servers the other side reaches: its own, the candidate's, or ones that neither started."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_infer import processes
from pytest_infer.comparison.revision import sockets
from pytest_infer.comparison.revision.sockets import Address
from pytest_infer.processes import Process

# pytest sets these, so whatever a conftest or a fixture starts inherits one.
_PYTESTS_VARIABLES = ("PYTEST_VERSION", "PYTEST_CURRENT_TEST")


class Servers:
    """Follows the other side's connections, one request at a time.

    Its Python processes write each address to `log` as they connect. Connections of native code, such as
    gRPC's, are seen if they are open when `look` is called.
    """

    def __init__(self) -> None:
        self._at_start = self._before = sockets.listeners()
        self._others_own: set[int] = set()
        self._log: Path | None = None
        self._reached: set[Address] = set()

    def begin(self, log: Path) -> None:
        """Starts on a request. The candidate waits for it, so whatever listens later is the other side's."""
        log.write_bytes(b"")
        self._log, self._reached, self._before = log, set(), sockets.listeners()

    def look(self, family: Sequence[Process]) -> None:
        """Notes the connections that the other side's processes have open."""
        held = {inode for process in family for inode in process.sockets()}
        self._others_own |= held | (sockets.listeners().keys() - self._before.keys())
        self._reached |= sockets.peers(held)

    def reached_its_own(self) -> bool:
        """True if the other side has connected to a server that it started, and that still listens."""
        return not self._others_own.isdisjoint(self._reached_among(sockets.listeners()))

    def reached_candidates(self) -> Address | None:
        """The address of a server that the candidate started, if the other side has connected to one."""
        found = self._reached_among(self._before)
        suspects = (inode for inode in sorted(found) if inode not in self._others_own)
        return next((found[inode] for inode in suspects if self._is_candidates(inode)), None)

    def _reached_among(self, listeners: dict[int, Address]) -> dict[int, Address]:
        assert self._log
        for line in set(self._log.read_bytes().splitlines()):
            # A process may be in the middle of a line.
            with suppress(ValueError):
                self._reached.add(Address(*json.loads(line)))
        return {
            inode: address
            for inode, listener in listeners.items()
            for address in self._reached
            if address.leads_to(listener)
        }

    def _is_candidates(self, inode: int) -> bool:
        running, is_new = processes.running(), inode not in self._at_start
        owners = [process for process in running.values() if inode in process.sockets()]
        if not owners:
            # The port of a container belongs to root.
            return is_new
        # Ancestry would not tell, since a daemon leaves its parent.
        own = running[os.getpid()]
        first = min(owners, key=lambda process: process.start_ticks)
        is_later = first.start_ticks >= own.start_ticks
        return first == own or (is_later and (is_new or any(map(first.has_variable, _PYTESTS_VARIABLES))))
