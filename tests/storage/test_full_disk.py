"""A full disk gives one line, which names the folder that needs room."""

import errno
import shutil
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_infer import Dataset
from pytest_infer.child.server import describe
from pytest_infer.engine.session import Session
from pytest_infer.errors import EngineError, InputError
from pytest_infer.settings import Settings
from pytest_infer.storage import frames
from pytest_infer.storage.cache import Cache


def no_space(*file):
    return OSError(errno.ENOSPC, "No space left on device", *map(str, file))


@pytest.fixture
def named(tmp_path, monkeypatch):
    """The pattern of the message for each folder."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return {
        "cache": rf"^Cannot write to the cache {tmp_path}/cache: No space left.*--infer-cache=DIR\.$",
        "tmp": rf"^Cannot write to the temporary folder {tmp_path}/tmp: No space left.*TMPDIR=DIR\.$",
    }


@pytest.mark.parametrize("full", ["cache", "tmp"])
@pytest.mark.parametrize("how", ["named", "unnamed", "wrapped", "short write"])
def test_a_build_names_the_folder_that_is_full(tmp_path, monkeypatch, named, full, how):
    def make(folder):
        if how == "named":
            raise no_space(tmp_path / full / "file")
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path: SimpleNamespace(free=(path.name != full) << 30)
        )
        if how == "wrapped":
            raise EngineError("The tool failed.") from no_space()
        raise no_space() if how == "unnamed" else OSError("9 requested and 0 written")

    with pytest.raises(InputError, match=named[full]):
        Cache(tmp_path / "cache").entry({}, make)


def test_an_engine_blames_tmpdir_only_for_what_was_written_there(tmp_path, named):
    def message(error):
        try:
            raise error
        except OSError:
            return describe(error)["message"]

    assert "TMPDIR" in describe(no_space())["message"]
    assert "TMPDIR" in message(no_space(tmp_path / "tmp" / "file"))
    assert "TMPDIR" not in message(no_space(tmp_path / "own"))
    assert __file__ in message(no_space())


@pytest.mark.parametrize("full", ["cache", "tmp"])
def test_calibration_data_names_its_folder_and_leaves_nothing(tmp_path, monkeypatch, named, full):
    def fail(send, value):
        raise no_space()

    if full == "tmp":
        (tmp_path / "cache").write_text("The run's folder cannot be made in a file.")
    session = Session(Settings(cache=tmp_path / "cache"), "run", SimpleNamespace(tick=None, show=str))
    samples = session.samples(Dataset.from_arrays(np.ones((2, 3), "f4")))
    list(samples.batches(samples.subset(None), 1))
    monkeypatch.setattr(frames, "write", fail)
    with pytest.raises(InputError, match=named[full]):
        session.calibration(samples, "key", [{"x": np.ones((1, 3), "f4")}])
    assert not list(session.scratch_folder.glob("*.calibration"))
    session.close()
