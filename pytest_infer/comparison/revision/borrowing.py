"""The untracked files that the other side takes from the candidate, until it gets its own."""

from __future__ import annotations

import fnmatch
import re
import shutil
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from pytest_infer.child import file_log
from pytest_infer.comparison.revision import dependencies, git, untracked
from pytest_infer.comparison.revision.dvc import Pointers
from pytest_infer.comparison.revision.file_watch import FileWatch
from pytest_infer.comparison.revision.untracked import Untracked
from pytest_infer.errors import InputError

# A file's time comes from a coarser clock than the process's.
_CLOCK_TICK_NS = 20_000_000


@dataclass(frozen=True)
class SharedPaths:
    """The setting `infer_shared`: files, folders and patterns that are the same for both sides."""

    patterns: Sequence[Path]
    ini_folder: Path
    """Where the relative paths of the ini file start."""

    def covers(self, path: Path) -> bool:
        places = [str(each) for file in (path, path.resolve()) for each in (file, *file.parents)]
        patterns = (str(each) for given in self.patterns for each in (given, given.resolve()))
        return any(each in places or fnmatch.filter(places, each) for each in patterns)


class Borrowing:
    """Lends a work tree's untracked files to the checkout of `commit`, and keeps its own state in `store`."""

    def __init__(
        self,
        files: Untracked,
        checkout: Path,
        commit: str,
        store: Path,
        shared: SharedPaths,
    ) -> None:
        self.files, self.checkout, self._store = files, checkout, store
        self.shared = shared
        self._lock = FileLock(store / "links.lock")
        self._pointers = Pointers(files.tree, checkout, commit)
        self.unfetched: dict[str, str] = {}
        """Why each of these outputs of DVC could not be fetched."""
        self._start_ns = time.time_ns() - _CLOCK_TICK_NS
        self.candidate_opened: set[str] = set()
        self._in_pairs = False
        self._overwritten: dict[str, tuple[int, ...]] = {}
        with self._lock:
            untracked.link(files, checkout)
        file_log.restart()
        self._watch = FileWatch(files)

    @property
    def fetched(self) -> list[str]:
        """Marks the outputs of DVC that the other side has been given, by any process."""
        return sorted(each.name for each in self._store.glob("fetched-*"))

    def follow_candidate(self, named: Iterable[str] = ()) -> None:
        """Notes what the candidate has opened. What it has written is its own, and is no longer lent."""
        opened, written = self._watch.take()
        self.candidate_opened |= set() if self._in_pairs else opened
        for name in {*written, *self._names_of(named)}:
            with suppress(OSError):
                is_new = (self.files.tree / name).stat().st_mtime_ns >= self._start_ns
                if is_new and not self._is_declared(name):
                    with self._lock:
                        untracked.withdraw(self.checkout, name)

    def begin_pairs(self) -> None:
        """Until the next case, what is opened may be either side's."""
        self.follow_candidate()
        self._in_pairs = True

    def require_unwritten(self, before: Mapping[str, tuple[int, ...]], title: str) -> None:
        """Raises an InputError if the other side has changed the candidate's model from these stamps."""
        for file, stamp in before.items():
            if (now := dependencies.stamp(file)) != stamp or self._overwritten.get(file) == now:
                self._overwritten[file] = now
                raise InputError(
                    f"{file} changed while the test of {title} ran, so it is not the candidate's model. "
                    "Both sides write to that path. Have the test write its model to tmp_path."
                )

    def advice(self, failure: str) -> str:
        """What to add to the message of the other side's failure."""
        lines = list(self.unfetched.values())
        if re.search(r"No such file|does not exist|not found|Permission denied|cannot be opened", failure):
            lines.append(
                "If it lacks a file that git does not track, or must write one, give infer_prepare a command "
                "that fetches or builds that file in its checkout."
            )
        return "".join(f"\n{line}" for line in lines)

    def opened_by_other_side(self) -> list[str]:
        """The lent weights that have been opened since `follow_candidate`."""
        # Another worker's candidate may have opened one of which the other side has its own.
        pairs = (
            (Path(file), self.checkout / Path(file).relative_to(self.files.tree))
            for file in self._watch.take()[0]
        )
        return sorted(str(file) for file, link in pairs if link.resolve() == file.resolve())

    def begin_case(self, named: Sequence[str]) -> None:
        """Gets ready to run the other side of a case whose `model=` names these files of the candidate's."""
        self.follow_candidate(named)
        self._in_pairs = False
        self.fetch_own(named)
        # DVC's files may just have been hashed.
        self._watch.take()

    def fetch_needed(self, record: Mapping[str, Any]) -> None:
        """Fetches what a run of the other side took from the candidate, or failed to find."""
        files, result = record["files"], record["result"]
        failure = "" if result.get("outcome") == "passed" else result.get("message") or ""
        self.fetch_own([*files["named"], *files["engine"], *files["test"], *files["watched"]], failure)

    def fetch_own(self, files: Iterable[str], failure: str = "") -> None:
        """Gives the other side its own version of each file that DVC tracks and that has changed.

        Only what a test has asked for is fetched, since DVC may also track a dataset of any size.
        """
        names = [name for name in self._names_of(files) if not self._is_declared(name)]
        try:
            wanted = {self._pointers.output_of(name) for name in names if not self._pointers.is_same(name)}
            if failure:
                wanted |= {each for each in self._pointers.absent() if PurePosixPath(each).name in failure}
        except InputError as error:
            self.unfetched[""] = str(error)
            return
        for output in sorted(filter(None, wanted - self.unfetched.keys())):
            try:
                self._fetch(output)
            except InputError as error:
                self.unfetched[output] = str(error)

    def is_same(self, name: str) -> bool | None:
        """Whether git, `infer_shared` or a DVC pointer gives both sides this file. None if none says."""
        if name in self._tracked or self._is_declared(name):
            return True
        with suppress(InputError):
            return self._pointers.is_same(name) if self._pointers.output_of(name) else None
        return None

    def is_committed(self, file: Path) -> bool:
        return (
            file.is_relative_to(self.checkout) and file.relative_to(self.checkout).as_posix() in self._tracked
        )

    def close(self) -> None:
        self._watch.close()

    def _is_declared(self, name: str) -> bool:
        return self.shared.covers(self.files.tree / name)

    def _names_of(self, files: Iterable[str]) -> set[str]:
        """The names of those files that lie in the work tree, and that the commit lacks."""
        names = set()
        for file in files:
            path = Path(file)
            if not path.resolve().is_relative_to(self.checkout):
                roots = (root for root in (self.checkout, self.files.tree) if path.is_relative_to(root))
                given = next((path.relative_to(root).as_posix() for root in roots), None)
                names.add(self.files.name_of(path.resolve()) if given is None or ".." in given else given)
        return {name for name in names if name and name not in self._tracked}

    def _fetch(self, output: str) -> None:
        mark = self._store / f"fetched-{output.replace('/', '%2F')[-200:]}"
        place, draft = self.checkout / output, self._store / "fetching"
        with self._lock:
            if mark.exists():
                return
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            self._pointers.fetch(output, draft / place.name)
            place = untracked.cleared(self.checkout, output)
            (draft / place.name).rename(place)
            mark.touch()

    @cached_property
    def _tracked(self) -> Collection[str]:
        return {
            prefix + name
            for prefix in untracked.repositories(self.checkout)
            for name in git.names(self.checkout / prefix, "ls-files")
        }
