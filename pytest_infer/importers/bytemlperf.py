"""Reads ByteMLPerf's log and its result-*.json. Each batch size is a run."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_infer.importers.log_text import COUNT, NUMBER
from pytest_infer.importers.reader import (
    PYTHON_LINE_STARTS,
    LogExcerpt,
    Reader,
    add_metrics,
    damaged,
    failed,
    json_number,
    json_records,
    known,
    new_run,
    scaled,
)
from pytest_infer.results.measurement import ScoredOn
from pytest_infer.results.schema import Result

JSON_MARK = re.compile(r'"(?:Graph Compile|Host Info|Performance|Data Percent|test_perf)"')

_BACKEND = re.compile(r"Loading (?:Compile|Runtime) Backend: (\w+)")
_MODEL = re.compile(r"Start to test model: (\S{1,200})\.(?!\S)")
_DATASET = re.compile(r"Loading Dataset: (\w+)")
_PROGRESS = re.compile(rf"\| \d+/({COUNT}) \[")
_FINISH = re.compile(r"Testing Finish(?:[^\]]{0,1000}?result-(\w+)\.json)?[^\]]{0,1000}\]")
_BATCH = rf"Batch size is ({COUNT}), "
_SPEED = re.compile(rf"{_BATCH}QPS: ?({NUMBER}), Avg Latency: ?({NUMBER}), Tail Latency: ?({NUMBER})(?!\S)")
_SCORED = re.compile(rf"{_BATCH}(?=Accuracy|F1)")
_VALUE = re.compile(rf"(Accuracy|F1|Exact Match|Mean Diff|Max Diff): ?({NUMBER})(?![^\s,])")
_TIMINGS = {"qps": "qps", "avg latency": "mean_ms", "p99 latency": "p99_ms"}
_SCORES = {"top-1": "top1", "accuracy": "top1", "f1": "f1", "f1 score": "f1", "exact match": "exact_match"}
_DIFFERENCES = {"mean diff": "mean_abs_diff", "max diff": "max_abs_diff"}


@dataclass
class _Report:
    """What ByteMLPerf reported of one model, in its log or in its JSON."""

    model: str | None = None
    hardware: str | None = None
    host: str | None = None
    version: str | None = None
    precision: str | None = None
    dataset: str | None = None
    samples: int | None = None
    scored_batch: int | None = None
    quality: dict[str, float] = field(default_factory=dict)
    build: dict[str, float] = field(default_factory=dict)
    timings: list[tuple[int | None, dict[str, float]]] = field(default_factory=list)

    def take_quality(self, label: str, value: float) -> None:
        if name := _SCORES.get(label):
            # SQuAD's scores are percentages.
            self.quality[name] = scaled(value, 0.01) if name != "top1" or value > 1 else value
        elif name := _DIFFERENCES.get(label):
            self.quality[name] = value

    def run(self, batch: int | None = None) -> Result:
        return new_run(
            "bytemlperf",
            *(self.hardware, self.model, batch and f"b{batch}"),
            model=self.model,
            device=self.hardware,
            precision=self.precision,
            batch=batch,
            machine=known({"device": self.hardware, "cpu": self.host}),
            runtime=known({"backend": self.version}),
        )

    def results(self) -> list[Result]:
        rows = self.timings
        if (self.quality and self.scored_batch not in dict(rows)) or (self.build and not rows):
            rows = [(self.scored_batch, {}), *rows]
        return [self._result(batch, timings) for batch, timings in rows]

    def _result(self, batch: int | None, timings: Mapping[str, float]) -> Result:
        run = self.run(batch)
        add_metrics(run, {**timings, **self.build})
        if batch == self.scored_batch:
            add_metrics(
                run, self.quality, ScoredOn(dataset=self.dataset or None, samples=self.samples or None)
            )
            add_metrics(run, {"samples": self.samples} if self.samples and run.scores else {})
            if self.quality.keys() & _DIFFERENCES.values():
                run.note("ByteMLPerf turns NaN and infinity into 0 before it takes differences")
        elif self.quality and self.scored_batch:
            run.note(f"ByteMLPerf took accuracy at batch {self.scored_batch} only")
        return run


class ByteMlperfReader(Reader):
    """Makes a result of each model and batch size in the text log."""

    mark = re.compile(r"INFO:(?:PerfEngine|BackendStore|LANUCH):|Start to test model: |, Tail Latency:")
    line_start = re.compile(rf"(?=(?:INFO|WARNING|ERROR):[\w.]{{1,60}}:|{PYTHON_LINE_STARTS})")

    def __init__(self) -> None:
        super().__init__()
        self._open()

    def _open(self, hardware: str | None = None) -> None:
        self._report = _Report(hardware=hardware)
        self._excerpt = LogExcerpt()
        self._started = self._scoring = self._finished = False
        self._scored_batches: int | None = None
        self._unreadable: str | None = None

    def take(self, line: str) -> None:
        backend, model = _BACKEND.search(line), _MODEL.search(line)
        if (backend or model) and self._report.model:
            self.close()
        report = self._report
        self._excerpt.add_from_python(line)
        if line.startswith("ERROR:"):
            self._excerpt.add_error(line)
        if backend:
            report.hardware, self._started = backend[1], True
        elif model:
            report.model, self._started = model[1], True
        elif match := _DATASET.search(line):
            report.dataset = match[1].lower()
        elif match := _SPEED.search(line):
            timings = dict(zip(_TIMINGS.values(), map(float, match.groups()[1:]), strict=True))
            report.timings.append((int(match[1]), timings))
        elif "Tail Latency" in line or ", QPS:" in line:
            self._unreadable = line[:200]
        elif match := _FINISH.search(line):
            report.precision, self._finished = match[1] and match[1].lower(), True
            self.close()
        else:
            self._take_accuracy(line)

    def _take_accuracy(self, line: str) -> None:
        report = self._report
        self._scoring |= "Start to calculate accuracy" in line
        # The progress bar counts the scored batches, which may be fewer than were loaded.
        if self._scoring and not self._scored_batches and (progress := _PROGRESS.search(line)):
            self._scored_batches = int(progress[1])
        if scored := _SCORED.search(line):
            report.scored_batch, self._scoring = int(scored[1]), False
            report.samples = self._scored_batches and self._scored_batches * report.scored_batch
        if scored or "Mean Diff:" in line:
            for label, value in _VALUE.findall(line):
                report.take_quality(label.lower(), float(value))

    def close(self) -> None:
        report, runs = self._report, self._report.results()
        crashed = self._excerpt.raised and (runs or not self.results)
        if not self._finished and (self._started or crashed):
            runs = [failed(report.run(), self._excerpt.unfinished("ByteMLPerf"))]
        elif self._unreadable:
            runs.append(damaged(report.run(), f"{self._unreadable!r} cannot be read"))
        elif self._finished and not runs:
            runs = [failed(report.run(), self._excerpt.after("ByteMLPerf gave no metrics. It last said:"))]
        self.results += runs
        self._open(report.hardware)


def read_json(text: str) -> list[Result]:
    document = _keyed(json.loads(text, strict=False), "top level")
    if "test perf" in document:
        raise ValueError(
            "it is a workload, which has settings and no results. Give the run's log, or its "
            "reports/HARDWARE/MODEL/result-*.json"
        )
    build, accuracy = (_keyed(document.get(key) or {}, key) for key in ("graph compile", "accuracy"))
    report = _Report(
        model=_text(document, "model", lower=True),
        hardware=_text(document, "backend"),
        host=_text(document, "host info"),
        version=_text(document, "version"),
        precision=_text(build, "compile precision", lower=True),
        dataset=_text(document, "dataset", lower=True),
    )
    for entry in json_records(document.get("performance") or [], "'Performance' entries"):
        row = _keyed(entry, "performance")
        if not (batch := json_number(row, "bs")) or not batch.is_integer():
            raise ValueError(f"'BS' is {batch:g}")
        report.timings.append(
            (int(batch), {_TIMINGS[key]: json_number(row, key) for key in _TIMINGS if key in row})
        )
    report.scored_batch = report.timings[0][0] if report.timings else None
    for label in accuracy:
        if label in _SCORES or label in _DIFFERENCES:
            report.take_quality(label, json_number(accuracy, label))
    if "data percent" in accuracy and (percent := json_number(accuracy, "data percent")) != 100:
        report.dataset = f"{percent:g}% of {report.dataset or 'the data'}"
    for key, name, factor in (("compile duration", "build_ms", 1e3), ("subgraph coverage", "coverage", 0.01)):
        if key in build:
            report.build[name] = scaled(json_number(build, key), factor)
    if not (runs := report.results()):
        raise ValueError("it holds no metrics")
    return runs


def _keyed(value: object, what: str) -> dict[str, Any]:
    """Normalises the keys, which vendors spell differently, and drops nulls, which were not measured."""
    if not isinstance(value, dict):
        raise ValueError(f"its {what} is not an object")
    present = {key.lower(): item for key, item in value.items() if item is not None}
    return {key.replace("_", " ").removesuffix(" (s)"): item for key, item in present.items()}


def _text(record: Mapping[str, Any], key: str, *, lower: bool = False) -> str | None:
    text = " ".join(value.split()) if isinstance(value := record.get(key), str) else ""
    return (text.lower() if lower else text) or None
