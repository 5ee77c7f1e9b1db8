"""HTTP with one server. The key stays in this module, and is struck from whatever the server sends back."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx
import httpx_sse

from pytest_infer.backends.served import ServerError
from pytest_infer.errors import InputError
from pytest_infer.models.server_url import is_loopback
from pytest_infer.wording import printable

_KEY_VARIABLE = "OPENAI_API_KEY"
_NAME_THE_KEY = f'options={{"key_variable": "{_KEY_VARIABLE}"}}'
_ASKS_FOR_KEY = (401, 403)
_MAX_BODY_BYTES = 4_000_000
_MAX_EVENT_BYTES = 1_000_000
_QUOTED_CHARS = 400
# A server may quote only a part of the key, and a part this long is struck too.
_KEY_PART_CHARS = 8


class ErrorStatus(ServerError):
    """The server answered with a status other than 200."""

    def __init__(self, message: str, status: int, body: str) -> None:
        super().__init__(message)
        self.status, self.body = status, body


class Api:
    """Sends requests to one server, and follows no redirect.

    A key that the test names goes with every request. `OPENAI_API_KEY` may be meant for another server, so
    it goes only once this one has asked for a key, and only over TLS or loopback. The untimed request that
    was refused is then sent again. No other request is.
    """

    def __init__(self, root: str, key_variable: str | None) -> None:
        self.root = root
        self._variable = key_variable or _KEY_VARIABLE
        self._key = os.environ.get(self._variable, "").strip()
        if key_variable and not self._key:
            raise InputError(
                "The option key_variable names no variable that is set. Give it a variable's name."
            )
        # A compressed stream arrives in blocks, which would hide when each token was sent.
        headers = {"Accept-Encoding": "identity"}
        # llama.cpp may close a kept connection just as the next request starts, which would look like a cut.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        has_tls, is_local = urlsplit(root).scheme == "https", is_loopback(root)
        self._is_private = has_tls or is_local
        # HTTP_PROXY would carry a request for loopback, and its key, off this machine in the clear.
        self._client = httpx.Client(headers=headers, limits=limits, trust_env=has_tls or not is_local)
        if key_variable:
            self._start_sending_key()

    def _start_sending_key(self) -> None:
        if not re.fullmatch("[ -~]*", self._key):
            raise InputError(f"{self._variable} holds a character that HTTP cannot send. Set it again.")
        self._client.headers["Authorization"] = f"Bearer {self._key}"

    @property
    def _withholds_key(self) -> bool:
        return bool(self._key) and "Authorization" not in self._client.headers

    def get(self, path: str, timeout_s: float) -> Any:
        """The JSON at a path, or None if it is no JSON."""
        with self._response("GET", path, None, timeout_s, timed=False) as response:
            body = _body_of(response)
        try:
            return json.loads(body)
        except ValueError:
            return None

    def events(self, path: str, body: Mapping[str, Any], timeout_s: float, *, timed: bool) -> Iterator[str]:
        """Yields the data of each server-sent event, up to and with `[DONE]`."""
        with self._response("POST", path, body, timeout_s, timed=timed) as response:
            if "text/event-stream" not in response.headers.get("content-type", "").lower():
                raise ServerError(
                    f"{self.root}{path} did not stream its reply, so no token can be timed. Check that the "
                    f"server supports streaming. It sent: {self.quoted(_body_of(response))}"
                )
            unread_bytes = 0

            def bounded() -> Iterator[bytes]:
                nonlocal unread_bytes
                for chunk in response.iter_bytes():
                    if unread_bytes > _MAX_EVENT_BYTES:
                        raise ServerError(self._too_large(path))
                    unread_bytes += len(chunk)
                    yield chunk

            stream = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=bounded())
            for event in httpx_sse.EventSource(stream).iter_sse():
                if len(event.data) > _MAX_EVENT_BYTES:
                    raise ServerError(self._too_large(path))
                unread_bytes *= not event.data.strip()
                if data := event.data.strip():
                    yield data
                if data == "[DONE]":
                    return

    def _too_large(self, path: str) -> str:
        return (
            f"{self.root}{path} sent an event of more than {_MAX_EVENT_BYTES // 10**6} MB, which is the "
            "limit. Check the URL, and see the server's log."
        )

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
        self, method: str, path: str, body: Mapping[str, Any] | None, timeout_s: float, *, timed: bool
    ) -> Iterator[httpx.Response]:
        url = self.root + path
        try:
            while True:
                with self._client.stream(method, url, json=body, timeout=timeout_s) as response:
                    if (status := response.status_code) == httpx.codes.OK:
                        yield response
                        return
                    if timed or not (status in _ASKS_FOR_KEY and self._withholds_key and self._is_private):
                        raise self._error_status(url, status, _body_of(response))
                self._start_sending_key()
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

    def _advice_on_key(self) -> str:
        check = f"Check the key in {self._variable}"
        if not self._withholds_key:
            if self._key:
                return f"{check}."
            also = "" if self._is_private else f", and add {_NAME_THE_KEY} to the marker"
            return f"Put its key in {self._variable}{also}."
        why = "the warm-up needed none" if self._is_private else "the URL is neither https nor loopback"
        return (
            f"No key was sent, since {why}. {check}, and if it is this server's, add {_NAME_THE_KEY} to the "
            "marker."
        )

    def _error_status(self, url: str, status: int, body: str) -> ErrorStatus:
        advice = {
            400: "Check the prompt's length. Without a chat template, set the option endpoint=completions.",
            **dict.fromkeys(_ASKS_FOR_KEY, self._advice_on_key()),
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
