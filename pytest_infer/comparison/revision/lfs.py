"""Replaces a checkout's Git LFS pointers by their files.

git's own filter is not used. A CI runner may have it switched off, or set up without the program, and it
would download files that the work tree already has or does without.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.comparison.revision import git
from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.storage.text import LFS_POINTER

NO_FILTER = git.settings(
    "filter.lfs.process=", "filter.lfs.smudge=", "filter.lfs.clean=", "filter.lfs.required=false"
)
_MAX_POINTER_BYTES = 1024
_MAX_PATTERN_CHARACTERS = 20_000


@dataclass(frozen=True)
class Pointer:
    """What git holds in place of a large file."""

    sha256: str
    size: int | None

    def describes(self, file: Path) -> bool:
        if not os.access(file, os.R_OK) or not file.is_file() or self.size not in (None, file.stat().st_size):
            return False
        return model_files.file_sha256(file) == self.sha256


def fill(
    folder: Path, names: Iterable[str], commit: str, tree: Path, git_dir: Path, common_dir: Path
) -> None:
    """Takes each file from git's store, the work tree or a remote, in that order.

    A pointer stays if the work tree does without that file too.
    """
    user = git.borrowed(git_dir, folder)
    store = common_dir / git.run(folder, *user, "config", "--default=lfs", "lfs.storage") / "objects"

    def copy(pointers: Mapping[str, Pointer]) -> dict[str, Pointer]:
        """Copies the files that are at hand, and returns the other pointers."""
        left = {}
        for name, pointer in pointers.items():
            sha = pointer.sha256
            places = (store / sha[:2] / sha[2:4] / sha, tree / name)
            if source := next(filter(pointer.describes, places), None):
                shutil.copyfile(source, folder / name)
            else:
                left[name] = pointer
        return left

    missing = copy({name: pointer for name in names if (pointer := _read(folder / name))})
    if not missing:
        return
    needed = set(_tracked(folder)) - _done_without(tree)
    missing = {name: pointer for name, pointer in missing.items() if name in needed}
    problems = []
    for remote in sorted(git.run(folder, *user, "remote").split(), key=lambda name: name != "origin"):
        if missing and shutil.which("git-lfs"):
            try:
                git.run(folder, *user, "lfs", "fetch", *_selection(missing), remote, commit)
            except git.GitError as error:
                problems.append(error.stderr)
            missing = copy(missing)
    if missing:
        raise _not_fetched(sorted(missing), commit, problems)


def not_pulled(tree: Path) -> list[str]:
    """The Git LFS files that are only pointers in the work tree, or absent from it."""
    return [name for name in _tracked(tree) if not os.path.lexists(tree / name) or _read(tree / name)]


def pointers_among(repository: Path, blobs: Mapping[str, str]) -> dict[str, Pointer]:
    """The names whose blob is a pointer."""
    contents = git.small_blobs(repository, set(blobs.values()), _MAX_POINTER_BYTES)
    return {name: pointer for name, sha in blobs.items() if (pointer := _parse(contents.get(sha, b"")))}


def _tracked(tree: Path) -> list[str]:
    return git.names(tree, "ls-files", "--", ":(attr:filter=lfs)")


def _done_without(tree: Path) -> set[str]:
    return set(not_pulled(tree)) if os.path.lexists(tree / ".git") else set()


def _read(file: Path) -> Pointer | None:
    with suppress(OSError):
        if file.is_file() and not file.is_symlink() and file.stat().st_size <= _MAX_POINTER_BYTES:
            return _parse(file.read_bytes())
    return None


def _parse(text: bytes) -> Pointer | None:
    found = re.search(rb"oid sha256:([0-9a-f]{64})(\s+size (\d+))?", text)
    if found and text.startswith(LFS_POINTER):
        return Pointer(found[1].decode(), int(found[3]) if found[3] else None)
    return None


def _selection(names: Iterable[str]) -> tuple[str, str]:
    """The options that select these files, or all if they are too many, whatever the user's settings say."""
    # A comma separates patterns, and other signs have a meaning in one.
    patterns = ",".join(re.sub(r"[^\w./-]+", "*", name) for name in names)
    return f"--include={patterns if len(patterns) < _MAX_PATTERN_CHARACTERS else ''}", "--exclude="


def _not_fetched(names: list[str], commit: str, problems: list[str]) -> InputError:
    others = f" and {len(names) - 1} more" if names[1:] else ""
    fix = f"Check that they were pushed, and that `git lfs fetch origin {commit}` works here."
    if not shutil.which("git-lfs"):
        fix = "They cannot be fetched, because git-lfs is not installed. Install it, in CI's image too."
    said = f"\ngit says: {problems[0]}" if problems else ""
    return InputError(
        f"--infer-against: this clone lacks Git LFS files of commit {commit[:10]}: {names[0]}{others}. "
        f"{fix}{said}"
    )
