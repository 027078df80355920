"""Streams: those that the caller names, and the current ones of PyTorch and CuPy."""

import sys
from typing import Any, TypeAlias

from ._arguments import number
from ._errors import ArgumentError

Stream: TypeAlias = Any
"""An object with `__cuda_stream__`, `cuda_stream` or `ptr`, or the address of a `cudaStream_t`."""

LEGACY = 1  # CU_STREAM_LEGACY, which Ferry also takes as 0
PER_THREAD = 2


def address_of(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        stream = stream.ptr
    address = number("stream", stream, 2**63)
    if PER_THREAD < address < 4096:
        raise ArgumentError(f"stream is {address}, which is not the address of a CUDA stream")
    return 0 if address == LEGACY else address


def of_torch(gpu: int) -> int:
    torch = sys.modules.get("torch")
    return torch._C._cuda_getCurrentRawStream(gpu) if torch and torch.cuda.is_initialized() else 0


def of_cupy(gpu: int) -> int:
    cupy = sys.modules.get("cupy")
    return address_of(cupy.cuda.get_current_stream(gpu).ptr) if cupy else 0


def current(gpu: int) -> int:
    """The stream for a call whose arguments belong to neither library, or to both."""
    torch, cupy = of_torch(gpu), of_cupy(gpu)
    if torch and cupy and torch != cupy:
        raise ArgumentError("PyTorch and CuPy have different current streams, so pass `stream`")
    return torch or cupy
