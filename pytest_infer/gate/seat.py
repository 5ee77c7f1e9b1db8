"""The devices of one test: which ones it may use, and the lease on those that it got."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_infer.engine.leases import Want
from pytest_infer.errors import Unavailable
from pytest_infer.gate.workbench import Workbench
from pytest_infer.settings import Settings


@dataclass(frozen=True)
class Place:
    device: str
    cpus: tuple[int, ...] = ()


class Seat:
    """Leases on first use, and holds on until the test ends."""

    def __init__(self, workbench: Workbench, settings: Settings, backend: str) -> None:
        self._workbench = workbench
        self._settings = settings
        self._backend = backend
        self._lease = workbench.new_lease()

    def want(self, backend: str) -> Want:
        """Raises Unavailable if this machine cannot give the backend a device."""
        kind = self._workbench.backend(backend).device_kind
        found = self._workbench.devices(backend, self._settings.threads)
        chosen = self._settings.devices
        # --infer-devices names the case's devices, not those of a reference on another kind.
        if chosen and kind == self._workbench.backend(self._backend).device_kind:
            if absent := [device for device in chosen if device not in found]:
                raise Unavailable(
                    f"Backend {backend} has no device {', '.join(absent)}. "
                    f"Give --infer-devices some of: {', '.join(found)}."
                )
            found = tuple(device for device in found if device in chosen)
        count = self._settings.threads if kind == "cpu" else 1
        if count > len(found):
            raise Unavailable(
                f"An engine with {count} threads needs {count} cores, and this run may use {len(found)} "
                f"({', '.join(found)}). Lower --infer-threads."
            )
        return Want(kind, found, count)

    def place(self, backend: str) -> Place:
        want = self.want(backend)
        devices = self._lease.take(want)
        cpus = tuple(self._workbench.cores[core] for core in devices) if want.kind == "cpu" else ()
        return Place(",".join(devices), cpus)

    def leave(self) -> None:
        self._lease.release()
