"""Runs Arm's Vela compiler on a LiteRT model, and reads its estimate."""

from __future__ import annotations

import csv
import io
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from pytest_infer.backends.litert.model import LiteRtOperator, operators_of
from pytest_infer.errors import EngineError
from pytest_infer.results.layers import Layer

_ON_NPU = "ethos-u"
_REASON = re.compile(r"operator: \w+, ofm: '(.*)'\nReason: (.*)")
_SIZES = {
    "sram_kib": ("sram",),
    "flash_kib": ("on_chip_flash", "off_chip_flash"),
    "dram_kib": ("dram",),
}
_SHOWN_LINES = 6

Rows = list[dict[str, str]]


@dataclass(frozen=True)
class Estimate:
    """What Vela predicts for one call. Layers on the CPU cost nothing in it."""

    system: str
    call_ms: float
    sizes: dict[str, float]
    layers: list[Layer]
    """One for each of the model's own operators, however Vela has split them."""
    fallbacks: dict[str, str]
    has_layer_times: bool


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
            raise EngineError(f"Vela cannot compile the model with {' '.join(arguments)}:\n{last}")
        compiled = operators_of(folder / "model_vela.tflite")
        summary = _rows(summaries[0].read_text(encoding="utf-8"))[0]
        tables = ElementTree.fromstring(
            (folder / "model_debug.xml").read_text(encoding="utf-8", errors="replace")
        )
    sources, kernels = (_rows(tables.findtext(f"table[@name='{name}']") or "") for name in ("source", "perf"))
    subgraphs = operators_of(model)
    operators = [operator for subgraph in subgraphs for operator in subgraph]
    # Vela's table of kernels covers only one subgraph.
    by_position = _by_position(sources, kernels) if len(subgraphs) == 1 else {}
    on_cpu = _on_cpu(operators, [each for subgraph in compiled for each in subgraph if each.type != _ON_NPU])
    layers = _layers(operators, by_position, on_cpu, float(summary["core_clock"]))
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
        has_layer_times=bool(by_position),
    )


def _rows(text: str) -> Rows:
    return list(csv.DictReader(io.StringIO(text.strip())))


def _by_position(sources: Rows, kernels: Rows) -> dict[int, Rows]:
    """The kernels of each of the model's operators."""
    positions = {row["id"]: int(row["ext_key"]) for row in sources if row["ext_key"].isdecimal()}
    found = defaultdict(list)
    for kernel in kernels:
        if kernel["source_id"] in positions:
            found[positions[kernel["source_id"]]].append(kernel)
    return found


def _on_cpu(operators: Sequence[LiteRtOperator], left: Sequence[LiteRtOperator]) -> set[int]:
    """The positions of the operators that are `left` in the compiled file, which may have other names."""
    positions: set[int] = set()
    for each in sorted(left, key=lambda each: each not in operators):
        free = [at for at in range(len(operators)) if at not in positions]
        alike = [at for at in free if operators[at].type == each.type or operators[at].output == each.output]
        positions.update(sorted(alike, key=lambda at: operators[at] != each)[:1])
    if left and not positions:
        raise EngineError(f"Vela left {left[0].type} to the CPU, and the model has no such operator to name.")
    return positions


def _layers(
    operators: Sequence[LiteRtOperator], kernels: Mapping[int, Rows], on_cpu: set[int], clock_hz: float
) -> list[tuple[LiteRtOperator, Layer]]:
    # A converter joins the names of the layers that it fuses with semicolons, and the main one comes last.
    names = [operator.output.rpartition(";")[2] for operator in operators]
    uses = Counter(names)
    layers = []
    for position, (operator, name) in enumerate(zip(operators, names, strict=True)):
        parts = kernels.get(position, [])
        layer = Layer(
            name=name if name and uses[name] == 1 else f"{name or operator.type}_{position}",
            type=operator.type,
            ms=sum(int(part["op_cycles"]) for part in parts) / clock_hz * 1e3,
            macs=sum(int(part["mac_count"]) for part in parts) or None,
            device="cpu" if position in on_cpu else "npu",
        )
        layers.append((operator, layer))
    return layers


def _reason(operator: LiteRtOperator, reasons: dict[str, str]) -> str:
    # A reason may end with the name of a tensor, which is long and says little.
    reason = re.sub(r" \([^()]*\)$", "", reasons.get(operator.output, ""))
    fallback = f"{operator.type} runs on the CPU"
    return f"{fallback}: {reason}" if reason else fallback
