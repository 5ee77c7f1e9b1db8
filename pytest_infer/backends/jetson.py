"""What sets a Jetson's speed: its module, its power mode and the range of its clocks."""

from __future__ import annotations

import platform
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path("/")
# Xavier's and Orin's GPUs are named after their chips before JetPack 6.
_GPU = re.compile(r".*\.(gpu|ga10b|gv11b|gp10b)|gpu-gpc-0")


def module() -> str | None:
    """Such as "NVIDIA Jetson Orin NX Engineering Reference Developer Kit". CUDA calls every Orin "Orin"."""
    tree = ROOT / "proc/device-tree"
    if "nvidia,tegra" not in _read(tree / "compatible"):
        return _in_a_container()
    # A carrier board's name covers modules of several sizes, which their part numbers tell apart.
    part = re.search(r"\+(p\d{4}-\d{4})", _read(tree / "compatible"))
    return " ".join(filter(None, [_read(tree / "model"), part and f"({part[1]})"])) or None


def _in_a_container() -> str | None:
    """Docker hides the device tree. The chip, the cores and the memory tell most modules apart."""
    soc = ROOT / "sys/devices/soc0"
    if not ((ROOT / "etc/nv_tegra_release").exists() or _read(soc / "family") == "Tegra"):
        return None
    memory = re.search(r"MemTotal: *(\d+)", _read(ROOT / "proc/meminfo"))
    known = [
        _read(soc / "soc_id") and f"chip {_read(soc / 'soc_id')}",
        _read(ROOT / "sys/devices/system/cpu/present")
        and f"cores {_read(ROOT / 'sys/devices/system/cpu/present')}",
        memory and f"{round(int(memory[1]) / 2**20)} GiB",
    ]
    return f"a Jetson whose module is hidden ({', '.join(filter(None, known))})"


def facts() -> dict[str, str]:
    """The entries that a result's machine gains on a Jetson."""
    if (name := module()) is None:
        return {}
    found = {"module": name, "power_mode": power_mode(), "clocks": clocks()}
    return {key: value for key, value in found.items() if value}


@cache
def power_mode() -> str | None:
    program = shutil.which("nvpmodel") or shutil.which("/usr/sbin/nvpmodel")
    with suppress(OSError, subprocess.SubprocessError):
        if program:
            text = subprocess.run([program, "-q"], capture_output=True, text=True, timeout=10).stdout
            return match[1] if (match := re.search(r"Power Mode: *(\S+)", text)) else None
    return None


def clocks() -> str:
    """The ranges, and not the speed of the moment. `jetson_clocks` narrows each to its top."""
    gpus = sorted(each for each in ROOT.glob("sys/class/devfreq/*") if _GPU.fullmatch(each.name))
    sources = [("cpu", ROOT / "sys/devices/system/cpu/cpu0/cpufreq", "scaling_{}_freq", 10**3)]
    sources += [("gpu", folder, "{}_freq", 10**6) for folder in gpus[:1]]
    ranges = []
    for part, folder, pattern, per_mhz in sources:
        ends = [_read(folder / pattern.format(end)) for end in ("min", "max")]
        if all(map(str.isdecimal, ends)):
            ranges.append(f"{part} {'-'.join(dict.fromkeys(str(int(end) // per_mhz) for end in ends))} MHz")
    return ", ".join(ranges)


def offline_cores_advice() -> str | None:
    """ONNX Runtime's Arm builds index their table of cores by Linux's numbers, which have gaps then."""
    offline = _read(ROOT / "sys/devices/system/cpu/offline")
    if not offline or (platform.machine() != "aarch64" and module() is None):
        return None
    return (
        f"CPU cores {offline} are offline, and ONNX Runtime up to 1.24 aborts on that. Bring them online: on "
        "a Jetson, choose a power mode with every core, from those that `nvpmodel -p --verbose` lists."
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").replace("\0", " ").strip()
    except OSError:
        return ""
