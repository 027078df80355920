"""PyTorch's collectives on the nccl backend, each checked. Nothing here is specific to Ferry:

ferry-run torchrun --nproc-per-node 3 examples/pytorch/collectives.py
"""

import os
from typing import Any

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]

COUNT = 100_003

# Ranks share the GPUs if there are too few.
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()
everyone = range(size)


def data_of(owner: int, count: int = COUNT, dtype: Any = torch.float32) -> Any:
    """Small whole numbers, so that every type's results are exact."""
    return ((torch.arange(count, device=device) + owner) % 3 + 1).to(dtype)


def stacked(count: int = COUNT) -> Any:
    return torch.stack([data_of(owner, count) for owner in everyone])


def expect(got: Any, wanted: Any) -> None:
    torch.testing.assert_close(got, wanted.to(got.dtype))


def reductions() -> None:
    ops, every = dist.ReduceOp, stacked()
    results = [(ops.SUM, every.sum(0)), (ops.PRODUCT, every.prod(0))]
    results += [(ops.MIN, every.amin(0)), (ops.MAX, every.amax(0))]
    for dtype in (
        torch.uint8,
        torch.int32,
        torch.int64,
        torch.half,
        torch.bfloat16,
        torch.float,
        torch.double,
    ):
        for op, wanted in results + [(ops.AVG, every.mean(0))] * dtype.is_floating_point:
            data = data_of(rank, dtype=dtype)
            dist.all_reduce(data, op)
            expect(data, wanted)
    for factor in (0.5, torch.tensor([0.5], device=device)):
        data = data_of(rank)
        dist.all_reduce(data, dist._make_nccl_premul_sum(factor))
        expect(data, every.sum(0) / 2)
    data = data_of(rank)
    dist.reduce(data, dst=size - 1)
    expect(data, every.sum(0) if rank == size - 1 else data_of(rank))
    dist.reduce_scatter_tensor(data, data_of(rank, size * COUNT))
    expect(data, stacked(size * COUNT).sum(0).chunk(size)[rank])


def copies() -> None:
    data = data_of(rank)
    dist.broadcast(data, src=1)
    expect(data, data_of(1))
    every = torch.zeros(size, COUNT, device=device)
    dist.all_gather_into_tensor(every, data_of(rank))
    expect(every, stacked())
    dist.gather(data_of(rank + 1), list(every) if rank == 0 else None, dst=0)
    dist.scatter(data, list(every) if rank == 0 else None, src=0)
    expect(data, data_of(rank + 1))
    dist.all_to_all_single(every, stacked() + 10 * rank)
    expect(every, torch.stack([data_of(rank) + 10 * owner for owner in everyone]))
    uneven = [torch.zeros(rank + owner, device=device) for owner in everyone]
    dist.all_to_all(uneven, [data_of(rank, rank + peer) for peer in everyone])
    expect(torch.cat(uneven), torch.cat([data_of(owner, rank + owner) for owner in everyone]))
    names = [None] * size
    dist.all_gather_object(names, f"rank {rank}")
    assert names == [f"rank {owner}" for owner in everyone]


def transfers() -> None:
    following, preceding = (rank + 1) % size, (rank - 1) % size
    data = torch.zeros(50 * COUNT, device=device)
    ring = [
        dist.P2POp(dist.isend, data_of(rank, len(data)), following),
        dist.P2POp(dist.irecv, data, preceding),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    expect(data, data_of(preceding, len(data)))
    if rank == 0:
        dist.send(data_of(7, len(data)), dst=1)
    elif rank == 1:
        dist.recv(data, src=0)
        expect(data, data_of(7, len(data)))


def on_two_streams() -> None:
    """An asynchronous call goes on a stream of PyTorch's own, and any other on the current one."""
    first, second = data_of(rank, 50 * COUNT), data_of(rank)

    def both() -> None:
        work = dist.all_reduce(first, async_op=True)
        dist.all_reduce(second)
        work.wait()

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        both()
    graph.replay()
    graph.replay()
    expect(first, stacked(len(first)).sum(0) * size**2)
    expect(second, stacked().sum(0) * size**2)


def in_a_subgroup() -> None:
    members = [0, size - 1]
    group = dist.new_group(members)
    if rank in members:
        data = data_of(rank)
        dist.all_reduce(data, group=group)
        expect(data, data_of(0) + data_of(size - 1))


for part in (reductions, copies, transfers, on_two_streams, in_a_subgroup):
    part()
    dist.barrier()
dist.destroy_process_group()
if rank == 0:
    print(f"collectives of {size} ranks: all is well")
