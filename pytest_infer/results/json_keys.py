"""Turns a case's measurements into the keys of its JSON, and back.

A program reads a value by its full name, as in `metrics["cold_qps"]` or `better["top1"]`. The key
`measurements` says which of those names belong together, and what made them.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from pytest_infer.results.by_label import Measurements
from pytest_infer.results.measurement import (
    FINGERPRINT,
    RIGHT,
    Measurement,
    ModelIdentity,
    PackedValues,
    Rescored,
    Score,
    ScoredOn,
    Scores,
    Timings,
)

Row = Mapping[str, Any]
_KINDS = {Scores: "scores", Timings: "timings", Measurement: "figures"}


def write(measurements: Measurements) -> dict[str, Any]:
    keys: defaultdict[str, dict[str, Any]] = defaultdict(dict, metrics=dict(measurements.metrics))
    index = []
    for each in measurements:
        listed = {"operation": each.operation, "label": each.label, "method": each.method}
        listed |= {"kind": _KINDS[type(each)], "metrics": list(each.metrics), "commit": each.commit}
        if isinstance(each, Scores):
            _write_scores(each, keys)
            versions = (score.on.fingerprint for score in each.scores.values() if score.on.dataset)
            listed |= {"outputs": list(each.differences), "fingerprint": min(versions, default=None)}
        elif isinstance(each, Timings):
            _write_timings(each, keys)
            shapes = [[list(shape) for shape in batch] for batch in each.shapes]
            listed |= {"series": list(each.quantiles_ms), "shapes": shapes, "scenario": each.scenario}
            listed["curve"] = [list(point) for point in each.curve]
            listed["qps_over_time"] = [list(point) for point in each.qps_over_time]
        index.append(_present(listed))
    return {**keys, "measurements": index}


def read(row: Row) -> Measurements:
    measurements = Measurements()
    for listed in row.get("measurements", ()):
        measurements = measurements.plus(_measurement(listed, row))
    return measurements


def series_key(prefix: str, series: str) -> str:
    """The key of `quantiles_ms` for a series, which is what comes before "p99_ms" in its metrics' names."""
    return f"{prefix}{series}_" if series else prefix


def known_fields(kind: type, data: Row) -> dict[str, Any]:
    """The items of `data` that are fields of a dataclass. A later release may have written others."""
    return {item.name: data[item.name] for item in fields(kind) if item.name in data}


def _write_scores(measured: Scores, keys: dict[str, dict[str, Any]]) -> None:
    for metric, score in measured.scores.items():
        name = measured.name(metric)
        keys["better"][name] = score.better
        behind: dict[str, Row] = {
            "scored_on": {
                "dataset": score.on.dataset,
                "dataset_v1": score.on.alias,
                "samples": score.on.samples,
                "hashes": score.on.hashes,
                "worst_of": score.worst_of,
                "slices": score.slices,
                **_packed_keys(score.per_sample),
            },
            "scored_by": vars(score.by),
            "rescored": {
                **vars(score.rescored),
                "per_sample": None,
                **_packed_keys(score.rescored.per_sample),
            },
        }
        for key, values in behind.items():
            if present := _present(values):
                keys[key][name] = present
    for output, values in measured.differences.items():
        keys["differences"][measured.name(output)] = dict(values)


def _write_timings(measured: Timings, keys: dict[str, dict[str, Any]]) -> None:
    for key, text in (("timed_on", measured.timed_on), ("timed_data", measured.timed_data)):
        if text is not None:
            keys[key][measured.prefix] = text
    for series, quantiles_ms in measured.quantiles_ms.items():
        keys["quantiles_ms"][series_key(measured.prefix, series)] = list(quantiles_ms)
    if measured.history:
        keys["history"][measured.name(measured.rate_metric)] = list(measured.history)


def _measurement(listed: Row, row: Row) -> Measurement:
    plain = Measurement(operation=listed["operation"], label=listed.get("label", ""), method=listed["method"])

    def values(key: str, names: str) -> dict[str, Any]:
        found = row.get(key, {})
        return {name: found[plain.name(name)] for name in listed.get(names, ()) if plain.name(name) in found}

    common = {**vars(plain), "metrics": values("metrics", "metrics"), "commit": listed.get("commit")}
    if listed["kind"] == "scores":
        fingerprint = listed.get("fingerprint", FINGERPRINT)
        scores = {name: _score(plain.name(name), row, fingerprint) for name in values("better", "metrics")}
        return Scores(**common, scores=scores, differences=values("differences", "outputs"))
    if listed["kind"] != "timings":
        return Measurement(**common)
    quantiles_ms = row.get("quantiles_ms", {})
    keys = {series: series_key(plain.prefix, series) for series in listed.get("series", ())}
    return Timings(
        **common,
        timed_on=row.get("timed_on", {}).get(plain.prefix),
        timed_data=row.get("timed_data", {}).get(plain.prefix),
        shapes=listed.get("shapes", []),
        scenario=listed.get("scenario"),
        curve=listed.get("curve", []),
        qps_over_time=listed.get("qps_over_time", []),
        quantiles_ms={series: quantiles_ms[key] for series, key in keys.items() if key in quantiles_ms},
        history=row.get("history", {}).get(plain.name(Timings(**common).rate_metric), []),
    )


def _score(name: str, row: Row, fingerprint: int) -> Score:
    on, by, rescored = (row.get(key, {}).get(name, {}) for key in ("scored_on", "scored_by", "rescored"))
    dataset = on.get("dataset")
    return Score(
        value=row["metrics"][name],
        better=row["better"][name],
        per_sample=_packed(on),
        worst_of=on.get("worst_of"),
        slices=on.get("slices"),
        on=ScoredOn(
            dataset=dataset,
            alias=on.get("dataset_v1"),
            samples=on.get("samples"),
            # Every case of a dataset has the same long text.
            hashes=sys.intern(on["hashes"]) if on.get("hashes") else None,
            fingerprint=fingerprint if dataset else FINGERPRINT,
        ),
        by=ModelIdentity(**known_fields(ModelIdentity, by)),
        rescored=replace(Rescored(**known_fields(Rescored, rescored)), per_sample=_packed(rescored)),
    )


def _packed_keys(packed: PackedValues | None) -> dict[str, str | None]:
    if packed is None:
        return {}
    if packed.formula == RIGHT:
        return {RIGHT: packed.text, "answers": packed.answers}
    return {"formula": packed.formula, "values": packed.text, "answers": packed.answers}


def _packed(keys: Row) -> PackedValues | None:
    formula, text = (RIGHT, keys[RIGHT]) if keys.get(RIGHT) else (keys.get("formula", ""), keys.get("values"))
    return PackedValues(formula, text, keys.get("answers")) if text else None


def _present(values: Row) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, "", [], (), {})}
