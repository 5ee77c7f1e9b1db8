"""The folder, first on the other side's path, that holds its own versions of packages.

Nothing tells beforehand what a test will import, so the overlay starts with only `guard.py` in it. That stops
a process which imports a package whose pin has changed. The baseline's version is then installed, and the
step is run again in a new process. So a package that nobody imports is never installed. The overlay is an
entry of the cache, which serves every commit with the same pins.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_infer.comparison.revision.packages import changes, guard
from pytest_infer.comparison.revision.packages.installer import Installer
from pytest_infer.comparison.revision.packages.pins import Pin
from pytest_infer.comparison.revision.prepare import CommandFailed
from pytest_infer.engine.session import Session
from pytest_infer.errors import EngineError, InferError
from pytest_infer.settings.secrets import struck
from pytest_infer.storage import full_disk
from pytest_infer.storage.cache import Cache

_T = TypeVar("_T")
# By this name the rest of the plugin knows that a folder holds none of the project's code.
_FOLDER = "site-packages"


class PackageMissing(EngineError):
    """The two sides cannot each have their own version of a package that is imported."""


class Overlay:
    """The other side's own packages. With no changed pin it has no folder, and does nothing."""

    def __init__(
        self,
        session: Session,
        title: str,
        installer: Installer,
        base: Sequence[Pin],
        candidate: Sequence[Pin],
    ) -> None:
        self._session, self._title, self._installer, self._base = session, title, installer, base
        self._installed = changes.installed_in() if base else {}
        self._changes = changes.between(base, candidate, self._installed)
        self._failures: dict[str, str] = {}

    @property
    def is_in_use(self) -> bool:
        """True if the other side has another version of some package."""
        return bool(self._changes and self._supplied())

    def notes(self) -> list[str]:
        """Says which versions the other side has, since they may explain a verdict."""
        if not self.is_in_use:
            return []
        own = sorted(changes.installed_in(self._home / _FOLDER).items())
        return [f"{self._title} has its own " + ", ".join(f"{name} {each.version}" for name, each in own)]

    @property
    def key(self) -> object:
        """Tells results apart by their packages, and from those of an overlay that has been evicted."""
        return (str(self._home), (self._home / guard.WATCHED).stat().st_mtime_ns) if self._changes else None

    def added_to(self, variables: Mapping[str, str]) -> dict[str, str]:
        """The other side's variables, with the overlay right after the folder that Python starts from."""
        if not self._changes:
            return dict(variables)
        startup, *others = variables["PYTHONPATH"].split(os.pathsep)
        paths = os.pathsep.join([startup, str(self._home / _FOLDER), *others])
        return {**variables, "PYTHONPATH": paths, guard.NOTES_VARIABLE: str(self._wanted_file)}

    def supplying(self, step: Callable[[], _T], reset: Callable[[], object]) -> _T:
        """Runs a step of the other side until it lacks no package. `reset` undoes a try that did."""
        tried: set[str] = set()
        while True:
            try:
                outcome = step()
            except InferError as error:
                if not (wanted := self._wanted(str(error)) - tried):
                    raise
            else:
                failure = str(outcome) if isinstance(outcome, dict) and outcome.get("failed") else ""
                if not (wanted := self._wanted(failure) - tried):
                    return outcome
            reset()
            tried |= wanted
            for name in sorted(wanted):
                self._supply(name)

    @cached_property
    def _wanted_file(self) -> Path:
        return self._session.scratch_folder.resolve() / f"wanted-{os.getpid()}"

    @cached_property
    def _home(self) -> Path:
        watched: dict[str, list[str]] = {}
        for name, change in self._changes.items():
            for module in change.modules:
                watched.setdefault(module, []).append(name)
        source = Path(guard.__file__).read_text(encoding="utf-8")

        def make(home: Path) -> None:
            (home / guard.SUPPLIED).mkdir()
            (home / _FOLDER).mkdir()
            (home / _FOLDER / "sitecustomize.py").write_text(source, encoding="utf-8")
            (home / guard.WATCHED).write_text(json.dumps(watched), encoding="utf-8")

        versions = {name: each.version for name, each in self._installed.items()}
        described = json.dumps([list(map(str, self._base)), versions, watched, source], sort_keys=True)
        key = {"packages": hashlib.sha256(described.encode()).hexdigest(), "python": sys.executable}
        return Cache(self._session.cache_folder, claim=self._session.claim).entry(key, make).folder.resolve()

    def _supplied(self) -> set[str]:
        return {mark.name for mark in (self._home / guard.SUPPLIED).iterdir()}

    def _wanted(self, failure: str) -> set[str]:
        """The packages that the last step was stopped for, or that may hold a module which it lacked."""
        if not self._changes:
            return set()
        with suppress(FileNotFoundError):
            noted = set(self._wanted_file.read_text(encoding="utf-8").split())
            self._wanted_file.unlink()
            return noted
        if "No module named" not in failure:
            return set()
        # Only an installed package tells its modules: nothing says that PyYAML is imported as `yaml`.
        return {name for name, change in self._changes.items() if change.is_removed} - self._supplied()

    def _supply(self, name: str) -> None:
        change = self._changes[name]
        if change.unmet:
            raise PackageMissing(
                struck(
                    f"{change.unmet.file} now pins {change.unmet}, but {self._installed[name].version} is "
                    f"installed, so both sides would run the version of {self._title}. Install the new pin."
                )
            )
        if name not in self._failures:
            cache = full_disk.cache_folder(self._session.cache_folder)
            with full_disk.explained(cache), FileLock(self._home / "installing.lock"):
                try:
                    self._install(change.base)
                    return
                except CommandFailed as error:
                    self._failures[name] = str(error)
        raise PackageMissing(
            struck(
                f"{change.base.file} of {self._title} pins {change.base}, which that side imports, and it "
                "cannot be installed. Let uv reach an index that has it, or give "
                "--infer-baseline-python=PATH, an interpreter with that revision's packages.\n"
                f"uv {self._failures[name]}"
            )
        )

    def _install(self, root: Pin) -> None:
        """Installs a package with what it needs. Only a whole set reaches the overlay, and is then marked."""
        done, added, waiting = self._supplied(), [], [root]
        with tempfile.TemporaryDirectory(dir=self._home) as folder:
            draft = Path(folder)
            while waiting:
                if (pin := waiting.pop()).name in done:
                    continue
                self._session.progress.show(f"installing {pin.name} for {self._title}")
                self._installer.install(pin, draft)
                got = changes.installed_in(draft).get(pin.name)
                if got is None or not (pin.url or pin.admits(got.version)):
                    raise CommandFailed(f"did not install {pin}. Check its settings for an override.")
                done.add(pin.name)
                added.append(pin.name)
                waiting += self._needed_by(got, pin)
            shutil.copytree(draft, self._home / _FOLDER, copy_function=os.replace, dirs_exist_ok=True)
        for name in reversed(added):
            (self._home / guard.SUPPLIED / name).touch()

    def _needed_by(self, package: Distribution, parent: Pin) -> Iterator[Pin]:
        """Its requirements whose pins have changed, or which the candidate's packages do not meet."""
        for asked in _applicable(package.requires or ()):
            name = canonicalize_name(asked.name)
            if changes.is_harness(name):
                continue
            loose = Pin(name, parent.file, asked.specifier, asked.url, options=parent.options)
            if (change := self._changes.get(name)) and not change.unmet:
                yield change.base
            elif name not in self._installed or not (
                asked.url or loose.admits(self._installed[name].version)
            ):
                yield next((pin for pin in self._base if pin.name == name and pin.is_exact), loose)


def _applicable(requirements: Iterable[str]) -> Iterator[Requirement]:
    for line in requirements:
        # Old releases have requirements that no longer parse, and installers pass over them too.
        with suppress(ValueError):
            if (asked := Requirement(line)).marker is None or asked.marker.evaluate({"extra": ""}):
                yield asked
