"""Reads the runs in trtexec's log, from version 7 on."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

from pytest_infer.importers.log_text import COUNT, NUMBER, OPEN_END
from pytest_infer.importers.reader import (
    CALLS_PER_S,
    LogExcerpt,
    Reader,
    add_metrics,
    damaged,
    failed,
    known,
    new_run,
    percentile_name,
    scaled,
)
from pytest_infer.importers.trtexec import queries
from pytest_infer.importers.trtexec.layers import Placement, ProfileTable
from pytest_infer.results.schema import Result

_BANNER = re.compile(r"&&&& (RUNNING|PASSED|FAILED) TensorRT\.trtexec")
_COMMAND = re.compile(r"(?:^|[\s/\\])trtexec(?:\.exe)?(?= -| \\$)")
_TAGGED = re.compile(r"(?:\[([VIWEF])\] ?(?:\[TRT\] ?)?)?(.*)")
_VERBOSE_PLACEMENT = re.compile(r"Layer\]|Layers Running on|No layer is")
_FLAG = re.compile(rf" --(\w+)(?:=([^\s{OPEN_END}]+))?")
_SETTING = re.compile(
    r"(Format|Model|Prototxt|Load engine|Precision|Device|DLACore|Batch|Data transfers|Selected Device"
    r"|TensorRT version|Allow GPU fallback for DLA): (.{1,1000})"
)
_SHAPE = rf"({COUNT}(?:x[0-9]+)+)"
_BINDING = re.compile(rf"(?:Created i|I)nput binding for .{{1,500}} with dimensions {_SHAPE}(?!\S)")
_GIVEN_SHAPE = re.compile(rf"Input inference shape ?: .{{1,500}}={_SHAPE}$")
_VALUES = {
    "throughput": re.compile(rf"[Tt]hroughput: ({NUMBER}) qps"),
    "queries": re.compile(rf"Timing trace has ({COUNT}) queries"),
    "build_s": re.compile(rf"Engine built in ({NUMBER}) sec"),
    "load_s": re.compile(rf"Engine deserialized in ({NUMBER}) sec"),
    "compute_ms": re.compile(rf"(?:GPU Compute Time: .{{0,80}}? mean =|mean:) ({NUMBER}) ms(?:,|$)"),
    "total_compute_s": re.compile(rf"(?:Total GPU Compute Time|total compute time): ({NUMBER}) s"),
    "wall_s": re.compile(rf"(?:Total Host Walltime|walltime): ({NUMBER}) s"),
    "enqueue_ms": re.compile(rf"Enqueue Time: .{{0,80}}? mean = ({NUMBER}) ms,"),
}
_STATISTIC = re.compile(rf" (min|max|mean|median|percentile\(({NUMBER})%\)) = ({NUMBER}) ms")
# Version 7 prints one statistic on each line. Only whole calls' are followed by "end to end".
_OLD_STATISTIC = re.compile(
    rf"(min|max|mean|median|percentile): ({NUMBER}) ms(?: at ({NUMBER})%)? \(end to end"
)
_NAMES = {"min": "min_ms", "max": "max_ms", "mean": "mean_ms", "median": "p50_ms"}
_SUMMARY_STARTS = ("Timing trace has", "=== Performance summary", "Host Latency", "Host latency")
_SUMMARY_END = re.compile(rf"(?:Total GPU Compute Time|total compute time): {NUMBER} s")
_RATIO_SLACK = 0.02
_PRECISIONS = ("int8", "fp8", "fp16", "bf16")


class TrtexecReader(Reader):
    """Splits a trtexec log into runs, at its banners or, if it has none, after each summary."""

    mark = re.compile(
        r"TensorRT\.trtexec|=== Performance summary ===|=== Profile \(|Timing trace has "
        r"|- Layers [Rr]unning on DLA"
    )
    line_start = re.compile(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\]|(?=\[[VIWEF]\]|&&&& )")

    def __init__(self) -> None:
        super().__init__()
        self._run = _Run()

    def take(self, line: str) -> None:
        if line.startswith("[V]") and not _VERBOSE_PLACEMENT.search(line, 0, 60):
            return
        if banner := _BANNER.match(line):
            if banner[1] == "RUNNING":
                self.close()
            self._run.take_banner(banner[1], line)
            if banner[1] != "RUNNING":
                self.close()
        elif not line.startswith("[") and (_COMMAND.search(line) or _FLAG.match(" " + line)):
            if self._run.summary_ended:
                self.close()
            self._run.take_command(line)
        elif tagged := _TAGGED.match(line):
            if self._run.summary_ended and tagged[2].startswith((*_SUMMARY_STARTS, "=== Model Options")):
                self.close()
            self._run.take(tagged[1] or "", tagged[2])

    def close(self) -> None:
        run, self._run = self._run, _Run()
        if run.banners or run.has_summary or run.profile.started or run.placement.has_dla_layers():
            self.results.append(run.result())


class _Run:
    """What the log has said so far about one run."""

    def __init__(self) -> None:
        self.banners: set[str] = set()
        self.has_summary = self.summary_ended = False
        self.profile = ProfileTable()
        self.placement = Placement()
        self._version: str | None = None
        self._flags: dict[str, str] = {}
        self._settings: dict[str, str] = {}
        self._bindings: list[str] = []
        self._given_shapes: list[str] = []
        self._values: dict[str, float] = {}
        self._latencies_ms: dict[str, float] = {}
        self._notes: list[str] = []
        self._excerpt = LogExcerpt()

    def take_banner(self, state: str, line: str) -> None:
        if not self.banners:
            self._flags = dict(_FLAG.findall(line))
            self._version = queries.version_of(line)
        self.banners.add(state)

    def take_command(self, line: str) -> None:
        """A command line that was pasted above a summary stands in for the banner's."""
        self._excerpt.add(line)
        if not self.banners:
            self._flags |= dict(_FLAG.findall(" " + line))

    def take(self, level: str, text: str) -> None:
        self._excerpt.add(text)
        if level in ("E", "F"):
            self._excerpt.add_error(text)
        elif level == "W":
            if text.startswith("* GPU compute time is unstable"):
                self._notes = [f"trtexec warns that {text[2:200].rstrip('.')}"]
        elif not self.profile.take(text) and not (level and self.placement.take(text)):
            self._take_fact(text)

    def _take_fact(self, text: str) -> None:
        self.has_summary |= text.startswith(_SUMMARY_STARTS)
        self.summary_ended |= bool(_SUMMARY_END.match(text))
        if match := _SETTING.fullmatch(text):
            self._settings.setdefault(match[1], match[2])
        elif match := _BINDING.match(text):
            self._bindings.append(match[1])
        elif match := _GIVEN_SHAPE.match(text):
            self._given_shapes.append(match[1])
        elif match := _OLD_STATISTIC.match(text):
            self._take_latency(match[1], match[3], match[2])
        elif text.startswith("Latency: "):
            for statistic, percent, ms in _STATISTIC.findall(text):
                self._take_latency(statistic, percent, ms)
        else:
            for name, pattern in _VALUES.items():
                if match := pattern.match(text):
                    self._values.setdefault(name, float(match[1]))

    def _take_latency(self, statistic: str, percent: str | None, ms: str) -> None:
        if name := percentile_name(percent) if percent else _NAMES.get(statistic):
            self._latencies_ms.setdefault(name, float(ms))

    def result(self) -> Result:
        run = self._described()
        if "FAILED" in self.banners:
            return failed(run, self._excerpt.after("trtexec failed:"))
        if self.banners == {"RUNNING"}:
            return failed(run, self._excerpt.unfinished("trtexec"))
        if fault := self._fault():
            return damaged(run, fault)
        if self._core() is not None and self.placement.is_all_on_gpu():
            return failed(run, "trtexec was asked for the DLA, and placed every layer on the GPU.")
        add_metrics(run, self._metrics())
        run.layers = self.profile.layers
        if self._core() is not None or self.placement.has_dla_layers():
            fallback = self._settings.get("Allow GPU fallback for DLA")
            self.placement.describe(
                run,
                is_whole=bool(self.banners),
                was_built=bool(self._built_from() and not self._engine()),
                may_fall_back="allowGPUFallback" in self._flags or fallback == "Enabled",
            )
        self._add_notes(run)
        return run

    def _fault(self) -> str | None:
        if self.has_summary or self._latencies_ms or "throughput" in self._values:
            ended = self.banners or self.summary_ended
            if not (ended and "throughput" in self._values and "mean_ms" in self._latencies_ms):
                return "trtexec's summary is not whole"
        return self.profile.fault()

    def _described(self) -> Result:
        core, batch, precision = self._core(), self._batch(), self._precision()
        model = PureWindowsPath(self._built_from() or self._engine() or "").stem or None
        gpu = self._settings.get("Device") or self._flags.get("device")
        device = f"dla{core}" if core is not None else f"gpu{gpu}" if gpu else None
        name = self._settings.get("Selected Device")
        return new_run(
            "trtexec",
            *(model, core is not None and device, precision, batch and f"b{batch}"),
            model=model,
            device=device,
            precision=precision,
            batch=batch,
            machine=known({"device": name if core is None else f"{name or ''} DLA".strip()}),
            runtime=known({"tensorrt": self._settings.get("TensorRT version") or self._version}),
        )

    def _built_from(self) -> str | None:
        paths = [
            *map(self._settings.get, ("Prototxt", "Model")),
            *map(self._flags.get, ("onnx", "deploy", "uff")),
        ]
        return next(filter(None, paths), None)

    def _engine(self) -> str | None:
        return self._settings.get("Load engine") or self._flags.get("loadEngine")

    def _core(self) -> str | None:
        core = re.match("[0-9]", self._settings.get("DLACore") or self._flags.get("useDLACore", ""))
        return core[0] if core else None

    def _precision(self) -> str | None:
        """The precision that the flags allow. None for a saved engine or a typed model, which ignore them."""
        typed = "stronglyTyped" in self._flags or not re.match(r"([789]|10)\b", self._version or "7")
        if self._engine() or typed or not self._built_from():
            return None
        allowed = {*self._settings.get("Precision", "").lower().replace("+", " ").split(), *self._flags}
        allowed |= {"int8"} if "best" in allowed else set()
        # The DLA has no fp32, and trtexec silently turns fp16 on.
        return next((name for name in _PRECISIONS if name in allowed), "fp16" if self._core() else "fp32")

    def _queries_a_call(self) -> int:
        """trtexec multiplies its counts by --batch, and never by a batch size in the shapes."""
        stated = self._settings.get("Batch") or self._flags.get("batch", "")
        if re.fullmatch(COUNT, stated):
            return int(stated)
        # A summary alone shows it too, since its totals give the count of calls.
        throughput, wall_s, total_s, mean_ms = (
            self._values.get(name, 0) for name in ("throughput", "wall_s", "total_compute_s", "compute_ms")
        )
        if self.banners or stated or not (total_s and mean_ms):
            return 1
        ratio = throughput * wall_s / (total_s * 1e3 / mean_ms)
        return round(ratio) if ratio > 1 and abs(ratio - round(ratio)) < _RATIO_SLACK * ratio else 1

    def _batch(self) -> int | None:
        flags, settings, implicit = self._flags, self._settings, self._queries_a_call()
        if settings.get("Format") in ("Caffe", "UFF") or flags.keys() & {"deploy", "uff"}:
            return implicit
        given = self._given_shapes or re.findall(rf":{_SHAPE}(?=,|$)", flags.get("shapes", ""))
        shapes = [shape.split("x") for shape in self._bindings or given]
        if not (given or "onnx" in flags or settings.get("Batch") == "Explicit"):
            # For a saved engine "Batch: 1" is only a default, and three sizes may be CHW with no batch.
            if implicit > 1 and all(len(shape) != 4 for shape in shapes):
                return implicit
            shapes = [shape for shape in shapes if len(shape) != 3]
        leading = {int(shape[0]) for shape in shapes}
        return leading.pop() if len(leading) == 1 else None

    def _metrics(self) -> dict[str, float]:
        values, metrics = self._values, dict(self._latencies_ms)
        if "throughput" in values:
            metrics[CALLS_PER_S] = values["throughput"] / self._queries_a_call()
        if "queries" in values:
            metrics["calls"] = int(values["queries"]) // self._queries_a_call()
        metrics |= {name: values[name] for name in ("compute_ms", "enqueue_ms") if name in values}
        stages = [stage for stage in ("build", "load") if f"{stage}_s" in values]
        return metrics | {f"{stage}_ms": scaled(values[f"{stage}_s"], 1e3) for stage in stages}

    def _add_notes(self, run: Result) -> None:
        run.note(*self._notes)
        if not self._latencies_ms:
            advice = "; to get them with a profile, add --separateProfileRun" if run.layers else ""
            run.note(f"the log has no timings of whole calls{advice}")
        elif self._settings.get("Data transfers") == "Disabled" or "noDataTransfers" in self._flags:
            run.note("the timings leave out the copies to and from the device")
        if self._excerpt.errors:
            run.note(f"trtexec logged an error, and went on: {self._excerpt.errors[0]}")
