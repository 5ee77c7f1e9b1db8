"""The journal beside a report: a line for each finished result, which outlasts a run that is killed.

Its first line is a results file with no results. Each later line holds a result, and says for each of the
test's limits whether it covered that result.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_infer.results.run import Origin
from pytest_infer.results.schema import SCHEMA, Result

SUFFIX = ".journal"
_REASON = "pytest was killed, or is still running. Its journal holds only the results that had finished."


def beside(report: Path) -> Path:
    return report.with_name(report.name + SUFFIX)


def first_line(machine: Mapping[str, str], origin: Origin) -> str:
    return json.dumps({"schema": SCHEMA, "machine": dict(machine), **origin.to_json(), "results": []}) + "\n"


def line_for(result: Result, limits: Mapping[str, bool]) -> str:
    return json.dumps({"result": result.to_json(), "limits": dict(limits)}) + "\n"


def whole_lines(content: bytes) -> list[bytes]:
    """Leaves out a last line that was still being written."""
    return content.split(b"\n")[:-1]


def as_document(first: Mapping[str, Any], entries: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The content of a results file, from a journal's parsed lines."""
    rows: dict[str, Any] = {}
    limits: dict[str, bool] = {}
    for entry in entries:
        row = entry["result"]
        # A case that fails in its teardown has a second line, which replaces its first.
        rows[repr([row.get(name) for name in ("id", "worker", "attempt")])] = row
        limits |= {text: limits.get(text, False) or covered for text, covered in entry["limits"].items()}
    return {
        **first,
        "results": list(rows.values()),
        "unused_limits": sorted(text for text in limits if not limits[text]),
        "used_limits": sorted(text for text in limits if limits[text]),
        "incomplete": _REASON,
    }
