"""Asks GPU drivers and Jetson boards for their devices, versions and power mode, without an SDK."""

from __future__ import annotations

import ctypes
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pytest_infer.errors import Unavailable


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


@cache
def _opened(driver: Driver) -> ctypes.CDLL:
    for name in driver.libraries:
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise Unavailable(
        f"There is no {driver.title} driver: {driver.libraries[0]} cannot be loaded. Install it."
    )


@cache
def power_mode() -> str | None:
    """A Jetson's power mode, which sets its clocks."""
    program = shutil.which("nvpmodel") or shutil.which("/usr/sbin/nvpmodel")
    with suppress(OSError, subprocess.SubprocessError):
        if program:
            text = subprocess.run([program, "-q"], capture_output=True, text=True, timeout=10).stdout
            return match[1] if (match := re.search(r"Power Mode: *(\S+)", text)) else None
    return None
