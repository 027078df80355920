"""The calls that PyTorch makes of a backend. Each checks its arguments, and gives a step to a queue."""

import functools
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from . import _steps as steps
from ._connections import CPU, Connections, Start
from ._messages import SPLIT_TAG
from ._queue import Step
from ._reductions import reduction_of
from ._start import start_through
from ._tensors import Tensors, check_list, check_sizes, is_plain, on_copies, only, split_rows
from ._work import DONE, Batch, HostWork


def _can_subclass() -> bool:
    try:
        type("Probe", (c10d.Backend,), {})(0, 1)
    except TypeError:
        return False
    return True


# Where it cannot, _group.py makes the calls.
CAN_SUBCLASS = _can_subclass()
_Base: Any = c10d.Backend if CAN_SUBCLASS else object

Work: TypeAlias = dist.Work | None


class Transfer(NamedTuple):
    tensor: torch.Tensor
    peer: int
    tag: int
    receives: bool


def _may_end_coalescing(method: Callable[..., Work]) -> Callable[..., Work]:
    """After an error in these, PyTorch's coalescing manager omits the end, and no transfer would start."""

    @functools.wraps(method)
    def call(self: "Backend", *arguments: Any) -> Work:
        try:
            return method(self, *arguments)
        except BaseException:
            self._batch = None
            raise

    return call


class Backend(_Base):
    supports_coalescing = supports_splitting = supports_shrinking = True

    def __init__(self, connections: Connections) -> None:
        self._rank, self._size = connections.messages.rank, connections.messages.size
        super().__init__(*((self._rank, self._size) if CAN_SUBCLASS else ()))
        self._connections = connections
        self._queues = self._connections.by_device
        self._bound_device: torch.device | None = None
        self._batch: list[Transfer] | None = None  # since start_coalescing()
        self._coalesced: list[dist.Work] = []  # the collectives that have started since then

    def _submit(
        self,
        step: Step,
        outputs: Tensors,
        inputs: Tensors,
        is_async: bool,
        *arguments: Any,
        peer: int | None = None,
    ) -> Work:
        tensors = (*outputs, *inputs)
        device = tensors[0].device if tensors else CPU
        needs_copies = False
        for tensor in tensors:
            needs_copies |= not is_plain(tensor)
            if tensor.device != device:
                raise ValueError(f"the tensors of a call are on both {device} and {tensor.device}")
        if peer is None:
            queue = self._queues.get(device) or self._connections.queue(device)
        else:
            queue = self._connections.pair(device, peer)
        work = queue.submit(on_copies(step) if needs_copies else step, outputs, inputs, arguments, is_async)
        if self._batch is not None and work and work is not DONE:
            self._coalesced.append(work)
        return work

    def _check_rank(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return rank

    # ---- Collectives ----

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._submit(
            steps.allreduce, tensors, (), opts.asyncOp, reduction_of(opts, only(tensors).dtype)
        )

    @_may_end_coalescing
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        hows = {dtype: reduction_of(opts, dtype) for dtype in {tensor.dtype for tensor in tensors}}
        return self._submit(
            steps.allreduce_each, tensors, (), opts.asyncOp, [hows[each.dtype] for each in tensors]
        )

    allreduce_sparse = allreduce  # which says that it cannot

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        how = reduction_of(opts, only(tensors).dtype)
        return self._submit(steps.reduce, tensors, (), opts.asyncOp, how, self._check_rank(opts.rootRank))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._submit(
            steps.broadcast, [only(tensors)], (), opts.asyncOp, self._check_rank(opts.rootRank)
        )

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Work:
        check_sizes(output, input, self._size)
        return self._submit(steps.allgather_each, [output], [input], opts.asyncOp)

    @_may_end_coalescing
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        for output, input in zip(outputs, inputs, strict=True):
            check_sizes(output, input, self._size)
        return self._submit(steps.allgather_each, outputs, inputs, opts.asyncOp)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        for parts, input in zip(outputs, inputs, strict=True):
            check_list(parts, input, self._rank, self._size, may_be_uneven=True)
        return self._submit(
            steps.allgather_lists, [each for parts in outputs for each in parts], inputs, opts.asyncOp
        )

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        """`outputs` has a list for each rank."""
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Work:
        check_sizes(input, output, self._size)
        return self._submit(
            steps.reduce_scatter_each, [output], [input], opts.asyncOp, [reduction_of(opts, input.dtype)]
        )

    @_may_end_coalescing
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        for output, input in zip(outputs, inputs, strict=True):
            check_sizes(input, output, self._size)
        hows = [reduction_of(opts, input.dtype) for input in inputs]
        return self._submit(steps.reduce_scatter_each, outputs, inputs, opts.asyncOp, hows)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        check_list(only(inputs), only(outputs), self._rank, self._size, may_be_uneven=True)
        how = reduction_of(opts, outputs[0].dtype)
        return self._submit(steps.reduce_scatter_list, outputs, inputs[0], opts.asyncOp, how)

    def _parts_at_root(self, lists: Sequence[Tensors], own: Tensors, root: int) -> Tensors:
        tensor = only(own)
        if self._check_rank(root) != self._rank:
            return []
        check_list(only(lists), tensor, self._rank, self._size, may_be_uneven=False)
        return lists[0]

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts = self._parts_at_root(outputs, inputs, opts.rootRank)
        return self._submit(steps.gather_list, parts, inputs, opts.asyncOp, opts.rootRank)

    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Work:
        is_root = self._check_rank(opts.rootRank) == self._rank
        if is_root:
            check_sizes(output, input, self._size)
        return self._submit(steps.gather, [output] * is_root, [input], opts.asyncOp, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        parts = self._parts_at_root(inputs, outputs, opts.rootRank)
        return self._submit(steps.scatter_list, outputs, parts, opts.asyncOp, opts.rootRank)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> Work:
        received, sent = (
            split_rows(output, output_rows, self._size),
            split_rows(input, input_rows, self._size),
        )
        if output.dtype is not input.dtype or not (output_rows or input_rows):
            check_sizes(output, input, 1)
            return self._submit(steps.alltoall, [output], [input], opts.asyncOp)
        return self._submit(steps.alltoall_uneven, [output], [input], opts.asyncOp, received, sent)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        if len(outputs) != self._size:
            raise ValueError(f"the list has {len(outputs)} tensors, but the group has {self._size} ranks")
        check_list(inputs, outputs[self._rank], self._rank, self._size, may_be_uneven=True)
        return self._submit(
            steps.transfer, outputs, inputs, opts.asyncOp, range(self._size), range(self._size)
        )

    def barrier(self, opts: Any) -> Work:
        """On the CPU, once the GPU has done what NCCL's barrier would be queued behind."""
        self._connections.check()
        gpu = self._connections.gpu
        earlier = [gpu.mark()] if gpu else []
        if not gpu and torch.cuda.is_initialized() and opts.device is not None and opts.device.type == "cuda":
            earlier = [torch.cuda.current_stream(opts.device).record_event().synchronize]
        has_timeout = opts.timeout > timedelta(0) and not opts.asyncOp
        work = self._submit(steps.barrier, (), (), opts.asyncOp or has_timeout, earlier)
        if work and has_timeout:
            work.wait(opts.timeout)
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._connections.check()
        self._connections.messages.monitored_barrier(opts.timeout.total_seconds())

    # ---- Sends and receives ----

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(Transfer(only(tensors), peer, tag, False))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(Transfer(only(tensors), peer, tag, True))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        self._connections.check()
        if only(tensors).device != CPU or tag < 0 or self._size == 1:
            raise ValueError("a receive from any rank needs a CPU tensor, a tag from 0 up and another rank")
        return self._connections.messages.receive(tensors[0], None, tag)

    def _check_transfer(self, transfer: Transfer, device: torch.device) -> None:
        self._connections.check()
        self._check_rank(transfer.peer)
        if transfer.tag < 0:
            raise ValueError(f"the tag is {transfer.tag}; allowed: 0 or more")
        if transfer.tensor.device != device:
            raise ValueError(f"the tensors of a batch are on both {device} and {transfer.tensor.device}")

    def _transfer(self, transfer: Transfer) -> Work:
        if self._batch is not None:
            self._batch.append(transfer)
            return None
        tensor, peer, _, receives = transfer
        self._check_transfer(transfer, tensor.device)
        if tensor.device == CPU:
            return self._message(transfer)
        if peer == self._rank:
            raise ValueError("a transfer to this rank itself needs both its ends in one batch_isend_irecv()")
        # As with NCCL, a group that is not bound to a device has a communicator for each pair.
        pair = None if self._bound_device else peer
        peers = [peer if pair is None else int(peer > self._rank)]
        if receives:
            return self._submit(steps.transfer, [tensor], (), True, peers, (), peer=pair)
        return self._submit(steps.transfer, (), [tensor], True, (), peers, peer=pair)

    def _message(self, transfer: Transfer) -> HostWork:
        tensor, peer, tag, receives = transfer
        if receives:
            return self._connections.messages.receive(tensor, peer, tag)
        self._connections.messages.send(tensor, peer, tag)
        work = HostWork([tensor], "a send")
        work.finish()
        return work

    def transfer_together(self, batch: Sequence[Transfer]) -> Work:
        device = batch[0].tensor.device
        for transfer in batch:
            self._check_transfer(transfer, device)
        if device == CPU:
            return Batch([*map(self._message, batch)], self._connections.messages.timeout)
        sides = [[each for each in batch if each.receives == receives] for receives in (True, False)]
        outputs, inputs = ([each.tensor for each in side] for side in sides)
        return self._submit(
            steps.transfer, outputs, inputs, True, *([each.peer for each in side] for side in sides)
        )

    def start_coalescing(self) -> None:
        """Collectives start at once all the same, since they come before the transfers anyway."""
        self._batch, self._coalesced = [], []

    def end_coalescing(self) -> Work:
        batch, works, self._batch, self._coalesced = self._batch, self._coalesced, None, []
        if batch:
            works.append(self.transfer_together(batch))
        on_cpu = [each for each in works if isinstance(each, HostWork)]
        on_gpu = [each for each in works if not isinstance(each, HostWork)]
        if not on_gpu:
            return Batch(on_cpu, self._connections.messages.timeout)
        for work in on_cpu:
            work.wait()
        return on_gpu[-1]  # which is behind the others on one stream

    # ---- The group ----

    def getBackendName(self) -> str:
        return "ferry"

    @property
    def options(self) -> Any:
        return c10d.Backend.Options("ferry", timedelta(seconds=self._connections.messages.timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self._connections.set_timeout(timeout.total_seconds())

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            self._connections.queue(device)
            self._bound_device = device

    def perform_nocolor_split(self, device: torch.device) -> None:
        """new_group() calls this on the ranks that it leaves out, which Ferry does not need."""

    def _child(self, start: Start, opts: Any) -> "Backend":
        connections = self._connections
        connections.check()
        timeout = getattr(opts, "_timeout", None) or timedelta(seconds=connections.messages.timeout)
        child = Backend(Connections(start, timeout, connections.settings, connections.priority))
        if self._bound_device:
            child.eager_connect_single_device(self._bound_device)
        return child

    def split(self, store: dist.Store | None, ranks: Sequence[int], opts: Any) -> "Backend | None":
        if self._rank not in ranks:
            return None
        return self._child(functools.partial(self._connections.messages.connect, ranks, SPLIT_TAG), opts)

    def shrink(self, excluded: Sequence[int], flags: int = 0, opts: Any = None) -> "Backend":
        if flags & dist.distributed_c10d.SHRINK_ABORT:
            self._connections.abort_queues("the process group has been shrunk")
        return self._child(
            lambda settings: self._connections.messages.comm.shrink(excluded, **settings), opts
        )

    def shutdown(self) -> None:
        self._connections.end("the process group has been destroyed", aborts=False)

    def abort(self) -> None:
        self._connections.end("the process group has been aborted", aborts=True)


def create(group: Any, options: Any) -> Backend:
    """`options` is the caller's `pg_options`: Ferry's settings, or the options that were meant for NCCL."""
    settings = dict(options) if isinstance(options, Mapping) else {}
    priority = -1 if getattr(options, "is_high_priority_stream", False) else 0
    start = functools.partial(start_through, group.store, group.group_rank, group.group_size)
    return Backend(Connections(start, group.timeout, settings, priority))
