"""The CPU cores that this process may use."""

from __future__ import annotations

import math
import os
import platform
import zlib
from contextlib import suppress
from pathlib import Path


def allowed_cpus() -> tuple[int, ...]:
    return tuple(
        sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    )


def usable_cores(root: Path = Path("/")) -> dict[str, int]:
    """For each core, its device name and the logical CPU to run on.

    A core is named after its first hyperthread, so that all runs agree on it whatever their affinity.
    """
    cores: dict[str, int] = {}
    for cpu in allowed_cpus():
        siblings = read_kernel_file(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.replace("-", ",").split(",")[0] or str(cpu), cpu)
    quota = quota_cores(root)
    if quota >= len(cores):
        return cores
    # Containers that share a host should not all crowd on its first cores.
    names = list(cores)
    start = zlib.crc32(platform.node().encode()) % len(names)
    chosen = (names * 2)[start : start + max(1, math.floor(quota))]
    return {name: cpu for name, cpu in cores.items() if name in chosen}


def quota_cores(root: Path) -> float:
    """The tightest CPU quota of this process's cgroup and those above it, in version 1 or 2."""
    quota = math.inf
    for line in read_kernel_file(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            with suppress(ValueError):
                quota_us, period_us = map(
                    int, " ".join(read_kernel_file(folder / name) for name in files).split()
                )
                quota = min(quota, quota_us / period_us) if quota_us > 0 else quota
    return quota


def free_memory_mb(root: Path = Path("/")) -> float | None:
    """What the system, or a container's limit, leaves for new processes. None outside Linux."""
    lines = read_kernel_file(root / "proc/meminfo").splitlines()
    free = [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")]
    for limit, used in (
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ):
        texts = [read_kernel_file(root / "sys/fs/cgroup" / name) for name in (limit, used)]
        free += [int(texts[0]) - int(texts[1])] if all(map(str.isdecimal, texts)) else []
    return min(free) / 1e6 if free else None


def read_kernel_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
