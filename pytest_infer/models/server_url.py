"""The URL of a server, where that stands for a model."""

from __future__ import annotations

import ipaddress
import re
from pathlib import Path
from urllib.parse import urlsplit

from pytest_infer.errors import InputError
from pytest_infer.models.service import is_service

_SCHEME = re.compile(r"(https?|grpc):/+", re.IGNORECASE)
_MODEL_FILE = re.compile(
    r"\.(onnx|ort|tflite|xml|pb|pt2?|pth|py|gguf|safetensors|bin|zip|gz)\Z", re.IGNORECASE
)
_ENDPOINT = re.compile(r"(/chat)?/completions\Z")


def is_url(path: Path | str) -> bool:
    """True for a server's URL, also as the path of a build."""
    return _SCHEME.match(str(path)) is not None


def is_server(path: Path | str) -> bool:
    """True for a server's URL, and for a service that the plugin starts."""
    return is_url(path) or is_service(path)


def is_loopback(url: Path | str) -> bool:
    host = urlsplit(url_of(url)).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def speaks_oip(url: Path | str) -> bool:
    """True if its form is that of the Open Inference Protocol."""
    parts = urlsplit(url_of(url))
    return parts.scheme == "grpc" or re.search(r"/v2(/models(/.+)?)?\Z", parts.path) is not None


def url_of(path: Path | str) -> str:
    """Puts back the slash that a Path drops."""
    return _SCHEME.sub(r"\1://", str(path), count=1)


def checked(text: str) -> str:
    """The URL, with no slash at its end. A message shows it only once it is known to hold no secret."""
    if re.search("[@?#]", text):
        raise InputError(
            "A server's URL cannot hold a password or a query, since results and messages show it. "
            "Put the server's key in the environment variable OPENAI_API_KEY."
        )
    text = text.strip().rstrip("/")
    try:
        parts = urlsplit(text)
        is_whole = bool(parts.hostname) and parts.port != 0 and " " not in text and text.isprintable()
    except ValueError:
        is_whole = False
    if not is_whole:
        raise InputError(f"{text!r} is not a server's URL. Give a string such as 'http://127.0.0.1:8000/v1'.")
    if (_MODEL_FILE.search(parts.path) and not speaks_oip(text)) or parts.hostname == "huggingface.co":
        raise InputError(f"{text} is a URL. Download the file, or use hf://owner/repo[@revision]/file.")
    return text


def name_of(url: str) -> str:
    """A server on this machine often has another port in each run, so that is no part of its name."""
    return str(urlsplit(url).hostname) if is_loopback(url) else with_port(url)


def with_port(url: str) -> str:
    return urlsplit(url).netloc


def api_root(url: str) -> tuple[str, str | None]:
    """Where the API's paths start, and the endpoint if the URL ends in one: "chat" or "completions"."""
    if named := _ENDPOINT.search(url):
        return url[: named.start()], "chat" if named[1] else "completions"
    return url + "/v1" * (not urlsplit(url).path), None
