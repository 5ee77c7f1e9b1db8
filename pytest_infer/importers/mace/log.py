"""Reads the logs of MACE: mace_run, benchmark_model and validation."""

from __future__ import annotations

import math
import re

from pytest_infer.importers.log_text import COUNT, NUMBER
from pytest_infer.importers.mace.tables import OPERATOR_SUMS, PLAIN_RUNS, WARM_UP, Tables
from pytest_infer.importers.reader import (
    CALLS_PER_S,
    LogExcerpt,
    Reader,
    add_metrics,
    damaged,
    failed,
    known,
    new_run,
)
from pytest_infer.results.schema import Result

_SOURCE = r"[\w/.-]{1,200}\.(?:cc|h):\d+"
_TAGGED = re.compile(rf"(?:([IWEF]) ({_SOURCE})\]? ?)?(.*)")
_BANNER = re.compile(r"(?:Run|Benchmark) model (\S+) on (.{1,80})")
_SETTING = re.compile(
    r"(model name|input shape|output node|input dir|device|round)s?: \[?([^\s\]\x03]+)\]?(?!\S)", re.I
)
_VERSION = re.compile(r"(?:mace|MACE) version: ([^\s\x03]+)(?!\S)")
_LATENCY = re.compile(rf"(Total init|1st warm up run|Average) latency: ({NUMBER}) ms")
_LATENCY_NAMES = {"Total init": "load_ms", "1st warm up run": "first_ms", "Average": "mean_ms"}
_TIME_ROW = re.compile("time" + r" (-?[0-9]{1,12}\.[0-9]{3})" * 4)
_FALLBACK = re.compile(r"Op (\S{1,500}?) ?\((\w+)\) fall back to CPU")
_VALIDATION = re.compile(
    rf"(\S{{1,200}}) MACE VS \w+ similarity: (-?{NUMBER})(?: , sqnr: ({NUMBER}))?"
    rf"(?: , pixel_accuracy: ({NUMBER}))?(?!\S| ,)"
)
_CRASHES = r"Aborted|Segmentation fault|Bus error|Illegal instruction|Similarity Test [Ff]ailed|ERROR: \[Mace"
_CRASH = re.compile(_CRASHES)
_SCRIPTS_ERRORS = ("ERROR", "Similarity")
_MAX_SQNR_DB = 200


class MaceReader(Reader):
    """Splits a MACE log into runs. A run ends at a banner, or where a line that it has printed repeats."""

    mark = re.compile(
        r"mace_run\.cc:\d|benchmark_model\.cc:\d|statistics\.cc:\d| MACE VS \w+ similarity|capability\(CPU\)"
        r"|[EF] mace/\S{1,200}:\d|ERROR: \[Mace|Creating MaceEngine"
    )
    line_start = re.compile(
        r"\*{3,}|(?<=Test Passed)|(?<=Running finished!)"
        rf"|(?=[IWEF] {_SOURCE}|(?:Run|Benchmark) model \S{{1,200}} on |time -?\d+\.\d{{3}} |{_CRASHES})"
    )

    def __init__(self) -> None:
        super().__init__()
        self._run = _Run()

    def take(self, line: str) -> None:
        if not (tagged := _TAGGED.match(line)):
            return
        level, source, text = tagged.groups()
        if banner := _BANNER.match(text):
            self.close()
            self._run.settings |= {"model": banner[1], "phone": banner[2]}
        elif setting := source and _SETTING.match(text):
            self._take_setting(setting[1].lower(), setting[2])
        elif re.match(r"restart round [1-9]", text):
            earlier = self._run
            self.close()
            self._run.settings, self._run.version = earlier.settings, earlier.version
        elif self._run.repeats(text):
            self.close()
        self._run.take(level, source, text)

    def _take_setting(self, name: str, value: str) -> None:
        earlier = self._run
        if name in earlier.settings or (name == "model name" and earlier.has_metrics()):
            if earlier.settings.get("round") == "0" and earlier.result().outcome == "passed":
                # That run only tuned the GPU's kernels for this one, under the same banner.
                self._run = _Run()
                self._run.settings = known({"phone": earlier.settings.get("phone")})
            else:
                self.close()
        self._run.settings[name] = value

    def close(self) -> None:
        run, self._run = self._run, _Run()
        if run.settings or run.has_metrics() or run.crashed_in_mace:
            self.results.append(run.result())


class _Run:
    """What the log has said so far about one run."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        self.version: str | None = None
        self.crashed_in_mace = False
        self._crashed = self._exited = False
        self._latencies_ms: dict[str, float] = {}
        self._rounded_ms: dict[str, float] = {}
        self._tables = Tables()
        self._fallbacks: dict[str, str] = {}
        self._outputs: list[tuple[str, dict[str, float]]] = []
        self._validations = 0
        self._last_validation = ""
        self._excerpt = LogExcerpt()

    def has_metrics(self) -> bool:
        return bool(self._latencies_ms or self._rounded_ms or self._tables or self._validations)

    def repeats(self, text: str) -> bool:
        """True if this run has printed such a line already, so that it belongs to the next."""
        if latency := _LATENCY.match(text):
            return _LATENCY_NAMES[latency[1]] in self._latencies_ms
        return bool(self._rounded_ms and _TIME_ROW.match(text)) or self._tables.repeats(text)

    def take(self, level: str | None, source: str | None, text: str) -> None:
        self._exited |= "Running finished!" in text
        # After mace_run has finished, a crash that the shell reports is another program's.
        is_crash = _CRASH.match(text) and (not self._exited or text.startswith(_SCRIPTS_ERRORS))
        if level in ("E", "F") or is_crash:
            self._take_error(level, source, text)
        elif latency := _LATENCY.match(text):
            self._latencies_ms[_LATENCY_NAMES[latency[1]]] = float(latency[2])
        elif row := _TIME_ROW.match(text):
            values = zip(_LATENCY_NAMES.values(), map(float, row.groups()[1:]), strict=True)
            self._rounded_ms = {name: ms for name, ms in values if ms >= 0}
        elif fallback := _FALLBACK.match(text):
            self._fallbacks[fallback[1]] = f"MACE runs this {fallback[2]} on the CPU"
        elif version := _VERSION.search(text):
            self.version = self.version or version[1]
        else:
            self._tables.take(text)
        if " MACE VS " in text:
            self._take_validation(text)
        self._excerpt.add(text)

    def _take_error(self, level: str | None, source: str | None, text: str) -> None:
        # mace_run retries after an error of level E, and may get through.
        self._crashed |= level != "E"
        self.crashed_in_mace |= bool(level) or text.startswith(_SCRIPTS_ERRORS)
        if text.startswith("Similarity"):
            self._excerpt.add_error(self._last_validation)
        if not text.startswith(("backtrace", "pc 0x")):
            self._excerpt.add_error(f"{source}: {text}" if source else text)

    def _take_validation(self, text: str) -> None:
        self._validations += text.count(" MACE VS ")
        self._last_validation = text[max(0, text.rindex(" MACE VS ") - 40) :]
        for match in _VALIDATION.finditer(text):
            scores = {"cosine": float(match[2])}
            if match[3]:
                # MACE prints a plain ratio of powers.
                decibels = 10 * math.log10(float(match[3])) if float(match[3]) else -_MAX_SQNR_DB
                scores["sqnr_db"] = min(_MAX_SQNR_DB, decibels)
            if match[4]:
                scores["top1_agreement"] = float(match[4])
            self._outputs.append((match[1], scores))
            self._last_validation = match[0]

    def result(self) -> Result:
        run, timings = self._described(), self._timings()
        if self._crashed:
            return failed(run, self._excerpt.after("MACE failed:"))
        if not self._is_finished(timings):
            return failed(run, self._excerpt.unfinished("MACE"))
        expected = len(self.settings.get("output node", "").split(",")) if self._validations else 0
        if len(self._outputs) < max(expected, self._validations):
            return damaged(
                run, f"an output's validation is missing, or is no number ({self._last_validation!r})"
            )
        add_metrics(
            run, timings | ({CALLS_PER_S: 1e3 / timings["mean_ms"]} if timings.get("mean_ms") else {})
        )
        run.fallbacks = self._fallbacks
        run.layers, unlisted = self._tables.layers(
            self.settings.get("device", "").lower() or None, self._fallbacks
        )
        if unlisted:
            run.note(f"the log's table leaves out {unlisted} operators, which are summed by type")
        if self._tables and self._has_only_operators():
            run.note("the timings are sums over the operators, since the log has none of whole calls")
        if self._excerpt.errors:
            run.note(f"MACE logged an error, and went on: {self._excerpt.errors[0]}")
        self._add_agreement(run)
        return run

    def _described(self) -> Result:
        settings = self.settings
        model, phone = settings.get("model name") or settings.get("model"), settings.get("phone")
        unit, precision = settings.get("device", "").lower(), "int8" if self._tables.is_quantised() else None
        leading = {
            shape.partition(",")[0] for shape in settings.get("input shape", "").split(":") if "," in shape
        }
        stated = leading.pop() if len(leading) == 1 else ""
        return new_run(
            "mace",
            *(phone, model, unit != "cpu" and unit, precision),
            model=model,
            device=phone,
            precision=precision,
            batch=int(stated) if re.fullmatch(COUNT, stated) else self._tables.batch(),
            machine=known({"device": phone, "unit": unit}),
            runtime=known({"mace": self.version}),
        )

    def _has_only_operators(self) -> bool:
        return self._tables.has_only_operators() and not (
            self.settings or self._latencies_ms or self._rounded_ms
        )

    def _timings(self) -> dict[str, float]:
        if self._has_only_operators():
            return self._tables.timings(OPERATOR_SUMS)
        if timings := self._tables.timings(PLAIN_RUNS):
            warm_up = self._tables.timings(WARM_UP)
            return timings | ({"first_ms": warm_up["mean_ms"]} if warm_up.get("calls") == 1 else {})
        timings, rounds = self._rounded_ms | self._latencies_ms, self.settings.get("round", "")
        return timings | (
            {"calls": int(rounds)} if "mean_ms" in timings and re.fullmatch(COUNT, rounds) else {}
        )

    def _is_finished(self, timings: dict[str, float]) -> bool:
        if self._tables:
            return "mean_ms" in timings and bool(self._tables.timings(OPERATOR_SUMS))
        if "input dir" in self.settings:
            # It runs each file once, and times nothing.
            return "load_ms" in timings and not self._excerpt.errors
        if self.settings.get("round") == "0":
            return "first_ms" in timings
        return "mean_ms" in timings or bool(self._validations and not timings)

    def _add_agreement(self, run: Result) -> None:
        """Each metric is that of its worst output, as in `agreement()`."""
        for name in ("cosine", "sqnr_db", "top1_agreement"):
            if self._outputs and all(name in scores for _, scores in self._outputs):
                add_metrics(run, {name: min(scores[name] for _, scores in self._outputs)})
        if len(self._outputs) > 1:
            worst, _ = min(self._outputs, key=lambda output: output[1]["cosine"])
            run.note(f"the output that agrees least is {worst!r}")
