"""A run's commit and time, and the report of many runs."""

import csv
import json
from dataclasses import replace

import pytest
from command import command
from report_samples import AWKWARD, regressed, timed, with_text_everywhere
from repository import Repository, git

from pytest_infer.reports import files, history
from pytest_infer.results import results_file
from pytest_infer.results.run import Origin, Run


def run_at(number, *results):
    day = f"2026-01-{number + 1:02}T00:00:00+00:00"
    # The commits were measured last to first, as when a history is filled in later.
    origin = Origin(
        time=f"2026-02-{28 - number:02}T00:00:00.000+00:00", commit=f"{number:02}" * 20, commit_time=day
    )
    return Run(list(results), origin=origin)


def test_results_record_their_commit_and_time(suite):
    project = Repository(suite)
    project.commit()
    project.edit("src/pkg/network.py", "1.0", "1.1")
    project.run(against="")
    origin = results_file.read(suite.path / "last-report.json").origin
    assert (origin.commit, origin.edited) == (git(project.path, "rev-parse", "HEAD").strip(), True)
    assert origin.time[:19] >= origin.commit_time[:19]


def test_the_report_of_twenty_commits_names_the_step(tmp_path):
    for number in range(20):
        result = timed(ms=2.5 if number >= 12 else 2)
        files.write(
            tmp_path / f"runs/{number}.json",
            run_at(number, regressed(result, -0.2) if number == 12 else result),
        )
    pages = {suffix: tmp_path / f"history.{suffix}" for suffix in ("md", "html", "csv", "pdf")}
    assert command("report", tmp_path / "runs", *(f"-o{page}" for page in pages.values())).status == 0
    assert "| 2000 | 1600 | -20% | -20% | 1212121 | **1212121** |" in pages["md"].read_text(encoding="utf-8")
    assert "History of qps" in pages["html"].read_text(encoding="utf-8")
    rows = list(csv.DictReader(pages["csv"].open()))
    assert [row["run.commit"][:2] for row in rows] == [f"{number:02}" for number in range(20)]
    said = command("report", tmp_path / "runs", "-o", tmp_path / "all.json")
    assert (said.status, "only one run" in said.text) == (2, True)


def test_a_track_follows_a_rename_and_breaks_where_the_machine_changed():
    old = timed(machine={"cpu": "a"})
    new = replace(old, id="t.py::renamed", renamed_from=old.id)
    results = [old, new, replace(new, machine={"cpu": "b"}), replace(new, source="emulated")]
    found = history.tracks(history.with_history([run_at(at, each) for at, each in enumerate(results)]))
    lengths = {(each.metric, each.latest.source): list(map(len, each.stretches)) for each in found}
    assert lengths == {("qps", "measured"): [2, 1], ("top1", "measured"): [3], ("top1", "emulated"): [1]}


def test_shards_of_a_commit_are_one_run_and_repeats_are_two():
    runs = [run_at(1, timed()), run_at(1, timed(batch=1)), run_at(1, timed()), Run([timed()])]
    latest = history.with_history(runs)
    assert [len(each.results) for each in (*latest.earlier, latest)] == [1, 2, 1]
    assert latest.earlier[0].origin == Origin()


@pytest.mark.parametrize("text", AWKWARD[:3] + AWKWARD[5:6])
def test_users_text_stays_text(tmp_path, text):
    runs = [
        replace(run_at(at, *with_text_everywhere(text)), origin=Origin(commit=text, time=text))
        for at in (1, 2)
    ]
    files.write(tmp_path / "page.html", history.with_history(runs))
    assert "<script>" not in (page := (tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "<img src=x" not in page


def test_merging_keeps_a_commit_only_if_all_jobs_agree(tmp_path):
    for name, run in {
        "a": run_at(1, timed()),
        "b": run_at(1, timed(batch=1)),
        "c": run_at(2, timed(batch=2)),
    }.items():
        files.write(tmp_path / f"{name}.json", run)
    for names, commit in (("ab", "01" * 20), ("ac", None)):
        command("merge", *(tmp_path / f"{name}.json" for name in names), "-o", tmp_path / "all.json")
        assert json.loads((tmp_path / "all.json").read_text()).get("commit") == commit


def test_a_track_follows_a_rename_or_a_new_sweep_without_a_baseline():
    old = timed(threads=1)
    new = replace(old, id=old.id.replace("test_model[", "test_other["))
    swept = replace(new, id=new.id.replace("]", "-t1]"), swept=["t1"])
    for results, lengths in (([old, new, swept], [3]), ([old, new, old], [2, 1])):
        found = history.tracks(history.with_history([run_at(at, each) for at, each in enumerate(results)]))
        assert [len(each.values) for each in found if each.metric == "qps"] == lengths
