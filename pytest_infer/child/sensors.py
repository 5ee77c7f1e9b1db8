"""Finds the sensors of power and heat that cover a device: a Jetson's rails, NVML, RAPL and thermal zones."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.backends import drivers, jetson
from pytest_infer.child.sampler import Nvml
from pytest_infer.errors import Unavailable

_TOTAL_RAIL = re.compile(r"VDD_IN|POM_5V_IN|VIN")
# An AGX Orin's VIN_SYS_5V0 has the memory's rail in it already.
_NO_RAIL = re.compile(r"NC|VDDQ_VDD2_1V8AO|(?i:sum of .*)|")
# A Jetson's PMIC reports a constant, and a battery or a radio says nothing about the model.
_CHIP_ZONE = re.compile(r"(?i)^(x86_pkg_temp|[mb]?cpu|gpu|npu|cv|soc|tj|ao|aux|bigcore|littlecore)")
_SLOWS_CLOCKS = re.compile(r"cpufreq|devfreq|balanced|throttle")
# These are NVML's bits for a slowdown by the hardware, and for heat by the driver and by the hardware.
_NVML_THROTTLED = 0x08 | 0x20 | 0x40
_REAL_C = (-40, 150)


@dataclass(frozen=True)
class Meter:
    """A sensor of power or energy. Its reading is the sum of its parts."""

    title: str
    """What it covers, for a note."""
    counts: bool
    """True if it counts energy. Otherwise it gives the power of the moment."""
    unit: float
    """The joules or watts of one unit."""
    period_s: float
    least_s: float
    """The shortest run for which its mean is right within about 3%."""
    parts: Sequence[Sequence[str]] = ()
    """For each part, the files whose numbers are multiplied, such as a rail's mV and mA."""
    wraps: Sequence[int] = ()
    """For each part, where its counter starts again."""
    gpu: str | None = None


class Sensors:
    """What can be read for one device. `meter` is None where its power cannot be."""

    def __init__(self, device_kind: str, device: str) -> None:
        self._gpu: Nvml | None = None
        self.meter: Meter | None = None
        # An Android phone or a Kneron board is driven from here, so this machine's sensors miss its work.
        is_here = device_kind in ("cpu", "gpu", "dla", "provider", "qnn")
        self.meter = _rails() if is_here else None
        if device_kind == "gpu" and not self.meter:
            with suppress(OSError, ValueError, AttributeError, Unavailable):
                name = f"GPU-{uuid.UUID(drivers.CUDA.uuid(int(device)))}"
                self._gpu = Nvml(name)
                self.meter = _nvml(self._gpu, name)
        on_chip = is_here and not self._gpu and (device_kind != "gpu" or jetson.module())
        self.meter = self.meter or (_rapl() if device_kind == "cpu" else None)
        self._zones = _named("sys/class/thermal/thermal_zone*", "type", _CHIP_ZONE) if on_chip else []
        self._coolers = _named("sys/class/thermal/cooling_device*", "type", _SLOWS_CLOCKS) if on_chip else []
        monitors = _named("sys/class/hwmon/hwmon*", "name", re.compile("soctherm_oc")) if on_chip else []
        self._events = [file for monitor in monitors for file in monitor.glob("oc*_event_cnt")]
        self._event_count = sum(_numbers(self._events))

    def temperature_c(self) -> float | None:
        """That of the hottest part."""
        values = [each / 1000 for each in _numbers([zone / "temp" for zone in self._zones])]
        with suppress(OSError):
            values += [self._gpu.temperature_c()] if self._gpu else []
        return max((each for each in values if _REAL_C[0] < each < _REAL_C[1]), default=None)

    def is_throttled(self) -> bool:
        """True if heat holds the clocks down now, or too much current has since the last call."""
        before, self._event_count = self._event_count, sum(_numbers(self._events))
        with suppress(OSError):
            if self._gpu and self._gpu.throttle_reasons() & _NVML_THROTTLED:
                return True
        return self._event_count > before or any(_numbers([each / "cur_state" for each in self._coolers]))


def _rails() -> Meter | None:
    """The board's total. If one of the rails in it cannot be read, there is none."""
    rails = [(name, files) for name, files in _each_rail() if not _NO_RAIL.fullmatch(name)]
    rails = [rail for rail in rails if _TOTAL_RAIL.fullmatch(rail[0])][:1] or rails
    if not rails or any(len(_numbers(files)) < len(files) for _, files in rails):
        return None
    # The chip averages over this many ms, and a mean needs many of those.
    intervals_ms = _numbers([files[0].with_name("update_interval") for _, files in rails])
    return Meter(
        f"the whole board's, from {' + '.join(name for name, _ in rails)}",
        counts=False,
        unit=1e-6 if len(rails[0][1]) == 2 else 1e-3,
        period_s=0.05,
        least_s=max(2.0, 20 * max(intervals_ms, default=0) / 1000),
        parts=[list(map(str, files)) for _, files in rails],
    )


def _each_rail() -> Iterator[tuple[str, list[Path]]]:
    monitors = jetson.ROOT / "sys/bus/i2c/drivers"
    # The further channels are the shunts' voltages, and their sum.
    for label in sorted(monitors.glob("ina3221/*/hwmon/hwmon*/in[123]_label")):
        yield _text(label), [label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr")]
    for label in sorted(monitors.glob("ina3221x/*/iio:device*/rail_name_[012]")):
        yield _text(label), [label.with_name(f"in_power{label.name[-1]}_input")]


def _nvml(gpu: Nvml, name: str) -> Meter:
    with suppress(OSError):
        gpu.energy_mj()
        # The counter moves about every 100 ms, and is polled more often to see when.
        return Meter("the whole GPU's, from NVML", True, 1e-3, period_s=0.01, least_s=2.0, gpu=name)
    gpu.power_mw()
    return Meter("the whole GPU's, from NVML", False, 1e-3, period_s=0.05, least_s=3.0, gpu=name)


def _rapl() -> Meter | None:
    # A package's count has its cores in it, and not its memory.
    zones = _named("sys/class/powercap/intel-rapl:*", "name", re.compile(r"package-\d+.*|dram"))
    files = [zone / "energy_uj" for zone in zones]
    wraps = _numbers([zone / "max_energy_range_uj" for zone in zones])
    if not files or not len(files) == len(wraps) == len(_numbers(files)):
        return None
    title = f"the whole processor's, from RAPL's {' + '.join(_text(zone / 'name') for zone in zones)}"
    parts = [[str(file)] for file in files]
    return Meter(title, True, 1e-6, period_s=0.02, least_s=0.5, parts=parts, wraps=wraps)


def _named(pattern: str, file: str, name: re.Pattern[str]) -> list[Path]:
    """The folders that have such a name in one of their files, since their numbers vary."""
    return [each for each in sorted(jetson.ROOT.glob(pattern)) if name.search(_text(each / file))]


def _numbers(files: Sequence[Path]) -> list[int]:
    """The number in each of those files that can be read."""
    return [int(text) for text in map(_text, files) if text.lstrip("-").isdecimal()]


def _text(file: Path) -> str:
    try:
        return (file.read_bytes() or b"").decode(errors="replace").strip()
    except OSError:
        return ""
