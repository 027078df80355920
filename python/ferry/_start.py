"""Starting a communicator: its settings, and a wait for the other ranks that Ctrl-C can end."""

import ctypes
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeAlias

from . import _cuda, _library
from ._arguments import text
from ._errors import ArgumentError, Error
from ._handle import Handle
from ._library import NONE, lib, sized
from ._worker import SIGNAL_PERIOD, Job

Setting: TypeAlias = str | int | bool | None
Allgather: TypeAlias = Callable[[bytes], Sequence[bytes]]


def options(settings: Mapping[str, Setting], inherited: Any = None) -> Any:
    """Applies `settings` to a copy of the `inherited` options, or to those of the environment."""
    if inherited is None:
        result = _library.Options()
        lib.ferry_options_init_sized(*sized(result))
    else:
        result = _library.Options.from_buffer_copy(inherited)
    for name, value in settings.items():
        if value is None:
            word = "never" if name.endswith("_ms") else "none"
        else:
            word = ("no", "yes")[value] if isinstance(value, bool) else str(value)
        lib.ferry_options_set(result, text("a setting", "FERRY_" + name.upper()), text(name, word))
    return result


def adopt(pointer: int, parent: Handle | None = None) -> tuple[Handle, int | None]:
    """Returns the handle and the GPU of a communicator that the calling thread has just created."""
    handle, info = Handle("communicator", pointer, None, None), _library.RankInfo()
    lib.ferry_rank_query_sized(pointer, lib.ferry_comm_rank(pointer), *sized(info))
    if info.gpu == NONE:
        return handle, None
    inherited = parent.context if parent else None
    handle.context = inherited if inherited and inherited.gpu == info.gpu else _cuda.Context(info.gpu)
    return handle, info.gpu


class Start:
    """A start on a worker, which stands in for the caller with its CUDA context and its CPU mask.

    The library cannot cancel most starts. So an interrupted one goes on, and its communicator is then closed.
    """

    def __init__(self, allgather: Allgather | None = None, size: int = 0) -> None:
        self._allgather, self._size = allgather, size
        # Not a SimpleQueue, whose timeout is lost in older Pythons if a signal handler outlasts it.
        self._request: bytes | None = None
        self._asked = threading.Lock()
        self._asked.acquire()
        self._replies: SimpleQueue[bytes | None] = SimpleQueue()
        self.callback = _library.Allgather(self._ask_caller)

    def run(self, create: Callable[[], int]) -> tuple[Handle, int | None]:
        context, cpus = _cuda.current_context(), os.sched_getaffinity(0)
        job = None
        try:
            job = Job(lambda: self._work(create, context, cpus))
            self._serve(job)
            job.wait()
        except BaseException:
            self._replies.put(None)
            if job:
                Job(lambda: _discard(job))
            raise
        handle, gpu, context = job.result()
        _cuda.set_current_context(context)
        return handle, gpu

    def _work(
        self, create: Callable[[], int], context: int | None, cpus: set[int]
    ) -> tuple[Handle, int | None, int | None]:
        try:
            with suppress(OSError):
                os.sched_setaffinity(0, cpus)
            _cuda.set_current_context(context)
            return *adopt(create()), _cuda.current_context()
        finally:
            self._ask(None)

    def _serve(self, job: Job[Any]) -> None:
        """Runs the allgathers on the caller's thread, as MPI and PyTorch may require."""
        while True:
            while not self._asked.acquire(timeout=SIGNAL_PERIOD):
                job.check_process()
            mine = self._request
            if mine is None or not self._allgather:
                return
            parts = [bytes(memoryview(part)) for part in self._allgather(mine)]
            if len(parts) != self._size or any(len(part) != len(mine) for part in parts):
                raise ArgumentError(
                    f"the allgather must return the {len(mine)} bytes of each of {self._size} ranks"
                )
            self._replies.put(b"".join(parts))

    def _ask(self, request: bytes | None) -> None:
        self._request = request
        with suppress(RuntimeError):  # an interrupted caller has left the last one untaken
            self._asked.release()

    def _ask_caller(self, context: int, mine: int, gathered: int, size: int) -> int:
        self._ask(ctypes.string_at(mine, size))
        reply = self._replies.get()
        if reply is None:
            self._replies.put(None)
            return 1
        ctypes.memmove(gathered, reply, len(reply))
        return 0


def _discard(job: Job[tuple[Handle, int | None, int | None]]) -> None:
    with suppress(Error):
        job.wait()
        handle = job.result()[0]
        handle.abort()
        handle.end()
