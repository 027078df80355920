"""Collectives on data, and sends and receives."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Literal

from . import _cuda, _library, _native, _region, _stream, _tensor
from ._arguments import SIDES, Side, choice, number, text
from ._errors import ArgumentError, Error, TimeoutError
from ._handle import Handle, Resource
from ._library import create, error, lib, sized
from ._stream import Stream
from ._team import Team
from ._tensor import Span, Tensor, read

if TYPE_CHECKING:
    from ._communicator import Communicator

Op = Literal["sum", "product", "min", "max", "average"]

REDUCTIONS = {"sum": 0, "product": 1, "min": 2, "max": 3, "average": 4}
PREMULTIPLIED_SUM = 5
ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, BARRIER = range(9)

_IN_PLACE = ALLREDUCE, REDUCE, BROADCAST
_BYTE = 1  # FERRY_U8
_UNUSED: Span = (0, 0, _tensor.DATATYPES["uint8"], None, True, None)


class Coll(Resource):
    """Collectives, sends and receives, from `Communicator.coll`. All ranks must close it.

    On a GPU, a call is queued on `stream`, which defaults to the current stream of the tensors' library. A
    call that fails there lets the stream go on, so use `synchronize` or `check` before you trust its output.
    On the host, the calling thread does the work.
    """

    _comm: "Communicator"
    _gpu: int | None
    _in_flight: _cuda.InFlight | None
    _lock: threading.RLock
    _is_running: bool

    @classmethod
    def _create(
        cls, comm: "Communicator", side: Side, transport: str | None, orders_streams: bool, flags: int = 0
    ) -> "Coll":
        self = cls.__new__(cls)
        root = comm._handle
        options = _library.CollOptions(
            choice("side", side, SIDES), bool(orders_streams), text("transport", transport), flags
        )
        self._comm, self._gpu = comm, None if side == "host" else comm.gpu
        self._lock, self._is_running = threading.RLock(), False
        self._in_flight = in_flight = (
            _cuda.InFlight(root.context) if root.context and side != "host" else None
        )

        def make(pointer: int) -> Handle:
            handle = Handle("coll", create(lib.ferry_coll_create_sized, pointer, *sized(options)), root, None)
            handle._free = lambda coll: _destroy(handle, coll, in_flight)
            if in_flight is None:
                handle.context = None
            return handle

        self._handle = comm._together(make)
        return self

    @property
    def gpu(self) -> int | None:
        """The GPU that does the work, or None if the calling thread does."""
        return self._gpu

    def allreduce(self, tensor: Tensor, out: Tensor = None, *, op: Op = "sum", stream: Stream = None) -> None:
        """Reduces all ranks' `tensor` into every rank's `out`, or in place."""
        self._collective(ALLREDUCE, tensor, tensor if out is None else out, op, 0, stream)

    def reduce(
        self, tensor: Tensor, out: Tensor = None, *, root: int = 0, op: Op = "sum", stream: Stream = None
    ) -> None:
        """Reduces all ranks' `tensor` into the root's `out`, or in place."""
        out = _UNUSED if root != self._comm.rank else tensor if out is None else out
        self._collective(REDUCE, tensor, out, op, root, stream)

    def reduce_scatter(self, tensor: Tensor, out: Tensor, *, op: Op = "sum", stream: Stream = None) -> None:
        """Reduces all ranks' `tensor`, and gives each rank its part of the result in `out`."""
        self._collective(REDUCE_SCATTER, tensor, out, op, 0, stream)

    def broadcast(self, tensor: Tensor, *, root: int = 0, stream: Stream = None) -> None:
        """Copies the root's `tensor` into every other rank's."""
        self._collective(BROADCAST, tensor, tensor, None, root, stream)

    def allgather(self, tensor: Tensor, out: Tensor, *, stream: Stream = None) -> None:
        """Gathers all ranks' `tensor` into every rank's `out`, in rank order."""
        self._collective(ALLGATHER, tensor, out, None, 0, stream)

    def alltoall(self, tensor: Tensor, out: Tensor = None, *, stream: Stream = None) -> None:
        """Sends part r of `tensor` to rank r, and receives part r of `out` from it, or in place."""
        self._collective(ALLTOALL, tensor, tensor if out is None else out, None, 0, stream)

    def gather(self, tensor: Tensor, out: Tensor = None, *, root: int = 0, stream: Stream = None) -> None:
        """Gathers all ranks' `tensor` into the root's `out`, in rank order. Only the root needs `out`."""
        out = out if root == self._comm.rank else _UNUSED
        self._collective(GATHER, tensor, out, None, root, stream)

    def scatter(self, tensor: Tensor, out: Tensor, *, root: int = 0, stream: Stream = None) -> None:
        """Gives each rank its part of the root's `tensor` in `out`. The other ranks' `tensor` may be None."""
        tensor = tensor if root == self._comm.rank else _UNUSED
        self._collective(SCATTER, tensor, out, None, root, stream)

    def barrier(self, *, stream: Stream = None) -> None:
        """Waits for all ranks. On a GPU, it is the stream's later work that waits."""
        self._run(self._stream(stream), BARRIER)

    def send(self, tensor: Tensor, peer: int, *, stream: Stream = None) -> None:
        """Sends the tensor's bytes to `peer`. A large send waits for its receive."""
        self.exchange(sends=[(tensor, peer)], stream=stream)

    def recv(self, tensor: Tensor, peer: int, *, stream: Stream = None) -> None:
        """Receives the peer's next send, which must have as many bytes as `tensor`."""
        self.exchange(recvs=[(tensor, peer)], stream=stream)

    def exchange(
        self,
        sends: Iterable[tuple[Tensor, int]] = (),
        recvs: Iterable[tuple[Tensor, int]] = (),
        *,
        stream: Stream = None,
    ) -> None:
        """Runs sends and receives together, so that their order cannot deadlock.

        Each is a tensor and a peer.
        """
        parts = [(*part, False) for part in sends] + [(*part, True) for part in recvs]
        tensors = [tensor for tensor, _, _ in parts]
        address = self._stream(stream, *tensors)
        spans = [read(tensor, self._gpu, address, receives) for tensor, _, receives in parts]
        transfers = [
            (number("peer", peer, self._comm.size - 1), receives, span[0], span[1])
            for (_, peer, receives), span in zip(parts, spans, strict=True)
        ]
        try:
            self._exchange(address, transfers)
        finally:
            self._keep(address, zip(tensors, spans, strict=True))

    def register(self, tensor: Tensor) -> Team:
        """Collective.

        Lets calls on the same part of each rank's `tensor` skip a copy, until the team is closed.
        """
        comm, span = self._comm, self._handle.call(lambda _: _region.prepare(self._comm, tensor))

        def register(coll: int) -> Team:
            islands = [lib.ferry_coll_island(coll, rank) for rank in range(comm.size)]
            ranks = [rank for rank, island in enumerate(islands) if island == islands[comm.rank]]
            return Team._wrap(
                comm, create(lib.ferry_coll_register, coll, span[0], span[1]), ranks, tensor, span
            )

        return comm._together(lambda _: self._handle.call(register))

    def check(self) -> None:
        """Raises the error of a call that has run and failed. It does not wait for queued calls."""
        self._handle.call(lib.ferry_coll_status)

    def synchronize(self, stream: Stream = None) -> None:
        """Waits for the stream, and raises the error of any call that has failed."""
        address, context = self._stream(stream), self._handle.context
        try:
            pause = 0.0
            while context and not context.is_idle(address):
                time.sleep(pause)
                pause = min(pause * 1.1 + 1e-6, 1e-3)
        except BaseException as interruption:
            if not isinstance(interruption, Error):
                self._handle.abort()
            raise
        self._keep(address, ())
        self.check()

    def _stream(self, stream: Stream, *tensors: Tensor) -> int:
        if self._handle.refusal:
            raise ArgumentError(self._handle.refusal)
        if stream is None:
            return 0 if self._gpu is None else _tensor.stream_for(self._gpu, *tensors)
        if self._gpu is None:
            raise ArgumentError("this coll works on the host, so its calls take no stream")
        return _stream.address_of(stream)

    def _collective(
        self, kind: int, tensor: Tensor, out: Tensor, op: Op | None, root: int, stream: Stream
    ) -> None:
        gpu, address = self._gpu, self._stream(stream, tensor, out)
        if root or type(root) is not int:
            root = number("root", root, self._comm.size - 1)
        is_written = kind != BROADCAST or root != self._comm.rank
        output = out if out is _UNUSED else read(out, gpu, address, is_written)
        if tensor is out and kind in _IN_PLACE:
            input, size, datatype = output, output[1], output[2]
        else:
            input = tensor if tensor is _UNUSED else read(tensor, gpu, address, False)
            size, datatype = _part_of(kind, self._comm.size, input, output)
        if datatype.code is not None:
            count, code = size // datatype.size, datatype.code
        elif kind >= BROADCAST and datatype.name in _tensor.DATATYPES:
            count, code = size, _BYTE
        else:
            raise ArgumentError(f"the tensor's type, {datatype.name}, is unknown to this collective")
        reduction = 0 if kind >= BROADCAST else choice("op", op, REDUCTIONS)
        try:
            self._launch(_native.run, address, (kind, input[0], output[0], count, code, reduction, root))
        finally:
            if gpu is not None:
                self._keep(address, ((out, output),) if tensor is out else ((tensor, input), (out, output)))

    def _keep(self, stream: int, tensors: Iterable[tuple[Tensor, Span]]) -> None:
        """Keeps the memory of queued work alive, unless its allocator sees to that."""
        if self._in_flight and self._gpu is not None:
            owners = [
                span[5] for tensor, span in tensors if not _tensor.outlasts(tensor, span, self._gpu, stream)
            ]
            if owners or self._in_flight.queued:
                with self._lock:
                    self._in_flight.update(stream, owners)

    def _run(self, stream: int, *collective: int) -> None:
        """Makes an unchecked call: kind, input, output, count, type, reduction, root, factor's address."""
        self._launch(_native.run, stream, collective)

    def _run_group(self, stream: int, calls: Sequence[tuple[int, ...]]) -> None:
        """Makes unchecked calls, which the library may fuse. Each has the fields of a ferry_collective."""
        array = (_library.Collective * len(calls))(*calls)
        self._launch(_native.run_group, stream, (ctypes.addressof(array), len(array)))

    def _exchange(self, stream: int, transfers: Sequence[tuple[int, bool, int, int]]) -> None:
        """Runs transfers, unchecked. Each is a peer, whether it receives, an address and a size in bytes."""
        array = (_library.Transfer * len(transfers))(*transfers)
        self._launch(_native.exchange, stream, (ctypes.addressof(array), len(array)))

    def _launch(self, function: Callable[..., int], stream: int, arguments: tuple[int, ...]) -> None:
        """`Handle.call`, written out for speed, and for one thread at a time."""
        handle = self._handle
        if handle.is_inherited:  # the lock may have been held at the fork
            raise ArgumentError(handle.refusal)
        with self._lock:
            if self._is_running:
                raise ArgumentError("a signal handler cannot use the coll whose call it has interrupted")
            token = object()
            try:
                self._is_running = True
                handle.calls[token] = get_ident()
                if handle.refusal:
                    raise ArgumentError(handle.refusal)
                if status := function(handle.root.pointer, handle.pointer, stream, *arguments):
                    raise error(status)
            finally:
                self._is_running = False
                handle.calls.pop(token, None)

    def __repr__(self) -> str:
        place = "the host" if self._gpu is None else f"GPU {self._gpu}"
        return f"<ferry.Coll of {self._comm.size} ranks on {place}>"


def _part_of(kind: int, ranks: int, input: Span, output: Span) -> tuple[int, _tensor.Datatype]:
    """Checks that the two tensors fit the call, and returns the size and the type of one rank's part."""
    if input is _UNUSED:
        return output[1], output[2]
    parts = ranks if kind in (REDUCE_SCATTER, ALLTOALL, SCATTER) else 1
    out_parts = ranks if kind in (ALLGATHER, ALLTOALL, GATHER) else 1
    datatype, step = input[2], input[2].size or 1
    if input[1] % (parts * step):
        raise ArgumentError(f"the tensor's {input[1] // step} elements do not make {parts} equal parts")
    size = input[1] // parts
    if output is not _UNUSED and output[2] != datatype:
        raise ArgumentError(f"the tensor has the type {datatype.name}, but out has {output[2].name}")
    if output is not _UNUSED and output[1] != size * out_parts:
        raise ArgumentError(f"out has {output[1] // step} elements, and must have {size * out_parts // step}")
    return size, datatype


def _destroy(handle: Handle, coll: int, in_flight: _cuda.InFlight | None) -> None:
    if in_flight is not None:
        in_flight.close()
    try:
        lib.ferry_coll_destroy(coll)
    except Error as failure:
        if not isinstance(failure, TimeoutError):  # the coll is gone all the same
            handle._forget()
        raise
