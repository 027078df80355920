"""A ferry_ep: its lifetime, its calls, and the report of a failure that no call has raised."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._communicator import Communicator
from .._errors import AbortedError, Error
from .._handle import Handle
from .._library import create, lib, sized
from ._streams import EventOverlap, Streams

PERIOD = 0.1  # seconds
GRACE = 10.0  # seconds in which the program may learn of a failure, before the process ends


class Context:
    def __init__(self, comm: Communicator, scratch_bytes: int, options: Any) -> None:
        self.streams = None if comm.gpu is None else Streams(comm.gpu)
        self._calling, self._watching = threading.RLock(), threading.Lock()
        self._is_settled = threading.Event()  # the program knows of the failure, or the ep has gone
        self.unraised: Error | None = None  # a failure that only the destroy has found
        comm._together(
            lambda pointer: self._adopt(
                comm, create(lib.ferry_ep_create_sized, pointer, scratch_bytes, *sized(options))
            )
        )

    def _adopt(self, comm: Communicator, ep: int) -> None:
        self.handle = Handle("ep", ep, comm._handle, self._destroy)
        self._is_settled = threading.Event()
        if self.streams:
            threading.Thread(target=self._watch, args=(ep, self._is_settled), daemon=True).start()

    def run(
        self, function: Callable[..., object], *arguments: object, tensors: Any = (), is_async: bool = False
    ) -> EventOverlap:
        """Calls `function(ep, *arguments, stream)`, which uses `tensors`."""

        def call(ep: int, tensors: Any) -> EventOverlap:
            with self._calling:
                if self.streams:
                    return self.streams.launch(lambda on: function(ep, *arguments, on), tensors, is_async)
                function(ep, *arguments, None)
                return EventOverlap()

        try:
            return (self.handle.call if self.streams else self.handle.block)(call, tensors)
        except Error:
            with suppress(Error):
                self.check()
            raise

    def check(self) -> None:
        def status(ep: int) -> None:
            try:
                lib.ferry_ep_status(ep)
            except Error:
                self._is_settled.set()
                raise

        self.handle.call(status)

    def reconnect(self, comm: Communicator) -> None:
        def move(ep: int, pointer: int) -> None:
            with self._calling, self._watching:
                lib.ferry_ep_reconnect(ep, pointer)
                self._is_settled.set()
                self.handle._refuse_calls()
                self.handle._forget()
                self._adopt(comm, ep)

        comm._together(lambda pointer: self.handle.call(move, pointer))

    def _find_failure(self, ep: int, is_settled: threading.Event) -> Error | None:
        with self._watching:
            try:
                if not is_settled.is_set():
                    lib.ferry_ep_status(ep)
            except Error as failure:
                if not isinstance(failure, AbortedError):  # which is the program's own doing
                    return failure
        return None

    def _watch(self, ep: int, is_settled: threading.Event) -> None:
        """A program that only replays graphs makes no call that could raise the failure."""
        while not is_settled.wait(PERIOD):
            if failure := self._find_failure(ep, is_settled):
                _say(f"a dispatch or combine has failed, and combines now give NaN: {failure}")
                if not is_settled.wait(GRACE):
                    _say("the process ends, since no call of the failed ferry.ep.Buffer has raised that")
                    os._exit(1)

    def _destroy(self, ep: int) -> None:
        self.unraised = self._find_failure(ep, self._is_settled)
        if self.unraised:  # at exit, nobody is left to catch it
            _say(f"a dispatch or combine had failed before the ferry.ep.Buffer was closed: {self.unraised}")
        with self._watching:
            self._is_settled.set()
        try:
            lib.ferry_ep_destroy(ep)
        except Error:
            self.handle._forget()  # the ep is gone all the same
            raise


def _say(text: str) -> None:
    """Without sys.stderr, whose lock a blocked thread may hold."""
    with suppress(OSError):
        os.write(2, f"ferry[{os.getpid()}] error: {text}\n".encode())
