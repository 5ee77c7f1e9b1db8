"""What a saved baseline needs to know about the project's commits. Without git, it knows none."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pytest_infer.comparison.revision import git
from pytest_infer.errors import InputError
from pytest_infer.verdicts.acceptance import TRAILER, Acceptances


@dataclass(frozen=True)
class Head:
    """The commit that a run is on."""

    commit: str
    is_clean: bool
    """True if that commit has all of the code that runs."""


class Commits:
    """The repository around a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._acceptances: dict[str, Acceptances | None] = {}

    def head(self, baseline: Path) -> Head | None:
        """The present commit. A change inside the `baseline` folder itself leaves it clean."""
        if not (commit := self._asked("rev-parse", "--verify", "HEAD")):
            return None
        tree = git.work_tree(self._folder)
        changes = git.names(tree, "status", "--porcelain", "--no-renames", "--untracked-files=no")
        names = [line[3:] for line in changes] + git.names(
            tree, "ls-files", "-o", "--exclude-standard", "*.py"
        )
        return Head(commit, all((tree / name).is_relative_to(baseline.resolve()) for name in names))

    def has(self, commit: str | None) -> bool:
        return commit is not None and self.acceptances_since(commit) is not None

    def acceptances_since(self, commit: str) -> Acceptances | None:
        """What the later commits accept. None if the repository lacks this one."""
        if commit not in self._acceptances:
            known = self._asked(
                "rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}"
            )
            messages = self._messages_since(known) if known else None
            self._acceptances[commit] = None if messages is None else Acceptances.in_messages(messages)
        return self._acceptances[commit]

    def _messages_since(self, base: str) -> str | None:
        """The later commits' messages, without the lines that a squash has already brought into `base`."""
        log = ("log", "--no-show-signature", "--regexp-ignore-case", f"--grep={TRAILER}")
        if (
            listed := self._asked(*log, "-z", "--reverse", "--format=%H %ct %B", f"{base}..HEAD", "--")
        ) is None:
            return None
        lines: list[str] = []
        for commit, time_s, message in (each.split(" ", 2) for each in listed.split("\0") if each):
            merged = self._asked(*log, f"--since=@{time_s} +0000", "--format=%B", base, f"^{commit}", "--")
            spent = {line.strip(" \t*-") for line in (merged or "").splitlines()}
            lines += [line for line in message.splitlines() if line.strip(" \t*-") not in spent]
        return "\n".join(lines)

    def last_change_of(self, file: Path) -> str | None:
        """The commit that last changed a tracked file. A shallow clone cannot tell."""
        if self._asked("rev-parse", "--is-shallow-repository") != "false":
            return None
        arguments = ("-1", "--no-show-signature", "--format=%H", "--", f":(literal){file.resolve()}")
        return self._asked("log", *arguments) or None

    def _asked(self, *arguments: str) -> str | None:
        try:
            return git.run(self._folder, *arguments)
        except InputError:
            return None
