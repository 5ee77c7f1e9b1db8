"""Finds what would disturb timing on this machine. It reads /proc and /sys, so it needs Linux."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_infer.devices.cores import allowed_cpus, free_memory_mb, quota_cores, read_kernel_file

_SAMPLE_S = 0.3
_BUSY_SHARE = 0.2
_STOLEN_SHARE = 0.02
_LOW_MEMORY_MB = 1000
_CPUS = "sys/devices/system/cpu"


def find(root: Path = Path("/"), wait: Callable[[float], None] = time.sleep) -> list[str]:
    """Returns a message for each problem found, with its fix."""
    cpus = allowed_cpus()
    return [*_load(root, cpus, wait), *_clocks(root, cpus), *_sharing(root, cpus), *_memory_and_battery(root)]


def _load(root: Path, cpus: tuple[int, ...], wait: Callable[[float], None]) -> Iterator[str]:
    before = _ticks(root, cpus)
    wait(_SAMPLE_S)
    spent = [now - then for now, then in zip(_ticks(root, cpus), before, strict=False)]
    if len(spent) == 8 and (total := sum(spent)) > 0:
        user, nice, system, _idle, _iowait, irq, softirq, stolen = spent
        if (busy := (user + nice + system + irq + softirq) / total) > _BUSY_SHARE:
            yield f"Other programs keep the CPUs {busy:.0%} busy. Stop them, or expect checks to take longer."
        if stolen / total > _STOLEN_SHARE:
            yield f"The hypervisor takes {stolen / total:.0%} of the CPUs' time. Use dedicated cores."


def _ticks(root: Path, cpus: tuple[int, ...]) -> list[int]:
    names = {f"cpu{cpu}" for cpu in cpus}
    lines = (line.split() for line in read_kernel_file(root / "proc/stat").splitlines())
    rows = [map(int, words[1:9]) for words in lines if words and words[0] in names]
    return [sum(column) for column in zip(*rows, strict=False)]


def _clocks(root: Path, cpus: tuple[int, ...]) -> Iterator[str]:
    governors = {read_kernel_file(root / _CPUS / f"cpu{cpu}/cpufreq/scaling_governor") for cpu in cpus}
    if scaling := sorted(governors - {"", "performance", "userspace"}):
        yield (
            f"The CPU governor is {' and '.join(scaling)}, so speed varies with the load. Run `cpupower "
            "frequency-set -g performance`, or `jetson_clocks` on a Jetson."
        )
    for switch, on, off in (("intel_pstate/no_turbo", "0", "1"), ("cpufreq/boost", "1", "0")):
        if read_kernel_file(root / _CPUS / switch) == on:
            yield f"Turbo boost is on, so speed varies with heat. Write {off} to /{_CPUS}/{switch}."
    if len({read_kernel_file(root / _CPUS / f"cpu{cpu}/cpu_capacity") for cpu in cpus} - {""}) > 1:
        yield "The cores are of different kinds. Name those of one kind with --infer-devices."


def _sharing(root: Path, cpus: tuple[int, ...]) -> Iterator[str]:
    if "hypervisor" in read_kernel_file(root / "proc/cpuinfo").split():
        yield (
            "This is a virtual machine, whose speed varies with its neighbours. Rely on a baseline's paired "
            "check, and keep limits on timings wide."
        )
    if read_kernel_file(root / _CPUS / "smt/active") == "1":
        yield "Hyperthreading is on, so other programs can share a leased core. Keep them off the machine."
    if (quota := quota_cores(root)) < len(cpus):
        yield (
            f"A CPU quota allows {quota:g} of {len(cpus)} CPUs, and pauses an engine when it runs out. Give "
            "the container whole cores instead, as --cpuset-cpus does."
        )


def _memory_and_battery(root: Path) -> Iterator[str]:
    if (free_mb := free_memory_mb(root)) is not None and free_mb < _LOW_MEMORY_MB:
        yield f"Only {free_mb:.0f} MB of memory is free, and a paired check loads two engines. Free some."
    if "Discharging" in map(read_kernel_file, root.glob("sys/class/power_supply/BAT*/status")):
        yield "The machine is on its battery, which lowers the clock speed. Plug it in."
