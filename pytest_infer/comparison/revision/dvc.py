"""Reads a commit's DVC pointers, checks files against them, and gets the files that they name.

Only a file's own hash counts as proof. The work tree's pointers are not consulted, because a file that was
retrained and not yet added still has its old pointer.
"""

from __future__ import annotations

import hashlib
import json
import posixpath
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_infer.comparison.revision import dvc_project, git
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.storage import atomic, full_disk

_BLOCK_BYTES = 1 << 20
_TEXT_BYTES = bytes(range(32, 127)) + b"\n\r\t\f\b"

Listing = dict[str, str]
"""The MD5 of each file of a folder, by its path in the folder."""


@dataclass(frozen=True)
class _Output:
    """A file or folder that DVC tracks."""

    pointer: str
    """The file that names it."""
    entry: Mapping[str, Any]
    """Its item of `outs`."""
    source: Mapping[str, Any]
    """For the result of `dvc import`, the fields that say where it is stored."""

    @property
    def md5(self) -> str:
        return str(self.entry.get("md5", ""))

    @property
    def is_folder(self) -> bool:
        return self.md5.endswith(".dir") or "files" in self.entry

    @property
    def is_dvc_2(self) -> bool:
        return "hash" not in self.entry


class Pointers:
    """The DVC outputs of a commit. Names are POSIX paths from the repository's root."""

    def __init__(self, tree: Path, checkout: Path, commit: str) -> None:
        self._tree, self._checkout, self._commit = tree, checkout, commit
        self._listings: dict[str, Listing | None] = {}

    def output_of(self, name: str) -> str | None:
        """The commit's output that is this path or contains it."""
        path = PurePosixPath(name)
        return next((str(each) for each in (path, *path.parents) if str(each) in self._outputs), None)

    def is_same(self, name: str) -> bool:
        """True if hashes prove that the work tree's file or folder is the one that the commit names."""
        if (top := self.output_of(name)) is None:
            return False
        output = self._outputs[top]
        try:
            if name == top:
                return _matches(self._tree / name, output, self._stored_listing(top))
            md5 = (self._listing(top) or {}).get(posixpath.relpath(name, top))
            return md5 is not None and _has_md5(self._tree / name, md5, output)
        except OSError:
            return False

    def absent(self) -> list[str]:
        """The commit's outputs that the work tree lacks."""
        return sorted(name for name in self._outputs if not (self._tree / name).exists())

    def fetch(self, output: str, destination: Path) -> None:
        """Puts the commit's version of an output at `destination`, whole and checked, or not at all."""
        scratch = atomic.partial_in(destination.parent)
        try:
            scratch.mkdir(parents=True)
            if not self._copy_from_cache(output, made := scratch / "cached"):
                made = self._pull(output, scratch)
            if self._outputs[output].entry.get("isexec"):
                made.chmod(made.stat().st_mode | 0o111)
            made.rename(destination)
        except OSError as error:
            raise full_disk.cache_folder(destination.parent).unwritable(error) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    @cached_property
    def _outputs(self) -> dict[str, _Output]:
        tracked = set(_tracked(self._checkout))
        pointers = sorted(name for name in tracked if name.endswith(".dvc") or Path(name).name == "dvc.lock")
        found = (pair for pointer in pointers for pair in self._read(pointer))
        # A pipeline's metrics are outputs too, but git holds them.
        return {name: output for name, output in found if name not in tracked}

    def _read(self, pointer: str) -> list[tuple[str, _Output]]:
        if not self._project(pointer):
            return []
        yaml = import_optional("yaml", "PyYAML", extra="dvc", needed_by=pointer, error=InputError)
        try:
            return list(_outputs_in(self._checkout, pointer, yaml))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
            raise InputError(
                f"--infer-against: {pointer} of commit {self._commit[:10]} is not a valid DVC file, so that "
                f"revision's files cannot be found. Name another revision.\n{error}"
            ) from None

    def _project(self, pointer: str) -> Path | None:
        """The `.dvc` folder that governs a pointer, from the repository's root."""
        folders = (parent / ".dvc" for parent in Path(pointer).parents)
        return next((folder for folder in folders if (self._checkout / folder).is_dir()), None)

    def _settings(self, name: str) -> dvc_project.Project:
        folder = self._project(self._outputs[name].pointer)
        assert folder
        return dvc_project.Project(self._tree / folder, self._checkout / folder)

    def _stored_listing(self, name: str) -> Listing | None:
        """A folder's listing, if its pointer or DVC's cache has it."""
        output = self._outputs[name]
        if "files" in output.entry:
            return _as_listing(output.entry["files"])
        if output.is_folder and (file := self._settings(name).cached(output.md5)):
            with suppress(OSError, ValueError, LookupError, TypeError):
                listing = _as_listing(json.loads(file.read_bytes()))
                return listing if _folder_md5(listing) == output.md5 else None
        return None

    def _listing(self, name: str) -> Listing | None:
        """The commit's listing of a folder: the stored one, or the work tree's if that has the same hash."""
        if name not in self._listings:
            output, listing = self._outputs[name], self._stored_listing(name)
            if listing is None and output.is_folder:
                found = _hash_files(self._tree / name, output)
                listing = found if _folder_md5(found) == output.md5 else None
            self._listings[name] = listing
        return self._listings[name]

    def _copy_from_cache(self, name: str, target: Path) -> bool:
        """False if DVC's cache lacks a part of the output, or is damaged."""
        output, project = self._outputs[name], self._settings(name)
        listing = self._stored_listing(name) if output.is_folder else {"": output.md5}
        if listing is None:
            return False
        if output.is_folder:
            target.mkdir()
        for path, md5 in listing.items():
            if not (stored := project.cached(md5)) or not _is_inside(path):
                return False
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(stored, target / path)
        return _matches(target, output, listing)

    def _pull(self, name: str, scratch: Path) -> Path:
        output = self._outputs[name]
        subject = f"{name} of commit {self._commit[:10]}"
        pointer = {**output.source, "outs": [{**output.entry, "path": "output"}]}
        self._settings(name).pull(pointer, scratch / "project", subject)
        made = scratch / "project/output"
        if not _matches(made, output, self._stored_listing(name)):
            raise InputError(
                f"--infer-against: what DVC fetched for {subject} does not have the hash that "
                f"{output.pointer} names. The remote's copy is damaged: remove it there, and run `dvc push` "
                "in a clone that has the right one."
            )
        return made


def _tracked(checkout: Path) -> Iterator[str]:
    """The files of a checkout's commit, with those of its submodules."""
    for name, (mode, _) in git.entries(checkout, "HEAD").items():
        if mode != git.SUBMODULE_MODE:
            yield name
        elif (checkout / name / ".git").exists():
            yield from (f"{name}/{inner}" for inner in _tracked(checkout / name))


def _outputs_in(checkout: Path, pointer: str, yaml: Any) -> Iterator[tuple[str, _Output]]:
    file = checkout / pointer
    content = yaml.safe_load(file.read_bytes()) or {}
    stages, source = [content], {}
    if file.name == "dvc.lock":
        plan = file.with_name("dvc.yaml")
        declared = (yaml.safe_load(plan.read_bytes()) or {}).get("stages", {}) if plan.exists() else {}
        stages = []
        for title, stage in content.get("stages", {}).items():
            # The lock's paths start at the stage's folder, which only dvc.yaml names.
            origin = declared.get(title.partition("@")[0], {})
            stages.append(stage | {"wdir": origin.get("do", origin).get("wdir", ".")})
    elif content.get("deps"):
        source = {"deps": content["deps"], "frozen": True}
    for stage in stages:
        for entry in stage.get("outs", ()):
            parts = (posixpath.dirname(pointer), stage.get("wdir", "."), str(entry["path"]))
            name = posixpath.normpath(posixpath.join(*parts))
            if ("md5" in entry or "files" in entry) and _is_inside(name) and "://" not in parts[2]:
                yield name, _Output(pointer, entry, source)


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _as_listing(rows: Any) -> Listing:
    return {str(row["relpath"]): str(row["md5"]) for row in rows}


def _matches(path: Path, output: _Output, listing: Listing | None) -> bool:
    if not output.is_folder:
        return path.is_file() and _has_md5(path, output.md5, output)
    found = _hash_files(path, output)
    return path.is_dir() and (found == listing or _folder_md5(found) == output.md5)


def _hash_files(folder: Path, output: _Output) -> Listing:
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): _md5(file, output.is_dvc_2) for file in files}


def _folder_md5(listing: Listing) -> str:
    rows = [{"md5": md5, "relpath": path} for path, md5 in sorted(listing.items())]
    return hashlib.md5(json.dumps(rows).encode(), usedforsecurity=False).hexdigest() + ".dir"


def _has_md5(file: Path, md5: str, output: _Output) -> bool:
    return _md5(file, False) == md5 or (output.is_dvc_2 and _md5(file, True) == md5)


def _md5(file: Path, as_dvc_2: bool) -> str:
    """Hashes a file. DVC 2 first changed Windows line ends in each block that began like text."""
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block.replace(b"\r\n", b"\n") if as_dvc_2 and _is_text(block[:512]) else block)
    return digest.hexdigest()


def _is_text(start: bytes) -> bool:
    return b"\0" not in start and len(start.translate(None, _TEXT_BYTES)) <= 0.3 * len(start)
