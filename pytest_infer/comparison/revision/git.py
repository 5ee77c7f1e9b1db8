"""Asks git about the user's repository. No command here writes to its index, its refs or its work tree."""

from __future__ import annotations

import io
import os
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path

from pytest_infer.errors import InputError

# A git hook sets these for its own repository, and they would mislead a command that runs in another.
_LOCAL_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")
SUBMODULE_MODE, LINK_MODE = "160000", "120000"
FULL_HISTORY = "Run `git fetch --unshallow`; in CI, set fetch-depth: 0 on GitHub or GIT_DEPTH: 0 on GitLab."


class GitError(InputError):
    """A git command failed."""

    def __init__(self, arguments: tuple[str, ...], stderr: str) -> None:
        super().__init__(f"`git {' '.join(arguments)}` failed: {stderr}")
        self.stderr = stderr


def without_local(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in _LOCAL_VARIABLES}


def run(folder: Path, *arguments: str, variables: Mapping[str, str] = {}) -> str:
    return os.fsdecode(_output(folder, arguments, variables)).removesuffix("\n")


def settings(*pairs: str) -> tuple[str, ...]:
    """The options that override each `name=value` for one command."""
    return tuple(word for pair in pairs for word in ("-c", pair))


def _output(
    folder: Path, arguments: tuple[str, ...], variables: Mapping[str, str] = {}, lines: Collection[str] = ()
) -> bytes:
    environment = without_local(os.environ) | {
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_TERMINAL_PROMPT": "0",
        **variables,
    }
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            env=environment,
            input="".join(f"{line}\n" for line in lines).encode(),
            capture_output=True,
        )
    except OSError as error:
        raise InputError(
            f"--infer-against needs git, which cannot be started: {error.strerror}. Install it."
        ) from None
    if done.returncode:
        raise GitError(arguments, os.fsdecode(done.stderr).strip())
    return done.stdout


def names(folder: Path, command: str, *arguments: str) -> list[str]:
    """The lines of a command that lists paths."""
    return [name for name in run(folder, command, "-z", *arguments).split("\0") if name]


def entries(repository: Path, commit: str) -> dict[str, tuple[str, str]]:
    """The mode and the object of each file and submodule of a commit."""
    rows = (line.split("\t", 1) for line in names(repository, "ls-tree", "-r", "--full-tree", commit))
    return {name: (fields.split()[0], fields.split()[2]) for fields, name in rows}


def small_blobs(repository: Path, objects: Collection[str], max_bytes: int) -> dict[str, bytes]:
    """The content of each of these blobs that is no larger than `max_bytes`."""
    rows = _output(repository, ("cat-file", "--batch-check"), lines=objects).decode().splitlines()
    small = [row[0] for row in map(str.split, rows) if row[1] == "blob" and int(row[2]) <= max_bytes]
    stream = io.BytesIO(_output(repository, ("cat-file", "--batch=%(objectsize)"), lines=small))
    return {sha: stream.read(int(stream.readline()) + 1)[:-1] for sha in small}


def borrowed(git_dir: Path, folder: Path) -> tuple[str, str]:
    """The options that use a repository with `folder` as its work tree. Its own may be gone."""
    return f"--git-dir={git_dir}", f"--work-tree={folder}"


def work_tree(folder: Path) -> Path:
    try:
        return Path(run(folder, "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise InputError(
            f"--infer-against needs a git repository, and git finds none that it can use at {folder}. Run "
            "pytest in a clone, or compare with a saved baseline through --infer-baseline.\ngit says: "
            f"{error.stderr}"
        ) from None


def merge_base(tree: Path, ref: str) -> str:
    """The commit at which the current branch left `ref`."""
    shallow = run(tree, "rev-parse", "--is-shallow-repository") == "true"
    if (commit := _commit_of(tree, ref)) is None:
        remotes = [f"{remote}/{ref}" for remote in run(tree, "remote").split()]
        if known := next((name for name in remotes if _commit_of(tree, name)), None):
            fix = f"Did you mean --infer-against={known}?"
        else:
            fix = "Check its spelling, or fetch it, as with `git fetch origin main:main`."
        also = f" The clone is shallow too. {FULL_HISTORY}" if shallow else ""
        raise InputError(f"--infer-against: git knows no revision {ref!r} in {tree}. {fix}{also}")
    try:
        return run(tree, "merge-base", commit, "HEAD")
    except GitError:
        cause = (
            f"The clone is shallow. {FULL_HISTORY}" if shallow else "Name a revision that shares its history."
        )
        raise InputError(f"--infer-against: git finds no commit that {ref} and HEAD share. {cause}") from None


def has_commit(git_dir: Path, commit: str) -> bool:
    return git_dir.is_dir() and _commit_of(git_dir, commit, *borrowed(git_dir, git_dir)) is not None


def _commit_of(tree: Path, ref: str, *options: str) -> str | None:
    try:
        return run(
            tree, *options, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
        )
    except GitError:
        return None
