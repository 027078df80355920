"""Times the backend "ferry" beside gloo on the CPU, and its cost to the host beside NCCL's on a GPU.

Start it with torchrun. The backends take turns batch by batch, so that both meet the same load. A batch's
time is that of its slowest rank, and a figure is the median or the least of the batches.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import ferry.torch  # noqa: F401
import torch
import torch.distributed as dist

SIZES = [4 << 10 << 2 * power for power in range(8)]  # 4 KiB to 64 MiB
BATCH_BYTES, MOST_CALLS = 16 << 20, 32

Call = Callable[[Any], object]  # takes the group

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=["cpu", "gpu"])
parser.add_argument("--batches", type=int, default=15)
flags = parser.parse_args()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def compare(title: str, call: Call, groups: list[Any], calls: int, settle: Callable[[], object]) -> None:
    """Prints a row. `settle` follows each batch, outside its time."""
    seconds = torch.zeros(1 + flags.batches, len(groups), dtype=torch.float64)
    for batch in range(len(seconds)):
        for index, group in enumerate(groups):
            call(group)  # lines the ranks up
            settle()
            start = time.perf_counter()
            for _ in range(calls):
                call(group)
            seconds[batch, index] = (time.perf_counter() - start) / calls
            settle()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    ours, theirs = (seconds[1:] * 1e6).T.tolist()
    pairs = [(statistics.median(ours), statistics.median(theirs)), (min(ours), min(theirs))]
    say(f"{title:>28}" + "".join(f"{one:12.1f}{other:12.1f}{one / other:8.2f}" for one, other in pairs))


def print_heading(title: str, other: str) -> None:
    say(f"\n{'':>28}{'median (us)':>24}{'':8}{'least (us)':>24}")
    say(f"{title:>28}" + f"{'ferry':>12}{other:>12}{'ratio':>8}" * 2)


def verify(data: torch.Tensor, groups: list[Any]) -> None:
    for group in groups:
        dist.all_reduce(data.fill_(dist.get_rank()), group=group)
        if not (data == sum(range(dist.get_world_size()))).all():
            raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum of {data.nbytes} bytes")
    data.zero_()


def on_cpu(size: int, groups: list[Any]) -> None:
    verify(data := torch.empty(size // 4), groups)
    calls = min(max(BATCH_BYTES // size, 1), MOST_CALLS)
    compare(
        f"{size >> 10} KiB", lambda group: dist.all_reduce(data, group=group), groups, calls, lambda: None
    )


def on_gpu() -> None:
    ranks, gpus = dist.get_world_size(), torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        say("\nRanks share a GPU, which NCCL accepts only from ranks that it takes for several nodes.")
        os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    groups = [dist.new_group(backend=name) for name in ("ferry", "nccl")]
    part, whole = torch.empty(1024, device="cuda"), torch.zeros(1024 * ranks, device="cuda")
    other = whole.clone()
    verify(part, groups)
    calls: dict[str, Call] = {
        "all_reduce": lambda group: dist.all_reduce(part, group=group),
        "all_reduce, async and wait": lambda group: dist.all_reduce(part, group=group, async_op=True).wait(),
        "all_gather_into_tensor": lambda group: dist.all_gather_into_tensor(whole, part, group=group),
        "reduce_scatter_tensor": lambda group: dist.reduce_scatter_tensor(part, whole, group=group),
        "all_to_all_single": lambda group: dist.all_to_all_single(other, whole, group=group),
        "broadcast": lambda group: dist.broadcast(part, 0, group=group),
    }
    print_heading("the host's time, 4 KiB", "nccl")
    for title, call in calls.items():
        compare(title, call, groups, MOST_CALLS, torch.cuda.synchronize)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    say(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks")
    if flags.only != "gpu":
        print_heading("f32 allreduce on the CPU", "gloo")
        groups = [dist.new_group(backend=name) for name in ("ferry", "gloo")]
        for size in SIZES:
            on_cpu(size, groups)
    if flags.only == "gpu" or (not flags.only and torch.cuda.is_available()):
        on_gpu()
    dist.destroy_process_group()


main()
