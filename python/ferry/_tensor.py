"""Finding the memory of a tensor, and checking that Ferry can use it."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple, TypeAlias

from . import _cuda, _native, _stream
from ._errors import ArgumentError

Tensor: TypeAlias = Any
"""A contiguous array with DLPack, the buffer protocol or `__cuda_array_interface__`."""


class Datatype(NamedTuple):
    name: str
    code: int | None  # a ferry_datatype; None if Ferry can only copy the bytes
    size: int
    dlpack_code: int = -1
    format: str = ""  # of the buffer protocol
    typestr: str = ""  # of the array interface


DATATYPES = {
    datatype.name: datatype
    for datatype in (
        Datatype("int8", 0, 1, 0, "b", "|i1"),
        Datatype("uint8", 1, 1, 1, "B", "|u1"),
        Datatype("int16", 2, 2, 0, "h", "<i2"),
        Datatype("uint16", 3, 2, 1, "H", "<u2"),
        Datatype("int32", 4, 4, 0, "i", "<i4"),
        Datatype("uint32", 5, 4, 1, "I", "<u4"),
        Datatype("int64", 6, 8, 0, "l", "<i8"),
        Datatype("uint64", 7, 8, 1, "L", "<u8"),
        Datatype("float8_e4m3fn", 8, 1, 10),
        Datatype("float8_e5m2", 9, 1, 12),
        Datatype("float16", 10, 2, 2, "e", "<f2"),
        Datatype("bfloat16", 11, 2, 4),
        Datatype("float32", 12, 4, 2, "f", "<f4"),
        Datatype("float64", 13, 8, 2, "d", "<f8"),
        Datatype("bool", None, 1, 6, "?", "|b1"),
        Datatype("complex64", None, 8, 5, "Zf", "<c8"),
        Datatype("complex128", None, 16, 5, "Zd", "<c16"),
    )
}
_BY_DLPACK = {(each.dlpack_code, 8 * each.size, 1): each for each in DATATYPES.values()}
_BY_TYPESTR = {each.typestr: each for each in DATATYPES.values() if each.typestr}
_BY_FORMAT = {(each.format, each.size): each for each in DATATYPES.values() if each.format}
_BY_FORMAT |= {(letter, 8): DATATYPES["int64" if letter.islower() else "uint64"] for letter in "qQnN"}
_BY_DTYPE: dict[object, Datatype] = {}

DLPACK_HOST, DLPACK_GPU, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13
SOME_GPU = -1

# The address, the size in bytes, the type, the GPU or None, whether it is writable, and what keeps it valid.
Span: TypeAlias = tuple[int, int, Datatype, int | None, bool, object]


def _not_contiguous() -> ArgumentError:
    return ArgumentError("the tensor is not contiguous")


def _datatype_of(dtype: Any) -> Datatype:
    """For a dtype of PyTorch or CuPy."""
    name = str(dtype).removeprefix("torch.")
    return _BY_DTYPE.setdefault(dtype, DATATYPES.get(name) or Datatype(name, None, dtype.itemsize))


def _check_strides(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> None:
    if strides is not None and 0 not in shape:
        for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
            if extent != 1 and stride != step:
                raise _not_contiguous()
            step *= extent


def _read_torch(tensor: Any, stream: int | None) -> Span:
    """PyTorch's `__dlpack__` takes several microseconds, and refuses parameters."""
    try:
        address, storage, size = tensor.data_ptr(), tensor.untyped_storage(), tensor.nbytes
        end = storage.data_ptr() + storage.nbytes()
    except RuntimeError as error:
        raise ArgumentError(f"the tensor is not contiguous memory of its own: {error}") from None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise _not_contiguous()
    gpu = tensor.get_device() if tensor.is_cuda else None
    if gpu is None and not tensor.is_cpu:
        raise ArgumentError(f"the tensor is on the device {tensor.device}, which Ferry cannot use")
    if size and not 0 < address <= end - size:
        raise ArgumentError("the tensor's storage has been freed or is too small")
    return (
        address,
        size,
        _BY_DTYPE.get(tensor.dtype) or _datatype_of(tensor.dtype),
        gpu,
        True,
        (tensor, storage),
    )


def _read_cupy(array: Any, stream: int | None) -> Span:
    if not array.flags.c_contiguous:
        raise _not_contiguous()
    datatype = _BY_DTYPE.get(array.dtype) or _datatype_of(array.dtype)
    return array.data.ptr, array.nbytes, datatype, array.data.device_id, True, array


def _read_buffer(tensor: Any, stream: int | None) -> Span:
    try:
        view = memoryview(tensor)
    except (TypeError, ValueError, BufferError) as error:
        if hasattr(tensor, "__dlpack__"):
            return _read_dlpack(tensor, stream)
        if hasattr(tensor, "__cuda_array_interface__"):
            return _read_cuda_array(tensor)
        if not isinstance(error, TypeError):
            raise ArgumentError(f"the tensor's memory is out of reach: {error}") from None
        raise TypeError(
            f"{type(tensor).__name__} is not a tensor: it has neither DLPack nor the buffer protocol"
        ) from None
    if not view.c_contiguous:
        raise _not_contiguous()
    datatype = _BY_FORMAT.get((view.format.lstrip("@=<"), view.itemsize))
    if not datatype:
        if re.search("[OPXz&]|Z(?![fdg])", re.sub(":[^:]*:", "", view.format)):
            raise ArgumentError(f"the tensor's type, {view.format!r}, holds objects or pointers")
        datatype = Datatype(repr(view.format), None, view.itemsize)
    return _native.address_of(view), view.nbytes, datatype, None, not view.readonly, view


def _read_dlpack(tensor: Any, stream: int | None) -> Span:
    kind, ordinal = tensor.__dlpack_device__()
    if kind not in (DLPACK_HOST, DLPACK_GPU, _DLPACK_PINNED, _DLPACK_MANAGED):
        raise ArgumentError(f"the tensor is on a device of DLPack's type {int(kind)}, which Ferry cannot use")
    is_on_gpu = kind in (DLPACK_GPU, _DLPACK_MANAGED)
    if is_on_gpu and stream is None:
        raise ArgumentError(
            f"the tensor is on the wrong device: GPU {ordinal}, and the call needs host memory"
        )
    # The producer makes the stream wait for the work that fills the tensor.
    on_stream = {"stream": stream or _stream.LEGACY} if is_on_gpu else {}
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), **on_stream)
        except TypeError:
            capsule = tensor.__dlpack__(**on_stream)
        address, (kind, ordinal), element, shape, strides, is_writable = _native.read_dlpack(capsule)
    except BufferError as error:
        raise ArgumentError(f"the tensor's type or layout cannot be exported: {error}") from None
    _check_strides(shape, strides, 1)
    code, bits, lanes = element
    datatype = _BY_DLPACK.get(element) or Datatype(f"DLPack's type {element}", None, bits * lanes // 8)
    if code == 3 or bits * lanes % 8:
        raise ArgumentError(f"the tensor's type, {datatype.name}, holds handles or parts of bytes")
    gpu = None if kind in (DLPACK_HOST, _DLPACK_PINNED) else ordinal
    return address, prod(shape) * datatype.size, datatype, gpu, is_writable, (tensor, capsule)


def _read_cuda_array(array: Any) -> Span:
    interface = array.__cuda_array_interface__
    typestr, shape = interface["typestr"], interface["shape"]
    datatype = _BY_TYPESTR.get(typestr)
    if not datatype:
        raise ArgumentError(f"the tensor's type, {typestr!r}, is unknown to Ferry")
    _check_strides(shape, interface.get("strides"), datatype.size)
    address, is_read_only = interface["data"]
    if interface.get("stream"):
        _cuda.synchronize_stream(_stream.checked(interface["stream"]))
    return address, prod(shape) * datatype.size, datatype, SOME_GPU, not is_read_only, array


class Library(NamedTuple):
    """How to read one class of tensors, and how to find the stream that its own operations would use."""

    read: Callable[[Any, int | None], Span]
    current_stream: Callable[[int], int] | None = None
    frees_late: bool = False  # only after all queued work


class _Libraries(dict[type, Library]):
    def __missing__(self, kind: type) -> Library:
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            self[kind] = Library(_read_torch, _stream.of_torch)
        elif issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
            self[kind] = Library(_read_cupy, _stream.of_cupy)
        else:
            self[kind] = Library(_read_buffer)
        return self[kind]


LIBRARIES = _Libraries()


def stream_for(gpu: int, *tensors: Tensor) -> int:
    """The current stream of the library that the tensors belong to."""
    found = None
    for tensor in tensors:
        current = LIBRARIES[type(tensor)].current_stream
        if current and found and current is not found:
            return _stream.current(gpu)
        found = current or found
    return (found or _stream.current)(gpu)


def read(tensor: Tensor, gpu: int | None, stream: int, is_written: bool) -> Span:
    """Finds the memory for work on `stream` of `gpu`, or without a GPU for the host."""
    span = LIBRARIES[type(tensor)].read(tensor, None if gpu is None else stream)
    place = span[3]
    if place is not None and (gpu is None or place not in (gpu, SOME_GPU)):
        found = "a GPU" if place == SOME_GPU else f"GPU {place}"
        needed = "host memory" if gpu is None else f"GPU {gpu}"
        raise ArgumentError(f"the tensor is on the wrong device: {found}, and the call needs {needed}")
    if is_written and not span[4]:
        raise ArgumentError("the tensor is read-only")
    return span


def outlasts(tensor: Tensor, span: Span, gpu: int, stream: int) -> bool:
    """Whether the memory outlasts the work on `stream` just as it does for its own library's operations."""
    _, current_stream, frees_late = LIBRARIES[type(tensor)]
    if current_stream and span[3] is not None:
        return current_stream(gpu) == stream
    return frees_late or not span[1]


def forbid_resizing(tensor: Tensor) -> None:
    """PyTorch would free a storage that it resizes. It refuses to once NumPy has seen the storage."""
    if LIBRARIES[type(tensor)].read is _read_torch and tensor.is_cpu:
        torch = sys.modules["torch"]
        with suppress(RuntimeError):  # NumPy is not installed
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()
