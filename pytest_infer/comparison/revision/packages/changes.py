"""Finds the packages whose pins a change has moved, and the modules by which they are imported."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from pytest_infer.comparison.revision import git
from pytest_infer.comparison.revision.packages import pins
from pytest_infer.comparison.revision.packages.pins import Pin
from pytest_infer.errors import InputError

# Both sides run the candidate's pytest and plugins, and so the libraries that those work with.
_HARNESS = {
    *("pytest", "pluggy", "iniconfig", "packaging", "pygments", "exceptiongroup", "tomli", "coverage"),
    *("execnet", "filelock", "msgspec", "tabulate", "webencodings", "uv"),
}


@dataclass(frozen=True)
class Change:
    """A package that the two sides pin differently."""

    base: Pin
    modules: Sequence[str]
    is_removed: bool = False
    """True if the candidate neither pins nor has it, so that `modules` is a guess."""
    unmet: Pin | None = None
    """The candidate's pin, if the version that is installed is still the baseline's."""


def is_harness(name: str) -> bool:
    return name in _HARNESS or name.startswith("pytest-")


def installed_in(*folders: Path) -> dict[str, Distribution]:
    """The packages in these folders, or on this interpreter's path. The first of a name is imported."""
    found = distributions(path=list(map(str, folders))) if folders else distributions()
    return {canonicalize_name(name): each for each in reversed(list(found)) if (name := each.name)}


def both_sides(tree: Path, commit: str) -> tuple[list[Pin], list[Pin]]:
    """The pins of the commit and of the work tree. Both are empty if no file that holds any has changed."""
    listed = set(git.names(tree, "ls-tree", "-r", "--name-only", commit))

    def in_work_tree(name: str) -> bytes | None:
        try:
            return (tree / name).read_bytes()
        except OSError:
            return None

    def in_commit(name: str) -> bytes | None:
        if name not in listed:
            return None
        if (tree / name).is_symlink():
            return in_work_tree(name)
        # git.run drops a last line feed, which in UTF-16 would leave half a character.
        content = os.fsencode(git.run(tree, "cat-file", "blob", f"{commit}:{name}"))
        return content + b"\n" if content.endswith(b"\0") and len(content) % 2 else content

    base, candidate = pins.texts(listed, in_commit), pins.texts(git.names(tree, "ls-files"), in_work_tree)
    if base == candidate:
        return [], []
    try:
        return pins.parse(base, tree), pins.parse(candidate, tree)
    except InputError as error:
        raise InputError(
            f"The pins of commit {commit[:10]} cannot be compared with the work tree's, because {error}. "
            "Write it again with its tool, or give --infer-baseline-python=PATH, an interpreter with that "
            "commit's packages."
        ) from None


def between(
    base: Sequence[Pin], candidate: Sequence[Pin], installed: Mapping[str, Distribution]
) -> dict[str, Change]:
    """The changes, by the package's name. A package that only the candidate pins is the same for both."""
    found = {}
    added = {pin.name for pin in candidate} - {pin.name for pin in base}
    for name in sorted({pin.name for pin in set(base) - set(candidate) if not is_harness(pin.name)}):
        theirs, ours = (_exact_first(side, name) for side in (base, candidate))
        if name in installed:
            if change := _of_installed(theirs, ours, installed[name]):
                found[name] = change
        elif not ours:
            # onnxruntime-gpu and onnxruntime, like opencv-python and its headless build, share their modules.
            family = (each for each in added & installed.keys() if each.split("-")[0] == name.split("-")[0])
            modules = {name.replace("-", "_"), *(m for each in family for m in _modules(installed[each]))}
            found[name] = Change(theirs[0], sorted(modules), is_removed=True)
    return found


def _exact_first(side: Sequence[Pin], name: str) -> list[Pin]:
    return sorted((pin for pin in side if pin.name == name), key=lambda pin: not pin.is_exact)


def _of_installed(theirs: Sequence[Pin], ours: Sequence[Pin], installed: Distribution) -> Change | None:
    """Where files disagree, the one that pins what is installed is taken to describe this environment."""
    version = installed.version
    gone = [pin for pin in theirs if str(pin) not in {str(own) for own in ours if own.file == pin.file}]
    unmet = [pin for pin in gone if not pin.admits(version)]
    in_use = {pin.file for pin in ours if pin.is_exact and (pin.url or pin.admits(version))}
    if moved := [pin for pin in unmet if pin.file in in_use]:
        return Change(moved[0], sorted(_modules(installed)))
    if in_use & {pin.file for pin in theirs}:
        return None
    # A pin that only moved to another file is no change.
    if unmet := [pin for pin in unmet if str(pin) not in map(str, ours)]:
        return Change(unmet[0], sorted(_modules(installed)))
    new = [pin for pin in ours if str(pin) not in map(str, theirs) and not pin.admits(version)]
    return Change(gone[0], sorted(_modules(installed)), unmet=new[0]) if gone and new and not in_use else None


def _modules(distribution: Distribution) -> set[str]:
    """Its outermost packages and modules, such as `numpy` or `google.protobuf`."""
    named = (distribution.read_text("top_level.txt") or distribution.name.replace("-", "_")).split()
    return set(_outermost(distribution)) or set(named)


def _outermost(distribution: Distribution) -> Iterator[str]:
    files = [file for file in distribution.files or () if file.suffix in (".py", ".so", ".pyd")]
    packages = {file.parts[:-1] for file in files if file.name == "__init__.py"}
    for file in files:
        parts = (*file.parts[:-1], file.name.partition(".")[0])
        outer = next((parts[:depth] for depth in range(1, len(parts)) if parts[:depth] in packages), parts)
        if all(part.isidentifier() for part in outer):
            yield ".".join(outer)
