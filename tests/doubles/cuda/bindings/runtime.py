"""A strict double of the CUDA runtime. As on a GPU, queued work is not done until someone waits for it."""

import ctypes
import enum
import time

_MAX_ALLOCATIONS = 24
_memory = {}
_streams = {}
_events = {}


class cudaError_t(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorInvalidValue = 1
    cudaErrorMemoryAllocation = 2
    cudaErrorNotReady = 600


class cudaMemcpyKind(enum.IntEnum):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2


_OK = cudaError_t.cudaSuccess


def cudaSetDevice(device):
    return (_OK if device in (0, 1) else cudaError_t.cudaErrorInvalidValue,)


def cudaMalloc(size):
    if len(_memory) >= _MAX_ALLOCATIONS:
        return cudaError_t.cudaErrorMemoryAllocation, None
    address = max(_memory, default=0) + 1
    _memory[address] = bytearray(size)
    return _OK, address


def cudaFree(devPtr):
    del _memory[devPtr]
    return (_OK,)


def cudaStreamCreate():
    handle = max(_streams, default=0) + 1
    _streams[handle] = []
    return _OK, handle


def cudaStreamDestroy(stream):
    del _streams[stream]
    return (_OK,)


def cudaStreamSynchronize(stream):
    while _streams[stream]:
        _streams[stream].pop(0)()
    return (_OK,)


def cudaMemcpyAsync(dst, src, count, kind, stream):
    upload = kind is cudaMemcpyKind.cudaMemcpyHostToDevice
    buffer = _memory.get(dst if upload else src)
    if buffer is None or len(buffer) != count:
        return (cudaError_t.cudaErrorInvalidValue,)

    def copy():
        if upload:
            buffer[:] = ctypes.string_at(src, count)
        else:
            ctypes.memmove(dst, bytes(buffer), count)

    _streams[stream].append(copy)
    return (_OK,)


def cudaEventCreate():
    handle = max(_events, default=0) + 1
    _events[handle] = None
    return _OK, handle


def cudaEventDestroy(event):
    del _events[event]
    return (_OK,)


def cudaEventRecord(event, stream):
    _events[event] = None
    _streams[stream].append(lambda: _events.update({event: time.perf_counter()}))
    return (_OK,)


def cudaEventElapsedTime(start, end):
    if None in (_events[start], _events[end]):
        return cudaError_t.cudaErrorNotReady, None
    return _OK, (_events[end] - _events[start]) * 1e3
