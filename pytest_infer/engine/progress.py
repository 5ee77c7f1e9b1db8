"""How long work says what it is doing."""

from __future__ import annotations

import time

from pytest_infer.wording import duration


class Progress:
    """Shows nothing. The terminal and the commands override what they need."""

    _counted = (0, 0.0)
    """The first count of the present step, and when that was."""

    def begin_case(self, name: str, cases: int) -> None:
        """Says which case starts. `cases` is how many this process runs in all, or 0 if that is not known."""

    def show(self, text: str) -> None:
        """Says what is being done."""

    def count(self, verb: str, done: int, total: int, unit: str) -> None:
        """Says how far a step has got, and from its pace so far how long is left."""
        now_s = time.monotonic()
        if not 0 < self._counted[0] < done:
            self._counted = done, now_s
        first, start_s = self._counted
        left = (
            f", about {duration((now_s - start_s) * (total - done) / (done - first))} left"
            if done > first
            else ""
        )
        self._counted = self._counted if done < total else (0, 0.0)
        self.show(f"{verb} {done} of {total} {unit}{left}")

    def waiting(self, text: str) -> None:
        """Says that another run holds the device."""
        self.show(text)

    def tick(self) -> None:
        """Is called a few times a second while an engine works."""

    def clear(self) -> None:
        """Removes what was shown."""
