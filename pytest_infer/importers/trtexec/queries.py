"""Reads what trtexec prints and exports, from version 7 on."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_STAMP = re.compile(r"^(\[[^\]]*\] )*?\[[VIWE]\] (\[TRT\] )?")
_SECTION = re.compile(r"- Layers running on (DLA|GPU)", re.I)
_LAYER = re.compile(r"\[(Dla|Gpu)Layer\] (.*)")
_NO_COMPUTE = ("CONSTANT:", "COPY:", "REFORMAT:", "NOOP:")


@dataclass(frozen=True)
class Times:
    """The timed calls of one --exportTimes file."""

    latencies_ms: list[float]
    wall_ms: float
    """Less than the sum of the latencies where copies overlap computing."""
    totals_ms: dict[str, float]


def version_of(log: str) -> str:
    """TensorRT's version, such as "8.6.1". A log with no version is from 7."""
    if not (match := re.search(r"\[TensorRT v(\d{4,6})\]", log)):
        return "7"
    digits = match[1]
    parts = (
        (digits[0], digits[1], digits[2:]) if len(digits) == 4 else (digits[:-4], digits[-4:-2], digits[-2:])
    )
    return ".".join(str(int(part)) for part in parts)


def failure_of(log: str) -> str | None:
    """trtexec's last errors or lines, or None if it passed."""
    if "&&&& PASSED" in log:
        return None
    lines = [line for line in log.splitlines() if line.strip()]
    return "\n".join(
        _STAMP.sub("", line) for line in ([line for line in lines if "[E]" in line] or lines)[-8:]
    )


def placement_of(log: str) -> tuple[list[str], list[str]] | None:
    """The layers that compute on the DLA and on the GPU, or None if the log does not say."""
    lines = [_STAMP.sub("", line) for line in log.splitlines()]
    if not any(map(_SECTION.search, lines)):
        return None
    layers: dict[str, list[str]] = {"dla": [], "gpu": []}
    for before, line in zip(["", *lines], lines, strict=False):
        if match := _LAYER.search(line):
            layers[match[1].lower()] += [] if match[2].startswith(_NO_COMPUTE) else [match[2]]
        elif (
            (section := _SECTION.search(before))
            and before.rstrip().endswith(":")
            and not _SECTION.search(line)
        ):
            # Version 7 lists them on the next line, with commas.
            names = (part.strip(" {}") for part in line.split(","))
            layers[section[1].lower()] += [name for name in names if name and not name.endswith("[Constant]")]
    return layers["dla"], layers["gpu"]


def segments_in(log: str) -> int | None:
    """How many separate runs of layers the DLA has, in the log's last build. Each is written in braces."""
    *earlier, last = re.split(r"(?i)- Layers running on DLA", log)
    return re.split(r"(?i)- Layers running on GPU", last)[0].count("{") or None if earlier else None


def times_of(text: str, warm_up_ms: float) -> Times:
    """Reads --exportTimes. Before version 8.5 that includes the warm-up, which is dropped here."""
    return times_in(json.loads(text), warm_up_ms)


def times_in(exported: Iterable[Mapping[str, float]], warm_up_ms: float) -> Times:
    calls = [call for call in exported if call["startComputeMs"] >= warm_up_ms]
    if not calls:
        raise ValueError("it holds no timed call")
    first, last = calls[0], calls[-1]
    totals_ms = {"compute": sum(call["computeMs"] for call in calls)}
    if "startH2dMs" in first:
        wall_ms = last["endD2hMs"] - first["startH2dMs"]
        totals_ms["enqueue"] = sum(call["endEnqMs"] - call["startEnqMs"] for call in calls)
    else:
        # Version 7 has other names, and mixes up the stamps of the enqueue and the copy.
        wall_ms = last["endOutMs"] - (first["startComputeMs"] - first["inMs"])
    return Times([call["latencyMs"] for call in calls], wall_ms, totals_ms)


def outputs_of(text: str) -> dict[str, tuple[list[int], list[float]]]:
    """Each output's shape and flat values, from --exportOutput. That is not JSON: it can hold nan and inf."""
    outputs = {}
    for name, sizes, values in re.findall(
        r'"name"\s*:\s*"(.*?)"\s*,\s*"dimensions"\s*:\s*"(.*?)"\s*,\s*"values"\s*:\s*\[(.*?)\]', text, re.S
    ):
        shape = [int(size) for size in re.findall(r"\d+", sizes)]
        outputs[name] = (shape, [float(value) for value in values.replace(",", " ").split()])
    return outputs
