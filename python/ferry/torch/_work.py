"""What asynchronous calls on the CPU return, and the errors of all calls."""

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def failure(reason: object) -> Exception:
    error: Exception = dist.DistBackendError(f"Ferry: {reason}")
    return error


class Done(dist.Work):
    """A call that has returned only after it had succeeded."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result([])
        return future


DONE = Done()


class HostWork(dist.Work):
    """A call that some thread of this process finishes. `limit` is for waits that name no timeout."""

    def __init__(self, outputs: Sequence[torch.Tensor], what: str, limit: float | None = None) -> None:
        super().__init__()
        self._outputs, self._what, self._limit = outputs, what, limit
        self._error: BaseException | None = None
        self._is_finished = False
        self._callbacks: list[Callable[[], None]] = []
        self._state = threading.Lock()
        self._unfinished = threading.Lock()  # a tenth of the cost of an Event
        self._unfinished.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        with self._state:
            self._error, self._is_finished = error, True
        self._unfinished.release()
        while self._callbacks:
            self._callbacks.pop(0)()

    def when_finished(self, callback: Callable[[], None]) -> None:
        with self._state:
            if not self._is_finished:
                return self._callbacks.append(callback)
        callback()

    def is_completed(self) -> bool:
        """Raises if the call has failed, since a program may take True as leave to use the output."""
        is_finished = self._is_finished
        if is_finished and self._error:
            raise self._error
        return is_finished

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._limit
        if not self._is_finished and self._unfinished.acquire(timeout=seconds or -1):
            self._unfinished.release()
        if not self.is_completed():
            raise failure(f"timed out after {seconds:g} s of waiting for {self._what}")
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self._outputs)

    def get_future(self) -> Any:
        # C++ callers take what set_exception() stores for a value. They do see an error that then() meets.
        finished: Any = torch.futures.Future()
        future = finished.then(lambda _: self.result())
        self.when_finished(lambda: finished.set_result(None))
        return future


def all_of(works: Sequence[HostWork], limit: float) -> HostWork:
    """Finishes once all the works have, or one has failed."""
    whole = HostWork([], "a batch of calls", limit)
    unfinished, lock = {None, *works}, threading.Lock()

    def leave_out(work: HostWork | None) -> None:
        error = work.exception() if work else None
        with lock:
            if work not in unfinished:
                return
            unfinished.difference_update(list(unfinished) if error else [work])
            if unfinished:
                return
        whole.finish(error)

    for work in works:
        work.when_finished(functools.partial(leave_out, work))
    leave_out(None)
    return whole
