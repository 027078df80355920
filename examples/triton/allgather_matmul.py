"""Computes allgather(A) @ B in one Triton kernel, which multiplies each chunk of A as soon as it has arrived.

ferry-run mpirun -np 2 python3 allgather_matmul.py
FERRY_TRANSPORT=tcp ferry-run mpirun -np 2 python3 allgather_matmul.py
"""

import argparse
import time

import ferry
import ferry.triton as ft
import torch
import triton
import triton.language as tl

ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)  # of a tile
CHUNK = tl.constexpr(512)  # the rows of one put
LANES = tl.constexpr(2)  # the channels to a peer, which chunks take in turn; a socket has one thread
SPARE_SMS = 4  # for Ferry's copy kernel


@triton.jit(do_not_specialize=["ref", "rank", "step"])
def matmul(
    ports: tl.tensor,
    ref: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    status: tl.tensor,
    rank: tl.tensor,
    step: tl.tensor,
    SIZE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`a` has two sets of SIZE shards, which steps take in turn. Without `ports`, all shards are there."""
    first_row = tl.cast(step % 2, tl.int64) * SIZE * M
    worst = 0
    if ports is not None and tl.program_id(0) == 0:
        for sent in range(0, M, CHUNK):
            offset = (first_row + rank * M + sent) * K * 2
            for distance in range(1, SIZE):
                port = ft.port_find(ports, (rank + distance) % SIZE, sent // CHUNK % LANES)
                worst = min(worst, ft.put_signal(port, ref, offset, ref, offset, CHUNK * K * 2))

    # A rank's own shard comes first, and then the chunks in the order of their arrival.
    for tile in range(tl.program_id(0), SIZE * M // ROWS * (N // COLUMNS), tl.num_programs(0)):
        row = tile // (N // COLUMNS) * ROWS
        source = rank
        if row >= M:
            place = (row - M) // CHUNK
            chunk = place // max(SIZE - 1, 1)
            source = (rank + SIZE - 1 - place % max(SIZE - 1, 1)) % SIZE
            row = chunk * CHUNK + row % CHUNK
            if ports is not None and worst == ft.OK:  # or each tile would wait until the deadline
                signals = (step * (M // CHUNK) + chunk) // LANES + 1
                worst = ft.wait_until(ft.port_find(ports, source, chunk % LANES), signals)
        rows = tl.cast(source * M + row, tl.int64) + tl.arange(0, ROWS)[:, None]
        columns = tl.arange(0, COLUMNS)[None, :] + tile % (N // COLUMNS) * COLUMNS
        left = a + (first_row + rows) * K + tl.arange(0, DEPTH)[None, :]
        right = b + tl.arange(0, DEPTH)[:, None] * N + columns
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, K, DEPTH):
            total = tl.dot(tl.load(left + k), tl.load(right + k * N), total)
        tl.store(c + rows * N + columns, total.to(tl.float16))
    if worst != ft.OK:
        tl.store(status, worst)


def main(comm: ferry.Communicator, m: int, n: int, k: int, repeats: int) -> None:
    rank, size = comm.rank, comm.size
    options = {"dtype": torch.float16, "device": "cuda"}
    a, c = torch.zeros(2, size, m, k, **options), torch.zeros(size * m, n, **options)
    b, status = torch.randint(-1, 2, (k, n), **options), torch.zeros(1, dtype=torch.int32, device="cuda")
    peers = [peer for peer in range(size) if peer != rank]
    channels = [comm.channel(peer, connection=lane) for peer in peers for lane in range(LANES.value)]
    ports, ref, coll = comm.port_table(channels).port, comm.share(a).ref, comm.coll()

    # Programs that wait keep their SMs. A rank takes only its share, or a peer on this GPU could not start.
    sms = torch.cuda.get_device_properties(comm.gpu).multi_processor_count
    share = max(sms // max(comm.rank_info().gpu_ranks, 1) - SPARE_SMS, 1)

    def multiply(ports: object, programs: int, step: int) -> None:
        matmul[(programs,)](ports, ref, a, b, c, status, rank, step, size, m, n, k, num_warps=8, num_stages=4)

    def overlapped(shard: torch.Tensor, step: int) -> None:
        # Each peer is done with this set: its puts of the last step, which this rank has seen, came later.
        a[step % 2, rank] = shard
        multiply(ports, share, step)

    def in_turn(shard: torch.Tensor, step: int) -> None:
        coll.allgather(shard, a[step % 2])
        multiply(None, sms, step)

    for name, method in ("allgather, then product", in_turn), ("overlapped", overlapped):
        for step in range(3):
            torch.manual_seed(step)  # so every rank knows all shards, whose small integers sum exactly
            shards = torch.randint(-1, 2, (size, m, k), **options)
            method(shards[rank], step)
            ft.check(status)
            coll.check()
            assert torch.equal(c, shards.view(-1, k) @ b), f"{name}: wrong in step {step}"
        comm.barrier()
        start = time.perf_counter()
        for step in range(3, 3 + repeats):
            method(shards[rank], step)
        ft.check(status)
        coll.check()
        comm.barrier()
        if rank == 0:
            milliseconds = (time.perf_counter() - start) / repeats * 1e3
            print(f"{name}: {milliseconds:.3f} ms", *{f"over {channel.transport}" for channel in channels})
    print(f"rank {rank}: right")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for flag, meaning in ("-m", "rows of a shard of A"), ("-n", "columns of B"), ("-k", "rows of B"):
    parser.add_argument(flag, type=int, default=4096, help=f"{meaning}; default: %(default)s")
parser.add_argument("--repeats", type=int, default=20, help="default: %(default)s")
flags = parser.parse_args()
units = CHUNK.value * LANES.value, COLUMNS.value, DEPTH.value
if min(vars(flags).values()) < 1 or flags.m % units[0] or flags.n % units[1] or flags.k % units[2]:
    parser.error(f"all must be positive, and m, n and k multiples of {units}")
with ferry.Communicator() as communicator:
    main(communicator, **vars(flags))
