"""DeepEP's `Buffer`, as far as its low-latency mode goes."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from .. import _library, _tensor
from .._arguments import MAX_BYTES, number
from .._communicator import Communicator
from .._errors import ArgumentError, Error, UnsupportedError
from .._handle import Resource, is_failure
from .._library import lib, sized
from ._context import Context
from ._streams import EventOverlap

Hook: TypeAlias = Callable[[], None] | None
DispatchHandle: TypeAlias = tuple[Tensor, Tensor, int, int, int]

BF16, FP8, FP8_POW2, FP8_UE8M0 = range(4)  # enum ferry_ep_format


def _no_throughput_mode(*arguments: object, **keywords: object) -> NoReturn:
    """Raises `UnsupportedError`, since this belongs to DeepEP's throughput mode."""
    raise UnsupportedError(
        "ferry.ep lacks DeepEP's throughput (normal) mode, and has only the low-latency mode: pass "
        "low_latency_mode=True, vLLM's --all2all-backend deepep_low_latency, "
        "or SGLang's --deepep-mode low_latency"
    )


class Config:
    """DeepEP's tuning of the throughput mode. SGLang imports it, and it has no effect."""

    def __init__(self, *arguments: int, **keywords: int) -> None:
        pass

    get_nvl_buffer_size_hint = get_rdma_buffer_size_hint = _no_throughput_mode


class Buffer(Resource):
    """One rank's part in dispatches and combines. All ranks create it together, and make the same calls.

    `group` is a group of `torch.distributed` or a `ferry.Communicator`. With `enable_shrink`, a rank that
    dies or is silent at the deadline is masked, and is no error. `blocks` limits a call's thread blocks.
    Other keywords are settings, such as `timeout_ms=5000` or `gpu=None`.
    """

    num_sms = 20  # of the throughput mode, but SGLang reads it in both

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        *,
        blocks: int = 0,
        **settings: Any,
    ) -> None:
        if not low_latency_mode:
            _no_throughput_mode()
        self.num_rdma_bytes = number("num_rdma_bytes", num_rdma_bytes, MAX_BYTES, 1)
        self.low_latency_mode, self._settings = True, settings
        self._staged: Tensor | None = None
        options = _library.EpOptions(masks_failures=bool(enable_shrink), blocks=number("blocks", blocks))

        def create(comm: Communicator) -> None:
            self._context = Context(comm, self.num_rdma_bytes, options)

        self._connect(group, create)

    def _connect(self, group: Any, attach: Callable[[Communicator], None]) -> None:
        comm = _communicator(group, self._settings)
        try:
            attach(comm)
        except BaseException:
            if comm is not group:
                comm.close()
            raise
        self.group, self.rank, self.group_size = group, comm.rank, comm.size
        self._device = torch.device("cpu") if comm.gpu is None else torch.device("cuda", comm.gpu)
        self._comm = comm  # which closes once it is dropped
        self._handle = self._context.handle if comm is group else comm._handle

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int, top_k: int = 16
    ) -> int:
        """Returns the `num_rdma_bytes` that such calls need, with up to `top_k` experts for a token."""
        shape = _shape(num_max_dispatch_tokens_per_rank, hidden, num_experts, top_k)
        return _scratch_bytes(shape, number("num_ranks", num_ranks))

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **lacking: object,
    ) -> tuple[Any, Tensor, DispatchHandle, EventOverlap, Hook]:
        """Sends each token to its experts.

        Returns this rank's experts' tokens, which in fp8 are paired with their scales; each expert's count; a
        handle for the combine; the event; and the hook.
        """
        _refuse(lacking)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ArgumentError("use_ue8m0 needs round_scale")
        tokens, hidden = self._check("x", x, torch.bfloat16, None, None)
        top_k, index_type = self._check_indices(topk_idx, tokens, None)
        shape = _shape(num_max_dispatch_tokens_per_rank, hidden, num_experts, top_k)
        local, rows, _ = self._extents(shape)
        totals, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        if totals is not None:
            self._check("cumulative_local_expert_recv_stats", totals, torch.int32, local)
        if waits is not None:
            self._check("dispatch_wait_recv_cost_stats", waits, torch.int64, self.group_size)

        format = BF16 if not use_fp8 else FP8_UE8M0 if use_ue8m0 else FP8_POW2 if round_scale else FP8
        output = self._empty(torch.float8_e4m3fn if use_fp8 else torch.bfloat16, local, rows, hidden)
        scales = None
        if format == FP8_UE8M0:
            scales = self._empty(torch.int32, local, -(-hidden // 512), rows).mT
        elif use_fp8:
            scales = self._empty(torch.float32, local, hidden // 128, rows).mT
        counts, sources = self._empty(torch.int32, local), self._empty(torch.int32, local, rows)
        ranges = self._empty(torch.int64, local, self.group_size)
        tensors = x, topk_idx, output, scales, counts, sources, ranges, totals, waits
        arguments = _library.EpDispatch(shape, tokens, index_type, format, *_addresses(tensors))
        ends = self._start(lib.ferry_ep_dispatch_sized, arguments, tensors, 2, async_finish, return_recv_hook)
        handle = sources, ranges, shape.max_tokens, hidden, shape.experts
        return (output, scales) if use_fp8 else output, counts, handle, *ends

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: DispatchHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **lacking: object,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Sends the experts' results back. Returns each token's weighted sum, the event and the hook."""
        _refuse({**lacking, "use_logfmt": bool(use_logfmt)})
        tokens, top_k = self._check("topk_weights", topk_weights, torch.float32, None, None)
        index_type = self._check_indices(topk_idx, tokens, top_k)[1]
        shape, waits = _shape_of(handle, top_k), combine_wait_recv_cost_stats
        local, rows, hidden = self._extents(shape)
        if zero_copy:
            if self._staged is None:
                raise ArgumentError("zero_copy needs a tensor from get_next_low_latency_combine_buffer")
            x = self._staged
        self._check("x", x, torch.bfloat16, local, rows, hidden)
        self._check("handle[0]", handle[0], torch.int32, local, rows)
        self._check("handle[1]", handle[1], torch.int64, local, self.group_size)
        if waits is not None:
            self._check("combine_wait_recv_cost_stats", waits, torch.int64, self.group_size)
        if out is None:
            out = self._empty(torch.bfloat16, tokens, hidden)
        self._check("out", out, torch.bfloat16, tokens, hidden)
        tensors = x, *handle[:2], topk_idx, topk_weights, out, waits
        arguments = _library.EpCombine(shape, tokens, index_type, *_addresses(tensors))
        ends = self._start(lib.ferry_ep_combine_sized, arguments, tensors, 3, async_finish, return_recv_hook)
        if zero_copy:  # the next one needs another tensor, since this call may still be reading
            self._staged = None
        return out, *ends

    def get_next_low_latency_combine_buffer(self, handle: DispatchHandle) -> Tensor:
        """Returns the tensor that the next combine with `zero_copy` reads in place of `x`."""
        extents = self._extents(_shape_of(handle, 1))
        if self._staged is None or self._staged.shape != extents:
            self._staged = self._empty(torch.bfloat16, *extents)
        return self._staged

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """A barrier on the stream. Ferry's scratch memory needs no cleaning."""
        self._context.run(lib.ferry_ep_barrier)

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Returns a tensor without elements. vLLM zeroes it after a fault, which Ferry does not need."""
        _refuse({"size": size, "offset": offset or None})
        return self._empty(dtype, 0)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank, so that this one neither sends to it nor waits for it, or unmasks it."""
        self._context.run(lib.ferry_ep_set_mask, number("rank_to_mask", rank_to_mask), bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank, and 0 for each other."""
        self._check("mask_status", mask_status, torch.int32, self.group_size)
        self._context.run(lib.ferry_ep_get_masks, mask_status.data_ptr())

    def low_latency_clean_mask_buffer(self) -> None:
        """Clears all masks. Every live rank must call it, and they are then in step again."""
        self._context.run(lib.ferry_ep_reset)

    def reconnect(self, group: Any) -> None:
        """Moves to a group of as many ranks, whose new ones create a `Buffer`. No mask or failure stays."""
        old = self._handle
        if old.refusal:
            raise ArgumentError(old.refusal)
        if old.context:
            old.context.synchronize()
        with suppress(Error):  # or the watchdog would end the process while it waits for a replacement
            self.check()

        def move(comm: Communicator) -> None:
            if old is old.root:  # the buffer's own, where a stopped rank would cost a deadline
                old.abort()
            try:
                self._context.reconnect(comm)
            except BaseException:
                old.close(is_failing=True)  # now, since the ep may be using either communicator
                raise

        self._connect(group, move)
        old.close(is_failing=True)

    def check(self) -> None:
        """Raises the error of a call that has run and failed. It does not wait for queued calls."""
        self._context.check()

    def destroy(self) -> None:
        """Waits for the GPU and the other ranks, frees the buffer, and raises a failure that no call has."""
        self.__exit__(*sys.exc_info())

    close = destroy

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._staged = None
        super().__exit__(kind, error, traceback)
        unraised, self._context.unraised = self._context.unraised, None
        if unraised and not is_failure(error):
            raise unraised

    dispatch = combine = get_dispatch_layout = internode_dispatch = internode_combine = _no_throughput_mode
    get_dispatch_config = get_combine_config = set_num_sms = capture = staticmethod(_no_throughput_mode)

    def _empty(self, dtype: torch.dtype, *extents: int) -> Tensor:
        return torch.empty(extents, dtype=dtype, device=self._device)

    def _check(self, name: str, tensor: Tensor, dtype: object, *extents: int | None) -> tuple[int, ...]:
        """Returns the tensor's shape. None stands for any extent."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        try:
            _tensor.read(tensor, self._comm.gpu, 0, False)
        except ArgumentError as error:
            raise ArgumentError(f"{name} on rank {self.rank}: {error}") from None
        shape = tuple(tensor.shape)
        fits = len(shape) == len(extents) and all(b in (None, a) for a, b in zip(shape, extents, strict=True))
        if not fits or tensor.dtype != dtype or tensor.device != self._device:
            wanted = ", ".join("any" if extent is None else str(extent) for extent in extents)
            raise ArgumentError(
                f"{name} on rank {self.rank} is {tensor.dtype} {list(shape)} on {tensor.device}, "
                f"and must be {dtype} [{wanted}] on {self._device}"
            )
        return shape

    def _check_indices(self, indices: Tensor, tokens: int, top_k: int | None) -> tuple[int, int | None]:
        """Returns their top-k, and their ferry_datatype."""
        name = "int32" if getattr(indices, "dtype", None) is torch.int32 else "int64"
        top_k = self._check("topk_idx", indices, getattr(torch, name), tokens, top_k)[1]
        return top_k, _tensor.DATATYPES[name].code

    def _extents(self, shape: Any) -> tuple[int, int, int]:
        """Returns the shape of this rank's experts' tokens."""
        _scratch_bytes(shape, self.group_size)  # refuses a wrong shape before it sizes an allocation
        return -(-shape.experts // self.group_size), self.group_size * shape.max_tokens, shape.hidden

    def _start(
        self, function: Any, arguments: Any, tensors: Any, sent: int, is_async: bool, has_hook: bool
    ) -> tuple[EventOverlap, Hook]:
        """Only the sending half uses the first `sent` tensors."""
        if is_async and has_hook:
            raise ArgumentError("async_finish and return_recv_hook exclude each other")
        ticket, used = _library.Ticket(), [tensor for tensor in tensors if tensor is not None]
        place = ctypes.byref(ticket) if has_hook else None
        event = self._context.run(function, *sized(arguments), place, tensors=used, is_async=bool(is_async))
        if not has_hook:
            return event, None
        received = used[sent:]
        addresses = _addresses(received)

        def hook() -> None:
            if _addresses(received) != addresses:
                raise ArgumentError("a tensor has been resized between the call and its hook")
            self._context.run(lib.ferry_ep_receive, ticket, tensors=received)

        return event, hook


def _communicator(group: Any, settings: dict[str, Any]) -> Communicator:
    if isinstance(group, Communicator):
        if settings:
            raise ArgumentError(f"a Communicator has its settings already, so it takes no {min(settings)}")
        return group
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or a Communicator, not {type(group).__name__}")
    if "FERRY_GPU" not in os.environ and "gpu" not in settings:
        settings = {**settings, "gpu": torch.cuda.current_device() if torch.cuda.is_available() else None}
    return Communicator.from_torch(group, **settings)


def _refuse(lacking: dict[str, object]) -> None:
    for name, value in lacking.items():
        if value is not None and value is not False:
            raise UnsupportedError(f"ferry.ep lacks the argument {name}")


def _addresses(tensors: Any) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _shape(max_tokens: int, hidden: int, experts: int, top_k: int) -> Any:
    names = "num_max_dispatch_tokens_per_rank", "hidden", "num_experts", "the top-k"
    return _library.EpShape(*map(number, names, (max_tokens, hidden, experts, top_k)))


def _shape_of(handle: DispatchHandle, top_k: int) -> Any:
    if not isinstance(handle, tuple) or len(handle) != 5:
        raise TypeError("handle must be the tuple that low_latency_dispatch has returned")
    return _shape(*handle[2:], top_k)


def _scratch_bytes(shape: Any, ranks: int) -> int:
    lib.ferry_ep_scratch_bytes(shape, ranks, ctypes.byref(size := ctypes.c_size_t()))
    return size.value
