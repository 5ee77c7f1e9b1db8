import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_infer.errors import InputError
from pytest_infer.storage.cache import Cache, default_folder

MAKER = """
import os, sys, time
from pytest_infer.storage.cache import Cache

def make(folder):
    (folder / "pid").write_text(str(os.getpid()))
    if sys.argv[2] == "die":
        os._exit(9)
    time.sleep(0.3)

entry = Cache(sys.argv[1]).entry({"k": 1}, make)
print((entry.folder / "pid").read_text(), entry.reused)
"""


def start_maker(folder, action):
    return subprocess.Popen([sys.executable, "-c", MAKER, folder, action], stdout=subprocess.PIPE, text=True)


def write(text):
    return lambda folder: (folder / "file").write_text(text)


def test_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_folder() == tmp_path / "pytest-infer"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert default_folder() == Path.home() / ".cache" / "pytest-infer"


def test_entry_is_reused_by_key(tmp_path):
    first = Cache(tmp_path).entry({"a": 1, "b": [2]}, write("first"))
    again = Cache(tmp_path).entry({"b": (2,), "a": 1}, write("again"))
    other = Cache(tmp_path).entry({"a": 2, "b": [2]}, write("other"))
    assert [(e.folder / "file").read_text() for e in (first, again, other)] == ["first", "first", "other"]
    assert [e.reused for e in (first, again, other)] == [False, True, False]
    assert again.build_ms == first.build_ms


def test_many_processes_make_it_once(tmp_path):
    makers = [start_maker(tmp_path, "live") for _ in range(3)]
    pids, reused = zip(*(maker.communicate()[0].split() for maker in makers), strict=True)
    assert len(set(pids)) == 1
    assert sorted(reused) == ["False", "True", "True"]


@pytest.mark.parametrize("next_key", [{"k": 1}, {"k": 2}])
def test_a_killed_maker_leaves_nothing_behind(tmp_path, next_key):
    start_maker(tmp_path, "die").communicate()
    assert list(tmp_path.rglob("pid"))
    assert not Cache(tmp_path).entry(next_key, write("whole")).reused
    assert not list(tmp_path.rglob("pid"))


def test_a_draft_at_work_is_left_alone(tmp_path):
    def make(folder):
        write("outer")(folder)
        Cache(tmp_path).entry({"k": 2}, write("inner"))

    assert (Cache(tmp_path).entry({"k": 1}, make).folder / "file").read_text() == "outer"


def test_an_error_in_make_passes_through_and_leaves_no_entry(tmp_path):
    def make(folder):
        write("half")(folder)
        raise FileNotFoundError("the tool")

    with pytest.raises(FileNotFoundError, match="the tool"):
        Cache(tmp_path).entry({}, make)
    assert not list(tmp_path.rglob("file"))


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda f: os.truncate(f, 1), lambda f: shutil.rmtree(f.parent)]
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    damage(Cache(tmp_path).entry({}, write("old")).folder / "file")
    assert (Cache(tmp_path).entry({}, write("new")).folder / "file").read_text() == "new"


def test_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--infer-cache=DIR"):
        Cache(tmp_path / "file" / "cache").entry({}, write(""))


def test_full_disk(tmp_path):
    def make(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match=r"No space left.*--infer-cache=DIR"):
        Cache(tmp_path).entry({}, make)
