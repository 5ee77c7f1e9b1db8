import os
import subprocess
import sys
from contextlib import suppress

import pytest
from report_samples import profiled
from result_rows import result_of

from pytest_infer.reports.rows import case_names
from pytest_infer.reports.terminal import footnotes, layers, table
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Check


def result(name, outcome="passed", verdicts=None, **metrics):
    checks = [Check(metric=key, kind="limit", verdict=value) for key, value in (verdicts or {}).items()]
    scores = {key: "higher" for key in metrics if key not in ("qps", "calls") and not key.endswith("_ms")}
    return result_of(id=f"test_a.py::{name}", outcome=outcome, metrics=metrics, better=scores, checks=checks)


def words(lines):
    return [line.split() for line in lines if line.strip("- ")]


def test_cells_are_marked_and_empty_columns_left_out():
    rows = [
        result("t[a]", "failed", {"top1": "breached"}, top1=0.5, p99_ms=2.0, calls=662),
        result("t[b]", "passed", {"p99_ms": "inconclusive"}, top1=0.75, p99_ms=3.0, calls=661),
        result("t[c]", "failed", {"top1": "breached"}),
        result("t[d]", "skipped"),
    ]
    *lines, legend = table.render(Run(rows), 80)
    assert words(lines) == [
        ["case", "top1", "p99_ms", "verdict"],
        ["t[a]", "0.5000!", "2.000", "BREACHED"],
        ["t[b]", "0.7500", "3.000~?", "inconclusive"],
        ["t[c]", "none!", "BREACHED"],
        ["t[d]", "skipped"],
    ]
    assert legend == "! failed its check   ? check not settled   ~ too few calls for this percentile"


def test_a_long_name_is_folded_and_pushes_no_column_out():
    name = "test_" + "long_" * 25 + "[resnet50-cpu-int8-b16]"
    lines = table.render(Run([result(name, top1=0.5, top5=0.9, qps=1e5, mean_ms=1.0, p99_ms=2.0)]), 80)
    assert max(map(len, lines)) <= 80
    assert "".join(line.split()[0] for line in lines[2:]) == name


def test_a_swept_id_is_folded_between_its_axes():
    name = "test_it[cpu-fp32-b1-t1-graph_optimization=basic]"
    lines = table.render(Run([result(name, top1=0.5)]), 56)
    assert [line.split()[0] for line in lines[2:]] == ["test_it", "[cpu-fp32-b1-t1", name[22:]]


def test_columns_that_do_not_fit_go_on_below():
    metrics = {f"class_{i}_recall": 100 + i for i in range(30)}
    lines = table.render(Run([result("test_it[cpu-fp32-b1]", **metrics)]), 80)
    assert max(map(len, lines)) <= 80
    assert {*metrics, *map(str, metrics.values())} <= set(" ".join(lines).split())
    assert lines[0].endswith("verdict")


def test_tests_of_one_name_are_told_apart_by_their_files():
    rows = [result_of(id="a.py::test_it"), result_of(id="b.py::test_it")]
    assert case_names(rows) == ["a.py::test_it", "b.py::test_it"]


def test_control_characters_cannot_drive_the_terminal():
    row = result("t[\x1b[2J\n]", top1=0.5)
    row.note("bell\a\r\u202e")
    lines = table.render(Run([row]), 80) + footnotes.render(Run([row], unused_limits=["limit\x1b[0m"]), 80)
    assert all(line.isprintable() for line in lines)
    assert r"t[\x1b[2J\n]" in lines[2]


def test_a_note_that_many_cases_share_is_said_once():
    rows = [result(f"t[{i}]") for i in range(5)]
    for row in rows:
        row.note("same")
    assert footnotes.notes(Run(rows), 80) == ["note: same (t[0], t[1] and 3 more)", ""]


def test_a_row_with_neither_mean_nor_p99_shows_the_percentiles_that_it_has():
    assert words(table.render(Run([result("t", p90_ms=4.0)]), 80)) == [
        ["case", "p90_ms", "verdict"],
        ["t", "4.000", "ok"],
    ]


def test_the_slowest_layers_are_shown_with_totals_by_type():
    lines = layers.render(Run([profiled(result("t")), result("plain")]), 80)
    assert lines[1] == "t: the slowest 5 of 16 layers, 15.000 ms in all"
    assert words(lines)[1:4] == [
        ["layer", "type", "ms", "share", "MACs", "GMAC/s", "device"],
        ["relu", "Relu", "3.000", "20.0%"],
        ["conv15", "Conv", "1.500", "10.0%", "75.0M", "50.00", "cpu"],
    ]
    assert lines[-1] == "by type: Conv 80%, Relu 20%"
    assert layers.render(Run([result("plain")]), 80) == []


def test_layers_of_a_large_run_stay_short_and_lead_with_a_failure():
    rows = [profiled(result(f"t[{i}]"), "\x1b[2J" * 40) for i in range(500)]
    rows[-1].outcome, rows[-1].source = "failed", "emulated"
    lines = layers.render(Run(rows), 80)
    assert len(lines) < 40
    assert all(line.isprintable() and len(line) <= 80 for line in lines)
    assert lines[1].startswith("t[499] (emulated): the slowest 5 of 16 layers, 15.000 ms in all on this CPU")
    assert "497 more cases" in lines[-1]


def test_progress_shows_in_a_terminal_and_not_in_a_pipe(suite):
    pty = pytest.importorskip("pty")
    suite.write("conftest.py", "from pytest_infer.fixtures import progress\nprogress._QUIET_S = 0\n")
    suite.write("m.py", "def load(case): return lambda inputs: {'y': [1]}")
    suite.test("@pytest.mark.infer(model='m.py')\ndef test_it(infer): infer.benchmark()")
    piped = suite.run()
    piped.assert_outcomes(passed=1)
    assert "\x1b" not in piped.text

    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([sys.executable, "-m", "pytest", *suite.arguments], stdout=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    drawings = [part.partition(b"\x1b8")[0] for part in shown.split(b"\x1b7\x1b[K")[1:]]
    assert drawings[0].strip()
    assert drawings[-1] == b""
