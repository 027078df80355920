"""A ferry_ep: its lifetime, its calls, and the report of a failure that no call has raised."""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import _native
from .._communicator import Communicator
from .._errors import AbortedError, Error
from .._handle import Handle
from .._library import create, lib, sized
from ._streams import EventOverlap, Streams

GRACE = 10.0  # seconds in which the program may learn of a failure, before the process ends


class Context:
    def __init__(self, comm: Communicator, scratch_bytes: int, options: Any) -> None:
        self.streams = None if comm.gpu is None else Streams(comm.gpu)
        self.unraised: Error | None = None  # a failure that only the destroy has found
        self._calling = threading.RLock()
        arguments = scratch_bytes, *sized(options)
        comm._together(lambda own: self._adopt(comm, create(lib.ferry_ep_create_sized, own, *arguments)))

    def _adopt(self, comm: Communicator, ep: int) -> None:
        # A program that only replays graphs makes no call that could raise a failure.
        self._watchdog = _native.Watchdog(-1 if comm.gpu is None else comm.gpu, math.inf, GRACE)
        self._has_raised = False
        self.handle = Handle("ep", ep, comm._handle, self._destroy)
        self.handle.be_watched(self._watchdog, _native.EP)

    def run(
        self, function: Callable[..., object], *arguments: object, tensors: Any = (), is_async: bool = False
    ) -> EventOverlap:
        """Calls `function(ep, *arguments, stream)`, which uses `tensors`."""

        def call(ep: int) -> EventOverlap:
            with self._calling:
                if self.streams:
                    return self.streams.launch(lambda on: function(ep, *arguments, on), tensors, is_async)
                function(ep, *arguments, None)
                return EventOverlap()

        try:
            return self.handle.call(call) if self.streams else self.handle.block(call)
        except Error:
            with suppress(Error):
                self.check()
            raise

    def check(self) -> None:
        def status(ep: int) -> None:
            try:
                lib.ferry_ep_status(ep)
            except Error:
                self._has_raised = True
                self._watchdog.stop()
                raise

        self.handle.call(status)

    def reconnect(self, comm: Communicator) -> None:
        def move(ep: int, pointer: int) -> None:
            with self._calling:
                self.handle._leave_watchdogs()
                lib.ferry_ep_reconnect(ep, pointer)
                self.handle._refuse_calls()
                self.handle._forget()
                self._adopt(comm, ep)

        comm._together(lambda pointer: self.handle.call(move, pointer))

    def _destroy(self, ep: int) -> None:
        self._watchdog.stop()
        try:
            lib.ferry_ep_status(ep)
        except Error as failure:
            if not self._has_raised and not isinstance(failure, AbortedError):
                self.unraised = failure  # and at exit, nobody is left to catch it
                print(f"a ferry.ep.Buffer was closed after a call had failed: {failure}", file=sys.stderr)
        try:
            lib.ferry_ep_destroy(ep)
        except Error:
            self.handle._forget()  # the ep is gone all the same
            raise
