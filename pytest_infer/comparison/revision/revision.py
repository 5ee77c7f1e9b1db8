"""A commit as the other side of a run: its checkout, its pytest, and the cache of what that gave."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytest_infer.child.server import Message
from pytest_infer.comparison.revision import checkout, dependencies, git, isolation, recording, untracked
from pytest_infer.comparison.revision.commits import Commits
from pytest_infer.comparison.revision.other_pytest import OtherPytest
from pytest_infer.comparison.revision.packages import changes
from pytest_infer.comparison.revision.packages.installer import Installer
from pytest_infer.comparison.revision.packages.overlay import Overlay, PackageMissing
from pytest_infer.comparison.revision.prepare import Preparation
from pytest_infer.devices import machine
from pytest_infer.engine.session import Session
from pytest_infer.errors import EngineError
from pytest_infer.results.schema import Result
from pytest_infer.storage import atomic, frames, full_disk
from pytest_infer.storage.cache import Cache
from pytest_infer.verdicts.acceptance import Acceptances

_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """How the candidate's pytest was started, as far as the other side is to be started alike."""

    folder: Path
    paths: Sequence[Path]
    """The files and folders on the command line."""
    arguments: Callable[[Path], Sequence[str]]
    """Gives pytest's own arguments and the suite's, for a checkout."""
    flags: Mapping[str, Any]
    """Our flags, by attribute of `Settings`."""
    variables: Mapping[str, str]
    preparation: Preparation


class Revision:
    """A commit to compare with. It starts nothing until it must."""

    def __init__(
        self, session: Session, tree: Path, commit: str, ref: str, invocation: Invocation, python: Path | None
    ) -> None:
        self.tree, self.commit = tree, commit
        self.title = f"{ref:.10}" if commit.startswith(ref) else f"{ref} ({commit[:10]})"
        self.python = str(python) if python else None
        self.invocation = invocation
        self._session = session
        self._pytest = OtherPytest(session, self.title)
        self.failure: str | None = None
        """Why none of its cases can be compared."""

    @cached_property
    def packages(self) -> Overlay:
        """Its own versions of packages. An interpreter that the user gives has them already."""
        how, tick = self.invocation.preparation, self._session.progress.tick
        installer = Installer(
            self.tree / how.folder, git.without_local(self.invocation.variables), how.timeout_s, tick
        )
        pins = ([], []) if self.python else changes.both_sides(self.tree, self.commit)
        return Overlay(self._session, self.title, installer, *pins)

    @cached_property
    def home(self) -> Path:
        """An entry of the cache, which holds the checkout, the kept models and the results."""
        self._session.progress.show(f"checking out {self.title}")
        key: dict[str, object] = {"revision": self.commit, "tree": str(self.tree)}
        if prepared := self.invocation.preparation.key:
            key |= prepared | {"python": self.python or sys.executable}
        cache = Cache(self._session.cache_folder, claim=self._session.claim)
        return cache.entry(key, self._fill, in_place=True).folder.resolve()

    def _fill(self, home: Path) -> None:
        """Writes the checkout, and prepares it while it has no untracked file, which a script would skip."""
        folder, progress = home.resolve() / "tree", self._session.progress
        checkout.write(self.tree, self.commit, folder)
        if (preparation := self.invocation.preparation).commands:
            python, variables = self.python or sys.executable, self._variables_for(folder)

            def prepare() -> None:
                progress.show(f"preparing {self.title}")
                preparation.run(folder, python, variables, self.title, progress.tick)

            def reset() -> None:
                shutil.rmtree(folder)
                checkout.write(self.tree, self.commit, folder)

            self.packages.supplying(prepare, reset)

    @cached_property
    def checkout(self) -> Path:
        """The commit's files, with the candidate's untracked ones among them."""
        with full_disk.explained(full_disk.cache_folder(self._session.cache_folder)):
            untracked.mirror(self.tree, self._untracked[0], self.home / "tree")
        return self.home / "tree"

    @cached_property
    def variables(self) -> dict[str, str]:
        return self._variables_for(self.home / "tree")

    def _variables_for(self, folder: Path) -> dict[str, str]:
        cache = self._session.cache_folder
        return self.packages.added_to(
            isolation.variables(
                self.invocation.variables, self.tree, folder, cache, own_python=not self.python
            )
        )

    @cached_property
    def changed(self) -> list[str]:
        """The files in which the work tree differs from the commit."""
        return checkout.changed_files(self.tree, self.commit, self.home / "tree") + self._untracked[1]

    @cached_property
    def acceptances(self) -> Acceptances:
        """What the commits since the merge base accept. A later one overrides an earlier one."""
        return Commits(self.tree).acceptances_since(self.commit) or Acceptances((), ())

    def cases(self) -> list[Result]:
        """The other side's cases, with only the fields that name them."""
        try:
            return [Result.from_json(row) for row in self._cached({"op": "list"}, self._start)["cases"]]
        except PackageMissing as error:
            self.failure = str(error)
            return []

    def run(
        self,
        case: Mapping[str, Any],
        place: Mapping[str, Any],
        answer: Callable[[], Message],
        options: Mapping[str, Any],
    ) -> Message:
        """The record of one case. `place` says where to run it.

        `answer` gives the candidate's samples. Its `options` give the secrets that a cached record lacks.
        """

        def measure() -> Message:
            self._start()
            return self._pytest.request({"op": "run", **case, **place}, f"running {case['test']}", answer)

        return self._cached({"op": "run", **case}, measure, options)

    def skips(self, test: str) -> bool:
        """True if one of its tests skips when it is run as it stands."""
        try:
            record = self.run({"test": test, "data": None}, {}, dict, {})
        except EngineError:
            return False
        return bool(record["result"]["outcome"] == "skipped")

    def release_fixtures(self) -> None:
        self._pytest.release_fixtures()

    def close(self) -> None:
        self._pytest.close()

    @cached_property
    def _untracked(self) -> tuple[untracked.Stamps, list[str]]:
        return untracked.scan(self.tree, [self._session.cache_folder.resolve()])

    @cached_property
    def _start_request(self) -> Message:
        folder = self._counterpart(self.invocation.folder)
        paths = dict.fromkeys(str(self._counterpart(path)) for path in self.invocation.paths)
        return {
            "arguments": [*self.invocation.arguments(self.home / "tree"), *paths],
            "flags": frames.exact(
                {
                    **self.invocation.flags,
                    "cache": self._session.cache_folder,
                    "remotes": self._session.remotes,
                }
            ),
            "folder": str(folder),
            "home": str(self.home),
            "tree": str(self.tree),
        }

    def _counterpart(self, path: Path) -> Path:
        """The checkout's file or folder for one of the candidate's, or the nearest folder that it has."""
        path, root = path.resolve(), self.home / "tree"
        place = root / path.relative_to(self.tree) if path.is_relative_to(self.tree) else root
        return next(each for each in (place, *place.parents) if each.exists())

    @cached_property
    def _conditions(self) -> object:
        """Whatever else decides a result: the arguments, the machine, the packages and this plugin."""
        folders = Path(self.python).parents[2].glob("lib*/python*/site-packages") if self.python else ()
        installed = (each.name for path in (*sys.path, *folders) for each in Path(path).glob("*.dist-info"))
        plugin = max(file.stat().st_mtime_ns for file in _PACKAGE.rglob("*.py"))
        return (
            self._start_request,
            machine.fingerprint(),
            # What is installed on a board cannot be seen from here, so its results serve only this run.
            self._session.remotes and self._session.run_id,
            self.python or sys.executable,
            sorted(installed),
            self.packages.key,
            plugin,
        )

    def _cached(
        self, request: Message, make: Callable[[], Message], options: Mapping[str, Any] = {}
    ) -> Message:
        key = hashlib.sha256(json.dumps([self._conditions, request], sort_keys=True).encode()).hexdigest()[
            :32
        ]
        file = self.home / "records" / key
        file.parent.mkdir(exist_ok=True)
        # Another worker that needs the same record waits for this one's.
        with FileLock(file.with_suffix(".lock")):
            with suppress(OSError, EOFError, ValueError):
                (record,) = frames.read_all(file)
                is_fresh = record["inputs"] == self._inputs_of(record) and all(
                    map(os.path.exists, record["needs"])
                )
                if is_fresh and (whole := recording.with_secrets(record, options)):
                    return whole
            record = self.packages.supplying(make, self.close)
            # A failure may have been an accident, so it is tried again next time.
            if not record.get("failed"):
                pieces: list[bytes] = []
                stored = recording.without_secrets(record) | {"inputs": self._inputs_of(record)}
                frames.write(lambda piece: pieces.append(bytes(piece)), stored)
                with full_disk.explained(full_disk.cache_folder(self._session.cache_folder)):
                    atomic.write_bytes(file, b"".join(pieces))
            return record

    def _inputs_of(self, record: Message) -> str:
        sources = [self.home / "tree" / name for name in record["sources"]]
        return dependencies.digest(sources, self._untracked[0], self.invocation.variables)

    def _start(self) -> Message:
        """Starts the other side's pytest, unless it is running, and returns what it collected."""
        if self._pytest.is_running:
            return self._pytest.listing
        assert self.checkout
        return self._pytest.start(self.python, self.variables, self._start_request)
