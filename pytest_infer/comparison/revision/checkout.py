"""Writes a commit's files to a folder of their own, with its Git LFS files and its submodules."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from pytest_infer.comparison.revision import git
from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.storage.text import LFS_POINTER

_SUBMODULE_MODE = "160000"
_MAX_POINTER_BYTES = 1024
# The user's own settings for these would leave files out, or write beside the user's index.
_WHOLE = (
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.fsmonitor=false",
    "core.hooksPath=/dev/null",
)


def write(tree: Path, commit: str, folder: Path, repository: Path | None = None) -> None:
    """`repository` has the commit, and `tree` is its work tree. They differ only for a removed submodule.

    The folder becomes a repository that borrows the user's objects, so a test that asks git for its root or
    its commit gets the right answer. `git worktree` is not used, since it leaves a record in the user's.
    """
    repository = repository or tree
    own = Path(repository, git.run(repository, "rev-parse", "--git-dir")).resolve()
    common = Path(repository, git.run(repository, "rev-parse", "--git-common-dir")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    git.run(
        folder, "init", "--quiet", "--template=", *(["--object-format=sha256"] if len(commit) > 40 else [])
    )
    (folder / ".git/objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
    (folder / ".git/HEAD").write_text(commit + "\n")
    if (common / "shallow").exists():
        shutil.copyfile(common / "shallow", folder / ".git/shallow")
    # The user's repository does the writing, since its configuration has the filters, such as that of LFS.
    options = [
        f"--git-dir={own}",
        f"--work-tree={folder}",
        *(word for each in _WHOLE for word in ("-c", each)),
    ]
    variables = {"GIT_INDEX_FILE": str(folder / ".git/index"), "GIT_LFS_SKIP_SMUDGE": "0"}
    try:
        git.run(folder, *options, "read-tree", "--no-recurse-submodules", commit, variables=variables)
        git.run(folder, *options, "checkout-index", "--all", "--force", "--index", variables=variables)
    except git.GitError as error:
        raise InputError(
            f"--infer-against: commit {commit[:10]} cannot be checked out. If it has Git LFS files, run "
            f"`git lfs fetch origin {commit[:10]}`.\ngit says: {error.stderr}"
        ) from None
    for line in git.names(folder, "ls-tree", "-r", commit):
        (mode, _, sha), name = line.partition("\t")[0].split(), line.partition("\t")[2]
        if mode == _SUBMODULE_MODE:
            _write_submodule(tree / name, own / "modules" / name, sha, folder / name)
        else:
            _replace_pointer(folder / name, tree / name, common)


def _write_submodule(tree: Path, git_dir: Path, commit: str, folder: Path) -> None:
    repository = tree if (tree / ".git").exists() else git_dir
    if not repository.exists():
        # The user has not initialised it, so the candidate does without it too.
        return
    if not git.has_commit(repository, commit):
        raise InputError(
            f"--infer-against: the submodule {tree} lacks commit {commit[:10]}, which the other revision "
            f"uses. Run `git fetch origin {commit}` in it."
        )
    write(tree, commit, folder, repository)


def _replace_pointer(file: Path, in_work_tree: Path, git_dir: Path) -> None:
    """Where no filter is set up, an LFS file may still be in git's store, or unchanged in the work tree."""
    if file.is_symlink() or not file.is_file() or file.stat().st_size > _MAX_POINTER_BYTES:
        return
    text = file.read_bytes()
    if text.startswith(LFS_POINTER) and (match := re.search(rb"oid sha256:([0-9a-f]{64})", text)):
        oid = match[1].decode()
        stored = git_dir / "lfs/objects" / oid[:2] / oid[2:4] / oid
        if stored.is_file():
            shutil.copyfile(stored, file)
        elif in_work_tree.is_file() and model_files.file_sha256(in_work_tree) == oid:
            shutil.copyfile(in_work_tree, file)
