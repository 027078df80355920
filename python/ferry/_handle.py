"""The lifetime of the library's objects: nothing is freed while a call, a kernel or a peer may use it."""

import atexit
import ctypes
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from . import _cuda, _native
from ._errors import AbortedError, ArgumentError, Error
from ._library import lib
from ._worker import Job, run_together

T = TypeVar("T")
AnyResource = TypeVar("AnyResource", bound="Resource")

FOREVER = float("inf")
GRACE = 2.0  # seconds before a close that may never end aborts the communicator
EXIT_GRACE = 5.0

# The communicators that have not been destroyed, and the memory that a peer may still write to. The extra
# references keep the interpreter from freeing that memory as it ends.
_open: set["Handle"] = set()
_leaked: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_open, _leaked)))


class Handle:
    """An object of the library. Its parent holds it, with its memory, until one of the two is closed.

    A call enters itself in `calls` and then looks at `refusal`. A close sets `refusal` and then looks at
    `calls`.
    """

    def __init__(
        self,
        kind: str,
        pointer: int,
        parent: "Handle | None",
        free: Callable[[int], object] | None,
        memory: Any = None,
        port: object = None,
    ) -> None:
        self.kind, self.pointer, self.parent, self.memory = kind, pointer, parent, memory
        self.root: Handle = parent.root if parent else self
        self.context: _cuda.Context | None = parent.context if parent else None
        self.refusal: str | None = None
        self.calls: dict[object, int] = {}  # each with its thread
        self.children: dict[Handle, None] = {}  # in the order of their creation
        self.is_closed = self.is_aborted = self.is_inherited = self._is_alone = False
        self.port: Any = None
        self._free = free
        self._watchdogs: dict[_native.Watchdog, int] = {}  # each with this object's role there
        self._closing = threading.Lock()
        self._closers: set[int] = set()  # the threads that are closing any of a communicator's objects
        self._aborts: dict[object, int] | None = {}  # None once the destroy has begun
        if parent:
            parent.children[self] = None
        else:
            _open.add(self)
        if port:  # now, since a launch may come during a graph's capture
            self.port = _cuda.Resident(port, self.context)

    def family(self) -> Iterator["Handle"]:
        yield self
        for child in self.children.copy():
            yield from child.family()

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Returns `function(pointer, *arguments)`, and keeps the object open meanwhile."""
        if self.refusal:  # so that refused calls do not hold up a close
            raise ArgumentError(self.refusal)
        token = object()
        try:
            self.calls[token] = threading.get_ident()
            if self.refusal:
                raise ArgumentError(self.refusal)
            return function(self.pointer, *arguments)
        finally:
            self.calls.pop(token, None)

    def block(self, function: Callable[..., T], *arguments: object) -> T:
        """Works as `call`, for a function that may wait for other ranks."""
        return self.interruptibly(lambda: self.call(function, *arguments))

    def interruptibly(self, function: Callable[[], T], patience: float = FOREVER) -> T:
        """Aborts the communicator after `patience` seconds, or if a signal handler raises an exception."""
        if patience == FOREVER and threading.current_thread() is not threading.main_thread():
            return function()
        job = Job(function)
        try:
            if not job.wait(patience):
                self.abort()
                job.wait(2 * GRACE)  # no abort reaches ferry_comm_destroy(), so that may be left behind
        except BaseException:
            self.abort()
            raise
        if not job.is_done:
            raise AbortedError("the communicator was aborted")
        return job.result()

    def alone(self, function: Callable[[], object]) -> None:
        """Runs `function` from within a call, with no other call on the object or its children."""
        refusal = f"another thread is suspending or resuming the {self.kind}"
        handles = list(self.family())
        try:
            self._is_alone = True
            for handle in handles:
                handle.refusal = handle.refusal or refusal
            if sum(len(handle.calls) + handle._closing.locked() for handle in self.family()) > 1:
                raise ArgumentError(f"another thread is in a call on the {self.kind}")
            function()
        finally:
            self._is_alone = False
            for handle in handles:
                if not handle.is_closed:
                    handle.refusal = None

    def be_watched(self, watchdog: _native.Watchdog, role: int) -> None:
        """Lets the watchdog use the object until that is freed."""

        def lend(pointer: int) -> None:
            self._watchdogs[watchdog] = role
            watchdog.watch(role, pointer)

        self.call(lend)

    def _leave_watchdogs(self) -> None:
        while self._watchdogs:
            watchdog, role = self._watchdogs.popitem()
            watchdog.watch(role, 0)

    def abort(self) -> None:
        """Aborts the communicator, even while it is being closed."""
        root, token = self.root, object()
        aborts = root._aborts
        if aborts is not None and not root.is_inherited:
            try:
                aborts[token] = 0
                if root._aborts is not None:
                    root.is_aborted = True
                    lib.ferry_comm_abort(root.pointer)
            finally:
                aborts.pop(token, None)

    def close(self, is_failing: bool = False) -> None:
        """After an exception the peers may never close their ends, so Ferry waits only briefly for them."""
        if self.is_inherited or not self.pointer:
            return
        thread, was_aborted = threading.get_ident(), self.root.is_aborted
        if (
            thread in self.root._closers
            or _native.interrupted_comm() == self.root.pointer
            or any(thread in each.calls.copy().values() for each in self.family())
        ):
            # This is a signal handler or a finaliser, and what it has interrupted must return first.
            self._refuse_calls()
            Job(self.end)
            return
        try:
            self.interruptibly(self.end, GRACE if is_failing else FOREVER)
        except Error as error:
            if not (is_failing or was_aborted or isinstance(error, AbortedError)):
                raise

    def end(self) -> None:
        """Frees the object and its children. After a failure, the communicator frees what is left."""
        thread, closers = threading.get_ident(), self.root._closers
        try:
            closers.add(thread)
            self._end()
        finally:
            closers.discard(thread)

    def _end(self) -> None:
        with self._closing:
            if self.pointer:
                self._await_calls(time.monotonic() + GRACE)
                if self.parent:
                    self._end_child()
                else:
                    self._end_communicator()

    def _refuse_calls(self) -> None:
        for handle in self.family():
            handle.is_closed, handle.refusal = True, f"the {self.kind} is closed"

    def _await_calls(self, deadline: float) -> None:
        while True:
            self._refuse_calls()  # each time, since a call may have made a child
            if not any(handle.calls or not handle.is_closed for handle in self.family()):
                return
            if time.monotonic() > deadline and not self.root.is_aborted:
                self.abort()
            time.sleep(0.001)

    def _end_child(self) -> None:
        while self.root._is_alone:
            time.sleep(0.001)
        if self._free:
            for child in reversed(self.children.copy()):
                child._end()
            if self.context:
                self.context.synchronize()
            self._leave_watchdogs()
            self._free(self.pointer)
        self._forget()

    def _end_communicator(self) -> None:
        # These wait for the peers, who may close them in any order. And only here can an abort end that wait.
        waiting = [
            child for child in self.children.copy() if child.kind in ("coll", "ep", "team") or child.children
        ]
        errors: list[Error] = []
        run_together([partial(child._end_or_abort, errors) for child in reversed(waiting)])
        if self.context:
            self.context.synchronize()
        for handle in list(self.family())[1:]:
            with handle._closing:  # another thread may be closing it
                handle.pointer = 0
        aborts, self._aborts = self._aborts, None
        while aborts:
            time.sleep(0.001)
        self._leave_watchdogs()
        try:
            lib.ferry_comm_destroy(self.pointer)
        except Error as error:
            errors.append(error)
            _leaked.extend(handle.memory for handle in self.family())
        self._forget()
        _open.discard(self)
        if errors:
            raise errors[0]

    def _end_or_abort(self, errors: list[Error]) -> None:
        try:
            self.end()
        except Error as error:
            errors.append(error)
            self.abort()
            if self.kind == "coll":  # which ferry_comm_destroy() would not free
                with suppress(Error):
                    self.end()

    def _forget(self) -> None:
        for handle in list(self.family()):
            port, handle.port = handle.port, None
            handle.pointer, handle.memory, handle.children = 0, None, {}
            if port:
                port.free()
        if self.parent:
            self.parent.children.pop(self, None)


def holding(handles: list[Handle], function: Callable[[int], T]) -> Callable[[int], T]:
    """Wraps the function of a call that uses these objects too."""

    def hold(pointer: int) -> T:
        token = object()
        try:
            for handle in handles:
                handle.calls[token] = threading.get_ident()
                if handle.refusal:
                    raise ArgumentError(handle.refusal)
            return function(pointer)
        finally:
            for handle in handles:
                handle.calls.pop(token, None)

    return hold


class Resource:
    """What the classes that wrap a handle have in common."""

    _handle: Handle

    def __init__(self) -> None:
        raise TypeError(f"a {type(self).__name__} comes from a method of a Communicator")

    @property
    def closed(self) -> bool:
        """Whether the object can no longer be used."""
        return self._handle.is_closed

    def close(self) -> None:
        """Waits for the GPU and for other threads' calls on the object, and frees it. It may be repeated."""
        self._handle.close(is_failure(sys.exc_info()[1]))

    def __enter__(self: AnyResource) -> AnyResource:
        self._handle.call(int)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._handle.close(is_failure(error))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


class HasPort(Resource):
    """An object that kernels use."""

    _port: Any = None
    _listed: tuple[Handle, ...] = ()  # the channels of a port table

    @property
    def port(self) -> Any:
        """The argument by which a CuPy or Triton kernel takes this object. It is valid until the close."""
        if self._port is None or self._handle.refusal:
            from ._port import Port

            self._port = Port.of(self)
        return self._port


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


@atexit.register
def _close_all() -> None:
    """A rank that calls `sys.exit(1)` looks like one that has finished, so there is always a time limit."""
    handles = [handle for handle in _open.copy() if not handle.is_inherited]
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for handle in handles:
        if has_failed or any(each.calls for each in handle.family()):
            handle.abort()
    try:
        _end_within(0 if has_failed else EXIT_GRACE, handles)
    finally:
        is_late = any(handle.pointer and not handle.is_aborted for handle in handles)
        for handle in handles:
            handle.abort()
    _end_within(2 * GRACE, handles)
    if is_late:
        reason = (
            f"its close at exit took over {EXIT_GRACE:g} s; close it yourself to wait for the other ranks"
        )
        warnings.warn(f"a ferry.Communicator was aborted, because {reason}", RuntimeWarning, stacklevel=1)


def _end_within(seconds: float, handles: list[Handle]) -> None:
    deadline = time.monotonic() + seconds
    while (handles := [handle for handle in handles if handle.pointer]) and time.monotonic() < deadline:
        for handle in handles:
            if not handle._closing.locked():
                with suppress(RuntimeError):  # there is no new thread, so wait for a worker
                    Job(handle.end)
        time.sleep(0.002)


def _disown_all() -> None:
    _native.set_main_thread(threading.get_ident())
    for root in _open:
        for handle in root.family():
            handle.is_closed = handle.is_inherited = True
            handle.refusal = (
                f"the {handle.kind} cannot be used after a fork: it belongs to the parent process"
            )


_native.set_main_thread(threading.main_thread().ident)
os.register_at_fork(after_in_child=_disown_all)
