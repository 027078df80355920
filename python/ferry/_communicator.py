"""Communicators, which make all of Ferry's other objects."""

import ctypes
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from . import _channel, _library, _region, _start, _tensor
from ._arguments import MAX_INT, SIDES, Side, blob, choice, number, text
from ._buffer import Buffer, Memory, Shape
from ._channel import Channel, MemoryChannel, PortTable
from ._coll import Coll
from ._errors import ArgumentError, Error
from ._handle import Handle, Resource, holding, is_failure
from ._library import NONE, create, lib, sized
from ._region import Region
from ._start import Allgather, Setting, Start
from ._team import Team
from ._tensor import Tensor
from ._worker import Job

T = TypeVar("T")

_MAX_MESSAGE_TAG = 2**32 - 1


class RankInfo(NamedTuple):
    """Where a rank runs."""

    host: str
    node: int
    local_rank: int
    local_size: int
    gpu: int | None
    gpu_ranks: int
    """The number of ranks on that GPU, this one included."""
    parent_rank: int | None
    """Its rank in the communicator that this one was split, shrunk or grown from."""


def create_id(**settings: Setting) -> bytes:
    """Makes an id for `Communicator.from_id` or `grow`. This process must live until all ranks have joined.

    Whoever holds the id can join, so send it to the other ranks privately.
    """
    id = _library.Id()
    lib.ferry_id_create_anywhere(_start.options(settings), id)
    return id.raw


class Communicator(Resource):
    """One rank's handle on a group of ranks. All ranks create it together.

    `Communicator()` finds the ranks that mpirun, torchrun or srun has started, and has one rank without a
    launcher. Each keyword is a setting, such as `timeout_ms=5000` for FERRY_TIMEOUT_MS, or `gpu=None` for a
    CPU rank.
    """

    def __init__(self, **settings: Setting) -> None:
        if hasattr(self, "_handle"):
            raise TypeError("the communicator has been created already")
        options = _start.options(settings)
        self._set_up(options, *Start().run(lambda: create(lib.ferry_comm_create, options)))

    @classmethod
    def from_allgather(
        cls, allgather: Allgather, rank: int, size: int, **settings: Setting
    ) -> "Communicator":
        """Starts through `allgather`, which takes this rank's bytes and returns a list of every rank's."""
        place, options = (number("rank", rank), number("size", size)), _start.options(settings)
        start = Start(allgather, size)
        return cls._wrap(
            options,
            *start.run(
                lambda: create(lib.ferry_comm_create_allgather, start.callback, None, *place, options)
            ),
        )

    @classmethod
    def from_torch(cls, group: Any = None, **settings: Setting) -> "Communicator":
        """Starts with the ranks of a `torch.distributed` group, by default the world."""
        distributed = sys.modules.get("torch.distributed")
        if not distributed or not distributed.is_initialized():
            raise ArgumentError("torch.distributed has not been initialised")
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        if rank < 0:
            raise ArgumentError("this process is not in the group")

        def allgather(mine: bytes) -> list[bytes]:
            parts = [b""] * size
            distributed.all_gather_object(parts, mine, group)
            return parts

        return cls.from_allgather(allgather, rank, size, **settings)

    @classmethod
    def from_mpi(cls, comm: Any, **settings: Setting) -> "Communicator":
        """Starts with the ranks of an mpi4py communicator."""
        return cls.from_allgather(comm.allgather, comm.Get_rank(), comm.Get_size(), **settings)

    @classmethod
    def from_id(cls, id: bytes, rank: int, size: int, **settings: Setting) -> "Communicator":
        """Starts with the `size` ranks that hold an id from `create_id`, or joins a `grow`."""
        id, options = blob("the id", id, ctypes.sizeof(_library.Id)), _start.options(settings)
        place = number("rank", rank), number("size", size)
        try:
            return cls._wrap(
                options, *Start().run(lambda: create(lib.ferry_comm_create_id, id, *place, options))
            )
        except BaseException as interruption:
            if not isinstance(interruption, Error):
                lib.ferry_id_abort(id)
            raise

    @classmethod
    def from_address(
        cls, address: str, secret: str, rank: int, size: int, **settings: Setting
    ) -> "Communicator":
        """Starts with the ranks that hold `secret`. Rank 0 listens at `address`, which is "host:port"."""
        arguments = (
            text("address", address),
            text("secret", secret),
            number("rank", rank),
            number("size", size),
        )
        options = _start.options(settings)
        return cls._wrap(
            options, *Start().run(lambda: create(lib.ferry_comm_create_address, *arguments, options))
        )

    @classmethod
    def _wrap(cls, options: Any, handle: Handle, gpu: int | None) -> "Communicator":
        self = cls.__new__(cls)
        self._set_up(options, handle, gpu)
        return self

    def _set_up(self, options: Any, handle: Handle, gpu: int | None) -> None:
        self._options, self._handle, self._gpu = options, handle, gpu
        self._rank: int = handle.call(lib.ferry_comm_rank)
        self._size: int = handle.call(lib.ferry_comm_size)
        self._collective_lock = threading.Lock()
        weakref.finalize(self, _close_dropped, handle).atexit = False

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def gpu(self) -> int | None:
        """The ordinal of this rank's GPU, or None for a CPU rank."""
        return self._gpu

    def rank_info(self, rank: int | None = None) -> RankInfo:
        """Says where a rank runs, by default this one."""
        info = _library.RankInfo()
        self._handle.call(
            lib.ferry_rank_query_sized, self._rank if rank is None else number("rank", rank), *sized(info)
        )
        gpu, parent_rank = (None if value == NONE else value for value in (info.gpu, info.parent_rank))
        host = info.host.decode(errors="replace")
        return RankInfo(host, info.node, info.local_rank, info.local_size, gpu, info.gpu_ranks, parent_rank)

    # ---- Memory ----

    def alloc(self, shape: Shape, dtype: object = "uint8", *, memory: Memory = "auto") -> Buffer:
        """Allocates a zeroed array that peers can map, on the GPU if this rank has one.

        `dtype` is a name such as "bfloat16", or a type of NumPy or PyTorch.
        """
        return Buffer._allocate(self._handle, self._gpu, shape, dtype, memory)

    def share(self, tensor: Tensor) -> Region:
        """Collective.

        Makes one region from each rank's tensor. Their sizes may differ, and None has no bytes.
        """
        span = None if tensor is None else self._prepare(tensor)
        memory = span[:2] if span else (None, 0)
        return self._together(
            lambda comm: Region._wrap(self, create(lib.ferry_region_share, comm, *memory), tensor, span)
        )

    def register(self, tensor: Tensor) -> Region:
        """Makes a region of this rank's tensor alone, for the local side of a copy or for `export`."""
        span = self._prepare(tensor)
        return self._handle.block(
            lambda comm: Region._wrap(self, create(lib.ferry_region_register, comm, *span[:2]), tensor, span)
        )

    def import_region(self, exported: bytes) -> Region:
        """Makes a region that names a peer's memory, from what its `Region.export` has returned."""
        exported = blob("the exported region", exported, ctypes.sizeof(_library.RegionBlob))
        return self._handle.block(
            lambda comm: Region._wrap(self, create(lib.ferry_region_import, comm, exported), None, None)
        )

    # ---- Channels, teams and collectives ----

    def channel(
        self,
        peer: int,
        *,
        tag: int = 0,
        poster: Side = "auto",
        waiter: Side = "auto",
        transport: str | None = None,
        connection: int = 0,
        nic: str | None = None,
        share_semaphore: Channel | None = None,
    ) -> Channel:
        """Opens this rank's end of a channel, without waiting. The nth open with a tag matches the peer's.

        `poster` and `waiter` say who makes the calls: kernels and streams by default on a GPU, and else the
        host.
        """
        peer, options = number("peer", peer), _channel.options(poster, waiter, transport, connection, nic)
        options.tag = number("tag", tag, _channel.MAX_TAG)
        shared = (
            []
            if share_semaphore is None
            else [self._own("share_semaphore", share_semaphore, Channel)._handle]
        )

        def open_on(comm: int) -> Handle:
            options.share_semaphore = shared[0].pointer if shared else None
            pointer = create(lib.ferry_channel_open_sized, comm, peer, *sized(options))
            return _channel.handle_of(pointer, self._handle)

        return Channel._wrap(self, self._handle.block(holding(shared, open_on)), peer, options)

    def memory_channel(
        self, peer: int, region: Region, *, tag: int = 0, transport: str | None = None
    ) -> MemoryChannel:
        """Opens this rank's end of a memory channel, which maps the peer's part of `region` for kernels."""
        return MemoryChannel._open(
            self, number("peer", peer), self._own("region", region, Region), tag, transport
        )

    def port_table(self, channels: Iterable[Channel]) -> PortTable:
        """Puts the channels' ports where a kernel can look them up by peer."""
        return PortTable._create(self, [self._own("a channel", channel, Channel) for channel in channels])

    def team(self, tensor: Tensor, ranks: Iterable[int] | None = None, *, side: Side = "auto") -> Team:
        """Makes a team of `ranks`, by default all, which each pass a tensor of the same size.

        Only the members call it. Multicast needs memory from `alloc`.
        """
        members = list(range(self._size)) if ranks is None else [number("a member", rank) for rank in ranks]
        array, span = (ctypes.c_int * len(members))(*members), self._prepare(tensor)
        if not members:
            raise ArgumentError("a team needs at least one rank")

        def make(comm: int) -> Team:
            options = _library.TeamOptions(
                ctypes.addressof(array), len(array), choice("side", side, SIDES), span[0]
            )
            pointer = create(lib.ferry_team_create_sized, comm, span[1], *sized(options))
            return Team._wrap(self, pointer, members, tensor, span)

        return self._together(make)

    def coll(self, side: Side = "auto", *, transport: str | None = None, orders_streams: bool = True) -> Coll:
        """Collective. Sets up collectives, which run on the GPU if there is one and `side` allows it.

        Without `orders_streams`, you must keep calls on different streams from running at once.
        """
        return Coll._create(self, side, transport, orders_streams)

    # ---- Messages for set-up ----

    def barrier(self) -> None:
        """Collective. Waits on the host until every rank has called it."""
        self._together(lib.ferry_barrier)

    def allgather_bytes(self, data: bytes) -> list[bytes]:
        """Collective. Returns each rank's `data`, whose sizes may differ."""
        mine = bytes(memoryview(data))

        def gather(comm: int) -> list[bytes]:
            sizes = (ctypes.c_uint64 * self._size)()
            lib.ferry_allgather(comm, len(mine).to_bytes(8, sys.byteorder), sizes, 8)
            most = max(sizes)
            parts = ctypes.create_string_buffer(most * self._size)
            lib.ferry_allgather(comm, mine.ljust(most), parts, most)
            return [
                bytes(memoryview(parts)[rank * most : rank * most + size]) for rank, size in enumerate(sizes)
            ]

        return self._together(gather)

    def send_bytes(self, data: bytes, peer: int, *, tag: int = 0) -> None:
        """Sends a message over the control sockets, without waiting for the peer to receive it."""
        data, route = bytes(memoryview(data)), (number("peer", peer), number("tag", tag, _MAX_MESSAGE_TAG))
        self._handle.block(lib.ferry_send, *route, data, len(data))

    def recv_bytes(self, peer: int, *, tag: int = 0) -> bytes:
        """Waits for the peer's next message with `tag`."""
        route, size = (number("peer", peer), number("tag", tag, _MAX_MESSAGE_TAG)), ctypes.c_size_t(4096)

        def receive(comm: int) -> bytes:
            while True:
                data = ctypes.create_string_buffer(size.value)
                try:
                    lib.ferry_recv(comm, *route, data, len(data), ctypes.byref(size))
                    return data.raw[: size.value]
                except ArgumentError:
                    if size.value <= len(data):
                        raise

        return self._handle.block(receive)

    # ---- New communicators ----

    def split(self, color: int | None, key: int = 0, **settings: Setting) -> "Communicator | None":
        """Collective.

        Gives the ranks of each color a communicator, in the order of their keys. None gets none.
        """
        place = NONE if color is None else number("color", color), number("key", key, MAX_INT, -MAX_INT - 1)
        return self._derive(lib.ferry_comm_split, place, settings)

    def shrink(self, excluded: Iterable[int] = (), **settings: Setting) -> "Communicator":
        """Makes a communicator without the ranks that have exited or are `excluded`.

        It works after `abort`.
        """
        ranks = [number("an excluded rank", rank) for rank in excluded]
        child = self._derive(
            lib.ferry_comm_shrink, ((ctypes.c_int * len(ranks))(*ranks), len(ranks)), settings
        )
        assert child
        return child

    def grow(self, size: int, id: bytes | None = None, **settings: Setting) -> "Communicator":
        """Collective. Makes a communicator of `size` ranks: these, and new ones that call `from_id`.

        At least one of these ranks passes the id.
        """
        id = None if id is None else blob("the id", id, ctypes.sizeof(_library.Id))
        child = self._derive(lib.ferry_comm_grow, (id, number("size", size)), settings)
        assert child
        return child

    def cancel_grow(self) -> None:
        """Makes another thread's `grow` fail on all ranks. This communicator stays usable."""
        self._handle.call(lib.ferry_comm_cancel_grow)

    # ---- Pausing and ending ----

    def suspend(self) -> None:
        """Collective. Gives back the GPU memory of the communicator and its colls, until `resume`."""
        self._handle.block(lambda comm: self._handle.alone(lambda: lib.ferry_comm_suspend(comm)))

    def resume(self) -> None:
        """Collective. Takes back what `suspend` gave up. Ports and captured graphs are then good again."""
        self._handle.block(lambda comm: self._handle.alone(lambda: lib.ferry_comm_resume(comm)))

    def hang_report(self) -> str:
        """Returns a report of who is waiting for whom. Any thread may call it, and it returns within 5 s."""

        def report(comm: int) -> str:
            pointer = ctypes.c_void_p(create(lib.ferry_hang_report, comm))
            try:
                return ctypes.string_at(pointer).decode(errors="replace")
            finally:
                ctypes.CDLL(None).free(pointer)

        job = Job(lambda: self._handle.call(report))  # which Ctrl-C can leave without an abort
        job.wait()
        return job.result()

    def abort(self) -> None:
        """Ends every wait of this rank, and the peers' waits for it. Then only `shrink` and closing work.

        Any thread may call it at any time. Once the communicator has been closed, it does nothing.
        """
        if self._handle.is_inherited:
            raise ArgumentError(self._handle.refusal)
        self._handle.abort()

    def check(self) -> None:
        """Raises `AbortedError` if this rank has aborted."""
        self._handle.call(lib.ferry_comm_status)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if is_failure(error):
            self._handle.abort()
        super().__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<ferry.Communicator rank {self._rank} of {self._size}{', closed' if self.closed else ''}>"

    def _together(self, function: Callable[[int], T]) -> T:
        """Makes a collective set-up call. The library takes one at a time."""

        def locked(comm: int) -> T:
            with self._collective_lock:
                return function(comm)

        return self._handle.block(locked)

    def _derive(
        self, function: Any, arguments: tuple[object, ...], settings: dict[str, Setting]
    ) -> "Communicator | None":
        options = _start.options(settings, self._options)

        def derive(comm: int) -> Communicator | None:
            pointer = create(function, comm, *arguments, options)
            return self._wrap(options, *_start.adopt(pointer, self._handle)) if pointer else None

        return self._together(derive)

    def _prepare(self, tensor: Tensor) -> _tensor.Span:
        return self._handle.call(lambda _: _region.prepare(self, tensor))

    def _own(self, name: str, value: T, kind: type[T]) -> T:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        if getattr(value, "_comm", None) is not self:
            raise ArgumentError(f"{name} belongs to another communicator")
        return value


def _close_dropped(handle: Handle) -> None:
    """The garbage collector may run anywhere, so it must not wait for other ranks."""
    if not handle.is_closed and not sys.is_finalizing():
        Job(handle.end)
        warnings.warn("a ferry.Communicator was not closed", ResourceWarning, stacklevel=1)
