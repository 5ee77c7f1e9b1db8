"""Missing entries, unused limits and an early end, in each format and through the command."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from command import command, refusal
from report_samples import timed

from pytest_infer.reports import files
from pytest_infer.reports.pages import build
from pytest_infer.results import results_file
from pytest_infer.results.run import Run, as_missing

HERE = timed("here")
GONE = replace(as_missing(timed("gone"), "its test was not collected"), notes=["Give --infer-drop-missing."])
LIMIT = "infer_limits(backend=cpuu, min_top1=0.9) on test_zoo.py::test_model"
STOPPED = "pytest was stopped by SIGTERM."
ALL = Run([HERE], missing=[GONE], unused_limits=[LIMIT], incomplete=STOPPED)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")


def saved(name, run):
    files.write(Path(name), run)
    return name


def test_the_results_file_has_the_keys_only_when_they_say_something():
    assert list(json.loads(results_file.render(Run([HERE])))) == ["schema", "machine", "results"]
    assert results_file.read(Path(saved("r.json", ALL))) == ALL


@pytest.mark.parametrize("key", ["missing", "unused_limits", "used_limits", "incomplete"])
def test_a_wrong_key_is_named(key):
    Path("r.json").write_text(json.dumps({"schema": 1, "results": [], key: [1]}))
    assert f"wrong {key!r}" in refusal("show", "r.json")


@pytest.mark.parametrize("later", ["[]\n", '{"result": {}, "limits": {}}\n', "torn\n{}\n"])
def test_a_damaged_journal_is_named(later):
    Path("r.md.journal").write_text('{"schema": 1, "results": []}\n' + later)
    assert "r.md.journal is damaged" in refusal("show", "r.md.journal")


@pytest.mark.parametrize("results", [[HERE], []])
def test_every_format_states_each_fact(results):
    names = ["r.md", "r.csv", "r.html"]
    saved("r.json", replace(ALL, results=results))
    assert command("report", "r.json", "-or.pdf", *(f"-o{name}" for name in names)).status == 0
    for text in [command("show", "r.json").text, *(Path(name).read_text("utf-8") for name in names)]:
        assert all(fact in text for fact in ("test_model[gone-cpu-fp32-b4]", GONE.message, STOPPED))
        assert LIMIT not in text
        assert text.count("--infer-drop-missing") == 1
    assert b"Incomplete run" in Path("r.pdf").read_bytes()
    rows = list(csv.DictReader(io.StringIO(Path("r.csv").read_text())))
    assert [row["outcome"] for row in rows[len(results) :]] == ["missing", "incomplete"]
    saved("r.json", replace(ALL, results=results, incomplete=None))
    command("report", "r.json", *(f"-o{name}" for name in names))
    assert all(
        LIMIT in text
        for text in [command("show", "r.json").text, *(Path(name).read_text("utf-8") for name in names)]
    )


@pytest.mark.parametrize(
    ("run", "headline", "tone"),
    [
        (Run([HERE], missing=[GONE]), "Failed: 1 case passed, 1 missing", "bad"),
        (
            Run([HERE], missing=[replace(GONE, accepted={"case": "missing"})]),
            "1 case passed, 1 missing",
            "unsure",
        ),
        (Run([HERE], unjudged=["t measured nothing"]), "Failed: 1 case passed, 1 unjudged", "bad"),
        (Run([HERE], unused_limits=[LIMIT]), "1 case passed, 1 limit unused", "good"),
        (Run([], missing=[GONE]), "Failed: no results, 1 missing", "bad"),
        (Run([HERE], incomplete=STOPPED), "Incomplete run: 1 case passed", "unsure"),
        (Run([timed(outcome="failed")], incomplete=STOPPED), "Incomplete run: 1 of 1 case failed", "bad"),
    ],
)
def test_the_headline_says_what_was_not_covered(run, headline, tone):
    document = build.build(run)
    assert (document.headline, document.tone) == (headline, tone)


def test_merge_keeps_only_what_no_job_covered():
    other, skipped = (
        as_missing(timed("other"), "not run"),
        timed("gone", outcome="skipped", metrics={}, better={}),
    )
    first = replace(ALL, missing=[GONE, other], unused_limits=[LIMIT, "used elsewhere"])
    second = Run([timed("other"), skipped], missing=[GONE], used_limits=["used elsewhere"])
    said = command("merge", saved("a.json", first), saved("b.json", second), "-o", "all.json")
    assert f"0 failed, 1 missing INCOMPLETE RUN: In a.json: {STOPPED}" in said.text
    merged = results_file.read(Path("all.json"))
    assert (merged.missing, merged.unused_limits) == ([GONE], [LIMIT])
    assert merged.incomplete == f"In a.json: {STOPPED}"


@pytest.mark.parametrize(
    ("results", "incomplete", "status"), [([HERE], None, 1), ([HERE], STOPPED, 1), ([], STOPPED, 1)]
)
def test_compare_writes_its_own_missing_cases_and_fails_an_incomplete_run(results, incomplete, status):
    old = saved("old.json", Run([HERE, timed("old")]))
    new = saved("new.json", replace(ALL, results=results, incomplete=incomplete))
    assert command("compare", old, new, "-o", "out.json").status == status
    written = results_file.read(Path("out.json"))
    assert [entry.model for entry in written.missing] == (["old"] if results else ["here", "old"])
    assert (written.unused_limits, written.incomplete) == ([LIMIT], incomplete)
