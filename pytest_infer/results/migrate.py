"""Brings what earlier releases stored into the present form. No other code knows a file's age.

To change the format, raise `SCHEMA`, add a function such as `_to_schema_2` to `_STEPS`, and add files that
the last release wrote to tests/released/.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pytest_infer.results.json_keys import Row, series_key
from pytest_infer.results.measurement import FINGERPRINT, METHODS
from pytest_infer.results.metrics import built_in, split_label
from pytest_infer.results.schema import SCHEMA, Result
from pytest_infer.settings import secrets

# Schema 1 has no versions. These are the ones that it stood for, in 56b03ec and in bce5c45.
_FIRST_METHODS = dict.fromkeys(METHODS, 1)
_LATER_METHODS = _FIRST_METHODS | {"agreement": 2}
_FIRST_RECIPE = 3
# bce5c45 left a fingerprint that it could not confirm as it was, so any of schema 1 may be the first kind.
_FIRST_FINGERPRINT = 1

_OF_A_LOAD = ("model_mb", "build_ms", "coverage", "quantised_share")
_TOKEN_SERIES = ("ttft", "tpot")
_HOST = ("system", "architecture", "cpu", "instruction_sets")
_JETSON = ("module", "power_mode", "clocks")


def upgraded(row: Row, schema: int) -> Row:
    """A result's JSON from a file of that schema, as the present schema has it."""
    for step in range(schema, SCHEMA):
        row = _STEPS[step](row)
    # A program that writes or edits results may leave the list of measurements alone.
    return _with_all_listed(row, METHODS, FINGERPRINT)


def without_secrets(results: Iterable[Result], rows: Iterable[Row]) -> list[Result]:
    """Takes the secrets that an earlier release stored out of the ids and messages of a file's results.

    A `Result` masks its options itself, so only its row still shows which of them held one.
    """
    cleaned, counts = [], Counter[str]()
    for result, row in zip(results, rows, strict=True):
        if secret := {key for key, value in row.get("options", {}).items() if result.options[key] != value}:
            keys = {label: key for label in result.swept if (key := label.partition("=")[0]) in secret}
            # A number keeps apart the cases that differed only in a secret.
            plain = _relabelled(result.id, keys, "")
            counts[plain] += 1
            number = str(counts[plain])
            result = replace(
                result,
                id=_relabelled(result.id, keys, number),
                test=result.test and _relabelled(result.test, keys, number),
                swept=[_relabelled(label, keys, number) for label in result.swept],
                message=secrets.struck(result.message),
                notes=secrets.struck(result.notes),
            )
        cleaned.append(result)
    return cleaned


def _relabelled(text: str, keys: Mapping[str, str], number: str) -> str:
    for label, key in keys.items():
        text = text.replace(label, f"{key}={secrets.PLACEHOLDER}{number}")
    return text


def in_terms_of(entry: Result, machine: Mapping[str, str]) -> Result:
    """An entry with the facts of its machine that the present release records, if it is that `machine`.

    This cannot be done as the file is read, since only the present machine shows which facts those are.
    """
    stored = entry.machine
    # An estimate or a phone once had the facts of its host too.
    if "device" in machine and not machine.keys() & set(_HOST):
        stored = {key: value for key, value in stored.items() if key not in _HOST}
    # A Jetson once had no module, power mode or clocks.
    if "module" in machine and "module" not in stored and machine.get("cpu") == stored.get("cpu"):
        stored = {key: machine[key] for key in _JETSON if key in machine} | stored
    return entry if stored == entry.machine else replace(entry, machine=stored)


def _to_schema_2(row: Row) -> Row:
    """Adds the list of measurements, and the versions of what made them."""
    if not _is_of_first_release(row):
        return _with_all_listed(row, _LATER_METHODS, _FIRST_FINGERPRINT)
    return _with_all_listed(_with_first_release_facts(row), _FIRST_METHODS, _FIRST_FINGERPRINT)


_STEPS = {1: _to_schema_2}


def _is_of_first_release(row: Row) -> bool:
    later_metrics = ("worst_sample_cosine", "kl_divergence", "equal_share", "box_f1")
    return (
        row.get("source", "measured") != "imported"
        and not any(row.get(key) for key in ("scored_by", "source_sha256", "timed_data", "recipe"))
        and not any(name.endswith(later_metrics) for name in row.get("metrics", ()))
    )


def _with_first_release_facts(row: Row) -> Row:
    """Writes down what 56b03ec left unsaid: its recipe, and the model behind each score."""
    facts: dict[str, Any] = {}
    if model := row.get("model_sha256"):
        # Only the timed model was kept, and it stands in for the scored one.
        by = {"model": model, "options": row.get("options", {})}
        facts["scored_by"] = {name: by for name in row.get("better", ()) if _operation(name, row) != "record"}
    if row.get("precision") not in (None, "fp32") and "onnxruntime" in row.get("runtime", ()):
        facts["recipe"] = _FIRST_RECIPE
    return {**row, **facts}


def _with_all_listed(row: Row, methods: Mapping[str, int], fingerprint: int) -> Row:
    """Adds measurements for the values that the row's list lacks, going by their names."""
    listed = row.get("measurements", [])
    covered = {_prefix(each.get("label", "")) + name for each in listed for name in each.get("metrics", ())}
    unlisted = [name for name in row.get("metrics", ()) if name not in covered]
    if listed and not unlisted:
        return row
    timed = _timed_prefixes(row)
    scored = {split_label(name)[0] for name in row.get("metrics", ()) if _operation(name, row) == "accuracy"}
    names: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name in unlisted:
        kind, operation, prefix = _home(name, row, timed, scored)
        names[kind, operation, prefix].append(name.removeprefix(prefix))
    for prefix in timed:
        names.setdefault(("timings", _timing_operation(prefix, row), prefix), [])
    found = [
        {"kind": kind, "operation": operation, "label": prefix.removesuffix("_"), "metrics": metrics}
        | {"method": methods[operation]}
        | (_conditions(prefix, operation, row) if kind == "timings" else {"fingerprint": fingerprint})
        for (kind, operation, prefix), metrics in names.items()
    ]
    agreed = [prefix for _, operation, prefix in names if operation == "agreement"]
    for output in () if listed else row.get("differences", ()):
        prefix = _longest(agreed, output)
        found.append(
            {"kind": "scores", "operation": "agreement", "label": prefix.removesuffix("_")}
            | {"method": methods["agreement"], "outputs": [output.removeprefix(prefix)]}
        )
    return {**row, "measurements": [*listed, *found]}


def _home(name: str, row: Row, timed: Iterable[str], scored: Iterable[str]) -> tuple[str, str, str]:
    """The kind, the operation and the label's prefix of the measurement that a metric belongs to."""
    operation, (prefix, plain) = _operation(name, row), split_label(name)
    is_log = row.get("source") == "imported"
    if operation in ("accuracy", "agreement"):
        return "scores", "ingest" if is_log else operation, prefix or _longest(scored, name)
    if operation == "record":
        is_drop = name.endswith("_drop") and name.removesuffix("_drop") in row.get("better", ())
        return ("scores", "drop", _longest(scored, name)) if is_drop else ("scores", operation, "")
    if operation == "compare":
        return "figures", operation, re.sub("(ttft|tpot)_$", "", prefix)
    if plain in _OF_A_LOAD:
        return "figures", "load", prefix
    prefix = _longest(timed, name)
    return "timings", _timing_operation(prefix, row), prefix


def _operation(name: str, row: Row) -> str | None:
    """The operation that a metric's name and keys point to. Timings are told apart later."""
    info = built_in(name)
    by_name = info.measured_by if info else None
    if name not in row.get("better", ()):
        return by_name
    if by_name == "agreement" and split_label(name)[0] + "max_abs_diff" in row.get("metrics", ()):
        return "agreement"
    if "samples" in row.get("scored_on", {}).get(name, ()):
        return "agreement" if by_name == "agreement" else "accuracy"
    return "record"


def _timed_prefixes(row: Row) -> list[str]:
    metrics = [name for name in row.get("metrics", ()) if name not in row.get("better", ())]
    # Beside `ttft_ms`, a log's `ttft_mean_ms` is no benchmark with the label "ttft".
    of_speeds = (
        prefix
        for prefix, metric in map(split_label, metrics)
        if metric in ("qps", "ttft_ms") or (metric == "mean_ms" and prefix + "ms" not in metrics)
    )
    of_quantiles = (key for key in row.get("quantiles_ms", ()) if key + "ms" not in metrics)
    return list(dict.fromkeys([*of_speeds, *row.get("timed_on", ()), *of_quantiles]))


def _timing_operation(prefix: str, row: Row) -> str:
    is_log = row.get("source") == "imported" or row.get("timed_on", {}).get(prefix, "").startswith("batch")
    return "ingest" if is_log else "generate" if prefix + "ttft_ms" in row.get("metrics", ()) else "benchmark"


def _conditions(prefix: str, operation: str, row: Row) -> dict[str, Any]:
    """Reads a benchmark's shapes and scenario from a text such as "4x3x8x8, scenario server"."""
    text = row.get("timed_on", {}).get(prefix)
    series = [
        each for each in ("", *_TOKEN_SERIES) if series_key(prefix, each) in row.get("quantiles_ms", ())
    ]
    conditions: dict[str, Any] = {"series": [each for each in series if not each or operation == "generate"]}
    if text is None:
        return conditions
    if scenario := re.search(r", scenario ([a-z-]+)", text):
        conditions["scenario"] = scenario[1]
    shapes = text.partition(", ")[0]
    if re.fullmatch(r"[0-9x, ]*", shapes) and not re.search(r"(?<![0-9])x|x(?![0-9])|[0-9]{19}", shapes):
        conditions["shapes"] = [
            [[int(size) for size in shape.split("x") if size] for shape in batch.split(",")]
            for batch in shapes.split(" ")
        ]
    return conditions


def _longest(prefixes: Iterable[str], name: str) -> str:
    return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default="")


def _prefix(label: str) -> str:
    return f"{label}_" if label else ""
