"""Device memory, a stream and two events, through NVIDIA's cuda-bindings."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any

from pytest_infer.errors import EngineError
from pytest_infer.extras import import_optional

if TYPE_CHECKING:
    from numpy.typing import NDArray


@cache
def import_cuda() -> Any:
    advice = "Install the release for your CUDA, such as: pip install 'cuda-bindings==12.*'"
    return import_optional("cuda.bindings.runtime", "cuda-bindings", advice=advice)


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if int(status):
        raise EngineError(f"CUDA failed with {getattr(status, 'name', status)}.")
    return values[0] if values else None


class CudaStream:
    """A CUDA stream on one GPU, with two events for timing. Closing it frees the memory it allocated."""

    def __init__(self, gpu: int) -> None:
        self._cuda = cuda = import_cuda()
        self._owned = ExitStack()
        _checked(cuda.cudaSetDevice(gpu))
        self._stream = _checked(cuda.cudaStreamCreate())
        self._owned.callback(cuda.cudaStreamDestroy, self._stream)
        self._events = [_checked(cuda.cudaEventCreate()) for _ in range(2)]
        for event in self._events:
            self._owned.callback(cuda.cudaEventDestroy, event)
        self.handle = int(self._stream)

    def allocate(self, size_bytes: int) -> int:
        address = _checked(self._cuda.cudaMalloc(max(1, size_bytes)))
        self._owned.callback(self._cuda.cudaFree, address)
        return int(address)

    def upload(self, values: NDArray[Any], address: int) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        _checked(self._cuda.cudaMemcpyAsync(address, values.ctypes.data, values.nbytes, kind, self._stream))

    def download(self, address: int, values: NDArray[Any]) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _checked(self._cuda.cudaMemcpyAsync(values.ctypes.data, address, values.nbytes, kind, self._stream))

    def mark(self, index: int) -> None:
        _checked(self._cuda.cudaEventRecord(self._events[index], self._stream))

    def wait(self) -> None:
        _checked(self._cuda.cudaStreamSynchronize(self._stream))

    def marked_ms(self) -> float:
        """The device's time from mark 0 to mark 1, after `wait`."""
        return float(_checked(self._cuda.cudaEventElapsedTime(*self._events)))

    def close(self) -> None:
        self._owned.close()
