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
    """A call that a thread of this process finishes. It fails if a wait without a timeout lasts `limit`."""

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
        while True:
            if not self._is_finished and self._unfinished.acquire(timeout=seconds or -1):
                self._unfinished.release()
            if self.is_completed():
                return True
            error = failure(f"timed out after {seconds:g} s of waiting for {self._what}")
            if timeout:
                raise error
            self.withdraw(error)

    def withdraw(self, error: Exception) -> None:
        """Finishes it with that error, unless it is under way and will finish by itself."""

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


class Batch(HostWork):
    """Finishes once all the works have, or one has failed."""

    def __init__(self, works: Sequence[HostWork], limit: float) -> None:
        super().__init__([], "a batch of calls", limit)
        self._works, self._left = works, {None, *works}
        for work in works:
            work.when_finished(functools.partial(self._leave_out, work))
        self._leave_out(None)

    def _leave_out(self, work: HostWork | None) -> None:
        error = work.exception() if work else None
        with self._state:
            if work not in self._left:
                return
            self._left.difference_update(list(self._left) if error else [work])
            if self._left:
                return
        self.finish(error)

    def withdraw(self, error: Exception) -> None:
        for work in self._works:
            work.withdraw(error)
