"""The backend as a whole process group, for a PyTorch such as 2.11 whose Backend has no Python subclasses.

Python code calls these methods directly. C++ code reaches only those in _VIRTUAL, which are all that DDP and
the functional collectives need, but for what _patches.py adds. Three of PyTorch's functions tell a subclass
less than they tell a backend, so the rest is read from their frames.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d as front

from . import _backend, _patches
from ._backend import Backend, Transfer, Work
from ._connections import CPU
from ._work import DONE

_VIRTUAL = {
    *("allgather", "allgather_into_tensor_coalesced", "allreduce", "allreduce_coalesced", "alltoall_base"),
    *("barrier", "broadcast", "reduce_scatter", "reduce_scatter_tensor_coalesced"),
}


def _frame_of(function: Callable[..., Any]) -> FrameType | None:
    """Returns its frame if it has called this module, directly or through its own."""
    code = inspect.unwrap(function).__code__
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back if frame.f_globals.get("__name__") in (__name__, front.__name__) else None
    return frame


def _has_cpu_tensor(values: Iterable[Any]) -> bool:
    return any(
        _has_cpu_tensor(each) if isinstance(each, list | tuple) else torch.is_tensor(each) and each.is_cpu
        for each in values
    )


def _collective(name: str, call: Callable[..., Work], options: type) -> Callable[..., Any]:
    def method(self: "Group", *arguments: Any, **keywords: Any) -> Any:
        if self._on_cpu and _has_cpu_tensor((*arguments, *keywords.values())):
            return getattr(self._on_cpu, name)(*arguments, **keywords)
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

    def __init__(
        self, backend: Backend, store: dist.Store, on_cpu: Any = None, name: str = "", description: str = ""
    ) -> None:
        """`on_cpu` is an ordinary group, if the CPU tensors are for another backend."""
        super().__init__(backend._rank, backend._size)
        self._backend, self._store, self._on_cpu = backend, store, on_cpu
        self._name, self._description = name, description
        self.recv_anysource = (on_cpu or backend).recv_anysource
        self.perform_nocolor_split = backend.perform_nocolor_split
        self.eager_connect_single_device = backend.eager_connect_single_device

    def _tell_both(self, name: str, *arguments: Any) -> None:
        for each in filter(None, (self._on_cpu, self._backend)):
            getattr(each, name)(*arguments)

    def abort(self) -> None:
        self._tell_both("abort")

    def shutdown(self) -> None:
        self._tell_both("shutdown")

    def set_timeout(self, timeout: timedelta) -> None:
        self._tell_both("set_timeout", timeout)

    # ---- Sends and receives ----

    def send(self, tensors: Sequence[torch.Tensor], dstRank: int, tag: int) -> Work:
        return self._transfer("send", tensors, dstRank, tag)

    def recv(self, tensors: Sequence[torch.Tensor], srcRank: int, tag: int) -> Work:
        return self._transfer("recv", tensors, srcRank, tag)

    def _transfer(self, name: str, tensors: Sequence[torch.Tensor], peer: int, tag: int) -> Work:
        """batch_isend_irecv() makes a subclass's transfers one by one, so its first starts them all."""
        owner = self._on_cpu if self._on_cpu and _has_cpu_tensor(tensors) else self._backend
        caller = _frame_of(front.batch_isend_irecv) if owner is self._backend else None
        if not caller:
            return getattr(owner, name)(tensors, peer, tag)
        if caller.f_locals["reqs"]:
            return None
        batch = caller.f_locals["p2p_op_list"]
        return self._backend.transfer_together(
            [Transfer(each.tensor, each.group_peer, each.tag, each.op is dist.irecv) for each in batch]
        )

    def _start_coalescing(self, device: torch.device) -> None:
        if self._on_cpu and device == CPU:
            self._on_cpu._start_coalescing(device)
        else:
            self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        if self._on_cpu and device == CPU:
            return self._on_cpu._end_coalescing(device)
        return self._backend.end_coalescing()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._backend.monitored_barrier(SimpleNamespace(timeout=timeout))

    # ---- What a process group otherwise asks of its backends ----

    def _get_backend(self, device: torch.device) -> Any:
        return self._on_cpu._get_backend(device) if self._on_cpu and device == CPU else self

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
        return not _frame_of(front._get_split_source)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str = "",
        group_desc: str | None = None,
    ) -> "Group | None":
        child = self._backend.split(None, ranks, SimpleNamespace(_timeout=timeout))
        if not child:
            return None
        description = group_desc or f"{self._description}:split"
        on_cpu = self._on_cpu and self._on_cpu.split_group(ranks, timeout, None, group_name, description)
        return Group(child, dist.PrefixStore(f"{group_name}/", self._store), on_cpu, group_name, description)

    def shrink(self, excluded: Sequence[int], flags: int = 0, opts: Any = None) -> "Group":
        child = self._backend.shrink(excluded, flags, opts)
        return Group(child, self._store, description=f"{self._description}:shrunk")


def _group_for_cpu(group: Any, begun: Any) -> Any:
    """`begun` is PyTorch's own group, which has the backends that were named before Ferry."""
    if CPU not in begun._device_types:
        store = dist.PrefixStore("gloo/", group.store)
        gloo = c10d.ProcessGroupGloo(store, group.group_rank, group.group_size, timeout=group.timeout)
        begun._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    begun._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    return begun


def create(group: Any, options: Any) -> Group:
    helper = _frame_of(front._new_process_group_helper)
    if not helper:
        raise RuntimeError("only init_process_group() and new_group() can make a group on Ferry")
    known = helper.f_locals
    others = {item for item in known["backend_config"].get_device_backend_map().items() if item[1] != "ferry"}
    if others - {("cpu", "gloo")}:
        raise ValueError(
            f'in PyTorch {torch.__version__}, Ferry can share a group only with "cpu:gloo": '
            'make a second group with new_group(backend="ferry")'
        )
    # The ranks that are left out have begun a split of the default group's NCCL communicator.
    is_local = helper.f_back and helper.f_back.f_locals.get("use_local_synchronization")
    if known["split_from"] and not is_local and group.group_size < dist.get_world_size():
        known["split_from"].perform_nocolor_split(dist.group.WORLD.bound_device_id)
    _patches.apply(Group)
    on_cpu = _group_for_cpu(group, known["pg"]) if others else None
    result = Group(_backend.create(group, options), known["prefix_store"], on_cpu)
    result.bound_device_id = known["device_id"]
    return result
