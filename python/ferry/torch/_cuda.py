"""The queue of CUDA tensors, with the streams and lifetimes of PyTorch's NCCL backend.

A synchronous call goes on the current stream. An asynchronous one goes on the queue's own stream, behind the
current stream's earlier work. The coll orders calls across streams and graphs, and a failed call holds its
stream until this rank aborts.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import ferry

from .. import _native
from .._library import lib
from ._queue import HOLDS_STREAMS, ORDERS_REPLAYS, SURVIVES_EXITS, Members, Queue, Step
from ._tensors import Tensors
from ._work import failure


class _Call(dist.Work):
    """Keeps its tensors from the caching allocator, which knows nothing of the queue's stream."""

    def __init__(self, owner: "CudaQueue", origin: Any, done: Any, outputs: Tensors, inputs: Tensors) -> None:
        self._owner, self._done, self._outputs, self._in_use = owner, done, outputs, (*outputs, *inputs)
        self._origin = origin
        super().__init__()

    def __del__(self) -> None:
        """Only a wait() on the stream that made the call has put their next use behind it."""
        for tensor in self._in_use:
            tensor.record_stream(self._owner.own_stream)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._owner.wait_for(self._done, timeout.total_seconds())
        self._owner.check()
        self._done.wait(stream := self._owner.current_stream())
        if stream is self._origin:
            self._in_use = ()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        is_completed: bool = self._done.query()
        self._owner.check()  # afterwards, since an abort completes the event too
        return is_completed

    def is_success(self) -> bool:
        return self._owner.watchdog.failure is None

    def exception(self) -> Exception | None:
        reason = self._owner.watchdog.failure
        return failure(reason) if reason else None

    def result(self) -> list[torch.Tensor]:
        return list(self._outputs)

    def get_future(self) -> Any:
        """As NCCL's, it has its value at once, and makes the streams that use it wait for the call."""
        owner = self._owner
        owner.check()
        stream = owner.own_stream
        if owner.latest is not self._done:  # that stream has later calls, for which the future must not wait
            stream = torch.cuda.Stream(owner.device)
            self._done.wait(stream)
        future: Any = torch.futures.Future(devices=[owner.device])
        with torch.cuda.stream(stream):
            future.set_result(self.result())
        return future


class CudaQueue(Queue):
    def __init__(self, members: Members, device: torch.device, priority: int) -> None:
        super().__init__(members, device.index)
        self.device, self._index = device, device.index
        self.own_stream = torch.cuda.Stream(device, priority)
        self.latest: Any = None  # the event behind the own stream's last call
        self._ready = torch.cuda.Event()
        self._streams: dict[int, Any] = {}
        self._lock = threading.RLock()  # a signal handler may destroy the group during a call

    def open(self) -> None:
        self._open("kernel", ORDERS_REPLAYS | HOLDS_STREAMS | SURVIVES_EXITS)
        self.coll._handle.be_watched(self.watchdog, _native.COLL)

    def current_stream(self) -> Any:
        """torch.cuda.current_stream() takes microseconds."""
        handle = torch._C._cuda_getCurrentRawStream(self._index)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self.device)
        return self._streams[handle]

    def submit(
        self, step: Step, outputs: Tensors, inputs: Tensors, arguments: tuple[Any, ...], is_async: bool
    ) -> dist.Work | None:
        with self._lock:
            if self.watchdog.failure:
                self.check()
            if is_async:
                self._ready.record(origin := self.current_stream())
                self._ready.wait(self.own_stream)
                self._stream = self.own_stream.cuda_stream
                # First, so that its tensors are safe from the allocator if the step fails half way.
                call = _Call(self, origin, done := torch.cuda.Event(), outputs, inputs)
            else:
                self._stream = torch._C._cuda_getCurrentRawStream(self._index)
            try:
                step(self, outputs, inputs, *arguments)
            except ferry.Error as error:
                raise self._error(error) from error
            if not is_async:
                return None
            done.record(self.own_stream)
            self.latest = done
            return call

    @contextlib.contextmanager
    def torch_context(self) -> Iterator[None]:
        is_own = self._stream == self.own_stream.cuda_stream
        with torch.inference_mode(), torch.cuda.stream(self.own_stream if is_own else None):
            yield

    def wait_for(self, event: Any, seconds: float = float("inf")) -> None:
        """Polls, since a failed call never reaches the event."""
        start = time.monotonic()
        while not event.query():
            self.check()
            waited = time.monotonic() - start
            if waited > seconds:
                raise failure(f"timed out after {seconds:g} s of waiting for a call on {self.device}")
            time.sleep(min(waited / 10, 0.001))
        self.check()

    def mark(self) -> Callable[[], None]:
        """Returns a wait for the work so far of the current stream, and of the queue's own."""
        events = torch.cuda.Event(), torch.cuda.Event()
        events[0].record(self.current_stream())
        events[1].record(self.own_stream)

        def wait() -> None:
            for event in events:
                self.wait_for(event)

        return wait

    def wait(self) -> None:
        try:
            if self.coll and not self.watchdog.failure:
                self._wait_for_kernels()
                self.coll.check()
        except ferry.Error as error:
            self.watchdog.fail(str(error))

    def _wait_for_kernels(self) -> None:
        with self._lock:  # for a call that another thread is making
            pass
        self.coll._handle.block(lib.ferry_coll_wait)
        self.coll._handle.block(lib.ferry_coll_wait_replays)

    def close(self) -> None:
        with contextlib.suppress(ferry.Error):
            if self.coll and self.watchdog.failure:  # they end after the abort
                self._wait_for_kernels()
        super().close()
