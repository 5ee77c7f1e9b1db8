"""How much worse than the baseline a case may be."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_infer.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Tolerances:
    """The tolerances of one case. None means the check's own default."""

    paired: float = Settings.tolerance
    tail: float = Settings.tail_tolerance
    stored: float | None = None
    accuracy: float | None = None
    flag_prefix: str = "--infer-"
    """How the flags in a failure's advice start. The `compare` command has its own."""

    @classmethod
    def of(cls, settings: Settings) -> Tolerances:
        return cls(
            paired=settings.tolerance,
            tail=settings.tail_tolerance,
            stored=settings.stored_tolerance,
            accuracy=settings.accuracy_tolerance,
        )
