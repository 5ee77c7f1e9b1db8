"""What one run produced, as reports and results files hold it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_infer.results.schema import Result


@dataclass(frozen=True)
class Run:
    """The results of one run, and the facts that belong to the run as a whole.

    pytest's controller makes one when a session ends, and `results_file.read` gives one back. Every report
    format is given a `Run` and nothing else about the run, so a new fact about a run is a field here.
    """

    results: Sequence[Result]
    machine: Mapping[str, str] = field(default_factory=dict)
    """The machine of each measured result that does not name its own."""
    missing: Sequence[Result] = ()
    """The baseline's entries that the run should have covered and did not.

    Each has the outcome "missing", the fields that name its case, no metrics, and the reason in `message`.
    """
    unused_limits: Sequence[str] = ()
    """The limits that covered no case that ran."""
    incomplete: str | None = None
    """Why the run did not finish, or None if it did. It is written in whole sentences."""
    used_limits: Sequence[str] = ()
    """The limits that covered a case. A merge needs them to tell which limits no job used."""

    @property
    def is_empty(self) -> bool:
        """True if a report would have nothing to say."""
        return not (self.results or self.missing or self.unused_limits or self.incomplete)


def as_missing(entry: Result, reason: str) -> Result:
    """An item of `Run.missing` for a saved result."""
    names = ("id", "test", "model", "backend", "precision", "batch", "threads", "target", "source")
    return Result(**{name: getattr(entry, name) for name in names}, outcome="missing", message=reason)
