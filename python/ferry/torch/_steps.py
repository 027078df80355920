"""What each of PyTorch's calls does on a coll, once its queue has come to it.

A step takes the queue, the outputs, the inputs and the call's other arguments. Its tensors are plain, on the
queue's device, and of the right sizes. Whatever it asks of PyTorch happens in `queue.torch_context()`, which
puts those kernels and their memory on the call's stream.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from .._coll import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
)
from ._queue import Queue
from ._reductions import BYTE, SUM, Reduction
from ._tensors import Tensors


def _move(
    queue: Queue, kind: int, output: torch.Tensor, input: torch.Tensor, size: int, root: int = 0
) -> None:
    queue.run(kind, input.data_ptr(), output.data_ptr(), size, BYTE, 0, root)


def _reduce(
    queue: Queue, kind: int, output: torch.Tensor, input: torch.Tensor, how: Reduction, root: int = 0
) -> None:
    count = output.nbytes // how.dtype.itemsize
    if how.factor is None and how.bitwise is None:
        return queue.run(kind, input.data_ptr(), output.data_ptr(), count, how.type, how.code, root)
    with queue.torch_context():
        if how.bitwise:
            parts = output.new_empty((queue.size, output.nbytes), dtype=torch.uint8)
            _move(queue, ALLTOALL if kind == REDUCE_SCATTER else ALLGATHER, parts, input, output.nbytes)
            if kind != REDUCE or root == queue.rank:
                _bytes_of(output).copy_(functools.reduce(how.bitwise, parts))
        elif torch.is_tensor(how.factor) and how.factor.is_cuda:  # only the stream may read it
            how.factor.record_stream(torch.cuda.current_stream(input.device))
            scaled = _bytes_of(input).view(how.dtype) * how.factor.reshape(())
            queue.run(kind, scaled.data_ptr(), output.data_ptr(), count, how.type, SUM, root)
        else:
            factor = torch.tensor(float(how.factor), dtype=how.dtype, device="cpu")
            queue.run(
                kind, input.data_ptr(), output.data_ptr(), count, how.type, how.code, root, factor.data_ptr()
            )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _are_even(parts: Tensors) -> bool:
    return len({part.numel() for part in parts}) == 1


def _join(parts: Tensors) -> torch.Tensor:
    return torch.cat([_bytes_of(part) for part in parts])


def _collect(queue: Queue, kind: int, parts: Tensors, own: torch.Tensor, root: int = 0) -> None:
    with queue.torch_context():
        whole = own.new_empty((len(parts), own.nbytes), dtype=torch.uint8)
        _move(queue, kind, whole, own, own.nbytes, root)
        if parts:
            torch._foreach_copy_([_bytes_of(part) for part in parts], whole.unbind())


def allreduce(queue: Queue, tensors: Tensors, _: Tensors, how: Reduction) -> None:
    _reduce(queue, ALLREDUCE, tensors[0], tensors[0], how)


def allreduce_each(queue: Queue, tensors: Tensors, _: Tensors, hows: Sequence[Reduction]) -> None:
    if any(how.bitwise or how.factor is not None for how in hows):
        for tensor, how in zip(tensors, hows, strict=True):
            _reduce(queue, ALLREDUCE, tensor, tensor, how)
    else:
        queue.run_group(
            [
                (ALLREDUCE, how.type, how.code, 0, *[each.data_ptr()] * 2, each.nbytes // how.dtype.itemsize)
                for each, how in zip(tensors, hows, strict=True)
            ]
        )


def reduce(queue: Queue, tensors: Tensors, _: Tensors, how: Reduction, root: int) -> None:
    _reduce(queue, REDUCE, tensors[0], tensors[0], how, root)


def reduce_scatter_each(queue: Queue, outputs: Tensors, inputs: Tensors, hows: Sequence[Reduction]) -> None:
    for index, output in enumerate(outputs):
        _reduce(queue, REDUCE_SCATTER, output, inputs[index], hows[index])


def reduce_scatter_list(queue: Queue, outputs: Tensors, parts: Tensors, how: Reduction) -> None:
    if _are_even(parts):
        with queue.torch_context():
            return _reduce(queue, REDUCE_SCATTER, outputs[0], _join(parts), how)
    for root, part in enumerate(parts):
        _reduce(queue, REDUCE, outputs[0] if root == queue.rank else part, part, how, root)


def broadcast(queue: Queue, tensors: Tensors, _: Tensors, root: int) -> None:
    _move(queue, BROADCAST, tensors[0], tensors[0], tensors[0].nbytes, root)


def allgather_each(queue: Queue, outputs: Tensors, inputs: Tensors) -> None:
    for index, input in enumerate(inputs):
        _move(queue, ALLGATHER, outputs[index], input, input.nbytes)


def allgather_lists(queue: Queue, outputs: Tensors, inputs: Tensors) -> None:
    """`outputs` has each rank's tensor for the first input, then those for the second, and so on."""
    for index, own in enumerate(inputs):
        parts = outputs[index * queue.size : (index + 1) * queue.size]
        if _are_even(parts):
            _collect(queue, ALLGATHER, parts, own)
        else:
            for root, part in enumerate(parts):
                _move(queue, BROADCAST, part, own, part.nbytes, root)


def gather(queue: Queue, outputs: Tensors, inputs: Tensors, root: int) -> None:
    _move(queue, GATHER, (outputs or inputs)[0], inputs[0], inputs[0].nbytes, root)


def gather_list(queue: Queue, parts: Tensors, inputs: Tensors, root: int) -> None:
    _collect(queue, GATHER, parts, inputs[0], root)


def scatter_list(queue: Queue, outputs: Tensors, parts: Tensors, root: int) -> None:
    with queue.torch_context():
        _move(queue, SCATTER, outputs[0], _join(parts) if parts else outputs[0], outputs[0].nbytes, root)


def alltoall(queue: Queue, outputs: Tensors, inputs: Tensors) -> None:
    _move(queue, ALLTOALL, outputs[0], inputs[0], inputs[0].nbytes // queue.size)


def alltoall_uneven(
    queue: Queue, outputs: Tensors, inputs: Tensors, received: list[int], sent: list[int]
) -> None:
    output, input = outputs[0], inputs[0]
    if input.data_ptr() == output.data_ptr():
        with queue.torch_context():
            input = input.clone()
    queue.exchange(
        [
            (peer, receives, address, size)
            for receives, tensor, sizes in ((False, input, sent), (True, output, received))
            for peer, address, size in zip(
                range(queue.size), itertools.accumulate(sizes, initial=tensor.data_ptr()), sizes, strict=False
            )
        ]
    )


def transfer(
    queue: Queue, outputs: Tensors, inputs: Tensors, sources: Sequence[int], targets: Sequence[int]
) -> None:
    """Sends and receives that make progress together."""
    queue.exchange(
        [
            (peer, receives, tensor.data_ptr(), tensor.nbytes)
            for receives, tensors, peers in ((False, inputs, targets), (True, outputs, sources))
            for tensor, peer in zip(tensors, peers, strict=True)
        ]
    )


def barrier(queue: Queue, _outputs: Tensors, _inputs: Tensors, earlier: Sequence[Callable[[], None]]) -> None:
    for wait in earlier:
        wait()
    queue.run(BARRIER, 0, 0, 0, BYTE, 0, 0)
