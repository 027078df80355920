"""The thread that notices failed calls on the GPU, and calls on any device that outlast their timeout."""

import contextlib
import os
import threading
import time

import ferry

from ._cuda import CudaQueue
from ._queue import Queue

_PERIOD = 0.1
_GRACE_SECONDS = 10.0  # in which the program may abort a failed group, before the process ends


class Watchdog:
    def __init__(self) -> None:
        self.abort_all_at = float("inf")
        self._queues: dict[Queue, float] = {}  # when each was last asked for its waits
        self._exits: dict[Queue, float] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ferry-watchdog", daemon=True)
        self._thread.start()

    def add(self, queue: Queue) -> None:
        self._queues[queue] = time.monotonic()

    def remove(self, queue: Queue) -> None:
        self._queues.pop(queue, None)
        self._exits.pop(queue, None)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.wait(_PERIOD):
            for queue in self._queues.copy():
                if time.monotonic() > self.abort_all_at:
                    queue.abort("the process is exiting")
                elif not queue.failure and (reason := self._find_failure(queue)):
                    self._handle(queue, reason)
                elif queue.failure and queue.is_ending:
                    queue.abort(queue.failure)
                elif time.monotonic() > self._exits.get(queue, float("inf")):
                    _say("the process ends, since the failed group has not been aborted")
                    os._exit(1)

    def _find_failure(self, queue: Queue) -> str | None:
        if isinstance(queue, CudaQueue) and queue.coll:
            try:
                queue.coll.check()
            except ferry.Error as error:
                if not queue.coll.closed:
                    return str(error)
        timeout = queue.members.messages.timeout
        if not queue.comm or time.monotonic() < self._queues.get(queue, 0) + timeout / 20:
            return None
        if queue in self._queues:
            self._queues[queue] = time.monotonic()
        if queue.longest_wait() < timeout:
            return None
        reason = f"a call has timed out after {timeout:g} s"
        with contextlib.suppress(ferry.Error, RuntimeError):  # Python 3.12 starts no thread during an exit
            reason += f", says the {queue.comm.hang_report().rstrip()}"
        return reason

    def _handle(self, queue: Queue, reason: str) -> None:
        if queue.is_ending or not isinstance(queue, CudaQueue):
            queue.abort(reason)  # the thread that waits will raise
        elif not queue.failure:  # unless the program has aborted meanwhile
            # An abort would let the stream go on with the call's output, so that is left to the program.
            queue.failure = reason
            _say(f"a call on {queue.device} has failed, and holds its stream until an abort: {reason}")
            if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in ("0", "2"):
                self._exits[queue] = time.monotonic() + _GRACE_SECONDS


def _say(text: str) -> None:
    """Without sys.stderr, whose lock a blocked thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"ferry[{os.getpid()}] error: {text}\n".encode())
