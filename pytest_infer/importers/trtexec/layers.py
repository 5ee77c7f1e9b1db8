"""Reads what trtexec's log says of layers: their times, and which of them the DLA runs."""

from __future__ import annotations

import re

from pytest_infer.importers.log_text import COUNT, NUMBER, OPEN_END
from pytest_infer.importers.reader import add_metrics
from pytest_infer.importers.trtexec import queries
from pytest_infer.results.layers import Layer
from pytest_infer.results.schema import Result

ON_GPU = "TensorRT placed it on the GPU"
NO_COMPUTE_TYPES = {"reformat", "noop", "constant", "finishnvmregion", "signal", "wait"}
"""The types of TensorRT's layers that only move data or wait, so they never count as fallbacks."""

_TITLE = re.compile(rf"=== Profile \(({COUNT}) iterations")
_SECTION = re.compile(r"-{1,100} Layers running on (DLA|GPU)", re.I)
_KIND = re.compile(r"^[A-Z_]+: ")
_VALUE = re.compile(NUMBER)
_ROUNDING_MS = 0.01


def layer(name: str, ms: float) -> Layer:
    """A profiled layer. trtexec prints no types, but a copy between formats is known by its name."""
    reformats = name.startswith("Reformatting") or name.endswith(" nvm") or " reformatter " in name
    return Layer(name=name, type="Reformat" if reformats else "unknown", ms=ms)


class ProfileTable:
    """The table of --dumpProfile. Old versions put the name first, and the oldest have no median."""

    def __init__(self) -> None:
        self.started = False
        self.layers: list[Layer] = []
        self._calls = 0
        self._header = ""
        self._sum_ms = 0.0
        self._total_ms: float | None = None

    def take(self, text: str) -> bool:
        """True if the line belongs to the table."""
        if text.startswith("=== Profile (") and not self.started:
            title = _TITLE.match(text)
            self.started, self._calls = True, int(title[1]) if title else 0
        elif not self._calls or self._total_ms is not None:
            return False
        elif not self._header:
            self._header = text if "Avg." in text else ""
        else:
            self._take_row(text.removesuffix(OPEN_END))
        return True

    def _take_row(self, text: str) -> None:
        columns = 4 if "Median" in self._header else 3
        if self._header.startswith("Layer"):
            name, *values = text.rsplit(" ", columns)
        else:
            *values, name = text.split(" ", columns)
        if len(values) < columns or not all(map(_VALUE.fullmatch, values)):
            return
        total_ms = float(values[0])
        if name == "Total":
            self._total_ms = total_ms
            return
        self._sum_ms += total_ms
        # Version 7 rounds the average to 0.01 ms, which makes most layers 0.
        is_fine = len(values[1].partition(".")[2]) > 2
        self.layers.append(layer(name, float(values[1]) if is_fine else total_ms / self._calls))

    def fault(self) -> str | None:
        if not self.started:
            return None
        if self._total_ms is None:
            return "trtexec's profile has no total"
        if abs(self._total_ms - self._sum_ms) > _ROUNDING_MS * (len(self.layers) + 1) + self._total_ms / 1e3:
            return f"the layers of trtexec's profile take {self._sum_ms:g} ms of its {self._total_ms:g} ms"
        return None


class Placement:
    """The lines of a build's log that say which layers run on the DLA and which on the GPU."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._sections: set[str] = set()
        self._list_follows = False

    def take(self, text: str) -> bool:
        """True if the line says where layers run."""
        section = _SECTION.match(text)
        if section and section[1].upper() == "DLA":
            # Calibration builds an engine of its own first.
            self._lines, self._sections = [], set()
        belongs = bool(section) or self._list_follows or text.startswith(("[DlaLayer]", "[GpuLayer]"))
        if belongs:
            self._lines.append(text.removesuffix(OPEN_END))
        if section or text.startswith("No layer is running on GPU"):
            self._sections.add(section[1].upper() if section else "GPU")
        self._list_follows = bool(section) and text.endswith(":")
        return belongs

    def _split(self) -> tuple[list[str], list[str]]:
        return queries.placement_of("\n".join(self._lines)) or ([], [])

    def has_dla_layers(self) -> bool:
        return bool(self._split()[0])

    def is_all_on_gpu(self) -> bool:
        on_dla, on_gpu = self._split()
        return bool(on_gpu) and not on_dla

    def describe(self, run: Result, *, is_whole: bool, was_built: bool, may_fall_back: bool) -> None:
        on_dla, on_gpu = self._split()
        run.fallbacks = {_KIND.sub("", name): ON_GPU for name in on_gpu}
        if is_whole and (segments := queries.segments_in("\n".join(self._lines))):
            add_metrics(run, {"dla_segments": segments})
        if not on_dla and was_built and is_whole and not may_fall_back:
            # Such a build fails if one layer cannot run on the DLA.
            add_metrics(run, {"coverage": 1.0})
        elif not on_dla:
            fix = "build with --verbose" if was_built else "the log of the engine's build does"
            run.note(f"the log does not say which layers ran on the DLA; {fix}")
        elif not is_whole or len(self._sections) < 2:
            run.note("this is only part of a log, so more layers may have run on the GPU")
        elif on_gpu and any("ForeignNode" in name for name in on_dla):
            run.note("no coverage: the log does not say how many layers each DLA segment holds")
        else:
            add_metrics(run, {"coverage": len(on_dla) / (len(on_dla) + len(on_gpu))})
        if run.layers:
            run.note("a profile attributes most of the DLA's time to the copy that follows it")
