"""The ends of the groups of a process, at a destroy, an exit or a fork."""

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from .. import _native
from .._worker import Job

_TEARDOWN_SECONDS = 0.5  # for which a destroy waits for other ranks
_EXIT_SECONDS = 3.0  # for which an exit waits for calls and other ranks, before it aborts


class Member(Protocol):
    def end(self, reason: str, aborts: bool) -> None: ...
    def forget(self, reason: str) -> None: ...


members: list[Member] = []
_teardowns: list[Job[None]] = []
_lock = threading.Lock()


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
    _native.abort_watched_in(_EXIT_SECONDS)
    for member in members[::-1]:
        try:
            member.end("the process is exiting", aborts=hasattr(sys, "last_value"))
        except RuntimeError as error:
            print(error, file=sys.stderr)
    deadline = time.monotonic() + 3 * _EXIT_SECONDS
    for job in _teardowns:
        job.wait(deadline - time.monotonic())
    _native.abort_watched_in(math.inf)  # a later exit handler may start a group


def _in_forked_child() -> None:
    global _lock
    for member in members:
        member.forget("the process group cannot be used after a fork: it belongs to the parent process")
    _lock = threading.Lock()
    del members[:], _teardowns[:]


os.register_at_fork(after_in_child=_in_forked_child)
