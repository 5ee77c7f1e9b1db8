"""Device memory, a stream and two events, through CUDA's driver library.

The driver is the one part of CUDA that always matches the board, whatever pip would install.
"""

from __future__ import annotations

from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import TYPE_CHECKING, Any

from pytest_infer.backends import drivers
from pytest_infer.errors import EngineError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ADDRESS = c_uint64
# A name with no _v2, where there is one, is the call from before addresses had 64 bits.
SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamDestroy_v2": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuMemAlloc_v2": [POINTER(_ADDRESS), c_size_t],
    "cuMemFree_v2": [_ADDRESS],
    "cuMemcpyHtoDAsync_v2": [_ADDRESS, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, _ADDRESS, c_size_t, c_void_p],
}


@cache
def _function(name: str) -> Any:
    function = drivers.CUDA.library[name]
    function.argtypes = SIGNATURES[name]
    return function


def _call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        text = c_char_p()
        _function("cuGetErrorName")(status, byref(text))
        raise EngineError(f"CUDA's {name} failed with {(text.value or b'').decode() or f'error {status}'}.")


def _made(name: str, kind: Any, *arguments: object) -> Any:
    """For the calls that give their result through their first argument."""
    result = kind()
    _call(name, byref(result), *arguments)
    return result.value


@cache
def _primary_context(gpu: int) -> int:
    """The context that TensorRT's own CUDA runtime uses too. It lasts as long as the process."""
    _call("cuInit", 0)
    try:
        return int(_made("cuDevicePrimaryCtxRetain", c_void_p, _made("cuDeviceGet", c_int, gpu)))
    except EngineError as error:
        raise EngineError(f"{error} {drivers.exclusive_mode_advice(gpu) or ''}".strip()) from None


class CudaStream:
    """A CUDA stream on one GPU, with two events for timing. Closing it frees the memory it allocated.

    Use it on the thread that made it, since that is where its context is current.
    """

    def __init__(self, gpu: int) -> None:
        _call("cuCtxSetCurrent", _primary_context(gpu))
        self._owned = ExitStack()
        self.allocated_bytes = 0
        self.handle: int = _made("cuStreamCreate", c_void_p, 0)
        self._owned.callback(_function("cuStreamDestroy_v2"), self.handle)
        self._events = [_made("cuEventCreate", c_void_p, 0) for _ in range(2)]
        for event in self._events:
            self._owned.callback(_function("cuEventDestroy_v2"), event)

    def allocate(self, size_bytes: int) -> int:
        address: int = _made("cuMemAlloc_v2", _ADDRESS, max(1, size_bytes))
        self._owned.callback(_function("cuMemFree_v2"), address)
        self.allocated_bytes += size_bytes
        return address

    def upload(self, values: NDArray[Any], address: int) -> None:
        _call("cuMemcpyHtoDAsync_v2", address, values.ctypes.data, values.nbytes, self.handle)

    def download(self, address: int, values: NDArray[Any]) -> None:
        _call("cuMemcpyDtoHAsync_v2", values.ctypes.data, address, values.nbytes, self.handle)

    def mark(self, index: int) -> None:
        _call("cuEventRecord", self._events[index], self.handle)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self.handle)

    def marked_ms(self) -> float:
        """The device's time from mark 0 to mark 1, after `wait`."""
        return float(_made("cuEventElapsedTime", c_float, *self._events))

    def close(self) -> None:
        self._owned.close()
