"""Gives the other side the work tree's ignored and untracked files, such as weights and data."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from filelock import FileLock

from pytest_infer.comparison.revision import git
from pytest_infer.storage import atomic

Stamps = dict[str, list[int]]
"""For each file, by its path in the work tree: its size, and the time of its last change in ns."""

# These hold interpreters, installed packages or tools' caches. No test takes its weights from them.
_TOOLS = re.compile(r"\.git|__pycache__|node_modules|\.tox|\.nox|\.hypothesis|\.\w+_cache|.*\.egg-info")
_CONFIGURATION = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_COPY_BUDGET_BYTES = 10**9


def scan(tree: Path, excluded: Sequence[Path]) -> tuple[Stamps, list[str]]:
    """The files to share, and the change's own new code, which the other side must lack."""
    shared: Stamps = {}
    code = []
    for repository in _repositories(tree):
        listing = ("ls-files", "--others", "--exclude-standard", "--directory")
        # An untracked folder is listed whole, so it takes the second list to know what is ignored inside it.
        ignored = {name.rstrip("/") for name in git.names(repository, *listing, "--ignored")}
        for entry in sorted({*(name.rstrip("/") for name in git.names(repository, *listing)), *ignored}):
            for file in _files_under(repository / entry, excluded):
                inner = PurePosixPath(file.relative_to(repository))
                is_ignored = any(str(each) in ignored for each in (inner, *inner.parents))
                name = file.relative_to(tree).as_posix()
                if not is_ignored and (file.suffix == ".py" or file.name in _CONFIGURATION):
                    code.append(name)
                elif os.path.lexists(file):
                    status = file.stat() if file.is_file() else file.lstat()
                    shared[name] = [status.st_size, status.st_mtime_ns]
    return shared, code


def mirror(tree: Path, stamps: Stamps, checkout: Path) -> None:
    """Brings the checkout's copies up to date. A file that the commit has, or its tests wrote, stays.

    A test that writes to a link would change the user's file, so files are copied, within a budget.
    """
    manifest = checkout.with_name("mirrored.json")
    with FileLock(manifest.with_suffix(".lock")):
        known: Stamps = json.loads(manifest.read_text(encoding="utf-8")) if manifest.exists() else {}
        stale = [name for name in known if known[name] != stamps.get(name)]
        for name in stale:
            (checkout / name).unlink(missing_ok=True)
        wanted = [name for name in stamps if not os.path.lexists(checkout / name)]
        wanted = [name for name in wanted if not _is_behind_a_file(checkout, name)]
        if not (stale or wanted):
            return
        # They are listed as out of date first, so that a kill leaves no partial copy that passes for a
        # whole one.
        kept = {name: stamp for name, stamp in known.items() if name not in stale}
        atomic.write_text(manifest, json.dumps(kept | {name: [] for name in wanted}))
        linked = _linked_folders(stamps)
        for name in wanted:
            _place(
                tree, checkout, name, link=PurePosixPath(name).parent in linked and not name.endswith(".py")
            )
        atomic.write_text(manifest, json.dumps(kept | {name: stamps[name] for name in wanted}))


def _repositories(tree: Path) -> Iterator[Path]:
    yield tree
    if (tree / ".gitmodules").exists():
        for line in git.names(tree, "ls-files", "--stage"):
            if line.startswith("160000") and (tree / (name := line.partition("\t")[2]) / ".git").exists():
                yield from _repositories(tree / name)


def _files_under(path: Path, excluded: Sequence[Path]) -> Iterator[Path]:
    if _TOOLS.fullmatch(path.name) or path in excluded or not os.access(path, os.R_OK):
        return
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir() and not any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
        for child in sorted(path.iterdir()):
            yield from _files_under(child, excluded)


def _is_behind_a_file(checkout: Path, name: str) -> bool:
    """True if the commit has a file or a link where the work tree has one of this file's folders."""
    folders = (checkout / parent for parent in PurePosixPath(name).parents)
    return any(folder.is_symlink() or folder.is_file() for folder in folders)


def _linked_folders(stamps: Mapping[str, Sequence[int]]) -> set[PurePosixPath]:
    """The largest folders. Each is linked whole, since an ONNX file must lie beside its external data."""
    sizes: defaultdict[PurePosixPath, int] = defaultdict(int)
    for name, (size, _) in stamps.items():
        sizes[PurePosixPath(name).parent] += size
    linked, total = set(), 0
    for folder in sorted(sizes, key=sizes.__getitem__):
        if (total := total + sizes[folder]) > _COPY_BUDGET_BYTES:
            linked.add(folder)
    return linked


def _place(tree: Path, checkout: Path, name: str, *, link: bool) -> None:
    source, target = tree / name, checkout / name
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        real = source.resolve()
        target.symlink_to(checkout / real.relative_to(tree) if real.is_relative_to(tree) else real)
    elif link:
        target.symlink_to(source)
    elif source.exists():
        shutil.copy2(source, target)
