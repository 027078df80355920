"""Times a put with a signal from Triton, beside the same from CUDA C. It needs two ranks, PyTorch and CuPy.

ferry-run mpirun -np 2 python3 bench/compare/triton/put_signal.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import cupy
import ferry
import ferry.triton as ft
import numpy
import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["ref", "inbox", "nbytes", "rank", "rounds"])
def ping(
    port: tl.tensor,
    ref: tl.tensor,
    status: tl.tensor,
    inbox: tl.tensor,
    nbytes: tl.tensor,
    rank: tl.tensor,
    rounds: tl.tensor,
) -> None:
    worst = 0
    for _ in range(rounds):
        if rank == 1:
            worst |= ft.wait(port)
        worst |= ft.put_signal(port, ref, inbox, ref, 0, nbytes)
        if rank == 0:
            worst |= ft.wait(port)
    tl.store(status, worst)


def main(comm: ferry.Communicator, sizes: list[int], warps: int, rounds: int, repeats: int) -> None:
    rank, inbox = comm.rank, triton.cdiv(max(sizes), 256) * 256
    data = torch.zeros(2, inbox, dtype=torch.uint8, device="cuda")
    status = torch.zeros(1, dtype=torch.int32, device="cuda")
    channel, ref = comm.channel(1 - rank), comm.share(data).ref
    source = Path(__file__).with_name("ping.cu").read_text()
    in_c = cupy.RawKernel(source, "ping", options=(f"-I{ferry.get_include()}",))

    def from_triton(*numbers: int) -> None:
        ping[(1,)](channel.port, ref, status, *numbers, num_warps=warps)

    def from_c(*numbers: int) -> None:
        pointer = numpy.uint64(status.data_ptr())
        in_c((1,), (32 * warps,), (channel.port, numpy.uint32(ref), pointer, *map(numpy.int32, numbers)))

    def microseconds(launch: Callable[..., None], nbytes: int, rounds: int) -> float:
        """Returns half the time of a round trip."""
        data[0], data[1] = 1 + rank, 0
        torch.cuda.synchronize()
        comm.barrier()
        start = time.perf_counter()
        launch(inbox, nbytes, rank, rounds)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        channel.check()
        comm.barrier()
        assert int(status) == 0, "a call has failed"
        assert (data[1, :nbytes] == 2 - rank).all() and not data[1, nbytes:].any(), "the data is wrong"
        return seconds / rounds / 2 * 1e6

    if rank == 0:
        print(f"A put with a signal by {32 * warps} threads over {channel.transport}, from post to seen")
        print(f"{'bytes':>8} {'CUDA C (us)':>12} {'Triton (us)':>12} {'ratio':>6}")
    for nbytes in sizes:
        for launch in from_c, from_triton:
            microseconds(launch, nbytes, 2)
        pairs = [
            [microseconds(each, nbytes, rounds) for each in (from_c, from_triton)] for _ in range(repeats)
        ]
        c_time, triton_time = map(statistics.median, zip(*pairs, strict=True))
        if rank == 0:
            print(f"{nbytes:8} {c_time:12.2f} {triton_time:12.2f} {triton_time / c_time:6.2f}", flush=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--bytes", type=int, nargs="+", default=[8, 1024, 16384], help="default: %(default)s")
parser.add_argument("--warps", type=int, choices=[1, 2, 4, 8, 16], default=4, help="default: %(default)s")
parser.add_argument("--rounds", type=int, default=5000, help="round trips in a kernel; default: %(default)s")
parser.add_argument("--repeats", type=int, default=5, help="kernels for a median; default: %(default)s")
flags = parser.parse_args()
if min(*flags.bytes, flags.rounds, flags.repeats) < 1 or max(*flags.bytes, flags.rounds) > 1 << 30:
    parser.error("the numbers must be from 1 to 2^30")
with ferry.Communicator() as communicator:
    if communicator.size != 2:
        parser.error(f"it needs 2 ranks, and has {communicator.size}")
    main(communicator, flags.bytes, flags.warps, flags.rounds, flags.repeats)
