"""Finds a class whose name is written in two ways, such as `cat` and `Cat`."""

from __future__ import annotations

from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.storage.text import composed, fold

_MAX_CLASSES = 1000
_MAX_FORMS = 100_000


class Spellings:
    """Collects a dataset's labels, to find a class that is spelt in two ways.

    Labels count as classes only if they are few and repeat. In transcripts and single letters, a
    difference in case is meaningful. Two ways to store an accent look the same, so they are no mistake.
    """

    def __init__(self) -> None:
        self._first: dict[str, tuple[int, str]] = {}
        self._count = 0
        self._clash: str | None = None
        self._forms: dict[str, str] = {}
        self.in_both_forms: set[str] = set()
        """The labels that occur with their accents both joined and apart, as they are when joined."""

    def see(self, line: int, label: str) -> None:
        self._count += 1
        written, label = label, composed(label)
        is_tracked = not label.isascii() and (label in self._forms or len(self._forms) < _MAX_FORMS)
        if is_tracked and self._forms.setdefault(label, written) != written:
            self.in_both_forms.add(label)
        if len(label) > 1 and len(self._first) <= _MAX_CLASSES:
            first_line, first = self._first.setdefault(fold(label), (line, label))
            if label != first and not self._clash:
                self._clash = (
                    f"line {line}: the label is {label!a:.60}, but {first!a:.60} on line {first_line}"
                )

    def require_one_each(self, path: Path, otherwise: str) -> None:
        if self._clash and len(self._first) <= min(_MAX_CLASSES, self._count / 2):
            raise InputError(f"{path}, {self._clash}. Spell each class in one way, or {otherwise}.")
