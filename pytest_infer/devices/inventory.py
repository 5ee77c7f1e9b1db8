"""Which devices each backend has on this machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pytest_infer.backends import registry
from pytest_infer.backends.abilities import HasEmulator, HasSource, HasVisibilityVariables, has
from pytest_infer.backends.protocol import Backend
from pytest_infer.devices.cores import allowed_cpus, usable_cores
from pytest_infer.devices.visibility import physical_names
from pytest_infer.errors import BackendUnavailable, InferError, Unavailable

# For each kind of GPU: what lists their UUIDs, and the variables that renumber them if that fails.
_GPUS = {
    "gpu": ("pytest_infer.backends.drivers:GpuIds", ("CUDA_VISIBLE_DEVICES",)),
    "dcu": (
        "pytest_infer.backends.drivers:DcuIds",
        ("HIP_VISIBLE_DEVICES|CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    ),
}

Probe = Callable[[str, int], Sequence[str]]
"""Asks a backend for its devices, in an engine process with this many threads."""


class Inventory:
    """The backends and devices of one machine. Each backend is asked once, when it is first needed."""

    def __init__(self, probe: Probe, *, emulate: bool) -> None:
        self.cpus = allowed_cpus()
        self.cores = usable_cores()
        self._probe = probe
        self._emulate = emulate
        self._backends: dict[str, Backend] = {}
        self._ids: dict[str, dict[str, str]] = {}
        self._devices: dict[str, dict[str, str] | Unavailable] = {}

    def backend(self, name: str) -> Backend:
        if name not in self._backends:
            self._backends[name] = registry.create(name)
        return self._backends[name]

    def devices(self, name: str, threads: int = 1) -> dict[str, str]:
        """Each of the backend's devices, with the name of its lock. Raises Unavailable if there is none."""
        if name not in self._devices:
            try:
                self._devices[name] = self._discover(name, threads)
            except Unavailable as error:
                self._devices[name] = error
        found = self._devices[name]
        if isinstance(found, Unavailable):
            raise BackendUnavailable(name, str(found))
        return found

    def stand_in(self, name: str, threads: int = 1) -> str:
        """The backend that does the work: this one, or its emulator if it is absent and may be emulated."""
        backend = self.backend(name)
        if self._emulate and backend.device_kind != "cpu":
            try:
                self.devices(name, threads)
            except Unavailable:
                return backend.emulator if has(backend, HasEmulator) else registry.DEFAULT_EMULATOR
        return name

    def source(self, name: str, threads: int = 1) -> str:
        """Whether the backend's metrics are "measured", "estimated" or "emulated" on this machine."""
        if self.stand_in(name, threads) != name:
            return "emulated"
        backend = self.backend(name)
        return backend.source if has(backend, HasSource) else "measured"

    def lock_name(self, kind: str, device: str, threads: int = 1) -> str:
        """The lock name of a shared device, the same one that its own backends use."""
        variables = _GPUS[kind][1] if kind in _GPUS else ()
        return (self._ids_of(kind, threads) or physical_names([device], variables)).get(device, device)

    def _ids_of(self, kind: str, threads: int) -> dict[str, str]:
        """Each visible GPU's UUID by its index. An index means another GPU to a run with other variables."""
        if kind in _GPUS and kind not in self._ids:
            try:
                found = self._probe(_GPUS[kind][0], threads)
            except InferError:
                found = []
            distinct = len(set(found)) == len(found) and all(each.strip("0") for each in found)
            self._ids[kind] = {str(index): each for index, each in enumerate(found) if distinct}
        return self._ids.get(kind, {})

    def _discover(self, name: str, threads: int) -> dict[str, str]:
        found, backend = self._probe(name, threads), self.backend(name)
        if backend.device_kind == "cpu":
            return {core: core for core in self.cores}
        variables = backend.visibility_variables if has(backend, HasVisibilityVariables) else ()
        if visible := physical_names(found, variables):
            ids = self._ids_of(backend.device_kind, threads)
            return {device: ids[device] for device in visible} if visible.keys() <= ids.keys() else visible
        cause = " The visible-device variables hide all." if found else ""
        raise Unavailable(f"It found no device.{cause}")
