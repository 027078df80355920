"""Keeps a buffer's calls in order, whichever streams they are made on."""

from collections.abc import Callable
from typing import Any

import torch


class EventOverlap:
    """The end of a call with `async_finish`. As a context manager, it waits when the block ends."""

    def __init__(self, event: Any = None) -> None:
        self.event = event
        self._borrowed: tuple[Any, Any, list[Any]] | None = None  # two streams, and tensors of the first

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the call."""
        if self.event is not None:
            self.event.wait(stream := torch.cuda.current_stream(self.event.device))
            if self._borrowed and self._borrowed[0] == stream:
                self._borrowed = None

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()

    def __del__(self) -> None:
        """Only a last resort, since a graph's capture never reuses memory that has been recorded."""
        if self._borrowed:
            for tensor in self._borrowed[2]:
                tensor.record_stream(self._borrowed[1])


class Streams:
    def __init__(self, gpu: int) -> None:
        self.gpu, self.own = gpu, torch.cuda.Stream(gpu, priority=-1)
        self._last = self.own

    def launch(self, call: Callable[[int], object], tensors: list[Any], is_async: bool) -> EventOverlap:
        stream = current = torch.cuda.current_stream(self.gpu)
        if is_async:
            stream = self.own
            stream.wait_stream(current)
        # CUDA refuses to order a capture and other work. The program orders a graph's replays.
        if stream != self._last and _is_capturing(stream) == _is_capturing(self._last):
            stream.wait_stream(self._last)
        self._last = stream
        call(stream.cuda_stream)
        overlap = EventOverlap()
        if is_async:
            overlap.event, overlap._borrowed = stream.record_event(), (current, stream, tensors)
        return overlap


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())
