"""The backends, and the engine that joins a service's process with a client."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.backends import drivers, served
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo
from pytest_infer.backends.served import Client
from pytest_infer.errors import InputError
from pytest_infer.models.service import GRPC_PORT, ServiceAddress, is_service

if TYPE_CHECKING:
    from pytest_infer.backends.service.process import ServiceProcess


class ServiceBackend:
    """Each load starts the service anew, on the leased cores."""

    precisions = served.PRECISIONS
    device_kind = "cpu"

    def devices(self) -> Sequence[str]:
        return ()

    def build(self, job: BuildJob) -> Path:
        if not is_service(job.model):
            raise InputError(f"Backend service runs a Service(...), and {job.model.name} is not one.")
        return served.built(job)

    def load(self, built: Path, case: Case) -> ServiceEngine:
        return ServiceEngine(ServiceAddress.parse(built), case, {})


class ServiceGpuBackend(ServiceBackend):
    """The service sees only the leased NVIDIA GPU."""

    device_kind = "gpu"
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    emulator = "pytest_infer.backends.service.backend:ServiceBackend"

    def devices(self) -> Sequence[str]:
        return drivers.CUDA.devices()

    def load(self, built: Path, case: Case) -> ServiceEngine:
        (variable,), index = self.visibility_variables, int(case.device)
        device = os.environ[variable].split(",")[index].strip() if variable in os.environ else case.device
        name = drivers.CUDA.name(index)
        engine = ServiceEngine(ServiceAddress.parse(built), case, {variable: device})
        engine.info = replace(engine.info, device_name=name)
        return engine


class ServiceEngine(Client):
    """A running service, and its first client."""

    def __init__(self, address: ServiceAddress, case: Case, variables: Mapping[str, str]) -> None:
        from pytest_infer.backends.service.process import ServiceProcess

        # The client's own imports come first, so that they do not count in the service's load.
        connect = _connector(address, case)
        self._process = ServiceProcess(address, variables)
        try:
            self._process.wait_for(self._process.why_not_ready)
            self._client = connect(self._process)
        except BaseException:
            self._process.stop()
            raise
        self.info, self.text_generator = self._client.info, self._client.text_generator

    def run(self, inputs: Arrays) -> Arrays:
        return self._client.run(inputs)

    def new_client(self) -> Client:
        return self._client.new_client()

    def server_usage(self) -> Mapping[str, float | None]:
        self._process.require_alive()
        return {"load_ms": self._process.ready_ms, "peak_rss_mb": self._process.peak_rss_mb()}

    def explain_failure(self) -> None:
        self._process.explain_failure()

    def close(self) -> None:
        try:
            self._client.close()
        finally:
            self._process.stop()


class FunctionClient(Client):
    """Calls a service through the user's function `(inputs, url)`."""

    def __init__(self, function: Callable[[Arrays, str], Any], url: str, case: Case) -> None:
        self._function, self._url = function, url
        self.info = EngineInfo(device=case.device, precision=case.precision)

    def run(self, inputs: Arrays) -> Arrays:
        import numpy as np

        outputs = self._function(inputs, self._url)
        named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
        arrays = {str(name): np.asarray(value) for name, value in named.items()}
        # A response that nobody has read may be an error, which would be timed as a quick answer.
        if outputs is None or not arrays or (named is not outputs and arrays["output"].dtype.hasobject):
            raise InputError(
                f"The service's client returned {type(outputs).__name__} with no outputs. Have it raise an "
                'error for a failed request, and return a dict of arrays, such as {"logits": scores}.'
            )
        return arrays

    def new_client(self) -> Client:
        return self

    def close(self) -> None:
        """The function keeps its own connections."""


def _connector(address: ServiceAddress, case: Case) -> Callable[[ServiceProcess], Client]:
    """Imports what the client needs, and gives the function that connects it to a started service."""
    from pytest_infer.backends.oip import backend as oip
    from pytest_infer.backends.openai import backend as openai
    from pytest_infer.backends.service.process import HOST

    if address.function:
        function = address.function.imported("the service's client")
        return lambda process: FunctionClient(function, f"http://{HOST}:{process.port}", case)
    if address.client == "openai":
        openai.require_modules()
        return lambda process: openai.ServerEngine(f"http://{HOST}:{process.port}/v1", case)
    scheme = "grpc" if any(GRPC_PORT in word for word in address.command) else "http"
    oip.client_module(scheme)

    def connect(process: ServiceProcess) -> Client:
        url = f"{scheme}://{HOST}:{process.grpc_port if scheme == 'grpc' else process.port}"
        # A server may say that it is ready before it has begun to load its models.
        process.wait_for(lambda: oip.why_not_ready(url, case))
        return oip.connect(url, case)

    return connect
