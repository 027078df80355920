"""Sends and receives of CPU tensors, as messages on the control sockets.

A coll on the CPU makes one call at a time, so a receive there would hold up every later send. Messages need
no order among themselves. A send is a notice and then the data, and completes without its receive. While a
receive waits for a peer, a thread reads that peer's notices.
"""

import functools
import itertools
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import ferry

from .._library import lib
from ._tensors import copy, is_plain, plain_copy
from ._work import HostWork, failure

_NOTICE = struct.Struct("=qQQ")  # PyTorch's tag, the message's number and its bytes
_NOTICE_TAG = 0
_PART_BYTES = 64 << 20
_SHORT_BYTES = 64 << 10  # a send of no more is too brief to need Ctrl-C

# The backend's own tags. PyTorch's are not negative.
CPU_TAG, CUDA_TAG, PAIR_TAG, SPLIT_TAG, _BARRIER_TAG = range(-5, 0)


class _Notice(NamedTuple):
    peer: int
    tag: int
    number: int
    size: int


def _data_tag(number: int) -> int:
    return 1 + number % 0xFFFFFFFF


class Receive(HostWork):
    def __init__(self, owner: "Messages", tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        source = "any rank" if peer is None else f"rank {peer}"
        super().__init__([tensor], f"a message from {source}", owner.timeout)
        self._owner, self.tensor, self.peer, self.tag = owner, tensor, peer, tag

    def withdraw(self, error: Exception) -> None:
        """Or it would take the message of the program's next receive."""
        with self._owner._lock:
            if self not in self._owner._posted:
                return
            self._owner._posted.remove(self)
        self.finish(error)

    def takes(self, notice: _Notice) -> bool:
        return self.tag == notice.tag and self.peer in (None, notice.peer)

    def _source_rank(self) -> int:
        return -1 if self.peer is None else self.peer

    source_rank = _source_rank


class Messages:
    def __init__(self, comm: ferry.Communicator, timeout: float) -> None:
        self.comm, self.rank, self.size, self.timeout = comm, comm.rank, comm.size, timeout
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._posted: list[Receive] = []
        self._unmatched: list[_Notice] = []
        self._readers: set[int] = set()
        self._threads: list[threading.Thread] = []

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> None:
        tensor = tensor if is_plain(tensor) else plain_copy(tensor)
        number, size = next(self._numbers), tensor.nbytes
        self._send(peer, _NOTICE_TAG, _NOTICE.pack(tag, number, size), _NOTICE.size)
        for at in range(0, size, _PART_BYTES):
            self._send(peer, _data_tag(number), tensor.data_ptr() + at, min(size - at, _PART_BYTES))

    def _send(self, peer: int, tag: int, data: bytes | int, size: int) -> None:
        handle, deadline = self.comm._handle, time.monotonic() + self.timeout
        while True:
            try:
                (handle.call if size <= _SHORT_BYTES else handle.block)(lib.ferry_send, peer, tag, data, size)
                return
            except ferry.Error as error:
                if not isinstance(error, ferry.LimitError) or time.monotonic() > deadline:
                    raise failure(error) from error
            time.sleep(0.01)  # the peer has gigabytes to read

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Receive:
        is_plain(tensor)  # refuses what no copy would help
        receive = Receive(self, tensor, peer, tag)
        with self._lock:
            notice = next(filter(receive.takes, self._unmatched), None)
            if not notice:
                self._posted.append(receive)
                self._start_readers(set(range(self.size)) - {self.rank} if peer is None else {peer})
                return receive
            self._unmatched.remove(notice)
        self._fetch(receive, notice)
        return receive

    def _start_readers(self, peers: set[int]) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for peer in peers - self._readers:
            thread = threading.Thread(target=self._read, args=(peer,), name="ferry-receive", daemon=True)
            thread.start()
            self._readers.add(peer)
            self._threads.append(thread)

    def _read(self, peer: int) -> None:
        is_needed = True
        while is_needed:
            try:
                notice = _Notice(peer, *_NOTICE.unpack(self.comm.recv_bytes(peer, tag=_NOTICE_TAG)))
            except ferry.TimeoutError:  # only a wait has a deadline
                continue
            except ferry.Error as error:
                return self._lose(peer, error)
            with self._lock:
                receive = next((each for each in self._posted if each.takes(notice)), None)
                self._posted.remove(receive) if receive else self._unmatched.append(notice)
                is_needed = any(each.peer in (None, peer) for each in self._posted)
                if not is_needed:
                    self._readers.remove(peer)
            if receive:
                self._fetch(receive, notice)

    def _lose(self, peer: int, error: Exception) -> None:
        with self._lock:
            self._readers.remove(peer)
            lost = [each for each in self._posted if each.peer == peer or not self._readers]
            self._posted = [each for each in self._posted if each not in lost]
        for receive in lost:
            receive.finish(failure(error))

    def _fetch(self, receive: Receive, notice: _Notice) -> None:
        receive.peer, tensor, error = notice.peer, receive.tensor, None
        try:
            fits = notice.size == tensor.nbytes
            room = (
                tensor
                if fits and is_plain(tensor)
                else torch.empty(notice.size, dtype=torch.uint8, device="cpu")
            )
            for at in range(0, notice.size, _PART_BYTES):
                part = room.data_ptr() + at, min(notice.size - at, _PART_BYTES), None
                self.comm._handle.block(lib.ferry_recv, notice.peer, _data_tag(notice.number), *part)
            if not fits:
                sizes = f"sends {notice.size} bytes, where rank {self.rank} receives {tensor.nbytes}"
                error = failure(f"rank {notice.peer} {sizes}")
            elif room is not tensor and notice.size:
                copy(tensor, room.view(tensor.dtype).view(tensor.shape))
        except Exception as cause:
            error = failure(cause)
        receive.finish(error)

    def connect(self, ranks: Sequence[int], tag: int, settings: Mapping[str, Any]) -> ferry.Communicator:
        """Makes a communicator of `ranks` alone. Its key travels only on the control sockets."""
        allgather = functools.partial(self._allgather, ranks, tag)
        return ferry.Communicator.from_allgather(allgather, ranks.index(self.rank), len(ranks), **settings)

    def _allgather(self, ranks: Sequence[int], tag: int, mine: bytes) -> list[bytes]:
        """Bruck's algorithm."""
        own, count = ranks.index(self.rank), len(ranks)
        parts = torch.tensor(list(mine), dtype=torch.uint8, device="cpu").repeat(count, 1)
        for step in (1 << power for power in range((count - 1).bit_length())):
            self.send(parts[: min(step, count - step)], ranks[own - step], tag)
            self.receive(parts[step : 2 * step], ranks[(own + step) % count], tag).wait()
        return [bytes(part) for part in parts.roll(own, 0).tolist()]

    def monitored_barrier(self, seconds: float) -> None:
        """Rank 0 hears from every rank, and names all that are late."""
        nothing, deadline = torch.empty(0, device="cpu"), time.monotonic() + seconds
        if self.rank > 0:
            self.send(nothing, 0, _BARRIER_TAG)
            self.receive(nothing, 0, _BARRIER_TAG).wait(timedelta(seconds=2 * seconds))
            return
        late = []
        for receive in [self.receive(nothing, peer, _BARRIER_TAG) for peer in range(1, self.size)]:
            try:
                receive.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
            except dist.DistBackendError:
                late.append(receive.peer)
        if late:
            raise failure(f"ranks {late} did not reach the monitored barrier within {seconds:g} s")
        for peer in range(1, self.size):
            self.send(nothing, peer, _BARRIER_TAG)

    def close(self) -> None:
        if self._readers:
            self.comm.abort()
        for thread in self._threads:
            thread.join()
        self.comm.close()
