"""The backend as a whole process group, for a PyTorch such as 2.11 whose Backend has no Python subclasses.

Python code calls these methods directly. C++ code reaches only those in _VIRTUAL, which are all that DDP and
the functional collectives need, but for one operator that is replaced here. Where PyTorch tells a subclass
less than it tells its own backends, the rest is read from the caller's frame.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d as front

from . import _backend
from ._backend import Backend, Transfer, Work
from ._work import DONE

_VIRTUAL = {
    *("allgather", "allgather_into_tensor_coalesced", "allreduce", "allreduce_coalesced", "alltoall_base"),
    *("barrier", "broadcast", "reduce_scatter", "reduce_scatter_tensor_coalesced"),
}


def _collective(name: str, call: Callable[..., Work], options: type) -> Callable[..., Any]:
    def method(self: "Group", *arguments: Any, **keywords: Any) -> Any:
        if "opts" in keywords:
            arguments = (*arguments, keywords.pop("opts"))
        if arguments and type(arguments[-1]) is options:
            return call(self._backend, *arguments) or DONE  # C++ callers cannot take None
        if name in _VIRTUAL:  # PyTorch sorts out its overloads, and comes back with options
            return getattr(dist.ProcessGroup, name)(self, *arguments, **keywords)
        return call(self._backend, *_with_options(name, options(), *arguments, **keywords))

    return method


def _with_options(name: str, opts: Any, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
    """The overloads that take single tensors and a root."""
    if name == "reduce" and torch.is_tensor(arguments[0]):
        given = dict(zip(("root", "op"), arguments[1:], strict=False)) | keywords
        opts.rootRank, opts.reduceOp = given["root"], given.get("op", dist.ReduceOp.SUM)
        return [arguments[0]], opts
    if name in ("gather", "scatter") and any(map(torch.is_tensor, arguments)):
        opts.rootRank = keywords["root"] if "root" in keywords else arguments[2]
        return [arguments[0]], [arguments[1]], opts
    return *arguments, opts


class Group(dist.ProcessGroup):
    """It stands for its own backend too, where PyTorch asks for that."""

    allgather = _collective("allgather", Backend.allgather, c10d.AllgatherOptions)
    _allgather_base = _collective("_allgather_base", Backend.all_gather_single, c10d.AllgatherOptions)
    allgather_coalesced = _collective(
        "allgather_coalesced", Backend.allgather_coalesced, c10d.AllgatherOptions
    )
    allgather_into_tensor_coalesced = _collective(
        "allgather_into_tensor_coalesced", Backend.all_gather_single_coalesced, c10d.AllgatherOptions
    )
    allreduce = _collective("allreduce", Backend.allreduce, c10d.AllreduceOptions)
    allreduce_coalesced = _collective(
        "allreduce_coalesced", Backend.allreduce_coalesced, c10d.AllreduceCoalescedOptions
    )
    alltoall = _collective("alltoall", Backend.alltoall, c10d.AllToAllOptions)
    alltoall_base = _collective("alltoall_base", Backend.all_to_all_single, c10d.AllToAllOptions)
    barrier = _collective("barrier", Backend.barrier, c10d.BarrierOptions)
    broadcast = _collective("broadcast", Backend.broadcast, c10d.BroadcastOptions)
    gather = _collective("gather", Backend.gather, c10d.GatherOptions)
    reduce = _collective("reduce", Backend.reduce, c10d.ReduceOptions)
    reduce_scatter = _collective("reduce_scatter", Backend.reduce_scatter, c10d.ReduceScatterOptions)
    _reduce_scatter_base = _collective(
        "_reduce_scatter_base", Backend.reduce_scatter_single, c10d.ReduceScatterOptions
    )
    reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter_tensor_coalesced", Backend.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions
    )
    scatter = _collective("scatter", Backend.scatter, c10d.ScatterOptions)

    supports_coalescing = supports_shrinking = True
    supports_time_estimate = False
    options = None
    _device_types = [torch.device("cuda"), torch.device("cpu")]

    def __init__(self, backend: Backend, store: dist.Store, name: str = "", description: str = "") -> None:
        super().__init__(backend._rank, backend._size)
        self._backend, self._store, self._name, self._description = backend, store, name, description
        self.abort, self.shutdown, self.set_timeout = backend.abort, backend.shutdown, backend.set_timeout
        self.recv_anysource, self.perform_nocolor_split = (
            backend.recv_anysource,
            backend.perform_nocolor_split,
        )
        self.eager_connect_single_device = backend.eager_connect_single_device

    # ---- Sends and receives ----

    def send(self, tensors: Sequence[torch.Tensor], dstRank: int, tag: int) -> Work:
        return self._transfer(self._backend.send, tensors, dstRank, tag)

    def recv(self, tensors: Sequence[torch.Tensor], srcRank: int, tag: int) -> Work:
        return self._transfer(self._backend.recv, tensors, srcRank, tag)

    def _transfer(self, call: Callable[..., Work], *arguments: Any) -> Work:
        """batch_isend_irecv() makes a subclass's transfers one by one, so its first starts them all."""
        caller = sys._getframe(1)
        while caller.f_back and caller.f_code.co_name in ("send", "recv", "isend", "irecv"):
            caller = caller.f_back
        if caller.f_code.co_name != "batch_isend_irecv" or "reqs" not in caller.f_locals:
            return call(*arguments)
        if caller.f_locals["reqs"]:
            return None
        batch = caller.f_locals["p2p_op_list"]
        return self._backend.transfer_together(
            [Transfer(each.tensor, each.group_peer, each.tag, each.op is dist.irecv) for each in batch]
        )

    def _start_coalescing(self, device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._backend.end_coalescing()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._backend.monitored_barrier(SimpleNamespace(timeout=timeout))

    # ---- What a process group otherwise asks of its backends ----

    def _get_backend(self, device: torch.device) -> "Group":
        return self

    def getBackendName(self) -> str:
        return "ferry"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _set_sequence_number_for_group(self) -> None:
        pass

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    # ---- New groups ----

    @property
    def supports_splitting(self) -> bool:
        """new_group() would try to split an NCCL group from this one."""
        return sys._getframe(1).f_code.co_name != "_get_split_source"

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str = "",
        group_desc: str | None = None,
    ) -> "Group | None":
        child = self._backend.split(None, ranks, SimpleNamespace(_timeout=timeout))
        store = dist.PrefixStore(f"{group_name}/", self._store)
        return Group(child, store, group_name, group_desc or f"{self._description}:split") if child else None

    def shrink(self, excluded: Sequence[int], flags: int = 0, opts: Any = None) -> "Group":
        child = self._backend.shrink(excluded, flags, opts)
        _take_shrunk_groups_as_they_are()
        return Group(child, self._store, description=f"{self._description}:shrunk")


@functools.cache
def _take_shrunk_groups_as_they_are() -> None:
    original = front._create_shrunk_process_group

    def create_group(child: Any, ranks: list[int], metadata: dict[str, Any], is_default: bool) -> Any:
        if not isinstance(child, Group):
            return original(child, ranks, metadata, is_default)
        child._name, child.bound_device_id = metadata["new_group_name"], metadata["bound_device_id"]
        return child

    front._create_shrunk_process_group = create_group


@functools.cache
def _replace_operator() -> Any:
    """Inductor uses it, and PyTorch's kernel goes past a subclass. The cache keeps the library alive."""

    def all_gather_into_tensor_out(input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> Any:
        group = front._resolve_process_group(group) if isinstance(group, str) else group
        c10d._register_work(out, group._allgather_base(out, input))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", all_gather_into_tensor_out, key)
    return library


def create(group: Any, options: Any) -> Group:
    helper = sys._getframe(1)  # _new_process_group_helper()
    known = helper.f_locals
    if known["backend_config"].get_device_backend_map().get("cuda", "ferry") != "ferry":
        raise ValueError(
            f"in PyTorch {torch.__version__}, Ferry cannot share a group with another backend for CUDA: "
            'make a second group with new_group(backend="ferry")'
        )
    # The ranks that are left out have begun a split of the default group's NCCL communicator.
    is_local = helper.f_back and helper.f_back.f_locals.get("use_local_synchronization")
    if known["split_from"] and not is_local and group.group_size < dist.get_world_size():
        known["split_from"].perform_nocolor_split(dist.group.WORLD.bound_device_id)
    _replace_operator()
    result = Group(_backend.create(group, options), known["prefix_store"])
    result.bound_device_id = known["device_id"]
    return result
