"""Runs Arm's Vela compiler on a LiteRT model, and reads its estimate."""

from __future__ import annotations

import csv
import io
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from pytest_infer.backends.litert.model import LiteRtOperator, operators_of
from pytest_infer.errors import EngineError
from pytest_infer.results.layers import Layer

_ON_CPU = "Passthrough"
_REASON = re.compile(r"operator: \w+, ofm: '(.*)'\nReason: (.*)")
_SIZES = {
    "sram_kib": ("sram",),
    "flash_kib": ("on_chip_flash", "off_chip_flash"),
    "dram_kib": ("dram",),
}
_SHOWN_LINES = 6


@dataclass(frozen=True)
class Estimate:
    """What Vela predicts for one call. Layers on the CPU cost nothing in it."""

    system: str
    call_ms: float
    sizes: dict[str, float]
    layers: list[Layer]
    """One for each of the model's own operators, however Vela has split them."""
    fallbacks: dict[str, str]


def estimate(model: Path, arguments: Sequence[str]) -> Estimate:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Vela goes by the suffix, which a baseline's copy lacks.
        (folder / "model.tflite").symlink_to(model.absolute())
        outputs = ["--output-dir=.", "--enable-debug-db", "--verbose-performance"]
        command = [sys.executable, "-X", "utf8", "-m", "ethosu.vela", "model.tflite", *outputs, *arguments]
        run = subprocess.run(
            command,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        summaries = list(folder.glob("model_summary_*.csv"))
        if run.returncode or not summaries:
            lines = run.stdout.strip().splitlines()
            last = "\n".join(
                [line for line in lines if re.search("[Ee]rror:", line)] or lines[-_SHOWN_LINES:]
            )
            raise EngineError(f"Vela cannot compile {model} with {' '.join(arguments)}:\n{last}")
        summary = _rows(summaries[0].read_text(encoding="utf-8"))[0]
        tables = ElementTree.fromstring(
            (folder / "model_debug.xml").read_text(encoding="utf-8", errors="replace")
        )
    sources, kernels = (_rows(tables.findtext(f"table[@name='{name}']") or "") for name in ("source", "perf"))
    layers = _layers(operators_of(model), sources, kernels, float(summary["core_clock"]))
    reasons = dict(_REASON.findall(run.stdout))
    sizes = {
        metric: sum(float(summary[f"{area}_memory_used"]) for area in areas)
        for metric, areas in _SIZES.items()
    }
    return Estimate(
        system=", ".join(
            summary[key] for key in ("accelerator_configuration", "system_config", "memory_mode")
        ),
        call_ms=float(summary["inference_time"]) * 1e3,
        sizes={metric: size for metric, size in sizes.items() if size or metric != "dram_kib"},
        layers=[layer for _, layer in layers],
        fallbacks={
            layer.name: _reason(operator, reasons) for operator, layer in layers if layer.device == "cpu"
        },
    )


def _rows(text: str) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(text.strip())))


def _layers(
    subgraphs: Sequence[Sequence[LiteRtOperator]],
    sources: Sequence[dict[str, str]],
    kernels: Sequence[dict[str, str]],
    clock_hz: float,
) -> list[tuple[LiteRtOperator, Layer]]:
    """Vela lists the model's operators by their index, one subgraph after the other."""
    operators = [(index, operator) for subgraph in subgraphs for index, operator in enumerate(subgraph)]
    listed = [row for row in sources if row["ext_key"].isdecimal()]
    if [int(row["ext_key"]) for row in listed] != [index for index, _ in operators]:
        raise EngineError(
            "Vela's list of operators does not match the model's, so their places are unknown. "
            "Convert the model with one signature, and install ethos-u-vela 5."
        )
    by_source = defaultdict(list)
    for kernel in kernels:
        by_source[kernel["source_id"]].append(kernel)
    # A converter joins the names of the layers that it fuses with semicolons, and the main one comes last.
    names = [operator.output.rpartition(";")[2] for _, operator in operators]
    uses = Counter(names)
    layers = []
    for position, ((_, operator), name, row) in enumerate(zip(operators, names, listed, strict=True)):
        parts = by_source[row["id"]]
        layer = Layer(
            name=name if name and uses[name] == 1 else f"{name or operator.type}_{position}",
            type=operator.type,
            ms=sum(int(part["op_cycles"]) for part in parts) / clock_hz * 1e3,
            macs=sum(int(part["mac_count"]) for part in parts) or None,
            device="cpu" if any(part["operator"] == _ON_CPU for part in parts) else "npu",
        )
        layers.append((operator, layer))
    return layers


def _reason(operator: LiteRtOperator, reasons: dict[str, str]) -> str:
    # A reason may end with the name of a tensor, which is long and says little.
    reason = re.sub(r" \([^()]*\)$", "", reasons.get(operator.output, ""))
    return f"{operator.type} runs on the CPU" + f": {reason}" * bool(reason)
