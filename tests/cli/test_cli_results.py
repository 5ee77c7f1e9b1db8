import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from command import command, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from result_rows import changed, result_of

from pytest_infer.cli import convert, main
from pytest_infer.results import results_file
from pytest_infer.results.layers import Layer
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Check

MACHINE = {"cpu": "one"}
MACE_LOG = """\
I mace/tools/validation/mace_run.cc:451] model name: {name}
I mace/tools/validation/mace_run.cc:454] input shape: 1,8,8,3
I mace/tools/validation/mace_run.cc:461] device: CPU
I mace/tools/validation/mace_run.cc:462] round: 100
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")


def case(name="a", ms=10.0, top1=0.9, **facts):
    timings = {"qps": 1000 / ms, "mean_ms": ms, "min_ms": ms, "p99_ms": ms, "calls": 1000}
    usual = {
        "id": f"test_m.py::test_{name}",
        "test": f"test_m.py::test_{name}",
        "machine": MACHINE,
        "metrics": {"top1": top1, **timings},
        "better": {"top1": "higher"},
        "timed_on": {"": "x 1x4"},
    }
    return result_of(**usual | facts)


def saved(name, *results, **how):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(results_file.render(Run(results, MACHINE), **how))
    return name


def log(path, ms, name="net"):
    ending = f"I mace/tools/validation/mace_run.cc:380] Average latency: {ms} ms\n" if ms else "Aborted\n"
    Path(path).write_text(MACE_LOG.format(name=name) + ending)
    return path


def test_show_prints_the_table_and_each_failure_as_plain_text():
    failed = case("b\x1b[2J", outcome="failed", message="too slow\x07")
    said = command("show", saved("r.json", case(), failed))
    assert said.status == 0
    assert "test_a 0.9000 100.0" in said.text
    assert r"FAILED: too slow\x07 1 case: test_b\x1b[2J" in said.text
    assert "\x1b" not in said.out
    assert "holds no results" in command("show", saved("empty.json")).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_baseline_reads_the_same_however_it_was_saved(encoding):
    path = Path(saved("base/results.json", case(), sort_keys=True))
    plain = command("show", "base").out
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert command("show", "base").out == plain
    assert "test_a" in plain


def test_bad_input_is_one_message():
    saved("r.json", case())
    Path("cut.json").write_text(Path("r.json").read_text()[:90])
    Path("notes.txt").write_text("hello\n")
    Path("empty").mkdir()
    for arguments, words in [
        (["show", "absent.json"], "absent.json does not exist"),
        (["show", "empty"], "results.json does not exist"),
        (["show", "cut.json"], "cut.json is damaged"),
        (["show", "notes.txt"], "not the log of a known tool"),
        (["shwo"], "Did you mean 'show'?"),
        ([], "usage: pytest-infer"),
        (["report", "r.json", "-o", "r.docx"], "no known format"),
        (["report", "r.json", "-o", "./r.json"], "is being read"),
        (["report", "r.json", "-o", "notes.txt/r.md"], "cannot be written"),
        (["merge", "r.json"], "required: -o"),
        (["import", "r.json"], "holds results already"),
        (["import", log("a.log", 5), "--batch=0"], "--batch cannot be '0'"),
        (["import", "a.log", "--batch=4"], "--batch=4 contradicts a.log"),
        (["compare", "r.json", "r.json", "--stored-tolerance=5"], "write 5%"),
        (["compare", "r.json", "r.json", "--select-new=z"], "--select-new='z' matches no run"),
        (["cache", "--cache=absent"], "There is no folder absent"),
    ]:
        assert words in refusal(*arguments)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.data())
def test_a_damaged_file_never_gives_a_traceback(data):
    whole = Path(saved("r.json", case(checks=[Check(metric="qps", kind="limit", verdict="ok")]))).read_bytes()
    start = data.draw(st.integers(0, len(whole)))
    patch = data.draw(st.sampled_from([b"", b"0", b"-", b'"', b"\xff", b"e9", b"null"]))
    Path("bad.json").write_bytes(whole[:start] + patch + whole[start + data.draw(st.integers(0, 4)) :])
    for files in (["r.json", "bad.json"], ["bad.json", "r.json"]):
        assert command("compare", *files).status in (0, 1, 2)


def test_a_bug_is_not_taken_for_a_regression(monkeypatch, capsys):
    monkeypatch.setattr(convert.Show, "run", lambda arguments: 1 / 0)
    assert main.main(["show", "r.json"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_it_runs_as_a_module_on_a_pipe_and_imports_no_pytest():
    text = Path(saved("r.json", case("é"))).read_text()
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pytest_infer", "compare", "/dev/stdin", "r.json"],
        input=text,
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )
    assert run.returncode == 0, run.stderr[-500:]
    assert r"test_\xe9" in run.stdout
    assert not {"pytest", "_pytest"} & {line.split()[-1] for line in run.stderr.splitlines()}
    assert command("--version").out.startswith("pytest-infer 0.")


def test_files_are_written_though_nobody_reads_the_table():
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["compare", saved("r.json", case()), "r.json", "-o", "out.json"]
    with os.fdopen(writer) as closed:
        run = subprocess.run(
            [sys.executable, "-um", "pytest_infer", *arguments], stdout=closed, stderr=subprocess.PIPE
        )
    assert (run.returncode, run.stderr, Path("out.json").exists()) == (141, b"", True)


def test_report_describes_the_machine_of_the_results():
    assert command("report", saved("r.json", case()), "-o", "out/r.md", "-o", "out/r.json").status == 0
    assert "test" in Path("out/r.md").read_text()
    assert Path("out/r.json").read_text() == Path("r.json").read_text()


def test_report_writes_html_by_default():
    pytest.importorskip("matplotlib")
    assert command("report", saved("r.json", case())).status == 0
    assert "test_a" in Path("report.html").read_text()


def test_import():
    said = command("import", log("a.log", 5), log("b.log", 20), log("c.log", None, "bad"), "-o", "r.json")
    assert said.status == 1
    assert "FAILED: MACE failed: 1 case: bad" in said.text
    rows = [
        (each.id, each.source, each.metrics.get("qps")) for each in results_file.read(Path("r.json")).results
    ]
    assert rows == [
        ("net in a.log", "imported", 200),
        ("net in b.log", "imported", 50),
        ("bad", "imported", None),
    ]
    Path("two.log").write_text(Path("a.log").read_text() + Path("c.log").read_text())
    assert command("import", "two.log", "--select=net", "--format=MACE").status == 0


def test_merge_keeps_each_machine_and_what_ran():
    other = {"cpu": "two"}
    skipped = case("b", outcome="skipped", metrics={}, better={}, timed_on={})
    shards = [saved("1.json", case(), skipped), saved("2.json", case(), case("b", machine=other))]
    for more in ([], ["all.json"]):
        said = command("merge", *shards, *more, "-o", "all.json")
        assert (said.status, "2 results from" in said.out) == (0, True)
        assert results_file.read(Path("all.json")).results == [case(), case("b", machine=other)]


def test_merge_refuses_two_results_for_one_case():
    shards = [saved("1.json", case()), saved("2.json", case(ms=11))]
    assert "1.json and 2.json both hold test_m.py::test_a" in refusal("merge", *shards, "-o", "all.json")
    assert not Path("all.json").exists()
    assert command("merge", "1.json", saved("2.json", case(target="orin")), "-o", "all.json").status == 0


CRASHED = {"outcome": "failed", "metrics": {}, "better": {}, "timed_on": {}, "message": "SIGSEGV"}
SKIPPED = CRASHED | {"outcome": "skipped", "message": "no device"}


@pytest.mark.parametrize(
    ("new", "flags", "status", "words"),
    [
        ([case(), case("b")], [], 0, "2 cases compared, 0 failed, 0 missing"),
        ([case(ms=2), case("b"), case("c")], [], 0, "improved"),
        ([case(ms=30), case("b")], [], 1, "qps regressed"),
        ([case(ms=12), case("b")], [], 0, "0 failed"),
        ([case(ms=12), case("b")], ["--stored-tolerance=10%"], 1, "and -9.1% is allowed"),
        ([case(top1=0.8), case("b")], [], 1, "top1 regressed"),
        ([case(top1=0.8), case("b")], ["--accuracy-tolerance=0.2"], 0, "0 failed"),
        ([case(ms=30, outcome="rerun"), case(attempt=2), case("b")], [], 0, "2 cases compared"),
        ([case(**CRASHED)], [], 1, "FAILED: SIGSEGV 1 case: test_a"),
        (
            [case()],
            [],
            1,
            "new.json 1 case: test_b To accept that they are gone, give --drop-missing",
        ),
        ([case()], ["--drop-missing"], 0, "1 missing"),
        ([case(), case("b", **SKIPPED)], [], 1, "1 missing"),
        ([case(machine={"cpu": "two"}), case("b")], [], 1, "cpu is two and was one"),
        (
            [case(metrics={"top1": 0.9}, timed_on={}), case("b")],
            [],
            1,
            "1 case: test_a the baseline has qps, and this run did not",
        ),
        ([case(metrics={"top1": 0.9}, timed_on={}), case("b")], ["--drop-missing"], 0, "0 failed"),
        (
            [case(metrics={"qps": 100}, better={}), case("b")],
            [],
            1,
            "the baseline has top1, and this run did not",
        ),
        ([case(ms=30, target="x")], ["--select-old=test_a"], 1, "qps regressed"),
        ([], [], 2, "Nothing was compared. new.json holds no metrics"),
        ([case(**SKIPPED)], [], 2, "no device"),
        ([case("c")], [], 2, "No case is in both files"),
        ([case(target="orin")], [], 2, "(target orin)"),
        ([case(source="emulated")], [], 2, "emulated"),
        ([case(machine={"cpu": "two"}, better={})], [], 2, "cpu is two and was one"),
    ],
)
def test_compare(new, flags, status, words):
    said = command("compare", saved("old.json", case(), case("b")), saved("new.json", *new), *flags)
    assert said.status == status, said.text
    assert words in said.text


@pytest.mark.parametrize(
    ("ms", "before", "after", "verdict"),
    [
        (20, 100, 200, "regressed"),
        (20, 100, 100, "inconclusive"),
        (10, 100, 300, "ok"),
        (20, None, 100, "regressed"),
        (20, 100, None, "regressed"),
        (20, 0, 0, "regressed"),
    ],
    ids=["slower model", "slower core", "faster yardstick", "old has none", "new has none", "zeros"],
)
def test_compare_tells_a_slower_core_from_a_slower_model(ms, before, after, verdict):
    old, new = (
        each if value is None else changed(each, metrics={**each.metrics, "relative_time": value})
        for each, value in [(case(), before), (case(ms=ms), after)]
    )
    said = command("compare", saved("old.json", old), saved("new.json", new), "-o", "out.json")
    verdicts = {
        check.metric: check.verdict for check in results_file.read(Path("out.json")).results[0].checks
    }
    assert verdicts == {"top1": "ok", "qps": verdict, "p99_ms": "ok"}
    assert said.status == (verdict == "regressed")


def test_a_note_names_the_flag(shared):
    assert "Give it as --batch=" in command("import", shared / "logs" / "trtexec-exportTimes.json").text


def test_compare_names_the_layers_and_writes_its_checks():
    def profile(conv_ms):
        return [Layer(name="stem", type="Conv", ms=conv_ms), Layer(name="head", type="Gemm", ms=2)]

    stale = Check(metric="qps", kind="paired", verdict="ok")
    old = saved("old.json", case(layers=profile(8)))
    new = saved("new.json", case(ms=30, layers=profile(28), checks=[stale]))
    said = command("compare", old, new, "-o", "out.json")
    by_type, by_name = said.text.partition("by type:")[2].split("by name:")
    assert ("Conv" in by_type, "stem" in by_name, "head" in by_name) == (True, True, False)
    (row,) = json.loads(Path("out.json").read_text())["results"]
    assert row["outcome"] == "failed"
    assert [(c["kind"], c["verdict"]) for c in row["checks"] if c["metric"] == "qps"] == [
        ("stored", "regressed")
    ]


def test_compare_logs():
    old = log("old.log", 5)
    assert command("compare", old, log("new.log", 5.1, "renamed")).status == 0
    assert command("compare", old, log("new.log", 20)).status == 1
    assert command("compare", old, log("crash.log", None)).status == 1
    assert "crash.log holds no metrics" in refusal("compare", "crash.log", old)


def test_compare_finds_what_int8_made_slower_on_a_phone(shared):
    path = shared / "logs" / "mace-benchmark-two-phones.log"
    said = command("compare", path, path, "--select-old=3", "--select-new=qcs605 int8")
    assert said.status == 0
    assert "Eltwise" in said.out.partition("by type:\n")[2].splitlines()[0]
    assert "Nothing was compared" in refusal("compare", path, path, "--select-old=1", "--select-new=3")


@pytest.mark.parametrize(
    ("changed_values", "status", "words"),
    [
        ({}, 0, "0 failed"),
        ({"peak_rss_mb": 400}, 1, "peak_rss_mb regressed"),
        ({"rss_growth_mb": 50}, 1, "rss_growth_mb regressed"),
        ({"load_ms": 2000}, 1, "load_ms regressed"),
        ({"model_mb": 20}, 1, "model_mb regressed"),
    ],
)
def test_compare_gates_resources_as_a_baseline_does(changed_values, status, words):
    metrics = {**case().metrics, "peak_rss_mb": 100, "rss_growth_mb": 0, "load_ms": 10, "model_mb": 5}
    sides = (case(metrics=metrics), case(metrics=metrics | changed_values))
    said = command("compare", *map(saved, ("old.json", "new.json"), sides))
    assert (said.status, words in said.text) == (status, True)


def test_compare_knows_an_unchanged_model_on_another_machine():
    old, new = (case(model_sha256="a" * 64, machine={"cpu": cpu}) for cpu in ("one", "two"))
    assert command("compare", saved("old.json", old), saved("new.json", new)).status == 0
