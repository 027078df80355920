"""The values that kernels take. This module is loaded on first use, because it imports NumPy."""

import ctypes
from typing import TYPE_CHECKING, Any, NoReturn

from ._errors import ArgumentError
from ._handle import HasPort

if TYPE_CHECKING:
    _Array = object
else:
    try:
        from numpy import ndarray as _Array
    except ImportError:  # then there is no CuPy either
        _Array = object


class Port(_Array):
    """An argument for a kernel, which is valid until the object that it came from is closed.

    To CuPy it is a NumPy array of one struct, which CuPy passes by value. To Triton it is a pointer to a copy
    of the struct in the kernels' memory.
    """

    dtype = ""
    """The name of the C type, by which ferry.triton tells ports from tensors."""

    _owner: HasPort

    @classmethod
    def of(cls, owner: HasPort) -> "Port":
        struct = owner._handle.call(lambda _: owner._handle.port.struct)
        arguments = () if _Array is object else ((1,), f"V{ctypes.sizeof(struct)}", bytes(struct))
        self: Port = _Array.__new__(cls, *arguments)
        self.dtype, self._owner = type(struct).__name__, owner
        return self

    def data_ptr(self) -> int:
        """Returns the address of the copy."""
        handle = self._owner._handle
        if handle.refusal:
            handle.call(int)
        if any(channel.is_closed for channel in self._owner._listed):
            raise ArgumentError("a channel in the port table is closed")
        return int(handle.port.address)

    @property
    def __array_interface__(self) -> Any:
        """CuPy asks for this at each launch, so a closed object's port never reaches a kernel."""
        self.data_ptr()
        return super().__array_interface__  # type: ignore[misc]

    def __bytes__(self) -> bytes:
        return bytes(self._owner._handle.call(lambda _: self._owner._handle.port.struct))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a port cannot be pickled")

    def __repr__(self) -> str:
        return f"<{self.dtype or 'port'} of {getattr(self, '_owner', None)!r}>"

    __str__ = __repr__
