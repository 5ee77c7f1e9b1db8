"""Reads the tables that MACE prints when it benchmarks."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from pytest_infer.importers.log_text import COUNT, NUMBER
from pytest_infer.results.layers import Layer

WARM_UP, PLAIN_RUNS, OPERATOR_SUMS = "Warm Up", "Run without statistics", "Summary of Ops' Stat"
_IN_ORDER, _SLOWEST, _BY_TYPE = "Sort by Run Order", "Sort by Computation Time", "Stat by Op Type"
_TITLES = (WARM_UP, PLAIN_RUNS, "Run with statistics", _IN_ORDER, _SLOWEST, _BY_TYPE, OPERATOR_SUMS)
_TIMINGS = {"avg(ms)": "mean_ms", "min(ms)": "min_ms", "max(ms)": "max_ms"}
_FILTERED = ("Conv2D", "Deconv2D", "FullyConnected")

_Row = dict[str, str]


class Tables:
    """The tables of one run, by their titles."""

    def __init__(self) -> None:
        self._tables: dict[str, list[_Row]] = {}
        self._title: str | None = None
        self._columns: list[str] = []
        self._rows: list[_Row] = []

    def __bool__(self) -> bool:
        return bool(self._tables)

    def repeats(self, text: str) -> bool:
        return text in self._tables

    def take(self, text: str) -> None:
        if text in _TITLES:
            self._title, self._columns = text, []
            self._tables[text] = []
        elif text.startswith("|"):
            cells = [cell.strip() for cell in text.split("|")[1:-1]]
            if "round" in cells or "Avg(ms)" in cells:
                self._rows = self._tables[self._title] if self._title else []
                self._title, self._columns = None, cells
            elif cells and len(cells) == len(self._columns):
                self._rows.append(dict(zip(self._columns, cells, strict=True)))

    def has_only_operators(self) -> bool:
        return not self._tables.keys() & _TITLES[:3]

    def timings(self, title: str) -> dict[str, float]:
        """The timings in the table with this title, or none if it is missing or cut short."""
        row = (self._tables.get(title) or [{}])[0]
        values = {name: _number(row, column) for column, name in _TIMINGS.items()}
        if None in values.values() or not re.fullmatch(COUNT, row.get("round", "")):
            return {}
        return {**{name: value or 0.0 for name, value in values.items()}, "calls": int(row["round"])}

    def is_quantised(self) -> bool:
        rows = self._tables.get(_IN_ORDER, []) + self._tables.get(_BY_TYPE, [])
        return any(row.get("Op Type") in ("Quantize", "Dequantize") for row in rows)

    def batch(self) -> int | None:
        shape = _shape((self._tables.get(_IN_ORDER) or [{}])[0], "Output Shape")
        return shape[0] if len(shape) == 4 else None

    def layers(self, device: str | None, on_cpu: Collection[str]) -> tuple[list[Layer], int]:
        """The operators, and how many of them a trimmed log leaves out. Those are summed by type."""
        listed: dict[tuple[str | None, str], Layer] = {}
        is_quantised = self.is_quantised()
        for row in self._tables.get(_IN_ORDER, []) + self._tables.get(_SLOWEST, []):
            name, kind, ms = row.get("name"), row.get("Op Type"), _number(row, "Avg(ms)")
            if name and kind and ms is not None:
                output = _shape(row, "Output Shape")
                layer = Layer(
                    name=name,
                    type=kind,
                    ms=ms,
                    macs=_macs(kind, _shape(row, "Filter Shape"), output, is_quantised),
                    device="cpu" if name in on_cpu else device,
                    shapes=f"-> {'x'.join(map(str, output))}" if output else None,
                )
                listed.setdefault((row.get("Start"), name), layer)
        layers, unlisted = list(listed.values()), 0
        for row in self._tables.get(_BY_TYPE, []):
            kind = row.get("Op Type", "")
            same = [layer for layer in listed.values() if layer.type == kind]
            if (count := int(_number(row, "Count") or 0) - len(same)) > 0:
                ms = (_number(row, "Avg(ms)") or 0) - sum(layer.ms for layer in same)
                macs = int(_number(row, "MACs") or 0) - sum(layer.macs or 0 for layer in same)
                name = f"{count} unlisted {kind}"
                layers.append(Layer(name=name, type=kind, ms=max(0, round(ms, 3)), macs=max(0, macs) or None))
                unlisted += count
        return layers, unlisted


def _number(row: _Row, column: str) -> float | None:
    text = row.get(column, "")
    text = text.replace(",", "") if column == "MACs" else text
    return float(text) if re.fullmatch(NUMBER, text) else None


def _shape(row: _Row, column: str) -> list[int]:
    match = re.fullmatch(rf"\[({COUNT}(?:,{COUNT}){{0,7}})\]", row.get(column, ""))
    return [int(size) for size in match[1].split(",")] if match else []


def _macs(kind: str, weights: list[int], output: list[int], is_quantised: bool) -> int | None:
    """The tables give MACs only by type, so an operator's come from its shapes."""
    if not (weights and output):
        return None
    if kind in ("DepthwiseConv2d", "DepthwiseDeconv2d"):
        # A quantised filter is HWIO. MACE's own count reads it as OIHW, and is far too high.
        return math.prod(output) * math.prod(weights[:2] if is_quantised else weights[2:])
    if kind == "MatMul":
        return math.prod(output) * weights[-1]
    return math.prod(output) * math.prod(weights[1:]) if kind in _FILTERED else None
