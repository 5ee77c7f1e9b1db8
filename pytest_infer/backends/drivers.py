"""Asks GPU drivers for their devices and versions, without an SDK."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pytest_infer.errors import Unavailable

_UUID_BYTES = 16
# These are CU_DEVICE_ATTRIBUTE_COMPUTE_MODE and CU_COMPUTEMODE_EXCLUSIVE_PROCESS in cuda.h.
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3


@dataclass(frozen=True)
class Driver:
    """A GPU driver's C library, called through ctypes. Use `CUDA` or `HIP`, whose APIs are alike."""

    title: str
    libraries: tuple[str, ...]
    prefix: str
    count_call: str

    def devices(self) -> list[str]:
        count = ctypes.c_int()
        self._call(self.count_call, ctypes.byref(count))
        if not count.value:
            raise Unavailable(f"The {self.title} driver finds no GPU.")
        return [str(index) for index in range(count.value)]

    def name(self, index: int) -> str:
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        self._call("DeviceGet", ctypes.byref(device), index)
        self._call("DeviceGetName", name, len(name), device)
        return name.value.decode(errors="replace")

    def uuid(self, index: int) -> str:
        """The same in every process, however its devices are numbered."""
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
        self._call("DeviceGet", ctypes.byref(device), index)
        # Only the second version tells the instances of a partitioned GPU apart.
        names = [
            name
            for name in ("DeviceGetUuid_v2", "DeviceGetUuid")
            if hasattr(self.library, self.prefix + name)
        ]
        if not names:
            raise Unavailable(f"The {self.title} driver is too old to give a GPU's UUID.")
        self._call(names[0], uuid, device)
        return uuid.raw.hex()

    @property
    def library(self) -> ctypes.CDLL:
        return _opened(self)

    def version(self) -> dict[str, str]:
        number = ctypes.c_int()
        self._call("DriverGetVersion", ctypes.byref(number))
        return {f"{self.title.lower()}_driver": str(number.value)}

    def _call(self, name: str, *arguments: object) -> None:
        library = _opened(self)
        if status := getattr(library, self.prefix + "Init")(0) or getattr(library, self.prefix + name)(
            *arguments
        ):
            raise Unavailable(
                f"The {self.title} driver finds no usable GPU (error {status}). Check the driver, the "
                "visible-device variables and, in a container, that it is given the GPU."
            )


CUDA = Driver("CUDA", ("libcuda.so.1",), "cu", "DeviceGetCount")
HIP = Driver(
    "HIP",
    ("libamdhip64.so", "libgalaxyhip.so", "/opt/rocm/lib/libamdhip64.so", "/opt/dtk/lib/libamdhip64.so"),
    "hip",
    "GetDeviceCount",
)


def exclusive_mode_advice(index: int) -> str | None:
    """None unless this NVIDIA GPU lets only one process use it."""
    device, mode = ctypes.c_int(), ctypes.c_int()
    with suppress(Unavailable, AttributeError):
        CUDA._call("DeviceGet", ctypes.byref(device), index)
        CUDA._call("DeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, device)
    if mode.value != _EXCLUSIVE_PROCESS:
        return None
    return (
        f"GPU {index} is in exclusive-process mode, and a paired check needs two processes on it. "
        "Run `sudo nvidia-smi --compute-mode=DEFAULT`."
    )


@cache
def _opened(driver: Driver) -> ctypes.CDLL:
    for name in driver.libraries:
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise Unavailable(
        f"There is no {driver.title} driver: {driver.libraries[0]} cannot be loaded. Install it."
    )


class GpuIds:
    """Lists the UUIDs of the visible NVIDIA GPUs as a backend lists its devices, in an engine's process."""

    precisions = ("fp32",)
    device_kind = "gpu"
    build = load = None
    _driver = CUDA

    def devices(self) -> list[str]:
        return [self._driver.uuid(int(index)) for index in self._driver.devices()]


class DcuIds(GpuIds):
    _driver = HIP
