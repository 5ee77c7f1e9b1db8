"""Reads the Kneron toolchain's evaluations. They are estimates for the NPU alone, never measurements."""

from __future__ import annotations

import re

from pytest_infer.importers.log_text import COUNT, NUMBER, OPEN_END
from pytest_infer.importers.reader import (
    PYTHON_LINE_STARTS,
    LogExcerpt,
    Reader,
    add_metrics,
    damaged,
    failed,
    known,
    new_run,
    scaled,
)
from pytest_infer.results.schema import Result

# These are in the order of printing, so a match with an earlier one starts another evaluation.
_STAGES = (
    re.compile("running compiler and IP evaluator"),
    re.compile("Npu performance evaluation result"),
    re.compile(r"docker_version: (?:\S*:)?v?(?P<version>[\w.]+)"),
    re.compile(r"Warning: this model has (?P<cpu_count>\d+) CPU ops"),
    re.compile(r"Warning: CPU ops types: (?P<cpu_types>\w[\w, ]{0,2000})"),
    re.compile(r"kdp\d+/datapath bitwidth: (?P<precision>int\d+)(?!\S)"),
    re.compile(r"Bit width = (?P<bits>\d{1,2})(?!\S)"),
    re.compile(rf"Batch size = (?P<batch>{COUNT})(?!\S)"),
    re.compile(rf"(?:estimate FPS float =|output_fps =|kdp\d+/ip_eval/fps:) (?P<qps>{NUMBER})(?!\S)"),
    re.compile(rf"(?:total time =|output_total_time =|kdp\d+/ip_eval/ITC\(ms\):) (?P<mean_ms>{NUMBER}) ms"),
    re.compile(r"kdp\d+/(?:ip_eval/)?cpu_node: (?P<cpu_node>[^\x03]{1,300})$"),
    re.compile(r"node origin, type(?P<table>)"),
)
_PLATFORM = re.compile(r"kdp(\d{3})(?!\d)")
_NODE = re.compile(r"(?<!\d)(\d{1,6}), ([^,]{1,300}), [^,]{0,300}, ([A-Z]{2,10}), [^,]{0,1000},")
_REASON = "runs on the CPU, which the estimate leaves out"


class KneronReader(Reader):
    """Makes an estimated result of each evaluation in the toolchain's output."""

    mark = re.compile(
        r"estimate FPS float|output_fps =|/ip_eval/fps|Npu performance evaluation"
        r"|running compiler and IP evaluator"
        r'|\[Evaluation Result\]|CPU ops which may cause|Failure for model "|/ktc/\w+\.py"'
    )
    line_start = re.compile(
        r"(?=running compiler and IP|Npu performance evaluation|docker_version: |comments:"
        r"|Warning: (?:this|CPU)|Bit width =|Batch size =|output_\w+ ="
        r"|estimate FPS float|total time = [\d.]+ ms|(?<!\")kdp\d{3}/|gen fx model report|node origin, type"
        rf'|Failure for model "|{PYTHON_LINE_STARTS})'
    )

    def __init__(self) -> None:
        super().__init__()
        self._open()

    def _open(self) -> None:
        self._stage = -1
        self._facts: dict[str, str] = {}
        self._nodes: list[tuple[int, str, str]] = []
        self._platform: str | None = None
        self._failed = self._row_is_cut = False
        self._excerpt = LogExcerpt()

    def take(self, line: str) -> None:
        for stage, pattern in enumerate(_STAGES):
            # From 0.23 on, each step of the flow prints a cpu_node of its own.
            if (match := pattern.match(line)) and not self._is_echo(stage, match):
                if stage <= self._stage:
                    self.close()
                self._stage = stage
                self._facts |= match.groupdict()
                break
        self._excerpt.add_from_python(line)
        if line.startswith('Failure for model "'):
            self._failed = True
            self._excerpt.add_error(line)
        if not self._platform and (platform := _PLATFORM.search(line)):
            self._platform = f"kl{platform[1]}"
        if "table" in self._facts:
            self._take_nodes(line)

    def _is_echo(self, stage: int, match: re.Match[str]) -> bool:
        return "cpu_node" in match.groupdict() and (stage <= self._stage or "qps" not in self._facts)

    def _take_nodes(self, line: str) -> None:
        end = 0
        for row in _NODE.finditer(line):
            self._nodes.append((int(row[1]), row[2], row[3]))
            end = row.end()
        rest = line[end:].lstrip()
        self._row_is_cut = rest.endswith(OPEN_END) and bool(re.match(rf"\d+[,{OPEN_END}]", rest))

    def close(self) -> None:
        if self._stage >= 0 or self._failed or self._excerpt.raised:
            self.results.append(self._result())
        self._open()

    def _result(self) -> Result:
        facts = self._facts
        run = new_run(
            "kneron",
            *(self._platform, "estimate"),
            source="estimated",
            device=self._platform,
            precision=facts.get("precision") or (f"int{facts['bits']}" if "bits" in facts else None),
            batch=int(facts.get("batch", 1)),
            machine=known({"device": self._platform}),
            runtime=known({"kneron": facts.get("version")}),
        )
        if self._failed or self._excerpt.raised:
            return failed(run, self._excerpt.after("The Kneron toolchain failed:"))
        if not {"qps", "mean_ms"} <= facts.keys():
            return failed(run, self._excerpt.unfinished("Kneron's evaluation"))
        if self._row_is_cut or [node[0] for node in self._nodes] != list(range(len(self._nodes))):
            return damaged(run, "the table of nodes is not whole")
        qps, mean_ms = float(facts["qps"]), float(facts["mean_ms"])
        if (run.batch or 1) > 1:
            # The toolchain does not say whether its FPS counts calls or samples, so the time decides.
            qps = scaled(1e3 / mean_ms, run.batch or 1) if mean_ms else 0
        add_metrics(run, {"qps": qps, "mean_ms": mean_ms})
        # The summary can say N/A where the table has a CPU node.
        names = [name for _, name, unit in self._nodes if unit == "CPU"]
        listed = facts.get("cpu_types") or facts.get("cpu_node", "")
        names = names or [name for part in listed.split(",") if (name := part.strip()) not in ("", "N/A")]
        run.fallbacks = dict.fromkeys(names, _REASON)
        run.note("an estimate for the NPU alone, not a measurement")
        if "cpu_count" in facts and str(len(names)) != facts["cpu_count"]:
            run.note(f"{facts['cpu_count']} operators run on the CPU, and the log names only their types")
        if facts.keys() & {"version", "precision", "cpu_node"} and not self._nodes:
            run.note("the log has no table of nodes, so it may not name every CPU operator")
        return run
