"""`infer_prepare`, which gives the other side the files that git does not hold."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from repository import Repository

from pytest_infer.comparison.revision.prepare import Preparation
from pytest_infer.errors import InputError
from pytest_infer.settings import values
from pytest_infer.storage.cache import Cache

EXPORT = """
    import os
    from pathlib import Path

    from pkg.recipe import SIGN

    with open(os.environ["EXPORTS"], "a") as exports:
        print(Path.cwd(), file=exports)
    if not Path("sign.bin").exists():
        Path("sign.bin").write_text(str(SIGN))
    Path("version.txt").write_text("A build may rewrite a tracked file.")
"""


def prepare(folder, *commands, timeout_s=60):
    Preparation(commands, Path("suite"), timeout_s).run(
        folder, sys.executable, os.environ, "main", lambda: None
    )


@pytest.mark.full_tier
def test_the_other_side_makes_its_own_weights_once_and_where_they_stay(suite, monkeypatch):
    project, exports = Repository(suite), suite.path / "exports"
    monkeypatch.setenv("EXPORTS", str(exports))
    monkeypatch.setenv("PYTHONPATH", str(project.path / "src"), prepend=os.pathsep)
    project.write("export.py", EXPORT)
    project.write("version.txt", "")
    project.write("src/pkg/recipe.py", "SIGN = 1")
    project.write(".gitignore", "*.bin\n")
    project.write("src/pkg/network.py", "COST_MS, SIGN = 1.0, int(open('sign.bin').read())")
    project.branch()
    project.write("src/pkg/recipe.py", "SIGN = -1")
    project.write("sign.bin", "-1")
    failed = project.run("--infer-prepare=python absent.py")
    assert failed.ret != 0
    assert "`python absent.py` exited with status 2" in failed.text
    assert "Traceback" not in failed.text
    project.edit("pytest.ini", "[pytest]", "[pytest]\ninfer_prepare =\n  python export.py")
    for _ in range(2):
        assert project.run().checks["top1", "stored"] == "regressed"
    (folder,) = exports.read_text().splitlines()
    assert (Path(folder, "sign.bin").read_text(), (project.path / "sign.bin").read_text()) == ("1", "-1")


def test_commands_run_in_order_in_the_rootdir_and_a_failure_shows_its_output(tmp_path):
    (tmp_path / "suite").mkdir()
    with pytest.raises(InputError, match=r"`cat a b` exited with status 1. Its last output:\n  cat: b"):
        prepare(tmp_path, "touch a '$HOME'", "cat a b", "touch c")
    assert {file.name for file in (tmp_path / "suite").iterdir()} == {"a", "$HOME"}


def test_a_command_that_hangs_or_is_absent_is_named(tmp_path):
    with pytest.raises(InputError, match=r"`sleep 60` was stopped after 0.1 s.*--infer-build-timeout"):
        prepare(tmp_path, "sleep 60", timeout_s=0.1)
    with pytest.raises(InputError, match=r"`./absent` cannot be started: No such file"):
        prepare(tmp_path, "./absent")


def test_a_command_that_needs_a_shell_is_refused():
    for command, advice in (("make && make install", "no shell"), ("echo 'a", "quotation")):
        with pytest.raises(ValueError, match=advice):
            values.commands([command])
    allowed = ("make", "sh -c 'a && b'", r"find -exec true \;", 'echo "\\" > "', "make")
    assert values.commands(["", *allowed]) == allowed


def test_what_a_killed_run_made_in_place_is_made_again(tmp_path):
    code = (
        "import os, sys; from pytest_infer.storage.cache import Cache; "
        "make = lambda folder: ((folder / 'half').touch(), os.kill(os.getpid(), 9)); "
        "Cache(sys.argv[1]).entry({}, make, in_place=True)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -signal.SIGKILL
    entry = Cache(tmp_path).entry({}, lambda folder: (folder / "path").write_text(str(folder)), in_place=True)
    assert {file.name: file.read_text() for file in entry.folder.iterdir()} == {"path": str(entry.folder)}
