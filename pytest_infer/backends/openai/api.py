"""HTTP with one server. The key stays in this module, and is struck from whatever the server sends back."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx
import httpx_sse

from pytest_infer.errors import InferError, InputError
from pytest_infer.wording import printable

_KEY_VARIABLE = "OPENAI_API_KEY"
_MAX_BODY_BYTES = 4_000_000
_QUOTED_CHARS = 400
# A server may quote only a part of the key, and a part this long is struck too.
_KEY_PART_CHARS = 8


class ServerError(InferError):
    """The server failed, or broke the protocol."""


class ErrorStatus(ServerError):
    """The server answered with a status other than 200."""

    def __init__(self, message: str, status: int, body: str) -> None:
        super().__init__(message)
        self.status, self.body = status, body


class Api:
    """It never retries a request, and follows no redirect."""

    def __init__(self, root: str, key_variable: str | None) -> None:
        self.root = root
        self._variable = key_variable or _KEY_VARIABLE
        self._key = os.environ.get(self._variable, "").strip()
        if key_variable and not self._key:
            raise InputError(
                "The option key_variable names no variable that is set. Give it a variable's name."
            )
        if not re.fullmatch("[ -~]*", self._key):
            raise InputError(f"{self._variable} holds a character that HTTP cannot send. Set it again.")
        # A compressed stream arrives in blocks, which would hide when each token was sent.
        headers = {"Accept-Encoding": "identity"} | (
            {"Authorization": f"Bearer {self._key}"} if self._key else {}
        )
        # llama.cpp may close a kept connection just as the next request starts, which would look like a cut.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.Client(headers=headers, limits=limits)

    def get(self, path: str, timeout_s: float) -> Any:
        """The JSON at a path, or None if it is no JSON."""
        with self._response("GET", path, None, timeout_s) as response:
            body = _body_of(response)
        try:
            return json.loads(body)
        except ValueError:
            return None

    def events(self, path: str, body: Mapping[str, Any], timeout_s: float) -> Iterator[str]:
        """Yields the data of each server-sent event, up to and with `[DONE]`."""
        with self._response("POST", path, body, timeout_s) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                raise ServerError(
                    f"{self.root}{path} did not stream its reply, so no token can be timed. Check that the "
                    f"server supports streaming. It sent: {self.quoted(_body_of(response))}"
                )
            for event in httpx_sse.EventSource(response).iter_sse():
                if data := event.data.strip():
                    yield data
                if data == "[DONE]":
                    return

    def without_key(self, text: str) -> str:
        """A shorter key is a placeholder such as "EMPTY", and would match ordinary words."""
        if len(self._key) < _KEY_PART_CHARS:
            return text
        starts = range(len(self._key) - _KEY_PART_CHARS + 1)
        parts = "|".join(re.escape(self._key[at : at + _KEY_PART_CHARS]) for at in starts)
        characters = list(text)
        for match in re.finditer(f"(?={parts})", text):
            characters[match.start() : match.start() + _KEY_PART_CHARS] = "*" * _KEY_PART_CHARS
        return "".join(characters)

    def quoted(self, text: object) -> str:
        """The server's own words, fit for a message."""
        whole = rf"(?<![\w-]){re.escape(self._key)}(?![\w-])" if self._key else "(?!)"
        struck = re.sub(whole, "***", self.without_key(str(text)[: 10 * _QUOTED_CHARS]))
        return printable(" ".join(struck.split())[:_QUOTED_CHARS]) or "nothing"

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _response(
        self, method: str, path: str, body: Mapping[str, Any] | None, timeout_s: float
    ) -> Iterator[httpx.Response]:
        url = self.root + path
        try:
            with self._client.stream(method, url, json=body, timeout=timeout_s) as response:
                if response.status_code != httpx.codes.OK:
                    raise self._error_status(url, response.status_code, _body_of(response))
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise ServerError(
                f"Cannot connect to {self.root}: {self.quoted(error)}. Start the server, or check the URL."
            ) from None
        except httpx.TimeoutException:
            raise ServerError(
                f"{url} stalled: it sent nothing for {timeout_s:g} s. See the server's log, or if it needs "
                "longer, raise --infer-timeout."
            ) from None
        except httpx.HTTPError as error:
            raise ServerError(
                f"The stream from {url} was cut ({self.quoted(error)}). See the server's log."
            ) from None

    def _error_status(self, url: str, status: int, body: str) -> ErrorStatus:
        key = f"Check the key in {self._variable}." if self._key else f"Put its key in {self._variable}."
        advice = {
            400: "Check the prompt's length. Without a chat template, set the option endpoint=completions.",
            401: key,
            403: key,
            404: "Check the URL, which usually ends in /v1, and the option model.",
            429: "Lower concurrency=, or the server's other load.",
            503: "Wait until the server has loaded its model.",
        }.get(
            status, "Give the URL that it redirects to." if 300 <= status < 400 else "See the server's log."
        )
        reason = httpx.codes.get_reason_phrase(status)
        message = f"{url} answered with status {status} {reason}. {advice} It said: {self.quoted(body)}"
        return ErrorStatus(message, status, body)


def _body_of(response: httpx.Response) -> str:
    body = b""
    for chunk in response.iter_bytes():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            break
    return body.decode(errors="replace")
