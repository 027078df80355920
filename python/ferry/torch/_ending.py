"""What the groups of a process share: the watchdog, and their ends at a destroy, an exit or a fork."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from .._worker import Job
from ._watchdog import Watchdog

_TEARDOWN_SECONDS = 0.5  # for which a destroy waits for other ranks
_EXIT_SECONDS = 3.0  # for which an exit waits for calls and other ranks, before it aborts


class Member(Protocol):
    def end(self, reason: str, aborts: bool) -> None: ...
    def forget(self, reason: str) -> None: ...


members: list[Member] = []
_teardowns: list[Job[None]] = []
_watchdog: Watchdog | None = None
_lock = threading.Lock()


def watchdog() -> Watchdog:
    global _watchdog
    with _lock:
        _watchdog = _watchdog or Watchdog()
        return _watchdog


def tear_down(function: Callable[[], None]) -> None:
    """Ferry's teardown waits for the other ranks, and PyTorch's programs do not expect that."""
    with _lock:
        _teardowns[:] = [job for job in _teardowns if not job.is_done]
        is_first = not _teardowns
        try:
            _teardowns.append(job := Job(function))
        except RuntimeError:  # Python 3.12 starts no thread during an exit
            return function()
    if is_first:
        job.wait(_TEARDOWN_SECONDS)


@atexit.register
def _at_exit() -> None:
    """No thread may be left to enter PyTorch while the interpreter ends."""
    if not _watchdog:
        return
    _watchdog.abort_all_at = time.monotonic() + _EXIT_SECONDS
    for member in members[::-1]:
        try:
            member.end("the process is exiting", aborts=hasattr(sys, "last_value"))
        except RuntimeError as error:
            print(error, file=sys.stderr)
    deadline = time.monotonic() + 3 * _EXIT_SECONDS
    for job in _teardowns:
        job.wait(deadline - time.monotonic())
    _watchdog.stop()


def _in_forked_child() -> None:
    global _lock, _watchdog
    for member in members:
        member.forget("the process group cannot be used after a fork: it belongs to the parent process")
    _lock, _watchdog = threading.Lock(), None
    del members[:], _teardowns[:]


os.register_at_fork(after_in_child=_in_forked_child)
