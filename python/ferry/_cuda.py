"""The few calls of the CUDA driver that keep memory alive for the work that is queued on it."""

import ctypes
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from ._errors import CudaError

_NOT_READY = 600
_EVENT_DISABLE_TIMING = 2
_STREAM_NON_BLOCKING = 1

_driver: Any = None


def _call(name: str, *arguments: object) -> None:
    if result := getattr(_driver, name)(*arguments):
        raise CudaError(f"{name} failed with error {result} of the CUDA driver")


def current_context() -> int | None:
    """Returns the calling thread's context. It neither loads nor starts CUDA."""
    global _driver
    context = c_void_p()
    with suppress(OSError, CudaError):
        _driver = _driver or ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        _call("cuCtxGetCurrent", byref(context))
    return context.value


def set_current_context(context: int | None) -> None:
    if context != current_context():
        _call("cuCtxSetCurrent", c_void_p(context))


def synchronize_stream(stream: int) -> None:
    if current_context():
        _call("cuStreamSynchronize", c_void_p(stream))


class Context:
    """The context of a communicator that the calling thread has just created on `gpu`."""

    def __init__(self, gpu: int) -> None:
        self._pointer = c_void_p(current_context())
        self.gpu, self._process = gpu, os.getpid()
        device, current = c_int(), c_int()
        _call("cuDeviceGet", byref(device), gpu)
        if _driver.cuCtxGetDevice(byref(current)) or current.value != device.value:
            _call("cuDevicePrimaryCtxRetain", byref(self._pointer), device)

    @contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._pointer)
        try:
            yield
        finally:
            _driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def synchronize(self) -> None:
        """Waits for all work. A context that has failed or has been destroyed has none."""
        if os.getpid() == self._process:
            with suppress(CudaError), self.current():
                _call("cuCtxSynchronize")

    def is_idle(self, stream: int) -> bool:
        with self.current():
            result = _driver.cuStreamQuery(c_void_p(stream))
        if result not in (0, _NOT_READY):
            raise CudaError(f"cuStreamQuery failed with error {result} of the CUDA driver")
        return bool(result == 0)


class Resident:
    """A struct, with a copy in the memory of the context's kernels if there is a context."""

    def __init__(self, struct: Any, context: Context | None) -> None:
        self.struct, self.address, self._context = struct, ctypes.addressof(struct), context
        if context:
            copy, stream, size = c_void_p(), c_void_p(), c_size_t(ctypes.sizeof(struct))
            with context.current():
                _call("cuMemAlloc_v2", byref(copy), size)
                self.address = copy.value or 0
                # On a default stream, the copy could be behind a kernel that waits for this channel.
                _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
                try:
                    _call("cuMemcpyHtoDAsync_v2", copy, byref(struct), size, stream)
                    _call("cuStreamSynchronize", stream)
                finally:
                    _call("cuStreamDestroy_v2", stream)

    def free(self) -> None:
        if self._context:
            with suppress(CudaError), self._context.current():
                _call("cuMemFree_v2", c_void_p(self.address))


class InFlight:
    """Objects that queued work uses. Each is let go at a later call, once that work is done."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queued: deque[tuple[c_void_p, object]] = deque()
        self._spare: list[c_void_p] = []
        self._captured: list[object] = []

    def __bool__(self) -> bool:
        return bool(self._queued)

    def update(self, stream: int, owners: object = None) -> None:
        """Keeps `owners` for the stream's work so far, or for good if a graph is capturing that work."""
        is_capturing = c_int()
        with self._context.current():
            _call("cuStreamIsCapturing", c_void_p(stream), byref(is_capturing))
            if is_capturing:
                self._captured += [owners] if owners else []
                return
            while self._queued and _driver.cuEventQuery(self._queued[0][0]) == 0:
                self._spare.append(self._queued.popleft()[0])
            if owners:
                event = self._spare.pop() if self._spare else c_void_p()
                if not event:
                    _call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
                _call("cuEventRecord", event, c_void_p(stream))
                self._queued.append((event, owners))

    def close(self) -> None:
        """Lets everything go. The work must be done."""
        with suppress(CudaError), self._context.current():
            for event in self._spare + [event for event, _ in self._queued]:
                _call("cuEventDestroy_v2", event)
        self._spare, self._queued, self._captured = [], deque(), []
