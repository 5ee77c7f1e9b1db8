"""Caches and run folders are private to their user, and what is saved from them is not."""

import os
import stat
from contextlib import closing

import pytest

from pytest_infer.storage import cache
from pytest_infer.storage.cache import Cache
from pytest_infer.storage.run_folder import RunFolder


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_default_cache_that_an_earlier_release_left_open_is_closed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    cache.default_folder().mkdir(parents=True)
    RunFolder(cache.default_folder(), "run").close()
    assert (mode(cache.default_folder()), mode(tmp_path / "home")) == (0o700, 0o755)


def test_the_users_own_folder_keeps_its_mode_and_what_goes_into_it_is_private(tmp_path):
    folder = tmp_path / "chosen"
    (theirs := folder / ("a" * 32)).mkdir(parents=True)
    old, new = (Cache(folder).entry({"age": age}, id).folder.parent for age in ("old", "new"))
    assert mode(new) == 0o700
    old.chmod(0o755)
    with closing(RunFolder(folder, "run")) as run:
        assert (mode(old), mode(run.folder)) == (0o700, 0o700)
    assert (mode(folder), mode(theirs)) == (0o755, 0o755)


def test_an_entry_of_another_user_is_built_again_beside_it(tmp_path, monkeypatch):
    theirs = Cache(tmp_path).entry({"model": 1}, id).folder
    monkeypatch.setattr(os, "access", lambda path, how: path != theirs.parent)
    first, second = (Cache(tmp_path).entry({"model": 1}, id) for _ in range(2))
    assert (first.reused, second.reused, theirs.is_dir()) == (False, True, True)


def test_a_baseline_and_a_report_keep_the_usual_modes(clocked):
    clocked.models(net=1)
    clocked.save("--infer-cache=cache").assert_outcomes(passed=1)
    saved = [*clocked.baseline.rglob("*"), clocked.suite.path / "last-report.json"]
    assert {mode(path) for path in saved} == {0o644, 0o755}
    assert mode(clocked.suite.path / "cache") == 0o700
