"""What the tests of one pytest process share: hosts, builds and preprocessed samples."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

from pytest_infer.backends import registry
from pytest_infer.backends.protocol import Backend, Tensor
from pytest_infer.child.server import Message
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import Samples, SampleStore
from pytest_infer.devices import locks
from pytest_infer.devices.cores import allowed_cpus, usable_cores
from pytest_infer.devices.visibility import physical_names
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.launchers import request
from pytest_infer.engine.pool import HostKind, HostPool
from pytest_infer.errors import Unavailable
from pytest_infer.settings import Settings
from pytest_infer.storage import cache, frames
from pytest_infer.storage.eviction import Evictor
from pytest_infer.storage.run_folder import RunFolder


class Progress(Protocol):
    def show(self, text: str) -> None: ...

    def tick(self) -> None: ...

    def clear(self) -> None: ...


class Workbench:
    def __init__(self, settings: Settings, run_id: str, progress: Progress) -> None:
        self.progress = progress
        self.cache_folder = settings.cache or cache.default_folder()
        self.pool = HostPool(in_process=settings.in_process, tick=progress.tick)
        self.cpus = allowed_cpus()
        self.cores = usable_cores()
        self._settings = settings
        self._run_id = run_id
        self._evictor = Evictor(self.cache_folder, settings.cache_size_bytes)
        self._claimed: set[str] = set()
        self._backends: dict[str, Backend] = {}
        self._devices: dict[str, dict[str, str] | Unavailable] = {}
        self._shared_names: WeakKeyDictionary[Dataset, str] = WeakKeyDictionary()
        self._calibrations: WeakKeyDictionary[Samples, dict[str, Message]] = WeakKeyDictionary()

    @cached_property
    def _scratch(self) -> RunFolder:
        return RunFolder(self.cache_folder, self._run_id)

    @property
    def scratch_folder(self) -> Path:
        return self._scratch.folder

    @cached_property
    def _store(self) -> SampleStore:
        return SampleStore(self.scratch_folder)

    def claim(self, entry: str) -> None:
        """Keeps a cache entry until the run ends, and evicts others to make room."""
        if entry not in self._claimed:
            self._scratch.claim(entry)
            self._claimed.add(entry)
            self._evictor.trim()

    def stand_in(self, name: str, threads: int = 1) -> str:
        """The backend that does the work: this one, or its emulator if it is absent and may be emulated."""
        backend = self.backend(name)
        if self._settings.missing == "emulate" and backend.device_kind != "cpu":
            try:
                self.devices(name, threads)
            except Unavailable:
                return str(getattr(backend, "emulator", registry.DEFAULT_EMULATOR))
        return name

    def backend(self, name: str) -> Backend:
        if name not in self._backends:
            self._backends[name] = registry.create(name)
        return self._backends[name]

    def devices(self, backend: str, threads: int = 1) -> dict[str, str]:
        """Each of the backend's devices here, with its lease's name. Raises Unavailable if there is none."""
        if backend not in self._devices:
            try:
                self._devices[backend] = self._discover(backend, threads)
            except Unavailable as error:
                self._devices[backend] = error
        found = self._devices[backend]
        if isinstance(found, Unavailable):
            raise Unavailable(f"Backend {backend} is not available. {found}")
        return found

    def _discover(self, backend: str, threads: int) -> dict[str, str]:
        timeout_s = max(self._settings.timeout_s, 60)
        link = self.pool.take(HostKind(backend, threads, "build"), timeout_s)
        try:
            found = request(link, {"op": "devices"}, "looking for devices", timeout_s)
        finally:
            self.pool.give_back(link)
        if self.backend(backend).device_kind == "cpu":
            return {core: core for core in self.cores}
        visible = physical_names(found, getattr(self.backend(backend), "visibility_variables", ()))
        if not visible:
            raise Unavailable("It found no device." + " The visible-device variables hide all." * bool(found))
        return visible

    def new_lease(self) -> locks.Lease:
        return locks.Lease(self._settings.lease_dir or locks.default_folder(), self.progress.show)

    def share(self, dataset: Dataset, name: str) -> None:
        """Declares that every worker's dataset of this name is the same, so that one preprocesses it."""
        self._shared_names.setdefault(dataset, name)

    def samples(self, dataset: Dataset) -> Samples:
        return self._store.open(dataset, self._shared_names.get(dataset))

    def calibration(
        self, samples: Samples, count: int | None, inputs: Sequence[Tensor], batch: int
    ) -> Message:
        """Writes calibration batches where a host can read them, and digests them."""
        known = self._calibrations.setdefault(samples, {})
        key = repr((count, inputs, batch))
        if key not in known:
            path = self.scratch_folder / f"{uuid.uuid4().hex}.calibration"
            digest = hashlib.sha256()
            with path.open("wb") as file:

                def send(data: bytes) -> None:
                    digest.update(data)
                    file.write(data)

                for each in samples.batches(samples.subset(count), batch):
                    frames.write(send, bind_batch(each.inputs, inputs))
                    self.progress.show("preparing calibration data")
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
