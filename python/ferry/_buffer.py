"""Memory from ferry_alloc(), and the protocols by which other libraries take it."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any, Literal, NoReturn, SupportsIndex

from . import _cuda, _native, _tensor
from ._arguments import MAX_BYTES, choice, number
from ._errors import ArgumentError
from ._handle import Handle
from ._library import create, lib

Memory = Literal["auto", "host", "gpu"]
Shape = SupportsIndex | Sequence[SupportsIndex]

_MEMORIES = {"auto": 0, "host": 1, "gpu": 2}


class _Allocation:
    """It is freed when the buffer and all that it has been exported to have let it go."""

    def __init__(self, address: int, context: _cuda.Context | None) -> None:
        self.address, self._context, self._free = address, context, lib.ferry_free

    def __del__(self) -> None:
        if self._context:
            self._context.synchronize()
        self._free(self.address)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("Ferry's memory cannot be copied or pickled")


class Buffer(_native.Exporter):
    """A zeroed array from `Communicator.alloc`, in memory that peers can map.

    `torch.from_dlpack`, `cupy.from_dlpack`, `numpy.asarray` and `memoryview` take it without a copy. The
    memory stays for as long as any of those, or a region, uses it, even after the communicator is closed.
    """

    _allocation: _Allocation | None
    _shape: tuple[int, ...]
    _datatype: _tensor.Datatype
    _gpu: int | None

    def __init__(self) -> None:
        raise TypeError("a Buffer comes from Communicator.alloc")

    @classmethod
    def _allocate(
        cls, comm: Handle, gpu: int | None, shape: Shape, dtype: object, memory: Memory
    ) -> "Buffer":
        self = cls.__new__(cls)
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        if name not in _tensor.DATATYPES:
            raise ArgumentError(
                f"the type {name} is unknown to Ferry; allowed: {', '.join(_tensor.DATATYPES)}"
            )
        extents = shape if isinstance(shape, Sequence) else [shape]
        self._shape = tuple(number("an extent of the shape", extent, MAX_BYTES, 1) for extent in extents)
        self._datatype = _tensor.DATATYPES[name]
        self._gpu = None if memory == "host" else gpu
        kind, size = choice("memory", memory, _MEMORIES), number("the size in bytes", self.nbytes, MAX_BYTES)
        self._allocation = comm.block(
            lambda pointer: _Allocation(create(lib.ferry_alloc, pointer, kind, size), comm.context)
        )
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents of the array, which is laid out as in C."""
        return self._shape

    @property
    def dtype(self) -> str:
        """The name of the elements' type, such as "float32"."""
        return self._datatype.name

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return prod(self._shape) * self._datatype.size

    @property
    def gpu(self) -> int | None:
        """The ordinal of the GPU that has the memory, or None for host memory."""
        return self._gpu

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._allocation is None

    def data_ptr(self) -> int:
        """Returns the address, so that a Triton kernel takes the buffer as a pointer."""
        return self._open().address

    def close(self) -> None:
        """Lets the memory go.

        It is freed once nothing else uses it, which like `cudaFree` waits for the GPU.
        """
        self._allocation = None

    def _open(self) -> _Allocation:
        allocation = self._allocation
        if not allocation:
            raise ArgumentError("the buffer is closed")
        return allocation

    def _read(self, stream: int | None) -> _tensor.Span:
        allocation = self._open()
        return allocation.address, self.nbytes, self._datatype, self._gpu, True, allocation

    def _lend(self) -> _Allocation:
        """Some consumers hold only the buffer itself, so the memory must then outlast a close."""
        self._lent = self._open()
        return self._lent

    def __buffer__(self, flags: int) -> memoryview:
        if self._gpu is not None:
            raise BufferError("the buffer is in GPU memory")
        allocation = self._lend()
        memory: Any = (ctypes.c_ubyte * self.nbytes).from_address(allocation.address)
        memory.allocation = allocation
        view: Any = memoryview(memory).cast("B")
        try:
            return memoryview(view.cast(self._datatype.format, self._shape))
        except ValueError:
            raise BufferError(f"a memoryview cannot hold {self.dtype}, so use DLPack") from None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """NumPy asks for this where the buffer protocol has failed."""
        import numpy

        array = numpy.from_dlpack(self)
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_tensor.DLPACK_HOST, 0) if self._gpu is None else (_tensor.DLPACK_GPU, self._gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        allocation, device = self._open(), self.__dlpack_device__()
        if copy or dl_device not in (None, device):
            raise BufferError("a buffer is exported only where it is, without a copy")
        datatype = self._datatype.dlpack_code, 8 * self._datatype.size
        is_versioned = max_version is not None and max_version[0] >= 1
        return _native.make_dlpack(
            allocation, allocation.address, device, datatype, self._shape, is_versioned
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._gpu is None or not self._datatype.typestr:
            raise AttributeError("__cuda_array_interface__")
        data = self._lend().address, False
        return {"version": 3, "shape": self._shape, "typestr": self._datatype.typestr, "data": data}

    def __enter__(self) -> "Buffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a Buffer cannot be copied or pickled")

    def __repr__(self) -> str:
        place = "the host" if self._gpu is None else f"GPU {self._gpu}"
        return f"<ferry.Buffer {self.dtype}{list(self._shape)} on {place}>"


_tensor.LIBRARIES[Buffer] = _tensor.Library(Buffer._read, frees_late=True)
