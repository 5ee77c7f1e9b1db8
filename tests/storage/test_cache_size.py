import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_models
import pytest
from command import command, refusal
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_infer.errors import InputError
from pytest_infer.settings import SETTINGS
from pytest_infer.storage import eviction
from pytest_infer.storage.cache import Cache
from pytest_infer.storage.eviction import Evictor
from pytest_infer.storage.run_folder import RunFolder

RUN = """
import os, sys
from pathlib import Path
from pytest_infer.storage.cache import Cache
from pytest_infer.storage.eviction import Evictor
from pytest_infer.storage.run_folder import RunFolder

folder = Path(sys.argv[1])
if sys.argv[2] == "read-only":
    RunFolder(Path(os.environ["TMPDIR"], "imports"), "run").claim("entry")
    if os.getuid() == 0:  # Permissions do not bind root.
        os.setuid(65534)
run = RunFolder(folder, "run")
entry = Cache(folder, claim=run.claim).entry({"name": "a"}, None)
Evictor(folder, 0).trim()
print(entry.reused, run.folder.is_relative_to(folder), flush=True)
sys.stdin.read()
"""


def add(folder, name, used_s=None, size_bytes=10_000, claim=None):
    cache = Cache(folder, claim=claim)
    entry = cache.entry({"name": name}, lambda files: (files / name).write_bytes(bytes(size_bytes)))
    if used_s:
        os.utime(entry.folder.parent / "entry.json", (used_s, used_s))
    return entry


def names(folder):
    return "".join(sorted(file.name for file in folder.glob("*/files/*")))


def start_run(folder, mode="", **how):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", RUN, folder, mode], **pipes, **how)


def test_the_least_recently_used_go_first(tmp_path):
    for used_s, name in enumerate("abcd", 1):
        add(tmp_path, name, used_s)
    assert add(tmp_path, "a").reused
    Evictor(tmp_path, 45_000).trim()
    assert names(tmp_path) == "abcd"
    Evictor(tmp_path, 25_000).trim()
    assert names(tmp_path) == "ad"


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 5000), st.booleans()), max_size=6), st.integers(0, 15_000))
def test_eviction_keeps_what_is_claimed_and_removes_no_more_than_it_must(entries, limit_bytes):
    with tempfile.TemporaryDirectory() as text, closing(RunFolder(folder := Path(text), "run")) as run:
        for used_s, (size_bytes, claimed) in enumerate(entries, 1):
            add(folder, str(used_s), used_s, size_bytes, run.claim if claimed else None)
        before = eviction.survey(folder)
        Evictor(folder, limit_bytes).trim()
        after = eviction.survey(folder)
    free = [stored for stored, (_, claimed) in zip(before, entries, strict=True) if not claimed]
    gone = [stored for stored in before if stored not in after]
    left_bytes = sum(stored.size_bytes for stored in after)
    assert gone == free[: len(gone)]
    assert left_bytes <= limit_bytes or gone == free
    assert not gone or left_bytes + gone[-1].size_bytes > limit_bytes


def test_a_claim_lasts_until_its_run_is_killed(tmp_path):
    add(tmp_path, "a")
    with start_run(tmp_path) as run:
        assert run.stdout.readline() == "True True\n"
        add(tmp_path, "b")
        listed = command("cache", f"--cache={tmp_path}").text
        assert "in use name=a" in listed
        assert "2 entries, 20." in listed
        assert "kept 1 entry" in command("cache", "clear", f"--cache={tmp_path}").text
        assert names(tmp_path) == "a"
        run.kill()
    assert "removed 1 entry" in command("cache", "clear", f"--cache={tmp_path}").text
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["runs.lock"]


def test_a_claim_lasts_until_the_last_worker_ends(tmp_path):
    first, second = RunFolder(tmp_path, "run"), RunFolder(tmp_path, "run")
    add(tmp_path, "a", claim=first.claim)
    for worker, left in [(first, "a"), (second, "")]:
        worker.close()
        eviction.clear(tmp_path)
        assert names(tmp_path) == left


def test_a_read_only_run_works_and_is_safe_from_those_who_can_write():
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as text:
        root, folder = Path(text), Path(text, "cache")
        root.chmod(0o777)
        add(folder, "a").folder.parent.chmod(0o755)
        folder.chmod(0o555)
        with start_run(folder, "read-only", env={**os.environ, "TMPDIR": text}) as run:
            assert run.stdout.readline() == "True False\n"
            folder.chmod(0o755)
            eviction.clear(folder)
            assert names(folder) == "a"
        eviction.clear(folder)
        assert names(folder) == ""


def test_clear_removes_remains_and_leaves_a_build_at_work_and_the_users_files(tmp_path):
    theirs = [tmp_path / name / "file" for name in ("runs/monday", "0" * 32, "notes")]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    (add(tmp_path, "a").folder.parent / "entry.json").unlink()
    assert "an unfinished build" in command("cache", f"--cache={tmp_path}").text

    def make(files):
        (files / "b").touch()
        eviction.clear(tmp_path)

    Cache(tmp_path).entry({}, make)
    assert names(tmp_path) == "b"
    assert all(file.exists() for file in theirs)


def test_a_cache_that_is_absent_or_cannot_be_written(suite):
    assert "0 entries" in command("cache", "clear").text
    add(suite.path, "a")
    (suite.path / "runs.lock").mkdir()
    assert "1 entry" in command("cache", "--cache=.").text
    assert "cannot be cleared" in refusal("cache", "clear", "--cache=.")


def test_sizes():
    (setting,) = (setting for setting in SETTINGS if setting.name == "cache_size")
    sizes = {"10GB": 10**10, "1,5 gb": 15 * 10**8, "500M": 5 * 10**8, "2GiB": 2**31, "7B": 7, 0: 0}
    assert {text: setting.read(text, "", Path()) for text in sizes} == sizes
    for text in ("10", "-1GB", "lots", "1,000MB", "1.2.3GB", "5iB"):
        with pytest.raises(InputError, match="--infer-cache-size cannot be"):
            setting.read(text, setting.flag, Path())


def test_a_run_keeps_its_builds_and_leaves_the_cache_within_its_size(suite, workers):
    folder = suite.path / "cache"
    add(folder, "old", used_s=1)
    for seed in range(2):
        onnx_models.mlp(f"m{seed}.onnx", seed)
    suite.test("""
        from pathlib import Path
        from pytest_infer.storage import eviction

        @pytest.mark.infer(models=["m0.onnx", "m1.onnx"], precisions=["fp16"])
        def test_m(infer):
            infer.benchmark()
            assert not list(Path("cache").rglob("old"))
            infer._context.runner.unload()
            infer._context.runner.session.pool.close()  # The process that built it is gone.
            eviction.clear(Path("cache"))
            infer.benchmark(label="again")
    """)
    suite.run(workers, "--infer-cache=cache", "--infer-cache-size=0").assert_outcomes(passed=2)
    assert eviction.survey(folder) == []


def test_a_run_with_a_dataset_works_in_a_cache_that_cannot_be_written(suite, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    onnx_models.mlp("m.onnx")
    np.savez("data.npz", x=np.eye(16, dtype=np.float32), labels=np.zeros(16, int))
    suite.test("""
        @pytest.mark.infer(model="m.onnx", dataset="data.npz", precisions=["fp16"])
        def test_m(infer):
            infer.accuracy()
    """)
    suite.run("--infer-cache=cache").assert_outcomes(passed=1)
    # Unlike permissions, this binds root too.
    shutil.rmtree("cache/runs")
    Path("cache/runs").touch()
    suite.run("--infer-cache=cache").assert_outcomes(passed=1)
