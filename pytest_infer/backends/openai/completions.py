"""Asks a server for answers, or for generations of a fixed length, and checks that it gave them."""

from __future__ import annotations

import re
import secrets
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_infer.backends.openai.api import Api, ErrorStatus
from pytest_infer.backends.openai.reply import MAX_DEPTH, Reply, TooDeep, parsed
from pytest_infer.backends.served import ServerError
from pytest_infer.backends.text_generator import Answer, NoTokens, Prompt, Request, TextGenerator
from pytest_infer.errors import InputError
from pytest_infer.wording import listed

# These fix the length and switch off the prompt cache. Each server knows some, and a strict one refuses the
# rest.
_EXTENSIONS = ("ignore_eos", "min_tokens", "cache_prompt", "cache_salt", "stream_options")
_REFUSED = (400, 422)
_NOT_OFFERED = (404, 405, 501)
_ABORTED = ("abort", "error")
_FIXED_LENGTH = ("ignore_eos", "min_tokens")
# A stream that never ends would otherwise hold the test until its time is up.
_SPARE_CHUNKS = 10_000
_HIDDEN_TOKENS = (
    "the server sent fewer chunks than tokens. If it hides some, as a parser of reasoning may, ttft_ms is "
    "too high and tpot_ms too low"
)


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
        self._first_prompt: Prompt | None = None
        self._is_answering = False
        self._replies = 0

    def stream(self, request: Request) -> Iterator[str | NoTokens]:
        reply = Reply()
        yield from self._chunks(request, reply, fixed_length=True)
        surplus = reply.no_tokens(request.max_tokens)
        self._require_length(reply.chunks - len(surplus), reply, request)
        self._watch_cache(reply, request)
        yield NoTokens(surplus)

    def answer(self, request: Request) -> Answer:
        reply = Reply()
        deque(self._chunks(request, reply, fixed_length=False), 0)
        self._is_answering = True
        return Answer(self._api.without_key(reply.answer), reply.finish_reason == "length")

    def _chunks(self, request: Request, reply: Reply, *, fixed_length: bool) -> Iterator[str]:
        self._model = self._model or self._served_model(request.timeout_s)
        while True:
            try:
                yield from self._read(request, self._body(request, fixed_length=fixed_length), reply)
                return
            except ErrorStatus as error:
                # Only the first request of its kind, which is never timed, may be sent again.
                if (
                    (self._replies if fixed_length else self._is_answering)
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

    def _read(self, request: Request, body: Mapping[str, Any], reply: Reply) -> Iterator[str]:
        events = self._api.events(self._path, body, request.timeout_s, timed=request.timed)
        for count, data in enumerate(events):
            if data == "[DONE]":
                reply.ended = True
                continue
            if count > 2 * request.max_tokens + _SPARE_CHUNKS:
                raise ServerError(
                    f"{self._url} sent {count} events for {request.max_tokens} tokens. See its log."
                )
            try:
                event = parsed(data)
                failure, text = event.get("error"), reply.take(event)
            except TooDeep:
                raise ServerError(
                    f"{self._url} sent an event that is nested more than {MAX_DEPTH} levels deep, which is "
                    "the limit. Check the URL, and see the server's log."
                ) from None
            except (ValueError, TypeError, AttributeError, LookupError, OverflowError):
                raise ServerError(
                    f"{self._url} sent an event that is no completion, or that is cut short. Check the URL, "
                    f"and see the server's log. It was: {self._api.quoted(data)}"
                ) from None
            if failure := failure or (reply.finish_reason in _ABORTED and data):
                raise ServerError(f"{self._url} failed in the middle of a reply: {self._api.quoted(failure)}")
            if text is not None:
                yield text
        if not reply.ended:
            raise ServerError(
                f"The stream from {self._url} was cut after {reply.chunks} of {request.max_tokens} tokens. "
                "See the server's log."
            )

    @property
    def _url(self) -> str:
        return self._api.root + self._path

    def _body(self, request: Request, *, fixed_length: bool) -> dict[str, Any]:
        extensions = {
            "ignore_eos": True,
            "min_tokens": request.max_tokens,
            "cache_prompt": False,
            "cache_salt": secrets.token_urlsafe(32),
            "stream_options": {"include_usage": True},
        }
        prompt, used = request.prompt, self._extensions - set(() if fixed_length else _FIXED_LENGTH)
        if not (self._chat or isinstance(prompt.content, str)):
            raise InputError(
                "The endpoint completions takes no chat messages. Give texts, or use endpoint=chat."
            )
        return {
            "model": self._model,
            **({"messages": prompt.messages} if self._chat else {"prompt": prompt.content}),
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "stream": True,
            **{name: value for name, value in extensions.items() if name in used},
            **prompt.fields,
        }

    def _require_length(self, chunks: int, reply: Reply, request: Request) -> None:
        wanted, tokens = request.max_tokens, chunks if reply.tokens is None else reply.tokens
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
        if not chunks:
            raise ServerError(f"{self._url} counted {wanted} tokens and sent no chunk. See the server's log.")
        if 1 < chunks < wanted:
            self._note(_HIDDEN_TOKENS)

    def _watch_cache(self, reply: Reply, request: Request) -> None:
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
        if not self.caches_prompts or computed < request.prompt.words:
            raise ServerError(
                f"{self._url} took {reply.cached_tokens} tokens of a timed prompt from its cache, so the "
                "first token would come too soon. Start the server with its prompt cache switched off."
            )
        self._note("the server took the start of its chat template from its cache, and computed each prompt")

    def _note(self, note: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, note]))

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
        # Ollama lists each name with this tag, and takes it without.
        if names and self._asked_for and {self._asked_for, f"{self._asked_for}:latest"}.isdisjoint(names):
            raise InputError(
                f"{self._api.root} does not serve {self._asked_for!r}. Set the option model to one of: "
                f"{shown}"
            )
        if len(names) > 1 and not self._asked_for:
            raise InputError(
                f"{self._api.root} serves several models. Set the option model to one of: {shown}"
            )
        return self._asked_for or next(iter(names), "default")
