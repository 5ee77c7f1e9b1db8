"""How numbers, counts, lists and users' text appear in messages and reports."""

from __future__ import annotations

from collections.abc import Sequence


def figure(value: float) -> str:
    """A number in about four significant digits, with no exponent in the everyday range."""
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:.0f}" if abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:#.4g}" if value else "0"


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count} {one if count == 1 else several or one + 's'}"


def listed(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first `most` items and a count of the rest, such as "a, b and 3 more"."""
    rest = len(items) - most
    before_count = separator if "\n" in separator else " "
    return separator.join(items[:most]) + (f"{before_count}and {rest} more" if rest > 0 else "")


def printable(text: str) -> str:
    """Users' text with its control characters escaped, so that it cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """As `printable`, for a message that has line breaks and tabs of its own."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def percent(share: float) -> str:
    """A relative change, as every message and report writes it."""
    return f"{round(share * 100, 1 if abs(share) < 0.1 else 0) + 0.0:+.{1 if abs(share) < 0.1 else 0}f}%"


def signed(change: float) -> str:
    """An absolute change, as every message and report writes it."""
    return f"{change:+.4g}" if change else "0"


def duration(seconds: float) -> str:
    """A rough time, such as "40 s" or "3 min"."""
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
