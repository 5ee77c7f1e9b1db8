"""Finds the commit that a run is on."""

from __future__ import annotations

import os
from datetime import datetime, timezone
from pathlib import Path

from pytest_infer.comparison.revision import git
from pytest_infer.errors import InputError
from pytest_infer.results.run import Origin

# A job may run in a copy with no repository, or in a container that git does not trust.
_CI_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA")


def origin_of(folder: Path, start_s: float) -> Origin:
    time = _iso(start_s, "milliseconds")
    try:
        commit, commit_s = git.run(folder, "log", "-1", "--no-show-signature", "--format=%H %ct").split()
        edited = bool(git.run(folder, "status", "--porcelain", "--untracked-files=no"))
    except InputError:
        return Origin(time=time, commit=next(filter(None, map(os.environ.get, _CI_VARIABLES)), None))
    return Origin(time=time, commit=commit, commit_time=_iso(int(commit_s), "seconds"), edited=edited)


def _iso(seconds: float, precision: str) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec=precision)
