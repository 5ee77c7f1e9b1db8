"""The files that the other side takes from the candidate, and whether a case compared one with itself."""

from __future__ import annotations

import fnmatch
import os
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
from pytest_infer.comparison.revision import dependencies, git, loaded_files, untracked
from pytest_infer.comparison.revision.dvc import Pointers
from pytest_infer.comparison.revision.file_watch import FileWatch
from pytest_infer.comparison.revision.loaded_files import real_files
from pytest_infer.comparison.revision.untracked import Untracked
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError

_DOCUMENTATION = (".md", ".rst", ".adoc")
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
    """Lends a work tree's untracked files to the checkout of `commit`, and keeps its own state in `store`.

    `changed` are the files that differ from the commit's.
    """

    def __init__(
        self,
        files: Untracked,
        checkout: Path,
        commit: str,
        store: Path,
        shared: SharedPaths,
        changed: Collection[str],
    ) -> None:
        self._files, self._checkout, self._commit, self._store = files, checkout, commit, store
        self._shared, self._changed = shared, changed
        self._lock = FileLock(store / "links.lock")
        self._pointers = Pointers(files.tree, checkout, commit)
        self._unfetched: dict[str, str] = {}
        self._start_ns = time.time_ns() - _CLOCK_TICK_NS
        self._candidate_opened: set[str] = set()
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
        self._candidate_opened |= set() if self._in_pairs else opened
        for name in {*written, *self._names_of(named)}:
            with suppress(OSError):
                is_new = (self._files.tree / name).stat().st_mtime_ns >= self._start_ns
                if is_new and not self._is_declared(name):
                    with self._lock:
                        untracked.withdraw(self._checkout, name)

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
        lines = list(self._unfetched.values())
        if re.search(r"No such file|does not exist|not found|Permission denied|cannot be opened", failure):
            lines.append(
                "If it lacks a file that git does not track, or must write one, give infer_prepare a command "
                "that fetches or builds that file in its checkout."
            )
        return "".join(f"\n{line}" for line in lines)

    def opened_by_other_side(self) -> list[str]:
        """The untracked weights that have been opened since `follow_candidate`."""
        return sorted(self._watch.take()[0])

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
        opened = filter(loaded_files.may_be_weights, (*files["test"], *files["watched"]))
        failure = "" if result.get("outcome") == "passed" else result.get("message") or ""
        self.fetch_own([*files["named"], *files["engine"], *opened], failure)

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
            self._unfetched[""] = str(error)
            return
        for output in sorted(filter(None, wanted - self._unfetched.keys())):
            try:
                self._fetch(output)
            except InputError as error:
                self._unfetched[output] = str(error)

    def doubt(self, runner: Runner, theirs: Mapping[str, Any], title: str) -> str | None:
        """Says so if both sides loaded one file, and nothing shows that they should."""
        self.follow_candidate()
        for real in sorted(self._loaded_by_both(runner, theirs)):
            name = self._files.name_of(real)
            if name in self._changed:
                return (
                    f"The test of {title} loaded {real}, which is the working tree's and has changed, so it "
                    "would be compared with itself. Find that file relative to __file__, and not by an "
                    "absolute path."
                )
            if real in real_files(theirs["written"]):
                return (
                    f"The candidate loaded {real}, which the test of {title} wrote, so it was not measured. "
                    "Delete that file, and have the test write it to tmp_path."
                )
            if name in self._tracked or self._is_excused(name or str(real), theirs):
                continue
            shown = name or str(real)
            setting = os.path.relpath(self._files.tree / name, self._shared.ini_folder) if name else shown
            return "\n".join(
                [
                    f"Both sides loaded {shown}, which git does not track, so nothing shows what {title} had "
                    "in its place. Add one of these lines to the ini file:",
                    "  infer_prepare = COMMAND  # fetches or builds it in the other side's checkout",
                    f"  infer_shared = {setting}  # it is the same for both sides",
                    *self._unfetched.values(),
                ]
            )
        return None

    def close(self) -> None:
        self._watch.close()

    def _loaded_by_both(self, runner: Runner, theirs: Mapping[str, Any]) -> set[Path]:
        named, libraries = real_files(theirs["named"]), [name for name in theirs["test"] if ".so" in name]
        inner = (file.relative_to(self._checkout) for file in named if file.is_relative_to(self._checkout))
        is_made = not named or any(name.as_posix() not in self._tracked for name in inner)
        is_made |= not all(file.is_relative_to(self._checkout) for file in named)
        # Only a model that the test makes can come from the weights that its pytest has opened.
        if is_made:
            opened = real_files(loaded_files.weights_among(runner, [*theirs["test"], *theirs["watched"]]))
        else:
            by_native_code = real_files(theirs["watched"]) - real_files(theirs["test"])
            opened = real_files(loaded_files.weights_among(runner, map(str, by_native_code)))
            opened = opened if theirs["is_code"] else set()
        ours = real_files([*loaded_files.named(runner), *loaded_files.of_engine(runner)])
        # The candidate's log began after its collection, which opened what the other side's did.
        also_ours = real_files([*self._candidate_opened, *file_log.read(), *theirs["collection"]])
        written = real_files(theirs["written"])
        both = (named | real_files(theirs["engine"]) | written) & ours
        both |= (opened | real_files(libraries)) & (ours | also_ours)
        return {file for file in both if self._files.name_of(file) or file in named or file in written}

    def _is_excused(self, name: str, theirs: Mapping[str, Any]) -> bool:
        with suppress(InputError):
            if self._is_declared(name) or self._pointers.is_same(name):
                return True
        if self._pointers_name(name):
            return False
        opened = {*theirs["test"], *theirs["engine"]}
        return all(
            each.lower().endswith(_DOCUMENTATION)
            and opened.isdisjoint((str(self._checkout / each), str(self._files.tree / each)))
            for each in self._changed
        )

    def _pointers_name(self, name: str) -> bool:
        """True if the commit says what this file should be. It is then known to be another."""
        with suppress(InputError):
            return self._pointers.output_of(name) is not None
        return False

    def _is_declared(self, name: str) -> bool:
        return self._shared.covers(self._files.tree / name)

    def _names_of(self, files: Iterable[str]) -> set[str]:
        """The names of those files that lie in the work tree, and that the commit lacks."""
        names = set()
        for file in files:
            path = Path(file)
            if not path.resolve().is_relative_to(self._checkout):
                roots = (root for root in (self._checkout, self._files.tree) if path.is_relative_to(root))
                given = next((path.relative_to(root).as_posix() for root in roots), None)
                names.add(self._files.name_of(path.resolve()) if given is None or ".." in given else given)
        return {name for name in names if name and name not in self._tracked}

    def _fetch(self, output: str) -> None:
        mark = self._store / f"fetched-{output.replace('/', '%2F')[-200:]}"
        place, draft = self._checkout / output, self._store / "fetching"
        with self._lock:
            if mark.exists():
                return
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            self._pointers.fetch(output, draft / place.name)
            place = untracked.cleared(self._checkout, output)
            (draft / place.name).rename(place)
            mark.touch()

    @cached_property
    def _tracked(self) -> Collection[str]:
        return {
            prefix + name
            for prefix in untracked.repositories(self._checkout)
            for name in git.names(self._checkout / prefix, "ls-files")
        }
