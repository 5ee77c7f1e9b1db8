"""Reads and writes the one JSON format of reports and baselines. What it reads is not trusted."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytest_infer.errors import InputError
from pytest_infer.results.run import Run
from pytest_infer.results.schema import SCHEMA, SHA256, Result
from pytest_infer.storage import json_text
from pytest_infer.storage.text import LFS_POINTER, lfs_pointer

_CURE = "Restore it from version control, or delete it and save again."
_MAX_BYTES = 10**9

_Rule = Callable[[Any], bool]


def render(run: Run, *, sort_keys: bool = False) -> str:
    """A result lists its machine only where that is not the file's."""
    rows = [result.to_json() for result in run.results]
    for row in rows:
        if row.get("machine") == run.machine:
            del row["machine"]
        elif row["source"] in ("imported", "estimated"):
            # A log that names no machine was not taken on this one.
            row.setdefault("machine", {})
    document = {"schema": SCHEMA, "machine": dict(run.machine), "results": rows}
    return json.dumps(document, indent=2, allow_nan=False, sort_keys=sort_keys) + "\n"


def read(path: Path) -> Run:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over 1 GB, too large for a results file. Check the path.")
        return parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def parse(content: bytes | str, path: Path) -> Run:
    if isinstance(content, bytes) and content.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    try:
        # From bytes, json finds a BOM and UTF-16 by itself.
        document = json_text.loads(content, parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise InputError(f"{path} is damaged: it is not JSON ({error}). {_CURE}") from None
    schema = document.get("schema") if isinstance(document, dict) else None
    if type(schema) is not int or schema < 1:
        raise InputError(f"{path} is not a results file: it has no schema number. Check the path. {_CURE}")
    if schema > SCHEMA:
        raise InputError(
            f"{path} has schema {schema}, and this release reads up to {SCHEMA}. Upgrade pytest-infer."
        )
    machine, rows = document.get("machine", {}), document.get("results")
    if not _map_of(_text)(machine) or not _list_of(_table)(rows):
        raise InputError(f"{path} is damaged: its machine or its results are malformed. {_CURE}")
    results = []
    for number, row in enumerate(rows, 1):
        wrong = [
            key for key, rule in _RULES.items() if (key in row or key == "id") and not rule(row.get(key))
        ]
        if not wrong:
            results.append(Result.from_json({"machine": machine, **row}))
            wrong = [] if _is_whole(results[-1]) else ["metrics"]
        if wrong:
            raise InputError(f"{path} is damaged: result {number} has a wrong {wrong[0]!r}. {_CURE}")
    return Run(results, machine)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _is_whole(result: Result) -> bool:
    timings = [result.timings(prefix) for prefix in result.timed_on]
    return result.better.keys() <= result.metrics.keys() and all(
        each.get("qps", 0) > 0 and each.get("p99_ms", 1) > 0 and 0 <= each.get("cpu_wait", 0) < 1
        for each in timings
    )


def _table(value: object) -> bool:
    return isinstance(value, dict)


def _text(value: object) -> bool:
    return isinstance(value, str)


def _keyword(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[a-z]+", value))


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _count(value: Any) -> bool:
    return type(value) is int and value > 0


def _optional(rule: _Rule) -> _Rule:
    return lambda value: value is None or rule(value)


def _list_of(rule: _Rule) -> _Rule:
    return lambda value: isinstance(value, list) and all(map(rule, value))


def _map_of(rule: _Rule) -> _Rule:
    return lambda value: isinstance(value, dict) and all(map(rule, value.values()))


def _record(rules: Mapping[str, _Rule]) -> _Rule:
    return lambda value: isinstance(value, dict) and all(rule(value.get(key)) for key, rule in rules.items())


def _scored_on(value: Any) -> bool:
    return isinstance(value, dict) and _count(value.get("samples", 1)) and _text(value.get("right", ""))


_CHECK = {
    **dict.fromkeys(("metric", "kind", "verdict"), _text),
    **dict.fromkeys(("bound", "message"), _optional(_text)),
    **dict.fromkeys(("value", "limit", "baseline", "change", "low", "high"), _optional(_number)),
    **dict.fromkeys(("tolerance", "pairs"), _optional(_number)),
}
_LAYER = {
    **dict.fromkeys(("name", "type"), _text),
    **dict.fromkeys(("device", "shapes"), _optional(_text)),
    "ms": _number,
    "macs": _optional(_number),
}
_RULES: dict[str, _Rule] = {
    "id": _text,
    # Otherwise "Passed" would drop out of a baseline in silence.
    **dict.fromkeys(("outcome", "source"), _keyword),
    **dict.fromkeys(("test", "model", "backend", "device", "precision", "target"), _optional(_text)),
    **dict.fromkeys(("host", "worker", "computed_in", "message"), _optional(_text)),
    **dict.fromkeys(("batch", "threads", "attempt"), _optional(_count)),
    **dict.fromkeys(("machine", "runtime", "better", "timed_on", "fallbacks"), _map_of(_text)),
    # It becomes a file name, so it must be nothing but a digest.
    "model_sha256": _optional(lambda value: _text(value) and bool(SHA256.fullmatch(value))),
    "options": _table,
    "metrics": _map_of(_number),
    "history": _map_of(_list_of(lambda value: _number(value) and value > 0)),
    "scored_on": _map_of(_scored_on),
    "layers": _list_of(_record(_LAYER)),
    "quantiles_ms": _map_of(_list_of(_number)),
    "differences": _map_of(_record({"metrics": _map_of(_number), "counts": _map_of(_count)})),
    "checks": _list_of(_record(_CHECK)),
    "notes": _list_of(_text),
}
