"""What the tests of one pytest process share: engine processes, builds and preprocessed samples."""

from __future__ import annotations

import hashlib
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.server import Message
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import Samples, SampleStore
from pytest_infer.devices import locks
from pytest_infer.devices.allocator import DeviceAllocator
from pytest_infer.devices.inventory import Inventory
from pytest_infer.engine.launchers import ChildLauncher, InProcessLauncher, request
from pytest_infer.engine.pool import ProcessKind, ProcessPool
from pytest_infer.engine.progress import Progress
from pytest_infer.settings import Settings
from pytest_infer.storage import cache, frames
from pytest_infer.storage.eviction import Evictor
from pytest_infer.storage.run_folder import RunFolder


class Session:
    """The state that outlasts a test: idle engine processes, known devices, the cache, and samples.

    Each pytest process has one, from `stash.session_of`. A command makes its own.
    """

    def __init__(self, settings: Settings, run_id: str, progress: Progress) -> None:
        self.progress = progress
        self.cache_folder = settings.cache or cache.default_folder()
        launcher = ChildLauncher(progress.tick)
        self.pool = ProcessPool(InProcessLauncher(launcher) if settings.in_process else launcher)
        self.inventory = Inventory(self._probe, emulate=settings.missing == "emulate")
        self._settings = settings
        self._run_id = run_id
        self._evictor = Evictor(self.cache_folder, settings.cache_size_bytes)
        self._claimed: set[str] = set()
        self._shared_names: WeakKeyDictionary[Dataset, str] = WeakKeyDictionary()
        self._calibrations: WeakKeyDictionary[Samples, dict[str, Message]] = WeakKeyDictionary()

    @cached_property
    def _scratch(self) -> RunFolder:
        return RunFolder(self.cache_folder, self._run_id)

    @property
    def scratch_folder(self) -> Path:
        return self._scratch.folder

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """A folder inside the run's own, which is removed on leaving."""
        with self._scratch.writing(), tempfile.TemporaryDirectory(dir=self.scratch_folder) as folder:
            yield Path(folder)

    @cached_property
    def _store(self) -> SampleStore:
        return SampleStore(self.scratch_folder)

    def claim(self, entry: str) -> None:
        """Keeps a cache entry until the run ends, and evicts others to make room."""
        if entry not in self._claimed:
            self._scratch.claim(entry)
            self._claimed.add(entry)
            self._evictor.trim()

    def allocator(self, settings: Settings, backend: str, *, confine: bool = False) -> DeviceAllocator:
        """The allocator for one test on this backend."""
        lease = locks.Lease(self._settings.lease_dir or locks.default_folder(), self.progress.waiting)
        return DeviceAllocator(self.inventory, lease, settings, backend, confine=confine)

    def _probe(self, backend: str, threads: int) -> list[str]:
        timeout_s = max(self._settings.timeout_s, 60)
        connection = self.pool.take(ProcessKind(backend, threads, "build"), timeout_s)
        try:
            return list(request(connection, {"op": "devices"}, "looking for devices", timeout_s))
        finally:
            self.pool.give_back(connection)

    def share(self, dataset: Dataset, name: str) -> None:
        """Declares that every worker's dataset of this name is the same, so that one preprocesses it."""
        self._shared_names.setdefault(dataset, name)

    def samples(self, dataset: Dataset) -> Samples:
        return self._store.open(dataset, self._shared_names.get(dataset))

    def calibration(self, samples: Samples | None, key: str, batches: Iterable[Arrays]) -> Message:
        """Writes calibration batches where a build can read them, and digests them.

        Those of the same samples and key are written once.
        """
        known = {} if samples is None else self._calibrations.setdefault(samples, {})
        if key not in known:
            path = self.scratch_folder / f"{uuid.uuid4().hex}.calibration"
            digest = hashlib.sha256()
            try:
                with self._scratch.writing(), path.open("wb") as file:

                    def send(data: bytes) -> None:
                        digest.update(data)
                        file.write(data)

                    for inputs in batches:
                        frames.write(send, inputs)
                        self.progress.show("preparing calibration data")
            except BaseException:
                # The remains would keep the disk full for the tests that follow.
                path.unlink(missing_ok=True)
                raise
            known[key] = {"sha256": digest.hexdigest(), "path": str(path)}
        return known[key]

    def close(self) -> None:
        self.pool.close()
        if "_store" in vars(self):
            self._store.close()
        if "_scratch" in vars(self):
            self._scratch.close()
        if self._claimed:
            self._evictor.trim()
