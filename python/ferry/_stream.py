"""Streams: those that the caller names, and the current ones of PyTorch and CuPy."""

import sys
from typing import Any, TypeAlias

from ._arguments import number
from ._errors import ArgumentError

Stream: TypeAlias = Any
"""A stream of PyTorch or CuPy, an object with `__cuda_stream__`, or 0, 1 or 2 for CUDA's default streams."""

LEGACY = 1  # CU_STREAM_LEGACY, which Ferry also takes as 0
PER_THREAD = 2


def address_of(stream: Stream) -> int:
    """The driver crashes on an address that is no stream's, so only a stream's own word is taken for it."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return checked((protocol() if callable(protocol) else protocol)[1])
    if hasattr(stream, "cuda_stream"):
        return checked(stream.cuda_stream)
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # CuPy 13, whose events have `ptr` too
        return checked(stream.ptr)
    if not isinstance(stream, int):
        raise TypeError(f"stream must be a CUDA stream, not {type(stream).__name__}")
    if not 0 <= stream <= PER_THREAD:
        raise ArgumentError(
            f"stream is {stream}, and a bare address cannot be checked: pass the stream itself, "
            "or an object with `__cuda_stream__`"
        )
    return checked(stream)


def checked(address: int) -> int:
    address = number("the stream's address", address, 2**63)
    if PER_THREAD < address < 4096:
        raise ArgumentError(f"{address} is not the address of a CUDA stream")
    return 0 if address == LEGACY else address


def of_torch(gpu: int) -> int:
    torch = sys.modules.get("torch")
    return torch._C._cuda_getCurrentRawStream(gpu) if torch and torch.cuda.is_initialized() else 0


def of_cupy(gpu: int) -> int:
    cupy = sys.modules.get("cupy")
    return checked(cupy.cuda.get_current_stream(gpu).ptr) if cupy else 0


def current(gpu: int) -> int:
    """The stream for a call whose arguments belong to neither library, or to both."""
    torch, cupy = of_torch(gpu), of_cupy(gpu)
    if torch and cupy and torch != cupy:
        raise ArgumentError("PyTorch and CuPy have different current streams, so pass `stream`")
    return torch or cupy
