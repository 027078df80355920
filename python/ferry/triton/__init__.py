"""Ferry's calls inside ``@triton.jit``. docs/triton.md has examples.

A whole program makes each call, with scalar arguments. The call is ordered after the program's earlier stores
and before its later loads, and returns a status: ``OK``, or one of Ferry's negative codes. Offsets, strides
and sizes are in bytes. ``dst`` and ``src`` on a port are refs, and on a team they are pointers.
"""

from typing import SupportsInt

import triton.language as tl

from .._library import error, lib
from ._link import call, linked

OK = tl.constexpr(0)
AGAIN = tl.constexpr(-1)
TIMEOUT = tl.constexpr(-3)

#: A ``timeout_ns`` that never passes. An abort or the peer's exit still ends the wait.
FOREVER = tl.constexpr(2**64 - 1)

_SUM = tl.constexpr("sum")  # Triton 3.6 takes no plain string as a default


def check(status: SupportsInt) -> None:
    """On the host, raises the exception for a status that a kernel has stored. A tensor waits for the GPU."""
    if code := int(status):
        raise error(code, f"a call in a kernel has returned {lib.ferry_status_name(code).decode()}")


@linked
def put(
    port: tl.tensor,
    dst: tl.tensor,
    dst_offset: tl.tensor,
    src: tl.tensor,
    src_offset: tl.tensor,
    nbytes: tl.tensor,
) -> tl.tensor:
    """Posts a copy from this rank's region `src` to the peer's `dst`. Flush before you change the source."""
    return call("put", port, dst, dst_offset, src, src_offset, nbytes)


@linked
def put_signal(
    port: tl.tensor,
    dst: tl.tensor,
    dst_offset: tl.tensor,
    src: tl.tensor,
    src_offset: tl.tensor,
    nbytes: tl.tensor,
) -> tl.tensor:
    """Posts a `put` and then a `signal`."""
    return call("put_signal", port, dst, dst_offset, src, src_offset, nbytes)


@linked
def get(
    port: tl.tensor,
    dst: tl.tensor,
    dst_offset: tl.tensor,
    src: tl.tensor,
    src_offset: tl.tensor,
    nbytes: tl.tensor,
) -> tl.tensor:
    """Posts a copy from the peer's region `src` to this rank's `dst`. Flush before you load the data."""
    return call("get", port, dst, dst_offset, src, src_offset, nbytes)


@linked
def put_strided(
    port: tl.tensor,
    dst: tl.tensor,
    dst_offset: tl.tensor,
    src: tl.tensor,
    src_offset: tl.tensor,
    nbytes: tl.tensor,
    blocks: tl.tensor,
    dst_stride: tl.tensor,
    src_stride: tl.tensor,
) -> tl.tensor:
    """Posts a `put` of `blocks` blocks of `nbytes` each, such as the rows of a tile."""
    return call("put_strided", port, dst, dst_offset, src, src_offset, nbytes, blocks, dst_stride, src_stride)


@linked
def get_strided(
    port: tl.tensor,
    dst: tl.tensor,
    dst_offset: tl.tensor,
    src: tl.tensor,
    src_offset: tl.tensor,
    nbytes: tl.tensor,
    blocks: tl.tensor,
    dst_stride: tl.tensor,
    src_stride: tl.tensor,
) -> tl.tensor:
    """Posts a `get` of `blocks` blocks of `nbytes` each."""
    return call("get_strided", port, dst, dst_offset, src, src_offset, nbytes, blocks, dst_stride, src_stride)


@linked
def put_inline(
    port: tl.tensor, dst: tl.tensor, dst_offset: tl.tensor, value: tl.tensor, nbytes: tl.tensor
) -> tl.tensor:
    """Posts a write of the low `nbytes` of the integer `value`, at most 8, to the peer."""
    return call("put_inline", port, dst, dst_offset, value, nbytes)


@linked
def add(port: tl.tensor, dst: tl.tensor, dst_offset: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Posts an atomic addition to an aligned 64-bit word of the peer's."""
    return call("add", port, dst, dst_offset, value)


@linked
def signal(port: tl.tensor) -> tl.tensor:
    """Posts a signal, which the peer sees once every earlier put, get and add on this channel has arrived."""
    return call("signal", port)


@linked
def signal_word(port: tl.tensor, dst: tl.tensor, dst_offset: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Posts an `add` that is ordered as a signal is. The peer waits for it with `word_wait`."""
    return call("signal_word", port, dst, dst_offset, value)


@linked
def signal_set(port: tl.tensor, dst: tl.tensor, dst_offset: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Works as `signal_word`, but sets the word. No other channel may set or add to that word."""
    return call("signal_set", port, dst, dst_offset, value)


@linked
def flush(port: tl.tensor) -> tl.tensor:
    """Waits until everything that was posted earlier on this channel has arrived."""
    return call("flush", port)


@linked
def wait(port: tl.tensor, count: tl.tensor = 1, timeout_ns: tl.tensor = None) -> tl.tensor:
    """Waits for `count` signals, and consumes them. Without a timeout it waits until the deadline."""
    return call("wait", port, count, timeout_ns)


@linked
def wait_until(port: tl.tensor, total: tl.tensor, timeout_ns: tl.tensor = None) -> tl.tensor:
    """Waits until `total` signals have ever arrived. It consumes none, so many programs can wait for one."""
    return call("wait_until", port, total, timeout_ns)


@linked
def word_wait(port: tl.tensor, word: tl.tensor, goal: tl.tensor, timeout_ns: tl.tensor = None) -> tl.tensor:
    """Waits until the 64-bit integer at the pointer `word` has reached `goal`, or the channel has ended."""
    return call("word_wait", port, word, goal, timeout_ns)


@linked
def poll(port: tl.tensor, count: tl.tensor = 1) -> tl.tensor:
    """Consumes `count` signals if that many have arrived, and otherwise returns `AGAIN`."""
    return call("poll", port, count)


@linked
def port_find(table: tl.tensor, peer: tl.tensor, index: tl.tensor = 0) -> tl.tensor:
    """Returns the table's port number `index` to `peer`. If there is none, every call on the result fails."""
    return call("port_find", table, peer, index)


@linked
def team_load_reduce(
    team: tl.tensor, dst: tl.tensor, offset: tl.tensor, nbytes: tl.tensor, op: tl.constexpr = _SUM
) -> tl.tensor:
    """Reduces a range of all members' buffers into this rank's memory at `dst`, whose type is the elements'.

    `op` is "sum", "product", "min", "max" or "average". The addresses and `nbytes` are multiples of 16.
    """
    return call("team_load_reduce", team, dst, offset, nbytes, op)


@linked
def team_store(team: tl.tensor, offset: tl.tensor, src: tl.tensor, nbytes: tl.tensor) -> tl.tensor:
    """Copies from this rank's memory at `src` to a range of every member's buffer."""
    return call("team_store", team, offset, src, nbytes)


@linked
def team_reduce(
    team: tl.tensor, offset: tl.tensor, src: tl.tensor, nbytes: tl.tensor, op: tl.constexpr = _SUM
) -> tl.tensor:
    """Reduces the elements at `src` atomically into a range of every member's buffer. It has no average."""
    return call("team_reduce", team, offset, src, nbytes, op)


@linked
def team_barrier(team: tl.tensor, barrier: tl.tensor = 0, timeout_ns: tl.tensor = None) -> tl.tensor:
    """Waits until one program of each member has reached barrier number `barrier`, from 0 to 255."""
    return call("team_barrier", team, barrier, timeout_ns)
