"""Reads the events of one streamed reply, and tells which of them were tokens."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 64
_REASONING_KEYS = ("reasoning_content", "reasoning")


class TooDeep(ValueError):
    """An event has more than `MAX_DEPTH` levels."""


def parsed(data: str) -> Any:
    try:
        event = json.loads(data)
    except RecursionError:
        raise TooDeep from None
    level = [event] if data.count("[") + data.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise TooDeep
    return event


@dataclass
class Reply:
    """What the events of one stream have said so far. A chunk is an event that may be a token."""

    chunks: int = 0
    tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    ended: bool = False
    finish_reason: str | None = None
    _content: list[str] = field(default_factory=list)
    _tool_calls: defaultdict[object, dict[str, str]] = field(
        default_factory=lambda: defaultdict(lambda: {"name": "", "arguments": ""})
    )
    _empty: list[int] = field(default_factory=list)
    _closing: int | None = None
    """An empty chunk that says why the reply ends. It may be the last token too."""
    _closes_with_usage: bool = False

    def take(self, event: dict[str, Any]) -> str | None:
        """Returns a chunk's text, which may be empty, or None for an event that is no chunk."""
        if usage := event.get("usage"):
            self.tokens = _count(usage, "completion_tokens", self.tokens)
            self.prompt_tokens = _count(usage, "prompt_tokens", self.prompt_tokens)
            self.cached_tokens = _count(
                usage.get("prompt_tokens_details"), "cached_tokens", self.cached_tokens
            )
        self.cached_tokens = _count(event.get("timings"), "cache_n", self.cached_tokens)
        if not (choices := event.get("choices")):
            return None
        delta = choices[0].get("delta") or {"content": choices[0].get("text")}
        text, calls = self._text_of(delta), delta.get("tool_calls")
        had_ended, reason = self.ended, choices[0].get("finish_reason")
        if reason:
            self.ended, self.finish_reason = True, str(reason)
        if not (text or calls):
            if had_ended or (delta.get("role") and not self.chunks and not reason):
                return None
            if reason:
                self._closing, self._closes_with_usage = self.chunks, bool(usage)
            else:
                self._empty.append(self.chunks)
        self.chunks += 1
        return text

    def _text_of(self, delta: dict[str, Any]) -> str:
        self._content.append(content := delta.get("content") or "")
        # A server may send its reasoning under both names.
        text = next(filter(None, map(delta.get, _REASONING_KEYS)), "") + content
        for call in delta.get("tool_calls") or ():
            for part in ("name", "arguments"):
                piece = (call.get("function") or {}).get(part) or ""
                self._tool_calls[call.get("index")][part] += piece
                text += piece
        return str(text)

    def no_tokens(self, wanted: int) -> set[int]:
        """The empty chunks that the count of tokens has no room for, such as those that keep a line open."""
        closing = [] if self._closing is None else [self._closing]
        lacking = max(0, wanted - (self.chunks - len(self._empty) - len(closing)))
        surplus = self._empty[: max(0, len(self._empty) - lacking)]
        hidden = lacking - (len(self._empty) - len(surplus))
        # A chunk with the usage may have waited for that, and one after a lone chunk only ends a burst.
        closes_tokens = hidden == 1 or (hidden > 1 and not self._closes_with_usage and self.chunks > 2)
        if self.tokens is None and self.finish_reason != "length":
            closes_tokens = False
        return {*surplus, *([] if closes_tokens else closing)}

    @property
    def answer(self) -> str:
        """Its text without the reasoning or, if it has none, its tool calls as JSON."""
        text = "".join(self._content)
        return json.dumps(list(self._tool_calls.values())) if self._tool_calls and not text.strip() else text


def _count(record: dict[str, Any] | None, key: str, otherwise: int | None) -> int | None:
    return int(record[key]) if record and record.get(key) is not None else otherwise
