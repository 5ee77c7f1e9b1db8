"""Reads the trace of a profiled ONNX Runtime session."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_infer.results.layers import Layer, shapes_text

_KERNEL_SUFFIX = "_kernel_time"
# Their time is that of the layers inside them, which have events of their own.
_CONTAINERS = ("If", "Loop", "Scan")


def layers_of(trace: Path) -> list[Layer]:
    """Each kernel's median time over the calls, the first of which is a warm-up."""
    events = json.loads(trace.read_text(encoding="utf-8", errors="replace"), strict=False)
    calls: list[defaultdict[str, float]] = [defaultdict(float)]
    facts: dict[str, Mapping[str, Any]] = {}
    for event in events:
        if event.get("name") == "model_run":
            calls.append(defaultdict(float))
        elif event.get("cat") == "Node" and event["name"].endswith(_KERNEL_SUFFIX):
            name = event["name"].removesuffix(_KERNEL_SUFFIX)
            calls[-1][name] += event["dur"] / 1e3
            facts[name] = event["args"]
    timed = calls[1:-1] or calls[:1]
    return [
        Layer(
            name=name,
            type=args["op_name"],
            ms=statistics.median(call[name] for call in timed),
            device=args.get("provider", "").removesuffix("ExecutionProvider").lower() or None,
            shapes=shapes_text(_shapes(args, "input")[:1], _shapes(args, "output")),
        )
        for name, args in facts.items()
        if args["op_name"] not in _CONTAINERS
    ]


def _shapes(args: Mapping[str, Any], side: str) -> list[Sequence[int]]:
    return [shape for typed in args.get(f"{side}_type_shape", ()) for shape in typed.values()]
