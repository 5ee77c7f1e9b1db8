"""One connection to a server, through NVIDIA's `tritonclient`, over HTTP or gRPC."""

from __future__ import annotations

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from pytest_infer.backends.served import ServerError
from pytest_infer.wording import printable

# pytest's process ends a call that takes longer than --infer-timeout.
_NO_TIMEOUT_S = 86_400.0
_QUOTED_CHARS = 400


class Refused(ServerError):
    """The server answered a request with an error."""


class Connection:
    """The HTTP client belongs to the thread that makes it, so each stream opens its own."""

    def __init__(self, module: Any, scheme: str, place: str) -> None:
        self.module, self.url, self.is_grpc = module, f"{scheme}://{place}", scheme == "grpc"
        self._arguments = module, scheme, place
        how: dict[str, Any] = {"ssl": scheme == "https", "network_timeout": _NO_TIMEOUT_S}
        if scheme == "https":
            import ssl

            how["ssl_context_factory"] = ssl.create_default_context
        self._client = module.InferenceServerClient(place, **({} if self.is_grpc else how))

    def another(self) -> Connection:
        return Connection(*self._arguments)

    def ask(self, method: str, *arguments: object, **keywords: object) -> Any:
        """Calls a method of the client. A description comes back as JSON has it."""
        if self.is_grpc and method.startswith("get_"):
            keywords["as_json"] = True
        try:
            return getattr(self._client, method)(*arguments, **keywords)
        except Exception as error:
            said = printable(" ".join(str(error).split())[:_QUOTED_CHARS]) or type(error).__name__
            if isinstance(error, self.module.InferenceServerException) and "UNAVAILABLE" not in str(
                error.status()
            ):
                raise Refused(f"{self.url} answered with an error: {said}") from None
            raise ServerError(
                f"{self.url} gave no answer of the Open Inference Protocol: {said}. Start the server, or "
                "check the URL."
            ) from None

    def model_names(self) -> list[str] | None:
        """None for a server that cannot list them."""
        try:
            index = (
                self.ask("get_model_repository_index").get("models", []) if self.is_grpc else self._index()
            )
            return sorted({str(each["name"]) for each in index})
        except (Refused, OSError, HTTPException, ValueError, TypeError, LookupError):
            return None

    def _index(self) -> Any:
        """The client asks for this with no body, which MLServer refuses."""
        parts = urlsplit(self.url)
        with closing((HTTPSConnection if parts.scheme == "https" else HTTPConnection)(parts.netloc)) as link:
            link.request(
                "POST", f"{parts.path}/v2/repository/index", "{}", {"Content-Type": "application/json"}
            )
            return json.load(link.getresponse())

    def close(self) -> None:
        self._client.close()
