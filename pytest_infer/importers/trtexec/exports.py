"""Reads the files of trtexec's --exportTimes, --exportProfile and --exportLayerInfo."""

from __future__ import annotations

import json
import re
from typing import Any

from pytest_infer.importers.reader import CALLS_PER_S, json_number, json_records, new_run
from pytest_infer.importers.trtexec import queries
from pytest_infer.importers.trtexec.layers import NO_COMPUTE_TYPES, ON_GPU, layer
from pytest_infer.results.measurement import Timings, quantile_ranks
from pytest_infer.results.schema import Result

MARK = re.compile(r'"(?:startComputeMs|startEnqMs|averageMs|Layers)"')

_DEFAULT_WARM_UP_MS = 200
_RAW_NAME = re.compile(r'(?<="name" : )"(.{0,100000}?)"(?=, "timeMs")')
_STAMPS = ("startH2dMs", "endD2hMs", "startEnqMs", "endEnqMs")
_OLD_STAMPS = ("inMs", "endOutMs")


def read(text: str) -> list[Result]:
    try:
        document = json.loads(text, strict=False)
    except json.JSONDecodeError:
        # trtexec does not escape the names in a profile.
        if '"averageMs"' not in text or not text.rstrip().endswith("]"):
            raise
        document = json.loads(_RAW_NAME.sub(lambda name: json.dumps(name[1]), text), strict=False)
    if isinstance(document, dict):
        return [_layer_info(document.get("Layers"))]
    records = json_records(document, "entries")
    return [_profile(records) if any("averageMs" in record for record in records) else _times(records)]


def _times(calls: list[dict[str, Any]]) -> Result:
    keys = (
        "startComputeMs",
        "computeMs",
        "latencyMs",
        *(_STAMPS if "startH2dMs" in calls[0] else _OLD_STAMPS),
    )
    calls = [{key: json_number(call, key) for key in keys} for call in calls]
    warming = sum(call["startComputeMs"] < _DEFAULT_WARM_UP_MS for call in calls)
    times = queries.times_in(calls, _DEFAULT_WARM_UP_MS if warming < len(calls) else 0)
    if times.wall_ms <= 0:
        raise ValueError("its last call ends before its first starts")
    ordered, count = sorted(times.latencies_ms), len(times.latencies_ms)
    quantiles_ms = [ordered[rank] for rank in quantile_ranks(count)]
    run = new_run("trtexec", "times")
    metrics = {
        CALLS_PER_S: count / max(times.wall_ms, 1e-9) * 1e3,
        "mean_ms": sum(ordered) / count,
        "min_ms": ordered[0],
        "max_ms": ordered[-1],
        **{f"p{percent}_ms": quantiles_ms[percent] for percent in (50, 90, 95, 99)},
        "calls": count,
        **{f"{stage}_ms": total_ms / count for stage, total_ms in times.totals_ms.items()},
    }
    run.add(Timings(operation="ingest", metrics=metrics, quantiles_ms={"": quantiles_ms}))
    if count < len(calls):
        run.note(f"the {warming} calls of the first {_DEFAULT_WARM_UP_MS} ms are left out as the warm-up")
    return run


def _profile(records: list[dict[str, Any]]) -> Result:
    run = new_run("trtexec", "profile", notes=["the file has the times of layers, and none of whole calls"])
    for record in records:
        if record.keys() != {"count"}:
            if not isinstance(record.get("name"), str):
                raise ValueError("a layer has no 'name'")
            run.layers.append(layer(record["name"], json_number(record, "averageMs")))
    return run


def _layer_info(layers: object) -> Result:
    if not isinstance(layers, list):
        raise ValueError("its 'Layers' are not a list")
    run = new_run("trtexec", "layers", notes=[f"the file lists {len(layers)} layers, and has no timings"])
    # Without --profilingVerbosity=detailed, a layer is only its name.
    kinds = {
        str(each.get("Name")): str(each.get("LayerType")).lower() for each in layers if isinstance(each, dict)
    }
    if "dla" in kinds.values():
        run.fallbacks = {
            name: ON_GPU for name, kind in kinds.items() if kind not in {"dla", *NO_COMPUTE_TYPES}
        }
    return run
