"""Reads MLPerf LoadGen's mlperf_log_summary.txt."""

from __future__ import annotations

import re

from pytest_infer.importers.log_text import COUNT, NUMBER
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
from pytest_infer.results.schema import Result

_TITLE = "MLPerf Results Summary"
_QPS_LABELS = {
    "SingleStream": "QPS w/o loadgen overhead",
    "Server": "Completed samples per second",
    "Offline": "Samples per second",
    "MultiStream": None,
    "MultiStreamFree": "Samples per second",
}
_SCHEDULED = "Scheduled samples per second"
_WITH_OVERHEAD = "QPS w/ loadgen overhead"
_TOKEN_RATES = ("Completed tokens per second", "Tokens per second", "TPS w/o loadgen overhead")
_LABELS = "|".join(
    ["SUT name", "Scenario", "Result is", "samples_per_query", _WITH_OVERHEAD, _SCHEDULED, *_TOKEN_RATES]
)
_LABELS += "".join(f"|{label}" for label in _QPS_LABELS.values() if label)
_STATISTICS = r"Min|Max|Mean|\d\d\.\d\d percentile"
_FIELD = re.compile(rf"({_LABELS}) ?: (.{{1,200}})")
# What comes before a statistic's name in its metric.
_SERIES = {
    "latency": "",
    "first token latency": "ttft_",
    "time to output token": "tpot_",
    "time per output token": "tpot_",
}
_ANY_SERIES = f"(?i:{'|'.join(_SERIES)})"
_LATENCY = re.compile(rf"({_STATISTICS}) ({_ANY_SERIES}) \(ns\) ?: ([0-9]{{1,19}})(?!\S)")
_QUERIES = re.compile(rf"Processed at least \d+ queries \(({COUNT})\)")
_ERRORS = re.compile(r"(No|\d+) (?:errors|ERRORS?) encountered")
_UNMET = re.compile(r"(?:Min \w+|Early stopping|Performance constraints) satisfied ?: NO")


class LoadgenReader(Reader):
    """Makes a result of each summary. A summary that LoadGen calls invalid is a failed run."""

    mark = re.compile(_TITLE)
    line_start = re.compile(
        rf"={{5,}}|(?={_TITLE}|(?:{_LABELS}|Mode|target_qps) ?:|(?:{_STATISTICS}) {_ANY_SERIES}"
        r"|(?:Min \w+|Early stopping|Performance constraints) satisfied|Recommendations:"
        r"|Per-sample latency|Early Stopping Result|\* )"
    )

    def __init__(self) -> None:
        super().__init__()
        self._open(started=False)

    def _open(self, *, started: bool) -> None:
        self._started = started
        self._fields: dict[str, str] = {}
        self._metrics: dict[str, float] = {}
        self._token_metrics: dict[str, float] = {}
        self._errors: str | None = None
        self._advising = self._stops_early = self._per_sample = False
        self._excerpt = LogExcerpt()

    def take(self, line: str) -> None:
        if line.startswith(_TITLE):
            self.close()
            self._open(started=True)
        if not self._started:
            return
        self._excerpt.add(line)
        self._stops_early |= line.startswith("Early stopping satisfied")
        self._advising = line.startswith("Recommendations:") or (self._advising and line.startswith("* "))
        if match := _FIELD.match(line):
            self._fields.setdefault(match[1], match[2])
        elif line.startswith("Per-sample latency"):
            # Old MultiStream summaries follow each query's latencies with each sample's.
            self._per_sample = bool(self._metrics)
        elif (match := _LATENCY.match(line)) and not self._per_sample:
            statistic = match[1].removesuffix(" percentile")
            if name := f"{statistic.lower()}_ms" if statistic.isalpha() else percentile_name(statistic):
                series = _SERIES[match[2].lower()]
                metrics = self._token_metrics if series else self._metrics
                metrics.setdefault(
                    series + name.replace("p50_", "" if series else "p50_"), scaled(int(match[3]), 1e-6)
                )
        elif match := _QUERIES.search(line):
            self._metrics["calls"] = int(match[1])
        elif _UNMET.match(line) or (self._advising and line.startswith("* ")):
            self._excerpt.add_error(line)
        if match := _ERRORS.search(line):
            self._errors = match[0]
            self.close()

    def close(self) -> None:
        if self._started:
            self.results.append(self._result())
        self._started = False

    def _first_word(self, label: str | None, pattern: str) -> str | None:
        match = re.match(rf"(?:{pattern})(?!\S)", self._fields.get(label or "", ""))
        return match[0] if match else None

    def _result(self) -> Result:
        # Before version 1.0, a scenario's name has spaces in it.
        stated = self._fields.get("Scenario", "")
        self._fields["Scenario"] = re.sub(r"(?<=[a-z])[ -](?=Stream|Free)", "", stated)
        system, scenario = self._fields.get("SUT name"), self._first_word("Scenario", "|".join(_QPS_LABELS))
        samples = self._first_word("samples_per_query", COUNT)
        # Offline sends all samples as one query, which the system batches as it likes.
        batch = int(samples) if samples and scenario != "Offline" else None
        run = new_run("loadgen", system, scenario, batch=batch, machine=known({"system_under_test": system}))
        validity = self._first_word("Result is", "VALID|INVALID")
        if validity == "INVALID":
            return failed(run, self._excerpt.after("LoadGen says that the result is INVALID:"))
        if self._errors is None:
            return failed(run, self._excerpt.unfinished("LoadGen"))
        if not self._errors.startswith("No"):
            errors = f"LoadGen says: {self._errors}. See its mlperf_log_detail.txt."
            if validity != "VALID":
                return failed(run, errors)
            run.note(errors)
        qps = self._first_word(_QPS_LABELS.get(scenario or ""), NUMBER)
        if scenario == "Server" and not qps and (qps := self._first_word(_SCHEDULED, NUMBER)):
            run.note("qps is the rate that was scheduled, since this LoadGen does not give the completed one")
        if stated and not scenario:
            return failed(
                run,
                f"LoadGen's scenario {stated!r:.60} is none of {', '.join(_QPS_LABELS)}, so it is not read.",
            )
        has_latencies = self._metrics.get("mean_ms") or (
            (scenario or "").startswith("MultiStream") and "p99_ms" in self._metrics
        )
        if not (validity and scenario and (qps or scenario == "MultiStream") and has_latencies):
            return damaged(run, "LoadGen's summary is not whole")
        add_metrics(run, {"qps": float(qps)} if qps else {})
        if rate := next(filter(None, (self._first_word(label, NUMBER) for label in _TOKEN_RATES)), None):
            add_metrics(run, {"tokens_per_s": float(rate)})
        if scenario == "Offline":
            run.note("no latencies: in the Offline scenario they are mostly time in the queue")
            return run
        add_metrics(run, self._metrics | self._token_metrics)
        if scenario == "Server":
            run.note("in the Server scenario, latencies include time in the queue")
        elif scenario == "MultiStream" and self._stops_early and "mean_ms" in run.metrics:
            # Only versions with early stopping send each query as soon as the last one ends.
            add_metrics(run, {CALLS_PER_S: 1e3 / run.metrics["mean_ms"]})
        elif slower := self._first_word(_WITH_OVERHEAD, NUMBER):
            run.note(f"with LoadGen's own overhead, qps is {slower}")
        return run
