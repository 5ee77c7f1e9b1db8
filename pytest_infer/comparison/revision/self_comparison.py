"""Finds a case whose two sides loaded one and the same file, so that it was compared with itself."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pytest_infer.child import file_log
from pytest_infer.comparison.revision import loaded_files
from pytest_infer.comparison.revision.borrowing import Borrowing
from pytest_infer.comparison.revision.loaded_files import real_files
from pytest_infer.engine.runner import Runner

_DOCUMENTATION = (".md", ".rst", ".adoc")


def find(
    lent: Borrowing,
    runner: Runner,
    theirs: Mapping[str, Any],
    changed: Collection[str],
    title: str,
    *,
    trusts_no_change: bool,
) -> str | None:
    """Says so if both sides loaded one file, and nothing shows that they should.

    `theirs` is from `loaded_files.of_other_side`. `changed` are the files that differ between the sides.
    With `trusts_no_change`, a change of documents alone shows that they should.
    """
    lent.follow_candidate()
    for real in sorted(_loaded_by_both(lent, runner, theirs)):
        name = lent.files.name_of(real) or str(real)
        if name in changed:
            return (
                f"The test of {title} loaded {real}, which is the working tree's and has changed, so it "
                "would be compared with itself. Find that file relative to __file__, and not by an "
                "absolute path."
            )
        if real in real_files(theirs["written"]):
            return (
                f"The candidate loaded {real}, which the test of {title} wrote, so it was not measured. "
                "Delete that file, and have the test write it to tmp_path."
            )
        is_same = lent.is_same(name)
        if is_same or (
            is_same is None and trusts_no_change and _is_only_documentation(lent, theirs, changed)
        ):
            continue
        setting = (
            name if name == str(real) else os.path.relpath(lent.files.tree / name, lent.shared.ini_folder)
        )
        return "\n".join(
            [
                f"Both sides loaded {name}, which git does not track, so nothing shows what {title} had "
                "in its place. Add one of these lines to the ini file:",
                "  infer_prepare = COMMAND  # fetches or builds it in the other side's checkout",
                f"  infer_shared = {setting}  # it is the same for both sides",
                *lent.unfetched.values(),
            ]
        )
    return None


def _loaded_by_both(lent: Borrowing, runner: Runner, theirs: Mapping[str, Any]) -> set[Path]:
    named, written = real_files(theirs["named"]), real_files(theirs["written"])
    libraries = real_files(name for name in theirs["test"] if ".so" in Path(name).suffixes)
    ours = real_files([*loaded_files.named(runner), *loaded_files.of_engine(runner)])
    # The candidate's log lacks its collection and its scripts, which are taken to open the same files.
    also_ours = real_files(
        [*lent.candidate_opened, *file_log.read(), *theirs["collection"], *theirs["scripts"]]
    )
    both = (named | real_files(theirs["engine"]) | written) & ours
    both |= (_other_weights(lent, runner, theirs) | libraries) & (ours | also_ours)
    return {file for file in both if lent.files.name_of(file) or file in named or file in written}


def _other_weights(lent: Borrowing, runner: Runner, theirs: Mapping[str, Any]) -> set[Path]:
    """The weights that the other side's model may come from, though its engine did not report them."""
    named = real_files(theirs["named"])
    opened = real_files([*theirs["test"], *theirs["watched"]])
    if named and all(lent.is_committed(file) or lent.files.name_of(file) for file in named):
        # No fixture has made this model, so only what its own native code opened counts.
        opened = opened - real_files(theirs["test"]) if theirs["is_code"] else set()
    return real_files(loaded_files.weights_among(runner, map(str, opened)))


def _is_only_documentation(lent: Borrowing, theirs: Mapping[str, Any], changed: Collection[str]) -> bool:
    opened = {*theirs["test"], *theirs["engine"]}
    return all(
        name.lower().endswith(_DOCUMENTATION)
        and opened.isdisjoint((str(lent.checkout / name), str(lent.files.tree / name)))
        for name in changed
    )
