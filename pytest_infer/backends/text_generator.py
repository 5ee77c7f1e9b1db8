"""What an engine offers if its model generates text."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    """One generation."""

    prompt: str
    max_tokens: int
    timeout_s: float
    timed: bool = False


class TextGenerator(ABC):
    """Streams generations. Several threads may use it at once."""

    caches_prompts = True
    """False only where a prompt that comes again is known to be computed again."""
    yields_chunks = False
    """True if an item may hold several tokens. The stream must then check their count itself.

    An empty item is an event with no text, which can only end the request.
    """
    warm_up_requests = 1
    notes: Sequence[str] = ()

    @abstractmethod
    def stream(self, request: Request) -> Iterator[Any]:
        """Yields each token as soon as it is computed."""

    def text_of(self, tokens: Sequence[Any]) -> str:
        """Joins text or bytes. Other tokens, such as ids, are listed with spaces between them."""
        if all(isinstance(token, bytes) for token in tokens):
            return b"".join(tokens).decode(errors="replace")
        return ("" if all(isinstance(token, str) for token in tokens) else " ").join(map(str, tokens))
