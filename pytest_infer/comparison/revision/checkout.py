"""Writes a commit's files to a folder of their own, and says where the work tree differs from them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_infer.comparison.revision import git, lfs
from pytest_infer.errors import InputError
from pytest_infer.storage import atomic

_PROBE_BYTES = 1 << 20
_NAMES_PER_COMMAND = 200
# The user's own settings for these would leave files out, or write in the user's repository.
_WHOLE = git.settings(
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.fsmonitor=false",
    "core.hooksPath=/dev/null",
    "checkout.workers=1",
    "gc.auto=0",
    "maintenance.auto=false",
)
# The user's own settings for these may make git overlook an edit.
_WATCHFUL = git.settings("core.fsmonitor=false", "core.trustCtime=true", "core.checkStat=default")


def write(tree: Path, commit: str, folder: Path, git_dir: Path | None = None) -> None:
    """Writes a commit to `folder`, with its Git LFS files and its submodules.

    `git_dir` has the commit. It is needed only for a removed submodule, whose `tree` is gone.

    The folder becomes a repository that borrows the user's objects, so a test that asks git for its root or
    its commit gets the right answer. `git worktree` is not used, since it leaves a record in the user's.
    """
    own = git_dir or Path(git.run(tree, "rev-parse", "--absolute-git-dir"))
    user = git.borrowed(own, folder)
    folder.mkdir(parents=True, exist_ok=True)
    common = Path(folder, git.run(folder, *user, "rev-parse", "--git-common-dir")).resolve()
    try:
        _make_repository(folder, commit, common)
        # The user's repository does the writing, since it has the filters and the remotes. In a partial
        # clone, `read-tree -u` fetches all the missing files together.
        git.run(
            folder,
            *(*user, *_WHOLE, *lfs.NO_FILTER),
            *("read-tree", "--reset", "-u", "--no-recurse-submodules", commit),
            variables={"GIT_INDEX_FILE": str(folder / ".git/index")},
        )
    except git.GitError as error:
        _require_room(folder)
        fix = "Mend what git reports, or name another revision."
        if "promisor" in error.stderr:
            fix = "This partial clone lacks some of its files, so check that `git fetch` works here."
        raise InputError(
            f"--infer-against: commit {commit[:10]} cannot be checked out. {fix}\ngit says: {error.stderr}"
        ) from None
    entries = git.entries(folder, commit)
    lfs.fill(folder, entries, commit, tree, own, common)
    for name, (mode, sha) in entries.items():
        if mode == git.SUBMODULE_MODE:
            _write_submodule(tree / name, own / "modules" / name, sha, folder / name)


def left_out(tree: Path) -> list[str]:
    """The Git LFS files and submodules that the work tree does without, and so a checkout may too.

    A checkout is of no use once the user has fetched one of them, so this belongs in its key in the cache.
    """
    names = lfs.not_pulled(tree)
    for name, (_, mode, _) in _index(tree).items():
        if mode == git.SUBMODULE_MODE:
            inner = tree / name
            names += [f"{name}/{each}" for each in left_out(inner)] if _is_repository(inner) else [name]
    return sorted(names)


def changed_files(tree: Path, commit: str, checkout: Path) -> list[str]:
    """The files that either side tracks and whose content differs, with those of submodules.

    The work tree is compared with git's objects, since tests may have written in the checkout. A file that a
    sparse checkout leaves out counts as what the index has for it.
    """
    base, index = git.entries(tree, commit), _index(tree)
    # This lists whatever may differ. `git diff` would find out, and write what it found to the index.
    command = ("diff-index", "-z", "--name-only", "--no-renames", "--ignore-submodules=all", commit, "--")
    listed = set(git.run(tree, *_WATCHFUL, *lfs.NO_FILTER, *command).split("\0")) - {""}
    # git does not look at a file that is marked assume-unchanged or skip-worktree.
    suspects = listed | {name for name, (tag, _, _) in index.items() if tag != "H"}
    modules = {name for name, (mode, _) in base.items() if mode == git.SUBMODULE_MODE}
    modules |= {name for name, (_, mode, _) in index.items() if mode == git.SUBMODULE_MODE}
    is_sparse = git.run(tree, "config", "--type=bool", "--default=false", "core.sparseCheckout") == "true"

    changed: set[str] = set()
    files: dict[str, str] = {}
    for name in suspects | modules:
        old, (tag, mode, sha) = base.get(name), index.get(name, ("", "", ""))
        path = tree / name
        if is_sparse and tag.upper() == "S" and not os.path.lexists(path):
            is_same = old == (mode, sha)
        elif name in modules:
            changed.update(_changed_in_submodule(name, path, checkout / name, old, (mode, sha)))
            continue
        elif old is None:
            is_same = not os.path.lexists(path)
        elif old[0] == git.LINK_MODE:
            is_same = _link_target(path) == git.run(tree, "cat-file", "blob", old[1])
        elif is_same := os.access(path, os.R_OK) and path.is_file() and not path.is_symlink():
            files[name] = old[1]
        if not is_same:
            changed.add(name)
    return sorted(changed.union(_with_other_content(tree, files)))


def _make_repository(folder: Path, commit: str, common: Path) -> None:
    # The defaults of both formats depend on git's release and on the user's settings.
    formats = {
        "GIT_DEFAULT_HASH": "sha256" if len(commit) > 40 else "sha1",
        "GIT_DEFAULT_REF_FORMAT": "files",
    }
    git.run(folder, "init", "--quiet", "--template=", variables=formats)
    (folder / ".git/objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
    (folder / ".git/HEAD").write_text(commit + "\n")
    if (common / "shallow").exists():
        shutil.copyfile(common / "shallow", folder / ".git/shallow")


def _require_room(folder: Path) -> None:
    """Raises the OSError of a full disk or quota. git says only that it was "unable to write" a file."""
    probe = atomic.partial_in(folder)
    try:
        probe.write_bytes(os.urandom(_PROBE_BYTES))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(probe)) from None
    finally:
        probe.unlink(missing_ok=True)


def _write_submodule(tree: Path, git_dir: Path, commit: str, folder: Path) -> None:
    if _is_repository(tree):
        git_dir = Path(git.run(tree, "rev-parse", "--absolute-git-dir"))
    if not git_dir.exists():
        # The user has not initialised it, so the candidate does without it too.
        return
    if not git.has_commit(git_dir, commit):
        fix = f"Run `git fetch origin {commit}` in it."
        if not _is_repository(tree):
            fix = f"Run `git --git-dir={git_dir} --work-tree=. fetch origin {commit}`."
        raise InputError(
            f"--infer-against: the submodule {tree} lacks commit {commit[:10]}, which the other revision "
            f"uses. {fix}"
        )
    write(tree, commit, folder, git_dir)


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def _index(tree: Path) -> dict[str, tuple[str, str, str]]:
    """The tag of `ls-files -v`, the mode and the object of each entry of the index."""
    rows = (line.split("\t", 1) for line in git.names(tree, "ls-files", "-v", "--stage"))
    return {name: (tag, mode, sha) for fields, name in rows for tag, mode, sha, _ in [fields.split()]}


def _link_target(path: Path) -> str | None:
    try:
        return os.readlink(path)  # noqa: PTH115 - Path.readlink would tidy the text.
    except OSError:
        return None


def _changed_in_submodule(
    name: str, tree: Path, checkout: Path, old: tuple[str, str] | None, new: tuple[str, str]
) -> list[str]:
    """Its files that differ. The submodule itself is named too if only one side has it."""
    here, there = _is_repository(tree), _is_repository(checkout)
    if here and there and old:
        return [f"{name}/{each}" for each in changed_files(tree, old[1], checkout)]
    inner = [*(_index(tree) if here else ()), *(git.entries(checkout, old[1]) if there and old else ())]
    return [name, *(f"{name}/{each}" for each in inner)] if inner or old != new else []


def _with_other_content(tree: Path, blobs: Mapping[str, str]) -> list[str]:
    """The files that do not hold the blob that is given for each."""
    pointers = lfs.pointers_among(tree, blobs)
    names = [name for name in blobs if not (name in pointers and pointers[name].describes(tree / name))]
    # A file is the same as it stands, or after git has converted its line ends or filtered it.
    for options in (["--no-filters"], []):
        hashes = _hashes(tree, names, options)
        names = [name for name, sha in zip(names, hashes, strict=True) if sha != blobs[name]]
    return names


def _hashes(tree: Path, names: Sequence[str], options: Sequence[str]) -> list[str]:
    command = (*lfs.NO_FILTER, *git.settings("core.safecrlf=false"), "hash-object", *options, "--")
    batches = (names[at : at + _NAMES_PER_COMMAND] for at in range(0, len(names), _NAMES_PER_COMMAND))
    return [sha for batch in batches for sha in git.run(tree, *command, *batch).split()]
