"""Where one spec is built and loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_infer.backends.protocol import Case
from pytest_infer.engine.spec import CaseSpec

if TYPE_CHECKING:
    from pytest_infer.engine.boards.board import Board


@dataclass(frozen=True)
class Site:
    """A leased device, on this machine or on a board."""

    case: Case
    """What the backend is told, which names the device."""
    cpus: Sequence[int]
    board: Board | None = None


Locate = Callable[[CaseSpec], Site]
"""Gives a spec's site. It leases the device first, if the test does not hold it yet."""
