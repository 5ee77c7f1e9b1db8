"""The engine processes, devices and cache of one machine, which is pytest's own or a board."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from pytest_infer.devices import locks
from pytest_infer.devices.allocator import DeviceAllocator
from pytest_infer.devices.inventory import Inventory
from pytest_infer.engine.launchers import ChildLauncher, InProcessLauncher
from pytest_infer.engine.pool import ProcessKind, ProcessPool
from pytest_infer.engine.progress import Progress
from pytest_infer.settings import Settings
from pytest_infer.storage import cache
from pytest_infer.storage.eviction import Evictor
from pytest_infer.storage.run_folder import RunFolder


class EngineHost:
    """What outlasts a test on the machine where its engines run."""

    def __init__(self, settings: Settings, run_id: str, progress: Progress) -> None:
        self.progress = progress
        self.cache_folder = settings.cache or cache.default_folder()
        launcher = ChildLauncher(progress.tick)
        self.pool = ProcessPool(InProcessLauncher(launcher) if settings.in_process else launcher)
        self.inventory = Inventory(self._probe, emulate=settings.missing == "emulate")
        self._settings = settings
        self.run_id = run_id
        self._evictor = Evictor(self.cache_folder, settings.cache_size_bytes)
        self._claimed: set[str] = set()
        self.lease_folder = settings.lease_dir or locks.default_folder()

    @cached_property
    def _scratch(self) -> RunFolder:
        return RunFolder(self.cache_folder, self.run_id)

    @property
    def scratch_folder(self) -> Path:
        return self._scratch.folder

    def claim(self, entry: str) -> None:
        """Keeps a cache entry until the run ends, and evicts others to make room."""
        if entry not in self._claimed:
            self._scratch.claim(entry)
            self._claimed.add(entry)
            self._evictor.trim()

    def device_allocator(self, settings: Settings, backend: str, *, confine: bool = False) -> DeviceAllocator:
        """The allocator for one test on this backend."""
        lease = locks.Lease(self.lease_folder, self.progress.waiting)
        return DeviceAllocator(self.inventory, lease, settings, backend, confine=confine)

    def _probe(self, backend: str, threads: int) -> list[str]:
        timeout_s = max(self._settings.timeout_s, 60)
        connection = self.pool.take(ProcessKind(backend, threads, "build"), timeout_s)
        try:
            return list(connection.request({"op": "devices"}, "looking for devices", timeout_s))
        finally:
            self.pool.give_back(connection)

    def close(self) -> None:
        self.pool.close()
        if "_scratch" in vars(self):
            self._scratch.close()
        if self._claimed:
            self._evictor.trim()
