"""Channels, their ports, and tables of ports."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _library, _native, _stream
from ._arguments import MAX_BYTES, MAX_WORD, SIDES, Side, choice, number, text
from ._errors import AGAIN, FORKED, ArgumentError, Error, PortError, TimeoutError
from ._handle import Handle, HasPort, holding
from ._library import create, error, lib, sized
from ._region import Region, Target
from ._stream import Stream

if TYPE_CHECKING:
    from ._communicator import Communicator

Strides = tuple[int, int, int]
"""The number of blocks, of `nbytes` each, and the distance between their starts in `dst` and in `src`."""

_ON_HOST = MAX_WORD  # in place of a stream
_MAX_WAIT = 2**56
MAX_TAG = 0xE0000000 - 1  # the rest belong to collectives and teams


def options(poster: Side, waiter: Side, transport: str | None, connection: int, nic: str | None) -> Any:
    return _library.ChannelOptions(
        poster=choice("poster", poster, SIDES),
        waiter=choice("waiter", waiter, SIDES),
        transport=text("transport", transport),
        connection=number("connection", connection),
        nic=text("nic", nic),
    )


def handle_of(pointer: int, parent: Handle, *, is_part: bool = False) -> Handle:
    """A channel that is part of another is closed with that one."""
    free = None if is_part else lib.ferry_channel_close
    return Handle("channel", pointer, parent, free, port=lib.ferry_channel_port(pointer))


class Channel(HasPort):
    """This rank's end of a port channel, from `Communicator.channel` or `Team.channel`.

    Kernels use it through `port`. The methods do the same from Python: on the host side the calling thread
    makes the call, and on the kernel side the call is queued on `stream`. Offsets and sizes are in bytes.
    """

    _comm: "Communicator"
    _peer: int | None
    _members: Sequence[int] = ()  # of a team's channel
    _options: Any
    _posts_on_host: bool
    _waits_on_host: bool

    @classmethod
    def _wrap(cls, comm: "Communicator", handle: Handle, peer: int | None, options: Any) -> "Channel":
        self = cls.__new__(cls)
        self._comm, self._handle, self._peer, self._options = comm, handle, peer, options
        self._posts_on_host = comm.gpu is None or options.poster == SIDES["host"]
        self._waits_on_host = comm.gpu is None or options.waiter == SIDES["host"]
        return self

    @property
    def peer(self) -> int | None:
        """The rank at the other end, or None for a team's channel."""
        return self._peer

    @property
    def transport(self) -> str:
        """The name of the transport, such as "cuda_ipc" or "tcp"."""
        return str(self._handle.call(lib.ferry_channel_transport).decode())

    def put(
        self,
        dst: Target,
        src: Target | None = None,
        *,
        dst_offset: int = 0,
        src_offset: int = 0,
        nbytes: int | None = None,
        strides: Strides | None = None,
        signal: bool = False,
        stream: Stream = None,
    ) -> None:
        """Posts a copy from this rank's part of `src` to the peer's part of `dst`, and maybe a signal.

        `src` defaults to `dst`, and `nbytes` to the rest of the source. Flush before you change the source.
        """
        src = dst if src is None else src
        copy = self._copy(dst, dst_offset, src, src_offset, nbytes, strides, True)
        if strides is None:
            return self._post(stream, _native.PUT_SIGNAL if signal else _native.PUT, *copy)
        self._post(stream, _native.PUT_STRIDED, *copy)
        if signal:
            self.signal(stream=stream)

    def get(
        self,
        dst: Target,
        src: Target | None = None,
        *,
        dst_offset: int = 0,
        src_offset: int = 0,
        nbytes: int | None = None,
        strides: Strides | None = None,
        stream: Stream = None,
    ) -> None:
        """Posts a copy from the peer's part of `src` to this rank's part of `dst`. Read it after a flush.

        `src` defaults to `dst`, and `nbytes` to the rest of the destination.
        """
        src = dst if src is None else src
        copy = self._copy(dst, dst_offset, src, src_offset, nbytes, strides, False)
        self._post(stream, _native.GET if strides is None else _native.GET_STRIDED, *copy)

    def put_inline(
        self,
        dst: Target,
        offset: int,
        value: int,
        *,
        nbytes: int = 8,
        signal: bool = False,
        stream: Stream = None,
    ) -> None:
        """Posts a write of the low `nbytes` of `value` to the peer's part of `dst`."""
        nbytes = number("nbytes", nbytes, 8, 1)
        offset = self._offset("dst", dst, True, offset, nbytes)
        operation = _native.PUT_INLINE_SIGNAL if signal else _native.PUT_INLINE
        self._post(stream, operation, dst._ref, offset, _word("value", value), nbytes)

    def add(self, dst: Target, offset: int, value: int, *, stream: Stream = None) -> None:
        """Posts an atomic addition to a 64-bit word in the peer's part of `dst`."""
        self._post_to_word(_native.ADD, dst, offset, value, stream)

    def signal(self, *, stream: Stream = None) -> None:
        """Posts a signal, which the peer sees only after this channel's earlier puts."""
        self._post(stream, _native.SIGNAL)

    def signal_word(self, dst: Target, offset: int, value: int = 1, *, stream: Stream = None) -> None:
        """Posts an `add` that takes effect after this channel's earlier puts. The peer uses `word_wait`."""
        self._post_to_word(_native.SIGNAL_WORD, dst, offset, value, stream)

    def signal_set(self, dst: Target, offset: int, value: int, *, stream: Stream = None) -> None:
        """Works as `signal_word`, but sets the word."""
        self._post_to_word(_native.SIGNAL_SET, dst, offset, value, stream)

    def flush(self, *, stream: Stream = None) -> None:
        """Waits until all that was posted on this channel has arrived."""
        self._post(stream, _native.FLUSH)

    def wait(self, count: int = 1, *, timeout: float | None = None, stream: Stream = None) -> None:
        """Waits for `count` signals, and consumes them.

        On the host, `timeout` in seconds replaces the deadline.
        """
        self._wait(stream, _native.WAIT, 0, number("count", count, _MAX_WAIT), timeout)

    def wait_until(self, total: int, *, timeout: float | None = None, stream: Stream = None) -> None:
        """Waits until `total` signals have arrived in all, and consumes none."""
        self._wait(stream, _native.WAIT_UNTIL, 0, number("total", total, MAX_WORD), timeout)

    def word_wait(
        self, region: Target, offset: int, goal: int, *, timeout: float | None = None, stream: Stream = None
    ) -> None:
        """Waits until the 64-bit word at `offset` in this rank's part of `region` has reached `goal`."""
        offset = self._offset("region", region, False, offset, 8)
        word, goal = region._address + offset, _word("goal", goal)
        if word % 8:
            raise ArgumentError("the word is not aligned to 8 bytes")
        if self._waits_on_host and region._gpu is not None:
            raise ArgumentError("the word is on the wrong device: a GPU, and the host waits on this channel")
        region._handle.call(lambda _: self._wait(stream, _native.WORD_WAIT, word, goal, timeout))

    def poll(self, count: int = 1) -> bool:
        """Consumes `count` signals if that many have arrived, and returns whether it did.

        For the host side.
        """
        return self._handle.call(self._operate, _ON_HOST, _native.POLL, number("count", count, _MAX_WAIT))

    def read(self) -> int:
        """Returns how many signals have arrived in all. For the host side."""
        total = ctypes.c_uint64()
        self._handle.call(self._operate, _ON_HOST, _native.READ, ctypes.addressof(total))
        return total.value

    def check(self) -> None:
        """Raises the error of a call that has failed on a stream, or the one that has ended the channel."""
        self._handle.call(lib.ferry_status_on_streams)
        self._handle.call(lib.ferry_channel_status)

    def member(self, member: int) -> "Channel":
        """For a team's channel, returns the channel on which that member's signals arrive."""

        def find(channel: int) -> Channel:
            pointer = lib.ferry_team_channel_member(channel, number("member", member))
            if not pointer:
                raise ArgumentError(f"this is no team's channel with a member {member}")
            known = [
                child
                for child in self._handle.children.copy()
                if child.pointer == pointer and not child.refusal
            ]
            handle = known[0] if known else handle_of(pointer, self._handle, is_part=True)
            return Channel._wrap(self._comm, handle, self._members[member], self._options)

        return self._handle.call(find)

    def _copy(
        self,
        dst: Target,
        dst_offset: int,
        src: Target,
        src_offset: int,
        nbytes: int | None,
        strides: Strides | None,
        is_put: bool,
    ) -> tuple[int, ...]:
        """Checks a copy, and returns its arguments as the C API has them."""
        dst_size, src_size = self._size("dst", dst, is_put), self._size("src", src, not is_put)
        dst_offset, src_offset = _bytes("dst_offset", dst_offset), _bytes("src_offset", src_offset)
        rest = src_size - src_offset if is_put else dst_size - dst_offset
        nbytes = max(rest, 0) if nbytes is None else _bytes("nbytes", nbytes)
        blocks, dst_stride, src_stride = (
            (1, 0, 0) if strides is None else (_bytes("a stride", n) for n in strides)
        )
        if number("the number of blocks", blocks, MAX_BYTES, 1) > 1 and dst_stride < nbytes:
            raise ArgumentError("the destination's blocks overlap")
        _check_range("dst", dst_offset, (blocks - 1) * dst_stride + nbytes, dst_size)
        _check_range("src", src_offset, (blocks - 1) * src_stride + nbytes, src_size)
        return dst._ref, dst_offset, src._ref, src_offset, nbytes, blocks, dst_stride, src_stride

    def _offset(self, name: str, target: Target, is_peers: bool, offset: int, nbytes: int) -> int:
        offset = _bytes("offset", offset)
        _check_range(name, offset, nbytes, self._size(name, target, is_peers))
        return offset

    def _size(self, name: str, target: Target, is_peers: bool) -> int:
        if not isinstance(target, Target):
            raise TypeError(f"{name} must be a Region or a Team, not {type(target).__name__}")
        if refusal := self._handle.refusal or target._handle.refusal:
            raise ArgumentError(refusal)
        if target._comm is not self._comm:
            raise ArgumentError(f"{name} belongs to another communicator")
        return self._peers_size(target) if is_peers else target._nbytes

    def _peers_size(self, target: Target) -> int:
        if not isinstance(target, Region):
            return target._nbytes
        if self._peer is None:
            raise ArgumentError("a team's channel writes only to the team")
        if self._peer not in target._peer_nbytes:
            info = _library.RegionInfo()
            target._handle.call(
                lambda region: self._handle.call(
                    lambda channel: lib.ferry_region_query_sized(region, channel, None, *sized(info))
                )
            )
            target._peer_nbytes[self._peer] = info.bytes
        return target._peer_nbytes[self._peer]

    def _post_to_word(self, operation: int, dst: Target, offset: int, value: int, stream: Stream) -> None:
        offset = self._offset("dst", dst, True, offset, 8)
        self._post(stream, operation, dst._ref, offset, _word("value", value))

    def _post(self, stream: Stream, *operation: int) -> None:
        self._handle.call(self._operate, self._place(self._posts_on_host, stream), *operation)

    def _wait(self, stream: Stream, operation: int, word: int, goal: int, timeout: float | None) -> None:
        if timeout is not None and not self._waits_on_host:
            raise ArgumentError("a wait on a stream takes no timeout: it ends at the deadline")
        if timeout is not None and not timeout >= 0:
            raise ArgumentError(f"timeout is {timeout}; allowed: 0 or more seconds")
        timeout_ns = 0 if timeout is None else max(int(min(timeout * 1e9, MAX_WORD)), 1)
        self._handle.call(
            self._operate, self._place(self._waits_on_host, stream), operation, word, goal, timeout_ns
        )

    def _place(self, is_on_host: bool, stream: Stream) -> int:
        if is_on_host and stream is not None:
            raise ArgumentError("the host makes this call on this channel, so it takes no stream")
        if is_on_host:
            return _ON_HOST
        if self._handle.refusal:
            raise ArgumentError(self._handle.refusal)
        return _stream.current(self._comm.gpu or 0) if stream is None else _stream.address_of(stream)

    def _operate(self, channel: int, place: int, *operation: int) -> bool:
        status = _native.post(self._handle.root.pointer, channel, place, *operation)
        if status in (0, AGAIN):
            return status == 0
        if place != _ON_HOST or status == FORKED:
            raise error(status)
        try:  # a call on a port leaves no reason
            lib.ferry_channel_status(channel)
        except Error as ended:
            if ended.status == status:
                raise
        reasons = {
            TimeoutError.status: f"the wait on {self!r} has timed out",
            PortError.status: "the call is for the host, and kernels are this channel's side for it",
        }
        raise error(
            status, reasons.get(status) or f"{self!r} has failed: {lib.ferry_status_name(status).decode()}"
        )

    def __repr__(self) -> str:
        return f"<ferry.Channel to {'a team' if self._peer is None else f'rank {self._peer}'}>"


def _bytes(name: str, value: int) -> int:
    return number(name, value, MAX_BYTES)


def _check_range(name: str, offset: int, nbytes: int, size: int) -> None:
    """The proxy checks ranges too, but it can only fail the whole channel."""
    if offset + nbytes > size:
        raise ArgumentError(f"{nbytes} bytes at offset {offset} are outside the {size} bytes of {name}")


def _word(name: str, value: int) -> int:
    return number(name, value, MAX_WORD, -(2**63)) & MAX_WORD


class MemoryChannel(HasPort):
    """A mapping of the peer's part of a region, with a semaphore, for kernels that use <ferry/memory.h>."""

    _comm: "Communicator"

    @classmethod
    def _open(
        cls, comm: "Communicator", peer: int, region: Region, tag: int, transport: str | None
    ) -> "MemoryChannel":
        self = cls.__new__(cls)
        given = _library.MemoryChannelOptions(
            tag=number("tag", tag, MAX_TAG), transport=text("transport", transport)
        )

        def open_on(memory: int) -> Handle:
            pointer = create(
                lib.ferry_memory_channel_open_sized, comm._handle.pointer, peer, memory, *sized(given)
            )
            port = lib.ferry_memory_channel_port(pointer)
            return Handle("channel", pointer, region._handle, lib.ferry_channel_close, port=port)

        self._comm, self._handle = comm, region._handle.block(open_on)
        return self

    def check(self) -> None:
        """Raises the error that has ended the channel, if there is one."""
        self._handle.call(lib.ferry_channel_status)


class PortTable(HasPort):
    """The ports of several channels in memory that kernels read, from `Communicator.port_table`."""

    _comm: "Communicator"

    @classmethod
    def _create(cls, comm: "Communicator", channels: Sequence[Channel]) -> "PortTable":
        self = cls.__new__(cls)
        table, root = _library.PortTable(), comm._handle

        def fill(pointer: int) -> Handle:
            pointers = (ctypes.c_void_p * len(channels))(*(channel._handle.pointer for channel in channels))
            lib.ferry_port_table_create(pointer, pointers, len(channels), SIDES["auto"], ctypes.byref(table))
            return Handle(
                "port table",
                pointer,
                root,
                lambda owner: lib.ferry_port_table_destroy(owner, table),
                port=table,
            )

        handles = [channel._handle for channel in channels]
        self._comm, self._handle = comm, root.block(holding(handles, fill))
        self._listed = tuple(handles)
        return self
