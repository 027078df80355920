"""A group's connections on one rank: its messages, and the queues that are made on first use."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

import ferry

from . import _ending
from ._cpu import CpuQueue
from ._cuda import CudaQueue
from ._messages import CPU_TAG, CUDA_TAG, PAIR_TAG, Messages
from ._queue import Members, Queue
from ._work import failure

CPU = torch.device("cpu")

Start = Callable[[Mapping[str, Any]], ferry.Communicator]  # from its settings


def _without_gpu(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the choices that only a GPU can meet."""
    plain = {**settings, "gpu": "none", "multicast": "no"}
    for name, value in (("transport", "cuda_ipc"), ("algorithm", "multicast")):
        if settings.get(name, os.environ.get(f"FERRY_{name.upper()}")) == value:
            plain[name] = "auto"
    return plain


class Connections:
    def __init__(self, start: Start, timeout: timedelta, settings: Mapping[str, Any], priority: int) -> None:
        milliseconds = min(max(timeout // timedelta(milliseconds=1), 1), 10**9)
        try:
            # A receive may be posted long before its send, which is no hang.
            comm = start(_without_gpu(settings) | {"timeout_ms": milliseconds, "report_ms": "never"})
        except ferry.Error as error:
            raise failure(error) from error
        self.messages = Messages(comm, timeout.total_seconds())
        self.settings, self.priority = settings, priority
        self.by_device: dict[torch.device, Queue] = {}  # empty once the group has ended
        self.gpu: CudaQueue | None = None
        self._pairs: dict[int, CudaQueue] = {}
        self._all: list[Queue] = []
        self._why_ended: str | None = None
        self._opening = threading.RLock()
        _ending.members.append(self)

    def check(self) -> None:
        if self._why_ended:
            raise failure(self._why_ended)

    def queue(self, device: torch.device) -> Queue:
        self.check()
        with self._opening:
            if device not in self.by_device:
                everyone = range(self.messages.size)
                if device == CPU:
                    members = Members(self.messages, everyone, CPU_TAG, _without_gpu(self.settings))
                    self._all.append(queue := CpuQueue(members))
                    self.by_device[device] = queue
                else:
                    self._check_gpu(device)
                    self.by_device[device] = self.gpu = self._open_on_gpu(device, everyone, CUDA_TAG)
            return self.by_device[device]

    def pair(self, device: torch.device, peer: int) -> CudaQueue:
        """The queue of this rank and `peer` alone, in which the lower rank is 0."""
        self.check()
        with self._opening:
            self._check_gpu(device)
            if peer not in self._pairs:
                self._pairs[peer] = self._open_on_gpu(device, sorted((self.messages.rank, peer)), PAIR_TAG)
            return self._pairs[peer]

    def _check_gpu(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise ValueError(f"Ferry takes CPU and CUDA tensors, not those on {device}")
        for other in self._all:
            if isinstance(other, CudaQueue) and other.device != device:
                raise ValueError(f"a tensor is on {device}, but this rank of the group uses {other.device}")

    def _open_on_gpu(self, device: torch.device, ranks: Sequence[int], tag: int) -> CudaQueue:
        for other in self._all:
            if not other.coll:
                other.check()  # the ranks are out of step after a start that has failed
        members = Members(self.messages, ranks, tag, {**self.settings, "gpu": device.index})
        queue = CudaQueue(members, device, self.priority)
        self._all.append(queue)
        queue.open()
        return queue

    def set_timeout(self, seconds: float) -> None:
        self.messages.timeout = seconds
        for queue in self._all:
            queue.watchdog.timeout = seconds

    # ---- Ending ----

    def forget(self, reason: str) -> None:
        self._why_ended = reason
        self.by_device.clear()

    def abort_queues(self, reason: str) -> None:
        for queue in self._all:
            queue.abort(reason)

    def end(self, reason: str, aborts: bool) -> None:
        """Raises if a call on the GPU has failed unknown to the program, whose stream now goes on."""
        if aborts:  # even while another thread's destroy waits
            self.abort_queues(reason)
            self.messages.comm.abort()
        if self._why_ended:
            return
        self.forget(reason)
        _ending.members.remove(self)
        try:
            for queue in self._all:
                queue.watchdog.is_ending = True
            for queue in self._all:
                queue.wait()
            unknown = [each for each in self._all if isinstance(each, CudaQueue) and not each.has_raised]
            for queue in [] if aborts else unknown:
                queue.check()
        finally:
            for queue in self._all:
                if queue.watchdog.failure:
                    queue.abort(reason)
            _ending.tear_down(self._close)

    def _close(self) -> None:
        with contextlib.suppress(ferry.Error):
            self.messages.close()
        # Each close waits for other ranks, so all take the same order.
        pairs = [self._pairs[peer] for peer in sorted(self._pairs)]
        shared = sorted((each for each in self._all if each not in pairs), key=lambda each: each is self.gpu)
        for queue in shared + pairs:
            queue.close()
