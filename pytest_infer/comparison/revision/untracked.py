"""Shows the other side the files that git does not track, such as data, through links.

Nothing is copied, and a folder that is untracked as a whole takes one link. The write guard in `startup/`
keeps the other side from changing a file through them.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath

from pytest_infer.comparison.revision import git
from pytest_infer.comparison.revision.startup._infer_write_guard import own_folders

# These hold interpreters, installed packages or tools' caches. No test takes its weights from them.
TOOLS = re.compile(r"\.git|\.dvc|__pycache__|node_modules|\.tox|\.nox|\.hypothesis|\.\w+_cache|.*\.egg-info")
_CONFIGURATION = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_MAX_NEIGHBOURS = 2000


@dataclass(frozen=True)
class Untracked:
    """What a work tree holds that git does not track. Get one from `scan`."""

    tree: Path
    entries: Sequence[str]
    """The files, links and whole folders that the other side may read."""
    folders: Sequence[str]
    """Those of them that are folders, or links to folders."""
    links: dict[str, Path]
    """Where each of those that is a link leads."""
    code: Sequence[str]
    """New Python and pytest configuration. That is part of the change, so the other side must lack it."""

    @property
    def outside(self) -> dict[str, Path]:
        """The links that lead out of the work tree, as to a store of models on another disk."""
        return {
            name: real
            for name, real in self.links.items()
            if not (real.is_relative_to(self.tree) or self.tree.is_relative_to(real))
        }

    def name_of(self, real: Path) -> str | None:
        """A file's name in the work tree, directly or through one of its links."""
        for name, root in {".": self.tree, **self.outside}.items():
            if real.is_relative_to(root):
                return PurePosixPath(name, real.relative_to(root)).as_posix()
        return None


def scan(tree: Path, excluded: Sequence[Path]) -> Untracked:
    """Lists the untracked entries, without looking into the folders that are ignored as a whole."""
    names: set[str] = set()
    code: list[str] = []
    for prefix in repositories(tree):
        listing = (tree / prefix, "ls-files", "--others")
        names |= {prefix + name.rstrip("/") for name in git.names(*listing, "--directory")}
        patterns = ("*.py", *(f":(glob)**/{name}" for name in _CONFIGURATION))
        code += [prefix + name for name in git.names(*listing, "--exclude-standard", "--", *patterns)]
    skipped = {path.relative_to(tree).as_posix() for path in excluded if path.is_relative_to(tree)}
    code = [name for name in code if not _is_a_tools(tree, name, skipped)]
    # These folders hold something that the other side must not see, so only their other entries are linked.
    mixed = {str(folder) for name in (*code, *skipped) for folder in PurePosixPath(name).parents}
    entries, pending = [], sorted(names - set(code))
    # Paths are plain text here, and each folder is listed once, since there may be 50,000 files in one.
    listing_of = cache(partial(_links_and_folders, tree))
    links, folders = {}, []
    while pending:
        parent, _, last = (name := pending.pop()).rpartition("/")
        if name in skipped or TOOLS.fullmatch(last):
            continue
        if name in mixed:
            pending += {f"{name}/{each.name}" for each in (tree / name).iterdir()} - set(code)
            continue
        links_here, folders_here = listing_of(parent)
        if last in folders_here and is_environment(f"{tree}/{name}"):
            continue
        entries.append(name)
        if last in folders_here:
            folders.append(name)
        if last in links_here:
            links[name] = Path(os.path.realpath(tree / name))
    return Untracked(tree, sorted(entries), sorted(folders), links, code)


def _links_and_folders(tree: Path, folder: str) -> tuple[set[str], set[str]]:
    links, folders = set(), set()
    with suppress(OSError), os.scandir(tree / folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                links.add(entry.name)
            with suppress(OSError):
                if entry.is_dir():
                    folders.add(entry.name)
    return links, folders


def link(untracked: Untracked, checkout: Path) -> None:
    """Brings the checkout's links up to date. A file that the commit has, or that it has made, stays."""
    tree = untracked.tree
    wanted = {name: f"{tree}/{name}" for name in untracked.entries}
    for name, real in untracked.links.items():
        if real.is_relative_to(tree):
            wanted[name] = str(checkout / real.relative_to(tree))
    for prefix in repositories(checkout):
        for name in (prefix + each for each in git.names(checkout / prefix, "ls-files", "--others")):
            target = _target_of(f"{checkout}/{name}")
            if target is None:
                continue
            if target == wanted.get(name):
                del wanted[name]
            elif name in wanted or (
                target == f"{tree}/{name}" and not any(str(each) in wanted for each in Path(name).parents)
            ):
                (checkout / name).unlink()
    is_own_folder = cache(partial(_is_own_folder, checkout=checkout))
    for name, target in wanted.items():
        if is_own_folder((place := f"{checkout}/{name}").rpartition("/")[0]):
            _link(target, place, checkout)


def link_surroundings(tree: Path, checkout: Path) -> None:
    """Makes the two folders above the checkout look like those above the work tree."""
    for ours, theirs in zip((checkout, checkout.parent), (tree, tree.parent), strict=True):
        link_neighbours(theirs.parent, ours.parent, [theirs])
        with suppress(FileExistsError):
            (ours.parent / theirs.name).symlink_to(ours.name)


def link_neighbours(folder: Path, into: Path, besides: Sequence[Path]) -> None:
    """Links the entries of a folder outside the work tree, so that a path such as `../datasets` is found."""
    with suppress(OSError):
        entries = [each for each in folder.iterdir() if each not in besides]
        # A crowded folder is a shared one, such as /tmp, where the plainest names are a user's own.
        for entry in sorted(entries, key=lambda each: len(each.name))[:_MAX_NEIGHBOURS]:
            with suppress(FileExistsError):
                (into / entry.name).symlink_to(entry)


def withdraw(checkout: Path, name: str) -> None:
    """Takes away the link through which the other side sees this file, so that it can have its own."""
    if os.path.lexists(checkout / name) and not (checkout / name).resolve().is_relative_to(checkout):
        cleared(checkout, name)


def cleared(checkout: Path, name: str) -> Path:
    """An empty place in the checkout, in folders that are its own."""
    place = own_folders(checkout / name, [checkout])
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.is_dir() and not place.is_symlink():
        shutil.rmtree(place)
    place.unlink(missing_ok=True)
    return place


def repositories(tree: Path, prefix: str = "") -> Iterator[str]:
    """The start of the paths in a repository, and in each of its submodules."""
    yield prefix
    if (tree / prefix / ".gitmodules").exists():
        for line in git.names(tree / prefix, "ls-files", "--stage"):
            name = prefix + line.partition("\t")[2]
            if line.startswith("160000") and (tree / name / ".git").exists():
                yield from repositories(tree, f"{name}/")


def is_environment(path: str) -> bool:
    return os.access(f"{path}/pyvenv.cfg", os.F_OK) or os.access(f"{path}/conda-meta", os.F_OK)


def _is_a_tools(tree: Path, name: str, skipped: set[str]) -> bool:
    folders = PurePosixPath(name).parents[:-1]
    return any(
        str(each) in skipped or TOOLS.fullmatch(each.name) or is_environment(f"{tree}/{each}")
        for each in folders
    )


def _target_of(path: str) -> str | None:
    try:
        return os.readlink(path)  # noqa: PTH115
    except OSError:
        return None


def _link(target: str, place: str, checkout: Path) -> None:
    """Where the checkout has a folder of that name already, it links what that folder lacks."""
    try:
        os.symlink(target, place)  # noqa: PTH211
    except FileExistsError:
        if _target_of(place) is None and Path(place).is_dir() and not Path(target).is_relative_to(checkout):
            with suppress(OSError):
                for entry in Path(target).iterdir():
                    _link(str(entry), f"{place}/{entry.name}", checkout)


def _is_own_folder(folder: str, checkout: Path) -> bool:
    """Makes the folder. False if the commit has a file or a link in its way."""
    if folder == str(checkout):
        return True
    if not _is_own_folder(folder.rpartition("/")[0], checkout) or os.path.islink(folder):  # noqa: PTH114
        return False
    if not os.path.lexists(folder):
        Path(folder).mkdir()
    return os.path.isdir(folder)  # noqa: PTH112
