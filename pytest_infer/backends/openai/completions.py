"""Asks a server for generations of a fixed length, and checks that it gave them."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_infer.backends.openai.api import Api, ErrorStatus, ServerError
from pytest_infer.backends.text_generator import Request, TextGenerator
from pytest_infer.errors import InputError
from pytest_infer.wording import listed

# These fix the length and switch off the prompt cache. Each server knows some, and a strict one refuses the
# rest.
_EXTENSIONS = ("ignore_eos", "min_tokens", "cache_prompt", "cache_salt", "stream_options")
_REFUSED = (400, 422)
_NOT_OFFERED = (404, 405, 501)
_TEXT_KEYS = ("content", "reasoning_content", "reasoning")


@dataclass
class _Reply:
    """What the events of one stream have said so far."""

    chunks: int = 0
    tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    ended: bool = False

    def take(self, event: dict[str, Any]) -> str | None:
        """Returns the event's text, or None if it has none."""
        if usage := event.get("usage"):
            self.tokens = _count(usage, "completion_tokens", self.tokens)
            self.prompt_tokens = _count(usage, "prompt_tokens", self.prompt_tokens)
            self.cached_tokens = _count(
                usage.get("prompt_tokens_details"), "cached_tokens", self.cached_tokens
            )
        self.cached_tokens = _count(event.get("timings"), "cache_n", self.cached_tokens)
        if not (choices := event.get("choices")):
            return None
        self.ended |= bool(choices[0].get("finish_reason"))
        delta = choices[0].get("delta") or {"content": choices[0].get("text")}
        text = "".join(filter(None, map(delta.get, _TEXT_KEYS)))
        self.chunks += bool(text)
        return text or None


def _count(record: dict[str, Any] | None, key: str, otherwise: int | None) -> int | None:
    return int(record[key]) if record and record.get(key) is not None else otherwise


class Completions(TextGenerator):
    """Generates text on a server. `model` is the name to ask for, by default the only one that it lists."""

    yields_chunks = True
    # The second shows whether the server keeps prompts in a cache.
    warm_up_requests = 2

    def __init__(self, api: Api, model: str | None, *, chat: bool) -> None:
        self._api, self._asked_for, self._chat = api, model, chat
        self._path = "/chat/completions" if chat else "/completions"
        self._model: str | None = None
        self._extensions = set(_EXTENSIONS)
        self._first_prompt: str | None = None
        self._replies = 0

    def stream(self, request: Request) -> Iterator[str]:
        self._model = self._model or self._served_model(request.timeout_s)
        while True:
            try:
                yield from self._stream(request)
                return
            except ErrorStatus as error:
                # Only the very first request, which is never timed, may be sent again.
                if (
                    self._replies
                    or error.status not in _REFUSED
                    or not (unknown := self._refused_in(error.body))
                ):
                    raise
                self._extensions -= unknown

    def text_of(self, tokens: Sequence[Any]) -> str:
        return self._api.without_key("".join(tokens))

    def _refused_in(self, body: str) -> set[str]:
        """The extensions that an error names, other than as keys, since it may quote the whole request."""
        return {name for name in self._extensions if re.search(rf"\b{name}\b(?![\"'\\]+ ?:)", body)}

    def _stream(self, request: Request) -> Iterator[str]:
        reply = _Reply()
        for data in self._api.events(self._path, self._body(request), request.timeout_s, timed=request.timed):
            if data == "[DONE]":
                reply.ended = True
                continue
            try:
                event = json.loads(data)
                failure, text = event.get("error"), reply.take(event)
            except (ValueError, TypeError, AttributeError, LookupError):
                raise ServerError(
                    f"{self._url} sent an event that is no completion, or that is cut short. Check the URL, "
                    f"and see the server's log. It was: {self._api.quoted(data)}"
                ) from None
            if failure:
                raise ServerError(f"{self._url} failed in the middle of a reply: {self._api.quoted(failure)}")
            yield text or ""
        self._require_whole(reply, request)
        self._watch_cache(reply, request)

    @property
    def _url(self) -> str:
        return self._api.root + self._path

    def _body(self, request: Request) -> dict[str, Any]:
        extensions = {
            "ignore_eos": True,
            "min_tokens": request.max_tokens,
            "cache_prompt": False,
            "cache_salt": secrets.token_urlsafe(32),
            "stream_options": {"include_usage": True},
        }
        message = {"role": "user", "content": request.prompt}
        return {
            "model": self._model,
            **({"messages": [message]} if self._chat else {"prompt": request.prompt}),
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "stream": True,
            **{name: value for name, value in extensions.items() if name in self._extensions},
        }

    def _require_whole(self, reply: _Reply, request: Request) -> None:
        wanted, tokens = request.max_tokens, reply.chunks if reply.tokens is None else reply.tokens
        if not reply.ended:
            raise ServerError(
                f"The stream from {self._url} was cut after {tokens} of {wanted} tokens. See the server's "
                "log."
            )
        if tokens != wanted:
            counted = (
                " It sent no usage record, so each chunk counted as one token."
                if reply.tokens is None
                else ""
            )
            raise ServerError(
                f"{self._url} gave {tokens} tokens where {wanted} were asked for, so its timings would not "
                f"be comparable.{counted} The server must honour max_tokens, and ignore_eos or min_tokens, "
                "and the reply must fit its context. Else lower max_tokens, or use prompts with longer "
                "answers."
            )
        if reply.chunks < min(2, wanted):
            raise ServerError(
                f"{self._url} sent its {wanted} tokens in "
                f"{'one chunk' if reply.chunks else 'chunks with no text'}, so they cannot be timed. Switch "
                "off any buffering in a proxy before it, or raise max_tokens."
            )

    def _watch_cache(self, reply: _Reply, request: Request) -> None:
        self._replies += 1
        if self._replies == 1:
            self._first_prompt = request.prompt
        elif self._replies == 2 and request.prompt == self._first_prompt and not request.timed:
            self.caches_prompts = reply.cached_tokens != 0
        if not (request.timed and reply.cached_tokens):
            return
        # Timed prompts start with a unique tag, so only the chat template may be cached. Expect at least one
        # computed token per word.
        computed = (reply.prompt_tokens or 0) - reply.cached_tokens
        if not self.caches_prompts or computed < len(request.prompt.split()):
            raise ServerError(
                f"{self._url} took {reply.cached_tokens} tokens of a timed prompt from its cache, so the "
                "first token would come too soon. Start the server with its prompt cache switched off."
            )
        self.notes = [
            "the server took the start of its chat template from its cache, and computed each prompt"
        ]

    def _served_model(self, timeout_s: float) -> str:
        """The model to ask for, checked against the server's list, since llama.cpp answers for any name."""
        try:
            names = [str(each["id"]) for each in self._api.get("/models", timeout_s)["data"]]
        except ErrorStatus as error:
            if error.status not in _NOT_OFFERED:
                raise
            names = []
        except (TypeError, LookupError):
            names = []
        shown = self._api.quoted(listed(names, 10))
        if names and self._asked_for and self._asked_for not in names:
            raise InputError(
                f"{self._api.root} does not serve {self._asked_for!r}. Set the option model to one of: "
                f"{shown}"
            )
        if len(names) > 1 and not self._asked_for:
            raise InputError(
                f"{self._api.root} serves several models. Set the option model to one of: {shown}"
            )
        return self._asked_for or next(iter(names), "default")
