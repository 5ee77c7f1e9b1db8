"""The two protocols of a comparison. Each has three forms: none, a saved folder, and a git revision.

A pytest process chooses its `BaselineSource` once. That gives each test the `Baseline` of its own case.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts.acceptance import Acceptances
from pytest_infer.verdicts.match import Match
from pytest_infer.verdicts.renames import Rename
from pytest_infer.verdicts.tolerances import Tolerances

if TYPE_CHECKING:
    from pytest_infer.backends.protocol import Arrays
    from pytest_infer.comparison.folder.store import Saving
    from pytest_infer.engine.runner import Runner
    from pytest_infer.engine.spec import Build

SavingCommand = Callable[[Path], Sequence[str]]
"""Gives the command that saves one case into the baseline at a path, with this run's other flags."""


class Baseline(Protocol):
    """What one case is compared with: its entry, its models and its inputs. Call `prepare()` first."""

    title: str
    """What messages call it, such as "the baseline" or "main (1a2b3c4d5e)"."""
    commit: str | None
    """The commit that it is, or that its entry was last saved at."""
    is_stored: bool
    """True if an earlier run measured it, perhaps on another machine. False if this run does."""
    former_test: str | None
    """The test that stands for this case there, where that is not its own."""
    same_samples: bool
    """True if it is known to have had the candidate's samples, whatever their fingerprints say."""
    failure: str | None
    """Why its own test gave no full result, if that ran now and failed or skipped."""
    skipped: bool
    """True if its own test ran now and skipped."""
    tolerances: Tolerances | None
    """Its own test's tolerances, if those are known."""
    acceptances: Acceptances | None
    """What the commits since it accept. None if they are not known, so that no commit can accept anything."""

    def prepare(self) -> Sequence[str]:
        """Finds the case's entry, and returns notes. This is the one step that may run another pytest."""

    def match(self) -> Match | None:
        """The case's entry, or why it has none. None if this run compares nothing."""

    def renew(self, failed: Sequence[Check]) -> bool:
        """Measures it again if it came from a cache. True if these checks must then be made again."""

    def doubt(self, *, as_of_a_save: bool = False) -> str | None:
        """Why it may not be the other side at all, from what both sides have loaded so far.

        With `as_of_a_save`, it stands for an earlier run, since which any untracked file may have changed.
        """

    def at_commit(self, commit: str) -> tuple[Baseline | None, Sequence[str]]:
        """The prepared baseline of the commit that made one of its measurements, or notes on why not."""

    def kept_model(self, sha256: str | None) -> Path | None:
        """One of its model files, verified, or None if it does not have that."""

    def build_for(self, label: str) -> Build | None:
        """What it timed under this label, ready to load beside the candidate. None if that is not at hand."""

    def inputs_for(self, label: str) -> Sequence[Arrays] | None:
        """The batches that its own code made of the candidate's samples, if it has those."""

    def is_unchanged(self, label: str, batches: Sequence[Arrays]) -> bool:
        """True if it is known to do the very same work as the candidate, so that pairs would show nothing."""

    def close(self) -> None:
        """Ends what it kept running for this case, such as the server of another revision's fixture."""


class BaselineSource(Protocol):
    """What a whole run is compared with."""

    is_selected_alike: bool
    """True if its cases were collected by this run's command. Other jobs may have saved a folder's."""

    def cases(self, *, will_measure: bool) -> list[Result]:
        """Its cases. One that is costly to list may give none to a run that will not measure."""

    def for_case(self, runner: Runner, result: Result, rename: Rename | None) -> Baseline:
        """The baseline of one case. `rename` names the test that may stand for it."""

    def how_to_accept(self, saving: SavingCommand) -> str:
        """How to accept a failure that no commit can accept."""

    def runs(self, test: str) -> bool:
        """False if it skips this test too. That may take running the test there."""

    def missing(self, ran: Sequence[Result], reasons: Mapping[str, str]) -> list[Result]:
        """Its cases that a complete run did not cover. `reasons` says, by test, why one did not run."""

    def require_a_match(self, results: Sequence[Result]) -> None:
        """Raises an InputError if the results show that this is the wrong baseline for the run."""

    def save(self, saving: Saving) -> int:
        """Saves a baseline as `store.save` does, and returns how many of its entries changed."""

    def for_workers(self) -> dict[str, Any]:
        """What xdist's workers need in order to compare with the same thing."""

    def close(self) -> None: ...
