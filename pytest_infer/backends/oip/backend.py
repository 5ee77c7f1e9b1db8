"""The backend, and how it finds a server's model and chooses a transport."""

from __future__ import annotations

import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from pytest_infer import settings
from pytest_infer.backends import served
from pytest_infer.backends.options import Parsers, parse_options
from pytest_infer.backends.protocol import BuildJob, Case
from pytest_infer.backends.served import Client, ServerError
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.models import server_url
from pytest_infer.wording import listed

if TYPE_CHECKING:
    from pytest_infer.backends.oip.connection import Connection

_PARSERS: Parsers = {"model": str, "version": str, "transport": settings.choice("binary", "json")}
_PATH = re.compile(r"(.*?)(?:/v2(?:/models(?:/([^/]+)(?:/versions/([^/]+))?(?:/infer)?)?)?)?")


class OipBackend(served.RunningServers):
    """Calls a server of the Open Inference Protocol."""

    def build(self, job: BuildJob) -> Path:
        if not server_url.is_url(job.model):
            raise InputError(
                f"Backend oip takes a server's URL as the model, and {job.model.name} is not one. Give "
                'model="http://127.0.0.1:8000/v2/models/NAME".'
            )
        return served.built(job)

    def load(self, built: Path, case: Case) -> Client:
        return connect(server_url.url_of(built), case)


def client_module(scheme: str) -> Any:
    name = "tritonclient.grpc" if scheme == "grpc" else "tritonclient.http"
    try:
        return import_optional(name, "tritonclient", extra="oip", needed_by="Backend oip", error=InputError)
    except RuntimeError as error:
        raise InputError(
            f"{name} cannot be imported ({error}). Install the extra `oip` of pytest-infer."
        ) from None


def connect(url: str, case: Case) -> Client:
    from pytest_infer.backends.oip.engine import OipEngine

    connection, name, version, transport = _opened(url, case)
    try:
        return OipEngine.of(connection, name or _only_model(connection), version, transport, case)
    except BaseException:
        connection.close()
        raise


def why_not_ready(url: str, case: Case) -> str | None:
    """Why a server that has just started cannot serve the model yet."""
    connection, name, version, _ = _opened(url, case)
    with closing(connection):
        try:
            connection.ask("get_server_metadata")
            if (names := connection.model_names()) == []:
                return "it lists no model"
            name = name or _only_model(connection)
            if names and name not in names:
                raise InputError(
                    f"The service has no model {name!r}. Set the option model to one of: {listed(names, 10)}"
                )
            return (
                None if connection.ask("is_model_ready", name, version) else f"model {name!r} is not loaded"
            )
        except ServerError as error:
            return str(error)


def _opened(url: str, case: Case) -> tuple[Connection, str, str, str | None]:
    """A connection, the model's name and version if those are given, and the transport that is asked for."""
    from pytest_infer.backends.oip.connection import Connection

    options, parts = parse_options(case.options, _PARSERS, "Backend oip"), urlsplit(url)
    match = _PATH.fullmatch(parts.path)
    assert match
    root, name, version = match.groups("")
    connection = Connection(client_module(parts.scheme), parts.scheme, parts.netloc + root)
    return (
        connection,
        options.get("model", unquote(name)),
        options.get("version", version),
        options.get("transport"),
    )


def _only_model(connection: Connection) -> str:
    connection.ask("get_server_metadata")
    if len(names := connection.model_names() or []) != 1:
        found = f"serves {listed(names, 10)}" if names else "lists no model"
        raise InputError(f'{connection.url} {found}. Name the model, with options={{"model": NAME}}.')
    return names[0]
