"""The devices of one test: which ones it may use, and the lease on those that it got."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pytest_infer.backends.abilities import SupportsSharedResource, has
from pytest_infer.devices.inventory import Inventory
from pytest_infer.devices.locks import DeviceRequest, Lease
from pytest_infer.errors import Unavailable
from pytest_infer.settings import Settings, options_for


@dataclass(frozen=True)
class Place:
    """Where an engine runs: its device, and the CPUs that its process may use."""

    device: str
    cpus: tuple[int, ...]
    board: str | None = None

    @property
    def device_names(self) -> list[str]:
        """As `--infer-devices` takes them."""
        return [f"{self.board}/{device}" if self.board else device for device in self.device.split(",")]


class Allocator(Protocol):
    """Gives one test its devices, on this machine or on a board."""

    def stand_in(self, backend: str) -> str: ...

    def source(self, backend: str) -> str: ...

    def request_for(self, backend: str) -> DeviceRequest: ...

    def tests_at_once(self, backend: str) -> int: ...

    def place(self, backend: str, options: Mapping[str, Any] | None = None) -> Place: ...

    def spare(self, backend: str, options: Mapping[str, Any]) -> Allocator | None:
        """An allocator that holds a further device, if one is idle and no test is waiting."""

    def is_wanted(self, backend: str) -> bool:
        """True if a test is waiting for such a device."""

    def release(self) -> None: ...


class DeviceAllocator:
    """Chooses and leases the devices of one test. It leases on first use, and keeps them until `release`.

    With `confine`, the test's own thread moves to its leased cores, and off those of other workers.
    """

    def __init__(
        self, inventory: Inventory, lease: Lease, settings: Settings, backend: str, *, confine: bool = False
    ) -> None:
        self._inventory = inventory
        self._settings = settings
        self._backend = backend
        self._lease = lease
        self._confine = confine and hasattr(os, "sched_setaffinity")

    def stand_in(self, backend: str) -> str:
        return self._inventory.stand_in(backend, self._settings.threads)

    def source(self, backend: str) -> str:
        return self._inventory.source(backend, self._settings.threads)

    def request_for(self, backend: str) -> DeviceRequest:
        """The devices to choose from. Raises Unavailable if this machine has none for the backend."""
        emulated, backend = self.stand_in(backend) != backend, self.stand_in(backend)
        kind = self._inventory.backend(backend).device_kind
        found = self._inventory.devices(backend, self._settings.threads)
        chosen = None if emulated else self._settings.devices
        # --infer-devices names the case's devices, not those of a reference on another kind.
        if chosen and kind == self._inventory.backend(self._backend).device_kind:
            if absent := [device for device in chosen if device not in found]:
                raise Unavailable(
                    f"Backend {backend} has no device {', '.join(absent)}. "
                    f"Give --infer-devices some of: {', '.join(found)}."
                )
            found = {device: name for device, name in found.items() if device in chosen}
        count = self._settings.threads if kind == "cpu" else 1
        if count > len(found):
            raise Unavailable(
                f"An engine with {count} threads needs {count} cores, and this run may use {len(found)} "
                f"({', '.join(found)}). Lower --infer-threads."
            )
        return DeviceRequest(kind, tuple(found.values()), count)

    def tests_at_once(self, backend: str, options: Mapping[str, Any] | None = None) -> int:
        request = self.request_for(backend)
        return 1 if self.shared(backend, options) else len(request.candidates) // request.count

    def shared(self, backend: str, options: Mapping[str, Any] | None = None) -> DeviceRequest | None:
        """What the backend's devices share, such as the GPU that layers fall back to."""
        working = self._inventory.backend(self.stand_in(backend))
        options = options_for(backend, self._settings.options) if options is None else options
        if has(working, SupportsSharedResource) and (resource := working.shared_resource(options)):
            kind, _, device = resource.partition(":")
            return DeviceRequest(
                kind, (self._inventory.lock_name(kind, device or "0", self._settings.threads),)
            )
        return None

    def place(self, backend: str, options: Mapping[str, Any] | None = None) -> Place:
        request = self.request_for(backend)
        if shared := self.shared(backend, options):
            self._lease.take(shared)
        leased = self._lease.take(request)
        found = self._inventory.devices(self.stand_in(backend), self._settings.threads)
        devices = [device for device, name in found.items() if name in leased] or list(leased)
        if request.kind != "cpu":
            return Place(devices[0], self._inventory.cpus)
        cpus = tuple(self._inventory.cores[core] for core in devices)
        if self._confine:
            os.sched_setaffinity(0, cpus)
        return Place(",".join(devices), cpus)

    def spare(self, backend: str, options: Mapping[str, Any]) -> DeviceAllocator | None:
        folder, devices = self._settings.spares or (self._lease.folder, self._settings.devices)
        settings = replace(self._settings, devices=devices)
        spare = DeviceAllocator(self._inventory, Lease(folder, lambda text: None), settings, self._backend)
        return spare if spare.take_spare(backend, options) else None

    def take_spare(self, backend: str, options: Mapping[str, Any]) -> bool:
        # Devices that share a resource would only take turns.
        return not self.shared(backend, options) and self._lease.take_spare(self.request_for(backend))

    def is_wanted(self, backend: str) -> bool:
        return self._lease.is_wanted(self._inventory.backend(self.stand_in(backend)).device_kind)

    def release(self) -> None:
        if self._confine:
            os.sched_setaffinity(0, self._inventory.cpus)
        self._lease.release()
