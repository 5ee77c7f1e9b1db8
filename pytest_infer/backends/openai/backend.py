"""The backend and its engine, which holds only a connection."""

from __future__ import annotations

from pathlib import Path

from pytest_infer import settings
from pytest_infer.backends import served
from pytest_infer.backends.options import Parsers, parse_options
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo
from pytest_infer.backends.served import Client
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.models import server_url

_PARSERS: Parsers = {"model": str, "endpoint": settings.choice("chat", "completions"), "key_variable": str}
_NO_LOGITS = (
    "A server gives text and no logits. Time it with infer.generate() or infer.compare(), and score its "
    'answers with infer.accuracy("exact_match"). For a server of tensors, use backend oip.'
)


class OpenAiBackend(served.RunningServers):
    """Calls an OpenAI-compatible server."""

    def build(self, job: BuildJob) -> Path:
        if not server_url.is_url(job.model):
            raise InputError(
                f"Backend openai takes a server's URL as the model, and {job.model.name} is not one. Give "
                'model="http://127.0.0.1:8000/v1", and the served name as options={"model": NAME}.'
            )
        require_modules()
        return served.built(job)

    def load(self, built: Path, case: Case) -> ServerEngine:
        return ServerEngine(server_url.url_of(built), case)


def require_modules() -> None:
    for module in ("httpx", "httpx_sse"):
        import_optional(module, module, extra="openai", needed_by="Backend openai", error=InputError)


class ServerEngine(Client):
    """It asks the server nothing until the first request, which brings its time limit."""

    def __init__(self, url: str, case: Case) -> None:
        from pytest_infer.backends.openai.api import Api
        from pytest_infer.backends.openai.completions import Completions

        options = parse_options(case.options, _PARSERS, "Backend openai")
        root, endpoint = server_url.api_root(url)
        self._api = Api(root, options.get("key_variable"))
        chat = options.get("endpoint", endpoint) != "completions"
        self.text_generator = Completions(self._api, options.get("model"), chat=chat)
        self.info = EngineInfo(device=case.device, precision=case.precision, only_generates=True)

    def run(self, inputs: Arrays) -> Arrays:
        raise InputError(_NO_LOGITS)

    def new_client(self) -> Client:
        raise InputError(_NO_LOGITS)

    def close(self) -> None:
        self._api.close()
