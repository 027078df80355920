"""A queue: the calls of one device that run in order, on a communicator and a coll of their own."""

import abc
import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import ferry

from .. import _native
from .._arguments import Side
from .._coll import Coll
from ._messages import Messages
from ._tensors import Tensors
from ._work import failure

Step = Callable[..., None]

ORDERS_REPLAYS, HOLDS_STREAMS, SURVIVES_EXITS = 1, 2, 4  # enum ferry_coll_flag

_GRACE_SECONDS = 10.0  # in which the program may abort a failed group, before the process ends


class Members(NamedTuple):
    """The ranks of a queue, and how its communicator is made."""

    messages: Messages
    ranks: Sequence[int]
    tag: int
    settings: Mapping[str, Any]


class Queue(abc.ABC):
    """Its communicator has no deadline, which would let a stream go on. The watchdog keeps the time."""

    def __init__(self, members: Members, gpu: int = -1) -> None:
        self.members = members
        self.rank, self.size = members.ranks.index(members.messages.rank), len(members.ranks)
        self.comm: ferry.Communicator | None = None
        self.coll: Any = None
        ends_process = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in ("0", "2")
        # Its `failure` says why no call can succeed any more.
        self.watchdog = _native.Watchdog(
            gpu, members.messages.timeout, _GRACE_SECONDS if ends_process else math.inf
        )
        self.has_raised = False
        self._is_opening = False
        self._stream = 0  # of the running step

    # ---- For the backend ----

    @abc.abstractmethod
    def submit(
        self, step: Step, outputs: Tensors, inputs: Tensors, arguments: tuple[Any, ...], is_async: bool
    ) -> dist.Work | None:
        """Puts a step behind the earlier ones."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Returns once the calls so far have succeeded or failed."""

    def _open(self, side: Side, flags: int) -> None:
        messages, ranks, tag, settings = self.members
        self._is_opening = True
        try:
            self.check()
            messages.comm._handle.be_watched(self.watchdog, _native.STARTER)
            self.comm = messages.connect(ranks, tag, {**settings, "timeout_ms": "never"})
            self.comm._handle.be_watched(self.watchdog, _native.COMM)
            # Or a close would wait for the whole GPU, which breaks another thread's capture.
            self.comm._handle.context = None
            self.check()  # an abort may have missed the communicator
            self.coll = Coll._create(self.comm, side, None, False, flags)
        except BaseException as error:
            self.watchdog.fail(f"the group's communicator could not be made: {error}")
            self.has_raised = True
            if self.comm:
                self.comm.abort()
            if isinstance(error, ferry.Error):
                raise self._error(error) from error
            raise

    def abort(self, reason: str) -> None:
        self.watchdog.fail(reason)
        self.watchdog.is_ending = True
        if self.comm:
            self.comm.abort()
        elif self._is_opening:
            self.members.messages.comm.abort()

    def close(self) -> None:
        """Waits for the other ranks of the island to close theirs."""
        with contextlib.suppress(ferry.Error):  # a peer has aborted, which is nothing to this rank now
            if self.comm:
                self.comm.close()
        self.watchdog.stop()

    def check(self) -> None:
        if self.watchdog.failure:
            raise self._error(self.watchdog.failure)

    def _error(self, cause: object) -> Exception:
        self.has_raised |= not isinstance(cause, ferry.ArgumentError)  # which refuses only one call
        return failure(self.watchdog.failure or cause)

    # ---- For steps ----

    def torch_context(self) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = torch.inference_mode()
        return context

    def run(
        self,
        kind: int,
        input: int,
        output: int,
        count: int,
        type: int,
        reduction: int,
        root: int,
        factor: int = 0,
    ) -> None:
        self.coll._run(self._stream, kind, input, output, count, type, reduction, root, factor)

    def run_group(self, calls: list[tuple[int, ...]]) -> None:
        self.coll._run_group(self._stream, calls)

    def exchange(self, transfers: list[tuple[int, bool, int, int]]) -> None:
        self.coll._exchange(self._stream, transfers)
