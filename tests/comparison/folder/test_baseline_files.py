"""A baseline on disk: its keys, what it refuses, and what survives a failed save."""

import errno
import hashlib
import json
import os
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from result_rows import result_of

from pytest_infer import InputError
from pytest_infer.comparison.folder import store, update
from pytest_infer.comparison.folder.store import BaselineFolder
from pytest_infer.results import results_file
from pytest_infer.results.run import Run


def timed(staged, name, content, **fields):
    sha256 = hashlib.sha256(content).hexdigest()
    staged.mkdir(exist_ok=True)
    (staged / sha256).write_bytes(content)
    return result_of(id=name, model_sha256=sha256, timed_on={"": "1x4"}, metrics={"qps": 10.0}, **fields)


def models_in(folder):
    opened = BaselineFolder.open(folder)
    return {entry.id: opened.model(entry.model_sha256).read_bytes() for entry in opened.entries.values()}


def test_saving_again_changes_nothing_and_other_cases_stay(clocked):
    clocked.models(b=1, a=2)
    clocked.save()
    first = clocked.entries()
    assert list(first) == ["a", "b"]
    assert str(clocked.suite.path) not in (clocked.baseline / "results.json").read_text()
    clocked.models(b=1)
    clocked.save("-n2")
    for entry in (*first.values(), *(second := clocked.entries()).values()):
        for name in (
            "peak_rss_mb",
            "rss_growth_mb",
            "first_ms",
            "load_ms",
        ):  # The fake clock does not govern these.
            entry["metrics"].pop(name, None)
    assert second == first


def test_keys_do_not_depend_on_the_starting_folder_but_do_on_the_target(clocked, monkeypatch):
    suite = clocked.suite
    clocked.models(model=1)
    (suite.path / "deep").mkdir()
    for name in ("model.json", "test_model.py"):
        (suite.path / name).rename(suite.path / "deep" / name)
    clocked.save("--infer-target=ci")
    monkeypatch.chdir(suite.path / "deep")
    run = clocked.run("--infer-baseline=../base", "--infer-target=ci")
    assert run.verdicts["model"]["qps", "stored"] == "ok"
    run = clocked.run("--infer-baseline=../base", "--infer-target=orin")
    assert run.ret == 4
    assert "matches no case of this run" in run.text
    assert "target ci" in run.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is damaged"),
        ('{"schema": 1, "results": [{"id": "x", "metr', "is damaged"),
        ('{"schema": 3, "results": []}', "Upgrade pytest-infer"),
        ('{"schema": 1}', "is damaged"),
        (
            '{"schema": 1, "results": [{"id": "x", "model_sha256": "../../model.onnx"}]}',
            "wrong 'model_sha256'",
        ),
    ],
)
def test_a_bad_file_stops_the_run_and_is_not_overwritten(clocked, content, message):
    clocked.models(model=1)
    file = clocked.suite.write("base/results.json", content)
    for run in (clocked.check(), clocked.save()):
        assert run.ret == 4
        assert message in run.text
        assert "Traceback" not in run.text
    assert file.read_text() == content


def test_a_missing_baseline_is_an_error_unless_it_is_being_saved(clocked):
    clocked.models(model=1)
    run = clocked.check()
    assert run.ret == 4
    assert "There is no baseline at" in run.text
    run = clocked.check("--infer-save-baseline=base")
    assert (run.ret, run.verdicts) == (0, {"model": {("qps", "stored"): "new"}})


def test_a_model_with_the_wrong_hash_fails_and_is_not_overwritten(clocked):
    clocked.models(model=1)
    clocked.save()
    (kept,) = (clocked.baseline / "models").iterdir()
    kept.write_text('{"ms": 9}')
    for run, status in [(clocked.check(), 1), (clocked.save(), 4)]:
        assert run.ret == status
        assert "is damaged. Its hash is wrong" in run.text
    assert kept.read_text() == '{"ms": 9}'


SAVER = """
    import os, signal, sys
    from pathlib import Path
    from test_baseline_files import store, timed

    folder, staged, name, kill_at = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    steps = 0

    def count(event, arguments):
        global steps
        if event in ("open", "os.rename", "os.remove", "os.mkdir") and str(folder) in str(arguments):
            steps += 1
            if steps == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    results = [timed(staged, name, name.encode() + b" new")]
    if kill_at >= 0:
        sys.addaudithook(count)
        store.save(store.Saving(folder, results, staged), None)
    else:
        for index in range(20):
            store.save(store.Saving(folder, [timed(staged, f"{name}{index}", b"%d" % index)], staged), None)
"""


def saver(*arguments):
    command = [sys.executable, "-c", textwrap.dedent(SAVER), *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})


@pytest.mark.full_tier
def test_a_kill_at_any_step_leaves_a_whole_baseline(tmp_path):
    folder, staged, seen = tmp_path / "base", tmp_path / "staged", []
    for step in range(1, 100):
        store.save(store.Saving(folder, [timed(staged, "a", b"a old")], staged), None)
        assert len(list((folder / "models").iterdir())) == 1
        status = saver(folder, staged, "a", step).wait()
        seen.append(models_in(folder)["a"])
        if status == 0:
            break
    assert status == 0
    assert set(seen[:-1]) == {b"a old", b"a new"}


def test_two_runs_saving_at_once_keep_every_entry(tmp_path):
    savers = [saver(tmp_path / "base", tmp_path / name, name, -1) for name in "ab"]
    assert [each.wait() for each in savers] == [0, 0]
    assert models_in(tmp_path / "base") == {f"{n}{index}": b"%d" % index for n in "ab" for index in range(20)}


@pytest.mark.parametrize("failing_write", [1, 2])
def test_a_full_disk_leaves_the_old_baseline(tmp_path, monkeypatch, failing_write):
    folder, staged, writes = tmp_path / "base", tmp_path / "staged", []
    store.save(store.Saving(folder, [timed(staged, "a", b"old")], staged), None)

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match="No space left on device"):
        store.save(store.Saving(folder, [timed(staged, "a", b"new")], staged), None)
    assert models_in(folder) == {"a": b"old"}
    assert not list(folder.rglob("*.partial"))


def test_a_save_leaves_the_models_that_a_running_job_needs(tmp_path):
    folder, staged = tmp_path / "base", tmp_path / "staged"
    store.save(store.Saving(folder, [timed(staged, "a", b"old")], staged), None)
    with store.reading(folder):
        opened = BaselineFolder.open(folder)
        store.save(store.Saving(folder, [timed(staged, "a", b"new")], staged), None)
        assert [opened.model(each.model_sha256).read_bytes() for each in opened.entries.values()] == [b"old"]
    store.save(store.Saving(folder, [timed(staged, "a", b"new")], staged), None)
    assert [path.read_bytes() for path in (folder / "models").iterdir()] == [b"new"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(tmp_path, encoding):
    results = [timed(tmp_path, "é", b"x")]
    (tmp_path / "r.json").write_text(results_file.render(Run(results, {})), encoding, newline="\r\n")
    assert results_file.read(tmp_path / "r.json").results == results


JSON_KEYS = [
    "metrics",
    "better",
    "scored_on",
    "scored_by",
    "rescored",
    "timed_on",
    "timed_data",
    "history",
    "quantiles_ms",
    "differences",
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["", "qps", "samples"]), inner)
    ),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=300, suppress_health_check=list(HealthCheck), deadline=None)
@given(st.sampled_from([*vars(result_of()), *JSON_KEYS]), VALUES, st.sampled_from([1, 2]))
def test_any_damage_is_refused_or_harmless(tmp_path, key, value, schema):
    row = update.accepted(timed(tmp_path, "a", b"x")).to_json() | {key: value}
    (tmp_path / "results.json").write_text(json.dumps({"schema": schema, "results": [row]}))
    with suppress(InputError):
        (entry,) = results_file.read(tmp_path / "results.json").results
        assert json.loads(
            results_file.render(Run([update.advanced(entry, timed(tmp_path, "a", b"x"), entry)], {}))
        )["results"]


def test_saving_spares_the_users_files_and_is_not_undone_by_a_report(suite):
    suite.test("""
        def test_it(infer):
            infer.record("score", 1)
    """)
    theirs = [suite.path / "base/.notes.partial", suite.path / "base/models/download.partial"]
    for path in theirs:
        suite.write(str(path.relative_to(suite.path)), "mine")
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    assert all(path.exists() for path in theirs)
    run = suite.run("--infer-save-baseline=base", "--infer-report=base/results.json")
    assert run.ret == 4
    assert "would overwrite the baseline" in run.text
