"""The queue of CPU tensors. A thread runs asynchronous calls, unless their waiter is there first."""

import collections
import queue
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import ferry

from ._queue import SURVIVES_EXITS, Members, Queue, Step
from ._tensors import Tensors
from ._work import DONE, HostWork

_this_thread = threading.local()


class _Call(HostWork):
    def __init__(self, owner: "CpuQueue", step: Step, arguments: tuple[Any, ...]) -> None:
        super().__init__(arguments[0], "a collective")
        self._owner = owner
        self.to_run: tuple[Step, tuple[Any, ...]] | None = (step, arguments)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout:
            self._owner.run_up_to(self)
        return super().wait(timeout)

    def get_future(self) -> Any:
        if getattr(_this_thread, "is_in_callback", False):  # it may wait, and be the queue's only thread
            self._owner.run_up_to(self)
        return super().get_future()


class CpuQueue(Queue):
    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._running = threading.RLock()  # a signal handler may destroy the group during a call
        self._calls: collections.deque[_Call] = collections.deque()
        self._wakeups: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ferry-collectives", daemon=True)
        self._thread.start()

    def submit(
        self, step: Step, outputs: Tensors, inputs: Tensors, arguments: tuple[Any, ...], is_async: bool
    ) -> dist.Work:
        if not is_async and not self._calls:
            with self._running:
                self._run(step, (outputs, inputs, *arguments))
            return DONE
        call = _Call(self, step, (outputs, inputs, *arguments))
        self._calls.append(call)
        if is_async:
            self._wakeups.put(call)
        else:
            call.wait()
        return call

    def _run(self, step: Step, arguments: tuple[Any, ...]) -> None:
        self.check()
        if not self.coll:  # only now, so that an asynchronous call never waits for another rank
            self._open("host", SURVIVES_EXITS)
        try:
            step(self, *arguments)
        except ferry.Error as error:
            raise self._error(error) from error

    def run_up_to(self, last: _Call) -> None:
        """Returns once some thread has started that call."""
        while last.to_run:
            # The holder may go straight on to calls after `last`, for which this thread must not wait.
            if not self._running.acquire(timeout=0.01):
                continue
            call, error = None, None
            try:
                if last.to_run:
                    call = self._calls.popleft()
                    assert call.to_run
                    (step, arguments), call.to_run = call.to_run, None
                    self._run(step, arguments)
            except BaseException as raised:
                error = raised
            self._running.release()
            if call:
                self._finish(call, error)
            if error and not isinstance(error, Exception):  # such as Ctrl-C
                raise error

    @staticmethod
    def _finish(call: _Call, error: BaseException | None) -> None:
        before, _this_thread.is_in_callback = getattr(_this_thread, "is_in_callback", False), True
        try:
            call.finish(error)
        finally:
            _this_thread.is_in_callback = before

    def _serve(self) -> None:
        while call := self._wakeups.get():
            self.run_up_to(call)
            del call  # or its tensors would live until the next one

    def wait(self) -> None:
        for call in self._calls.copy():
            self.run_up_to(call)
        with self._running:
            pass

    def close(self) -> None:
        self._wakeups.put(None)
        self._thread.join()
        self.wait()
        super().close()
