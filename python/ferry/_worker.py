"""Threads that make blocking calls for others, who can then handle signals and keep to a time limit."""

import _thread
import os
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from ._errors import forked

T = TypeVar("T")

# A signal that arrives on another thread, or just before a wait, does not end that wait.
SIGNAL_PERIOD = 0.05

_MOST_IDLE = 2

# Some workers stay, because Python 3.12 cannot start a thread during exit.
_idle: list["SimpleQueue[Job[Any]]"] = []
os.register_at_fork(after_in_child=_idle.clear)


class Job(Generic[T]):
    """A call that starts at once on a worker, and that runs to its end whether or not anybody waits."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._running = _thread.allocate_lock()
        self._running.acquire()
        self._process = os.getpid()
        self.is_done = False
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            _thread.start_new_thread(_serve, (inbox,))
        inbox.put(self)

    def wait(self, seconds: float = float("inf")) -> bool:
        """Returns whether the call has ended."""
        while not self.is_done and seconds > 0:
            self._running.acquire(timeout=SIGNAL_PERIOD)
            seconds -= SIGNAL_PERIOD
            self.check_process()
        return self.is_done

    def check_process(self) -> None:
        """A signal handler may fork during a wait, and the child has no worker."""
        if os.getpid() != self._process:
            raise forked()

    def result(self) -> T:
        """Takes the outcome of a call that has ended."""
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


def run_together(functions: list[Callable[[], None]]) -> None:
    """Runs the functions at once, or one after another as far as there are no threads for that."""
    jobs, own = [], functions[:1]
    for function in functions[1:]:
        try:
            jobs.append(Job(function))
        except RuntimeError:
            own.append(function)
    for function in own:
        function()
    for job in jobs:
        job.wait()
        job.result()


def _serve(inbox: "SimpleQueue[Job[Any]]") -> None:
    stays = True
    while stays:
        job = inbox.get()
        try:
            job._results.append(job._function())
        except BaseException as error:
            job._errors.append(error)
        del job._function
        if stays := len(_idle) < _MOST_IDLE:
            _idle.append(inbox)
        job.is_done = True
        job._running.release()
        del job
