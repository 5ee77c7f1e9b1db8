"""The devices of one test: which ones it may use, and the lease on those that it got."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pytest_infer.devices.locks import Want
from pytest_infer.engine.session import Workbench
from pytest_infer.errors import Unavailable
from pytest_infer.settings import Settings, options_for


@dataclass(frozen=True)
class Place:
    device: str
    cpus: tuple[int, ...]


class Seat:
    """Leases on first use, and holds on until the test ends.

    With `confine`, the test's own thread moves to its leased cores, and off those of other workers.
    """

    def __init__(
        self, workbench: Workbench, settings: Settings, backend: str, *, confine: bool = False
    ) -> None:
        self._workbench = workbench
        self._settings = settings
        self._backend = backend
        self._lease = workbench.new_lease()
        self._confine = confine and hasattr(os, "sched_setaffinity")

    def stand_in(self, backend: str) -> str:
        return self._workbench.stand_in(backend, self._settings.threads)

    def emulates(self, backend: str) -> bool:
        return self.stand_in(backend) != backend

    def source(self, backend: str) -> str:
        """Where the backend's figures come from, on this machine."""
        if self.emulates(backend):
            return "emulated"
        return str(getattr(self._workbench.backend(backend), "source", "measured"))

    def want(self, backend: str) -> Want:
        """Raises Unavailable if this machine cannot give the backend a device."""
        emulated, backend = self.emulates(backend), self.stand_in(backend)
        kind = self._workbench.backend(backend).device_kind
        found = self._workbench.devices(backend, self._settings.threads)
        chosen = None if emulated else self._settings.devices
        # --infer-devices names the case's devices, not those of a reference on another kind.
        if chosen and kind == self._workbench.backend(self._backend).device_kind:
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
        return Want(kind, tuple(found.values()), count)

    def shared(self, backend: str, options: Mapping[str, Any] | None = None) -> Want | None:
        """What the backend's devices share, such as the GPU that layers fall back to."""
        declare = getattr(self._workbench.backend(self.stand_in(backend)), "shared_resource", None)
        options = options_for(backend, self._settings.options) if options is None else options
        if resource := declare(options) if declare else None:
            kind, _, device = resource.partition(":")
            return Want(kind, (device or "0",))
        return None

    def place(self, backend: str, options: Mapping[str, Any] | None = None) -> Place:
        want = self.want(backend)
        if shared := self.shared(backend, options):
            self._lease.take(shared)
        leased = self._lease.take(want)
        found = self._workbench.devices(self.stand_in(backend), self._settings.threads)
        devices = [device for device, name in found.items() if name in leased] or list(leased)
        if want.kind != "cpu":
            return Place(devices[0], self._workbench.cpus)
        cpus = tuple(self._workbench.cores[core] for core in devices)
        if self._confine:
            os.sched_setaffinity(0, cpus)
        return Place(",".join(devices), cpus)

    def leave(self) -> None:
        if self._confine:
            os.sched_setaffinity(0, self._workbench.cpus)
        self._lease.release()
