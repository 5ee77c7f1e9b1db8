"""What an engine offers if its model generates text."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

# RFC 7464 puts this control character before a JSON text.
_BEFORE_JSON = "\x1e"

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Prompt:
    """A text or a chat, with any further fields of its request. It is stored and sent as `str(prompt)`."""

    content: str | Messages
    fields: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Prompt:
        return cls(*json.loads(text[1:])) if text.startswith(_BEFORE_JSON) else cls(text)

    def __str__(self) -> str:
        if isinstance(self.content, str) and not (self.fields or self.content.startswith(_BEFORE_JSON)):
            return self.content
        return _BEFORE_JSON + json.dumps([self.content, self.fields])

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content

    @property
    def words(self) -> int:
        return sum(
            len(text.split()) for each in self.messages if isinstance(text := each.get("content"), str)
        )

    def tagged(self, tag: str) -> Prompt:
        """The prompt with `tag` before its first word."""
        if isinstance(self.content, str):
            return replace(self, content=f"{tag} {self.content}")
        first, *rest = self.content
        old = first.get("content") or ""
        new = f"{tag} {old}" if isinstance(old, str) else [{"type": "text", "text": tag}, *old]
        return replace(self, content=[{**first, "content": new}, *rest])


@dataclass(frozen=True)
class Request:
    """One generation."""

    prompt: Prompt
    max_tokens: int
    timeout_s: float
    timed: bool = False


class Answer(NamedTuple):
    text: str
    is_cut: bool
    """True if `max_tokens` ended it, and not the model."""


@dataclass(frozen=True)
class NoTokens:
    """The last item of a stream of chunks: the positions of those that turned out to be no tokens."""

    positions: Collection[int]


class TextGenerator(ABC):
    """Streams generations. Several threads may use it at once."""

    caches_prompts = True
    """False only where a prompt that comes again is known to be computed again."""
    yields_chunks = False
    """True if an item may hold several tokens. The stream then checks their count, and ends in `NoTokens`."""
    warm_up_requests = 1
    notes: Sequence[str] = ()

    @abstractmethod
    def stream(self, request: Request) -> Iterator[Any]:
        """Yields each of exactly `max_tokens` tokens as soon as it is computed."""

    @abstractmethod
    def answer(self, request: Request) -> Answer:
        """Generates greedily until the model ends its answer, and for at most `max_tokens`."""

    def text_of(self, tokens: Sequence[Any]) -> str:
        """Joins text or bytes. Other tokens, such as ids, are listed with spaces between them."""
        if all(isinstance(token, bytes) for token in tokens):
            return b"".join(tokens).decode(errors="replace")
        return ("" if all(isinstance(token, str) for token in tokens) else " ").join(map(str, tokens))
