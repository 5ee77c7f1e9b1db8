"""Finds a short list of items that passes a costly test, within the time allowed."""

from __future__ import annotations

from collections.abc import Callable, Sequence


class OutOfTime(Exception):
    """The test raises it when another trial would take too long."""


def fewest(ranked: Sequence[str], passes: Callable[[Sequence[str]], bool]) -> tuple[list[str] | None, bool]:
    """The shortest list that was seen to pass, and whether the search ran to its end.

    `ranked` has the likeliest items first. The empty list is known to fail, and the whole list is no answer.
    It doubles a list from the front until that passes, and then halves it as Junker's QuickXplain does, so
    k items among n take about k log n trials however poor the ranking is.
    """
    seen: dict[frozenset[str], bool] = {frozenset(): False}

    def holds(items: Sequence[str]) -> bool:
        if len(items) == len(ranked):
            return True
        if (key := frozenset(items)) not in seen:
            seen[key] = passes(sorted(items, key=ranked.index))
        return seen[key]

    def needed(given: list[str], candidates: list[str], *, check: bool) -> list[str]:
        """The candidates that `given` lacks in order to pass."""
        if check and holds(given):
            return []
        if len(candidates) == 1:
            return candidates
        likely, unlikely = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        late = needed(given + likely, unlikely, check=True)
        return needed(given + late, likely, check=bool(late)) + late

    try:
        size = 1
        while size < len(ranked) and not holds(ranked[:size]):
            size *= 2
        if ranked:
            holds(needed([], list(ranked[:size]), check=False))
        finished = True
    except OutOfTime:
        finished = False
    best = min((items for items, passed in seen.items() if passed), key=len, default=None)
    return None if best is None else sorted(best, key=ranked.index), finished
