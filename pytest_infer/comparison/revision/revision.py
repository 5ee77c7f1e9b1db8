"""A commit as the other side of a run: its checkout, its pytest, and the cache of what that gave."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pytest_infer.child.server import Message
from pytest_infer.comparison.revision import checkout, git, isolation, untracked
from pytest_infer.comparison.revision.borrowing import Borrowing, SharedPaths
from pytest_infer.comparison.revision.commits import Commits
from pytest_infer.comparison.revision.other_pytest import OtherPytest
from pytest_infer.comparison.revision.packages import changes
from pytest_infer.comparison.revision.packages.installer import Installer
from pytest_infer.comparison.revision.packages.overlay import Overlay, PackageMissing
from pytest_infer.comparison.revision.prepare import Preparation
from pytest_infer.comparison.revision.records import Records
from pytest_infer.devices import machine
from pytest_infer.engine.session import Session
from pytest_infer.errors import EngineError, InputError
from pytest_infer.results.schema import Result
from pytest_infer.storage import frames, full_disk
from pytest_infer.storage.cache import Cache
from pytest_infer.verdicts.acceptance import Acceptances

_PACKAGE = Path(__file__).parents[2]
# The two folders above it stand for those above the work tree.
_CHECKOUT = Path("parent", "tree")
_TEMPORARY_PREFIX = "infer-other-"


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
    shared: SharedPaths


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
        self._borrowing: Borrowing | None = None
        self._variables: dict[str, str] | None = None
        self._temporary: Path | None = None
        self._fetched_at_start: list[str] = []
        self._uses_landlock = True
        self.tests_that_read_timings: set[str] = set()
        """The test functions whose benchmarks cannot be brief there."""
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
    def checkout(self) -> Path:
        """The commit's files, in an entry of the cache."""
        self._session.progress.show(f"checking out {self.title}")
        key: dict[str, object] = {"checkout": self.commit, "tree": str(self.tree)}
        key["left out"] = checkout.left_out(self.tree)
        if prepared := self.invocation.preparation.key:
            key |= prepared | {"python": self.python or sys.executable}
        cache = Cache(self._session.cache_folder, claim=self._session.claim)
        return cache.entry(key, self._fill, in_place=True).folder.resolve() / _CHECKOUT

    @cached_property
    def store(self) -> Path:
        """The folder of that entry which holds the kept models and the results."""
        (folder := self.checkout.parents[1] / ".pytest-infer").mkdir(exist_ok=True)
        return folder

    @property
    def answers(self) -> Path:
        return self.store / "answers"

    def _fill(self, entry: Path) -> None:
        """Writes the checkout, and prepares it while it has no untracked file, which a script would skip."""
        folder, progress = entry.resolve() / _CHECKOUT, self._session.progress
        checkout.write(self.tree, self.commit, folder)
        if (preparation := self.invocation.preparation).commands:
            untracked.link_surroundings(self.tree, folder)
            python, variables = self.python or sys.executable, self._variables_for(folder)

            def prepare() -> None:
                progress.show(f"preparing {self.title}")
                restrict = partial(isolation.protect_from_native_code, variables)
                try:
                    preparation.run(folder, python, variables, self.title, progress.tick, restrict)
                except InputError as error:
                    if not isolation.is_needless_refusal(str(error), variables):
                        raise
                    reset()
                    preparation.run(folder, python, variables, self.title, progress.tick)

            def reset() -> None:
                shutil.rmtree(folder)
                checkout.write(self.tree, self.commit, folder)

            self.packages.supplying(prepare, reset)

    @property
    def borrowing(self) -> Borrowing:
        """Its first use shows the candidate's untracked files in the checkout."""
        if self._borrowing is None:
            with full_disk.explained(full_disk.cache_folder(self._session.cache_folder)):
                untracked.link_surroundings(self.tree, self.checkout)
                shared = self.invocation.shared
                self._borrowing = Borrowing(self._untracked, self.checkout, self.commit, self.store, shared)
        return self._borrowing

    @property
    def variables(self) -> dict[str, str]:
        if self._variables is None:
            self._variables = self._variables_for(self.checkout)
        return self._variables

    def _variables_for(self, folder: Path) -> dict[str, str]:
        if self._temporary is None:
            # A socket's path must be short, so this cannot lie in the cache.
            self._temporary = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX)).resolve()
            shared = self._temporary.parent
            ours = [*shared.glob(f"{_TEMPORARY_PREFIX}*"), *shared.glob("pytest-of-*")]
            untracked.link_neighbours(shared, self._temporary, ours)
        places = isolation.Places(
            checkout=folder,
            entry=folder.parents[1],
            cache=self._session.cache_folder,
            temporary=self._temporary,
        )
        return self.packages.added_to(
            isolation.variables(self.invocation.variables, self._untracked, places, self.python)
        )

    @cached_property
    def changed(self) -> list[str]:
        """The files in which the work tree differs from the commit."""
        return [*checkout.changed_files(self.tree, self.commit, self.checkout), *self._untracked.code]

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
        model: Sequence[str] = (),
        *,
        afresh: bool = False,
    ) -> Message:
        """The record of one case. `place` says where to run it, and `model` has the candidate's model files.

        `answer` gives the candidate's samples. Its `options` give the secrets that a cached record lacks.
        """

        def measure() -> Message:
            self._start()
            record = self._pytest.request({"op": "run", **case, **place}, f"running {case['test']}", answer)
            if self._lifts_landlock(record["result"].get("message") or ""):
                return measure()
            files = record["files"]
            files["watched"] = borrowing.opened_by_other_side()
            files["outside"] += files["watched"]
            return record

        borrowing = self.borrowing
        borrowing.begin_case(model)
        while True:
            fetched = borrowing.fetched
            record = self._cached({"op": "run", **case}, measure, options, afresh=afresh)
            borrowing.fetch_needed(record)
            if borrowing.fetched == fetched:
                return record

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
        if self._borrowing:
            self._borrowing.close()
        if self._temporary:
            shutil.rmtree(self._temporary, ignore_errors=True)
        self._borrowing = self._variables = self._temporary = None

    @cached_property
    def _untracked(self) -> untracked.Untracked:
        return untracked.scan(self.tree, [self._session.cache_folder.resolve()])

    @cached_property
    def _start_request(self) -> Message:
        folder = self._counterpart(self.invocation.folder)
        paths = dict.fromkeys(str(self._counterpart(path)) for path in self.invocation.paths)
        return {
            "arguments": [*self.invocation.arguments(self.checkout), *paths],
            "flags": frames.exact(
                {
                    **self.invocation.flags,
                    "cache": self._session.cache_folder,
                    "remotes": self._session.remotes,
                }
            ),
            "folder": str(folder),
            "checkout": str(self.checkout),
            "models": str(self.store / "models"),
            "answers": str(self.answers),
            "tree": str(self.tree),
        }

    def _counterpart(self, path: Path) -> Path:
        """The checkout's file or folder for one of the candidate's, or the nearest folder that it has."""
        path, root = path.resolve(), self.checkout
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
        self,
        request: Message,
        make: Callable[[], Message],
        options: Mapping[str, Any] = {},
        *,
        afresh: bool = False,
    ) -> Message:
        records = Records(
            session=self._session,
            folder=self.store / "records",
            tree=self.tree,
            checkout=self.checkout,
            variables=self.invocation.variables,
        )
        key = [self._conditions, request, self.borrowing.fetched]
        return records.get(
            key, lambda: self.packages.supplying(make, self._pytest.close), options, afresh=afresh
        )

    def _start(self) -> Message:
        """Starts the other side's pytest, unless it is running, and returns what it collected."""
        # Its fixtures may hold a file of the candidate's, which has since been replaced by its own.
        if self._pytest.is_running and self._fetched_at_start == self.borrowing.fetched:
            return self._pytest.listing
        self._fetched_at_start = self.borrowing.fetched
        request = self._start_request | {"uses_landlock": self._uses_landlock}
        try:
            return self._pytest.start(self.python, self.variables, request)
        except InputError as error:
            self.borrowing.fetch_own((), str(error))
            if self._lifts_landlock(str(error)) or self._fetched_at_start != self.borrowing.fetched:
                return self._start()
            raise

    def _lifts_landlock(self, failure: str) -> bool:
        """True if Landlock failed a test that did no harm. The other side then starts without it."""
        if not (self._uses_landlock and isolation.is_needless_refusal(failure, self.variables)):
            return False
        self._uses_landlock = False
        self._pytest.close()
        return True
