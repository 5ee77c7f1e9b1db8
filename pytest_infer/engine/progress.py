"""How long work says what it is doing."""

from __future__ import annotations


class Progress:
    """Shows nothing. The terminal and the commands override what they need."""

    def show(self, text: str) -> None:
        """Says what is being done."""

    def waiting(self, text: str) -> None:
        """Says that another run holds the device."""
        self.show(text)

    def tick(self) -> None:
        """Is called a few times a second while an engine works."""

    def clear(self) -> None:
        """Removes what was shown."""
