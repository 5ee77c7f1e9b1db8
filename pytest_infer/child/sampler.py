"""Reads a sensor again and again, in a process of its own, so that no timed call waits for a reading.

It is started as a script, with a JSON argument that `sensors.Meter` describes. Once its input closes, it
prints its readings, each as the monotonic clock and a value for each of the sensor's parts.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Nvml:
    """One GPU, through the driver's management library. A call that it does not support raises OSError."""

    def __init__(self, uuid: str) -> None:
        self._library, self._device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        if self._library.nvmlInit_v2() or self._library.nvmlDeviceGetHandleByUUID(
            uuid.encode(), ctypes.byref(self._device)
        ):
            raise OSError(f"NVML does not have {uuid}")

    def energy_mj(self) -> int:
        return self._read("nvmlDeviceGetTotalEnergyConsumption", ctypes.c_ulonglong())

    def power_mw(self) -> int:
        return self._read("nvmlDeviceGetPowerUsage", ctypes.c_uint())

    def temperature_c(self) -> int:
        return self._read("nvmlDeviceGetTemperature", ctypes.c_uint(), 0)

    def throttle_reasons(self) -> int:
        return self._read("nvmlDeviceGetCurrentClocksThrottleReasons", ctypes.c_ulonglong())

    def _read(self, name: str, value: Any, *arguments: int) -> int:
        if not hasattr(self._library, name) or getattr(self._library, name)(
            self._device, *arguments, ctypes.byref(value)
        ):
            raise OSError(f"{name} failed")
        return int(value.value)


def _reader(meter: dict[str, Any]) -> Callable[[], list[int]]:
    if meter["gpu"]:
        gpu = Nvml(meter["gpu"])
        return lambda: [gpu.energy_mj() if meter["counts"] else gpu.power_mw()]
    return lambda: [math.prod(int(Path(file).read_bytes()) for file in part) for part in meter["parts"]]


def main(meter: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, meter["cpus"])
    read, readings, is_last = _reader(meter), [], False
    print("ready", flush=True)
    while True:
        with contextlib.suppress(OSError, ValueError):
            values = read()
            readings.append([time.monotonic(), *values])
        if is_last:
            break
        is_last = bool(select.select([sys.stdin], [], [], meter["period_s"])[0])
    print(json.dumps(readings))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
