"""Tracks a device's power, its temperature and its throttling while a scenario runs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from pytest_infer.child import sampler
from pytest_infer.child.scenario import Series
from pytest_infer.child.sensors import Meter, Sensors

# This share of a sensor's shortest run must lie between its readings.
_COVERED_SHARE = 0.8
_FEWEST_READINGS, _LONGEST_GAP_S = 5, 1.0

Window = tuple[float, float]


class Power:
    """Gives `power_w`, `max_temp_c` and, if it was, `throttled`. Each needs its sensor."""

    def __init__(self, sensors: Sensors) -> None:
        self._sensors = sensors
        self._sampler: subprocess.Popen[bytes] | None = None
        self._windows: list[Window] = []
        self._joules = self._seconds = 0.0
        self._found: dict[str, float] = {}
        self._start_sampler()

    def start(self) -> None:
        self._start_sampler()
        self._start_s = time.monotonic()

    def stop(self, series: Series) -> None:
        self._windows.append((self._start_s, time.monotonic()))
        if (temperature_c := self._sensors.temperature_c()) is not None:
            self._found["max_temp_c"] = max(temperature_c, self._found.get("max_temp_c", temperature_c))
        if self._sensors.is_throttled():
            self._found["throttled"] = 1

    def metrics(self) -> dict[str, float]:
        self.close()
        meter = self._sensors.meter
        is_known = meter and self._joules > 0 and self._seconds >= _COVERED_SHARE * meter.least_s
        return self._found | ({"power_w": self._joules / self._seconds} if is_known else {})

    def close(self) -> None:
        if self._sampler and self._sensors.meter:
            readings = json.loads(self._sampler.communicate()[0] or "[]")
            joules, seconds = energy_within(self._windows, readings, self._sensors.meter)
            self._joules, self._seconds = self._joules + joules, self._seconds + seconds
        self._sampler, self._windows = None, []

    def _start_sampler(self) -> None:
        if self._sampler or (meter := self._sensors.meter) is None:
            return
        others = set(range(os.cpu_count() or 1)) - os.sched_getaffinity(0)
        command = [
            sys.executable,
            "-I",
            "-S",
            sampler.__file__,
            json.dumps(asdict(meter) | {"cpus": sorted(others)}),
        ]
        self._sampler = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._sampler.stdout
        self._sampler.stdout.readline()


def energy_within(
    windows: Sequence[Window], readings: Sequence[Sequence[float]], meter: Meter
) -> tuple[float, float]:
    """The joules and the seconds of those parts of the windows that the readings cover."""
    if not windows or len(readings) < _FEWEST_READINGS:
        return 0.0, 0.0
    times_s, values = np.array(readings, float)[:, 0], np.array(readings, float)[:, 1:]
    if np.diff(times_s).max() > _LONGEST_GAP_S:
        return 0.0, 0.0
    if meter.counts:
        steps = np.diff(values, axis=0)
        steps = (steps % np.array(meter.wraps) if meter.wraps else steps).sum(axis=1)
        # A counter's value is up to date only at the moment when it moves.
        moved = steps > 0
        times_s, used = times_s[1:][moved], np.cumsum(steps)[moved]
        if len(times_s) < _FEWEST_READINGS or (steps < 0).any():
            return 0.0, 0.0
    else:
        power = values.sum(axis=1)
        used = np.concatenate([[0], np.cumsum(np.diff(times_s) * (power[1:] + power[:-1]) / 2)])
    edges_s = np.clip(np.array(windows), times_s[0], times_s[-1])
    return float(np.diff(np.interp(edges_s, times_s, used)).sum()) * meter.unit, float(np.diff(edges_s).sum())
