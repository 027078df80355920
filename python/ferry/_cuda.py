"""The few calls of the CUDA driver that the package makes itself. None of them loads or starts CUDA."""

import ctypes
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from ._errors import CudaError

# Each call, with the version of CUDA that introduced the form that is used here.
_VERSIONS = {
    "cuCtxGetCurrent": 4000,
    "cuCtxGetDevice": 2000,
    "cuCtxPopCurrent": 4000,
    "cuCtxPushCurrent": 4000,
    "cuCtxSetCurrent": 4000,
    "cuCtxSynchronize": 2000,
    "cuDevicePrimaryCtxRetain": 7000,
    "cuEventCreate": 2000,
    "cuEventDestroy": 4000,
    "cuEventQuery": 2000,
    "cuEventRecord": 2000,
    "cuMemAlloc": 3020,
    "cuMemFree": 3020,
    "cuMemcpyAsync": 4000,
    "cuStreamCreate": 2000,
    "cuStreamDestroy": 4000,
    "cuStreamGetCaptureInfo": 11030,
    "cuStreamQuery": 2000,
    "cuStreamSynchronize": 2000,
    "cuThreadExchangeStreamCaptureMode": 10010,
}
_LEGACY_STREAM = c_uint64(1)  # CU_GET_PROC_ADDRESS_LEGACY_STREAM
_NOT_READY = 600
_CAPTURE_MODE_RELAXED = 2
_EVENT_DISABLE_TIMING = 2
_STREAM_NON_BLOCKING = 1


@cache
def _function(name: str) -> Any:
    address = c_void_p()
    with suppress(OSError, AttributeError):
        find = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuGetProcAddress_v2
        find(name.encode(), byref(address), _VERSIONS[name], _LEGACY_STREAM, None)
    if not address.value:
        raise CudaError(f"no CUDA driver with {name} is loaded")
    return ctypes.CFUNCTYPE(c_int)(address.value)


def _call(name: str, *arguments: object) -> bool:
    """Returns whether the result was success, and not "not ready"."""
    result = _function(name)(*arguments)
    if result not in (0, _NOT_READY):
        raise CudaError(f"{name} failed with error {result} of the CUDA driver")
    return not result


def current_context() -> int | None:
    context = c_void_p()
    with suppress(CudaError):
        _call("cuCtxGetCurrent", byref(context))
    return context.value


def set_current_context(context: int | None) -> None:
    if context != current_context():
        _call("cuCtxSetCurrent", c_void_p(context))


def synchronize_stream(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


class Context:
    """The context of a communicator that the calling thread has just created on `gpu`."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self._process = gpu, os.getpid()
        self._pointer, current = c_void_p(current_context()), c_int(-1)
        if self._pointer:
            _call("cuCtxGetDevice", byref(current))
        if current.value != gpu:
            _call("cuDevicePrimaryCtxRetain", byref(self._pointer), gpu)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, for calls that must not disturb another thread's capture of a graph."""
        mode = c_int(_CAPTURE_MODE_RELAXED)
        _call("cuCtxPushCurrent", self._pointer)
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            _call("cuThreadExchangeStreamCaptureMode", byref(mode))
            _call("cuCtxPopCurrent", byref(c_void_p()))

    def synchronize(self) -> None:
        """Waits for all work. A context that has failed has none, and nor has a forked child."""
        if os.getpid() == self._process:
            with suppress(CudaError), self.current():
                _call("cuCtxSynchronize")

    def is_idle(self, stream: int) -> bool:
        with self.current():
            return _call("cuStreamQuery", c_void_p(stream))


class Resident:
    """A struct, with a copy in the memory of the context's kernels if there is a context."""

    def __init__(self, struct: Any, context: Context | None) -> None:
        self.struct, self.address, self._context = struct, ctypes.addressof(struct), context
        if context:
            copy, stream, size = c_void_p(), c_void_p(), c_size_t(ctypes.sizeof(struct))
            with context.current():
                _call("cuMemAlloc", byref(copy), size)
                self.address = copy.value or 0
                # On a default stream, the copy could be behind a kernel that waits for this channel.
                _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
                try:
                    _call("cuMemcpyAsync", copy, byref(struct), size, stream)
                    _call("cuStreamSynchronize", stream)
                finally:
                    _call("cuStreamDestroy", stream)

    def free(self) -> None:
        if self._context:
            with suppress(CudaError), self._context.current():
                _call("cuMemFree", c_void_p(self.address))


class InFlight:
    """Objects that queued work uses. Each is let go at a later call, once that work is done."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.queued: deque[tuple[c_void_p, object]] = deque()
        self._spare: list[c_void_p] = []
        self._captured: list[object] = []

    def update(self, stream: int, owners: list[object]) -> None:
        """Keeps `owners` for the stream's work so far, or until the close if a graph is capturing that."""
        is_capturing, capture = c_int(), c_uint64()
        with self._context.current():
            _call(
                "cuStreamGetCaptureInfo",
                c_void_p(stream),
                byref(is_capturing),
                byref(capture),
                None,
                None,
                None,
            )
            if is_capturing:
                self._captured += owners
                return
            if owners:
                event = self._spare.pop() if self._spare else c_void_p()
                if not event:
                    _call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
                _call("cuEventRecord", event, c_void_p(stream))
                self.queued.append((event, owners))
            while self.queued and _call("cuEventQuery", self.queued[0][0]):
                self._spare.append(self.queued.popleft()[0])

    def close(self) -> None:
        """Lets everything go. The work must be done."""
        with suppress(CudaError), self._context.current():
            for event in self._spare + [event for event, _ in self.queued]:
                _call("cuEventDestroy", event)
        self._spare, self.queued, self._captured = [], deque(), []
