"""Calls one model of a server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from pytest_infer.backends.oip.connection import Connection, Refused
from pytest_infer.backends.protocol import Arrays, Case, EngineInfo, Tensor
from pytest_infer.backends.served import Client, ServerError
from pytest_infer.errors import InputError


@dataclass
class OipEngine(Client):
    """Get one from `OipEngine.of`."""

    connection: Connection
    name: str
    version: str
    info: EngineInfo
    is_binary: bool = True

    @classmethod
    def of(
        cls, connection: Connection, name: str, version: str, transport: str | None, case: Case
    ) -> OipEngine:
        server = connection.ask("get_server_metadata")
        try:
            model = connection.ask("get_model_metadata", name, version)
        except Refused as error:
            raise InputError(f"{error}. Check that it serves {name!r}, or set the option model.") from None
        inputs, outputs = (_tensors(model.get(role)) for role in ("inputs", "outputs"))
        info = EngineInfo(device=case.device, precision=case.precision, inputs=inputs, outputs=outputs)
        engine = cls(connection, name, version, info)
        if not connection.is_grpc:
            is_offered = "binary_tensor_data" in (server.get("extensions") or ())
            engine.is_binary = transport == "binary" if transport else is_offered or engine._takes_binary()
        used = "gRPC" if connection.is_grpc else "HTTP, binary" if engine.is_binary else "HTTP, JSON"
        notes = (
            [] if engine.is_binary else ["tensors travel as JSON, which the timings include; gRPC is faster"]
        )
        engine.info = replace(info, runtime={"transport": used}, notes=notes)
        return engine

    def _takes_binary(self) -> bool:
        """Some servers take binary tensors without saying so, which one request of zeros shows."""
        if not (tensors := self.info.inputs):
            return False
        shapes = ([size if isinstance(size, int) else 1 for size in each.shape or ()] for each in tensors)
        try:
            self.run(
                {each.name: np.zeros(shape, each.dtype) for each, shape in zip(tensors, shapes, strict=True)}
            )
        except ServerError:
            return False
        return True

    def run(self, inputs: Arrays) -> Arrays:
        module, is_grpc = self.connection.module, self.connection.is_grpc
        sent = [self._input(name, values) for name, values in inputs.items()]
        # Where no output is named, the client asks for all of them in binary.
        wanted = [
            module.InferRequestedOutput(each.name, binary_data=False)
            for each in (() if self.is_binary else self.info.outputs or ())
        ]
        # A server may go by this header, which the client leaves out.
        headers = None if self.is_binary else {"Content-Type": "application/json"}
        result = self.connection.ask("infer", self.name, sent, self.version, wanted or None, headers=headers)
        response = result.get_response()
        names = (
            [each.name for each in response.outputs] if is_grpc else [e["name"] for e in response["outputs"]]
        )
        if not names:
            raise ServerError(f"{self.connection.url} answered with no outputs. See the server's log.")
        return {name: _as_text(self._output(result, name)) for name in names}

    def _input(self, name: str, values: NDArray[Any]) -> Any:
        values = values.astype(object) if values.dtype.kind in "US" else values
        if (datatype := np_to_triton_dtype(values.dtype)) is None:
            raise InputError(f"Input {name!r} is {values.dtype}, which the protocol lacks. Convert it.")
        tensor = self.connection.module.InferInput(name, list(values.shape), datatype)
        how = {} if self.connection.is_grpc else {"binary_data": self.is_binary}
        try:
            tensor.set_data_from_numpy(values, **how)
        except self.connection.module.InferenceServerException as error:
            raise InputError(f"Input {name!r} cannot be sent: {error}") from None
        return tensor

    def _output(self, result: Any, name: str) -> NDArray[Any]:
        if self.connection.is_grpc and not result.get_response().raw_output_contents:
            # The client reads only raw bytes, and the protocol also allows a list of values.
            tensor = result.get_output(name)
            values = [value for _, each in tensor.contents.ListFields() for value in each]
            return np.array(values, triton_to_np_dtype(tensor.datatype)).reshape(tensor.shape)
        return np.asarray(result.as_numpy(name))

    def new_client(self) -> Client:
        return replace(self, connection=self.connection.another())

    def close(self) -> None:
        self.connection.close()


def _tensors(described: Sequence[Mapping[str, Any]] | None) -> list[Tensor] | None:
    """None where the model's metadata lists none."""
    return [
        Tensor(
            each["name"],
            np.dtype(triton_to_np_dtype(each["datatype"]) or np.float32).name,
            [int(size) if int(size) >= 0 else None for size in each.get("shape", ())] or None,
        )
        for each in described or ()
    ] or None


def _as_text(values: NDArray[Any]) -> NDArray[Any]:
    """Texts travel as bytes."""
    if not values.dtype.hasobject:
        return values
    texts = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in values.flat]
    return np.array(texts, object).reshape(values.shape)
