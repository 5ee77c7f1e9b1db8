"""What one run produced, as reports and results files hold it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_infer.results.schema import Result


@dataclass(frozen=True, kw_only=True)
class Origin:
    """When a run started and on which commit, if it recorded that. Times are ISO 8601, in UTC."""

    time: str | None = None
    commit: str | None = None
    commit_time: str | None = None
    edited: bool = False
    """True if tracked files differed from the commit."""

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value}

    @property
    def short_commit(self) -> str:
        return f"{(self.commit or ''):.7}" + ("+" if self.edited else "")

    def __str__(self) -> str:
        edits = ", with edits" if self.edited else ""
        place = f" on commit {self.commit:.7}{edits}" if self.commit else ""
        return f"Run at {(self.time or '')[:16].replace('T', ' ')} UTC{place}"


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
    skipped: Sequence[Result] = ()
    """The cases that skipped before they began, as by a marker. Each has only its id and the reason."""
    origin: Origin = Origin()
    unjudged: Sequence[str] = ()
    """Why the run fails although no case did: a test or a limit whose cases all skipped as unsupported."""
    earlier: Sequence[Run] = ()
    """For a report of a history, the runs before this one, oldest first. No results file holds these."""

    @property
    def lost(self) -> list[Result]:
        """The missing entries that nothing accepts, which fail the run."""
        return [entry for entry in self.missing if not entry.accepted]

    @property
    def idle_limits(self) -> Sequence[str]:
        """The unused limits that a report lists. A run that ended early may not have reached their tests."""
        return () if self.incomplete else self.unused_limits

    @property
    def lacks_evidence(self) -> bool:
        return bool(self.lost or self.unjudged)

    @property
    def is_empty(self) -> bool:
        """True if a report would have nothing to say."""
        return not (self.results or self.missing or self.unused_limits or self.incomplete)


def as_missing(entry: Result, reason: str) -> Result:
    """An item of `Run.missing` for a saved result."""
    names = ("id", "test", "model", "backend", "precision", "batch", "threads", "target", "source")
    return Result(**{name: getattr(entry, name) for name in names}, outcome="missing", message=reason)
