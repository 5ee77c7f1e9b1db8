"""What kind of machine this is, as far as that changes a model's speed or answers."""

from __future__ import annotations

import os
import platform
import re
from functools import cache
from pathlib import Path

from pytest_infer.backends import jetson

# Only the instruction sets that kernels choose by. The rest vary with microcode and hypervisor.
_ISA = re.compile(r"sse4_\d|avx.*|fma|f16c|amx.*|neon|asimd.*|sve.*|sme.*|i8mm|bf16|fphp")


@cache
def fingerprint() -> dict[str, str]:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        text = ""
    lines = (line.partition(":") for line in reversed(text.splitlines()))
    facts = {key.strip(): value.strip() for key, _, value in lines}
    # Hypervisors give whole generations of CPUs one name, and ARM's have none.
    numbers = [facts[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in facts]
    name = facts.get("model name") or platform.processor() or platform.machine()
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    return {
        "system": platform.system() or os.name,
        "architecture": platform.machine(),
        "cpu": f"{name} ({'/'.join(numbers)})" if numbers else name,
        "instruction_sets": " ".join(sorted(filter(_ISA.fullmatch, flags))),
    } | jetson.facts()
