"""Regions: the memory that puts and gets name."""

import time
from typing import TYPE_CHECKING

from . import _tensor
from ._handle import Handle, Resource
from ._library import RegionBlob, lib
from ._tensor import Tensor

if TYPE_CHECKING:
    from ._communicator import Communicator


class Target(Resource):
    """Memory that a channel's calls can name: a region, or a team's buffers."""

    _comm: "Communicator"
    _ref: int

    @property
    def ref(self) -> int:
        """The value that a kernel takes as a `ferry_ref`."""
        return self._handle.call(lambda _: self._ref)

    @property
    def tensor(self) -> Tensor:
        """This rank's tensor, or None if it has no part."""
        return self._handle.call(lambda _: self._handle.memory[0])

    @property
    def nbytes(self) -> int:
        """The size of this rank's part."""
        return self._nbytes

    def _set_up(self, comm: "Communicator", handle: Handle, ref: int, span: _tensor.Span | None) -> None:
        self._comm, self._handle, self._ref = comm, handle, ref
        self._address, self._nbytes, self._gpu = (span[0], span[1], span[3]) if span else (0, 0, None)
        self._peer_nbytes: dict[int, int] = {}


class Region(Target):
    """Memory that puts and gets can use, from `Communicator.share`, `register` or `import_region`.

    It keeps its tensor alive until it or its communicator is closed, whether or not you keep the region.
    """

    @classmethod
    def _wrap(cls, comm: "Communicator", pointer: int, tensor: Tensor, span: _tensor.Span | None) -> "Region":
        self = cls.__new__(cls)
        handle = Handle("region", pointer, comm._handle, lib.ferry_region_release, (tensor, span))
        self._set_up(comm, handle, lib.ferry_region_ref(pointer), span)
        return self

    def export(self) -> bytes:
        """Returns what a peer passes to `Communicator.import_region`."""
        blob = RegionBlob()
        self._handle.call(lib.ferry_region_export, blob)
        return blob.raw

    def __repr__(self) -> str:
        return f"<ferry.Region of {self._nbytes} bytes>"


def prepare(comm: "Communicator", tensor: Tensor) -> _tensor.Span:
    """Finds the memory that peers will write to. Work that still fills it would overwrite what they put."""
    gpu, context = comm.gpu, comm._handle.context
    stream = 0 if gpu is None else _tensor.stream_for(gpu, tensor)
    span = _tensor.read(tensor, gpu, stream, True)
    _tensor.forbid_resizing(tensor)
    while context and span[3] is not None and not context.is_idle(stream):
        time.sleep(0.0001)
    return span
