"""Kernels that make every call. A status goes to one element of `out` for each thread, so all can be seen."""

import ferry.triton as ft
import triton
import triton.language as tl

N = tl.constexpr(1024)  # the 4-byte elements in a row of `data`, and in a row of `out`
ROW = tl.constexpr(4096)
jit = triton.jit(do_not_specialize=["ref", "rank", "peer", "rounds", "nbytes"])


@triton.jit
def report(out: tl.tensor, row: tl.tensor, status: tl.tensor) -> None:
    tl.store(out + row * N + tl.arange(0, N), status)


@jit
def exchange(
    port: tl.tensor, ref: tl.tensor, data: tl.tensor, out: tl.tensor, rank: tl.tensor, rounds: tl.tensor
) -> None:
    """Sums what the peer sends. Loading the inbox early leaves its old lines in the cache."""
    i = tl.arange(0, N)
    total = tl.zeros((N,), tl.int32)
    status = 0
    for round in range(rounds):
        outbox, inbox = round % 2, 2 + round % 2
        tl.store(data + 4 * N + i, tl.load(data + inbox * N + i, cache_modifier=".ca"))
        tl.store(data + outbox * N + i, 1000 * rank + round + i)
        status |= ft.put(port, ref, inbox * ROW, ref, outbox * ROW, ROW)
        status |= ft.signal(port)
        status |= ft.wait(port)
        total += tl.load(data + inbox * N + (N - 1 - i), cache_modifier=".ca")
    report(out, 0, status)
    report(out, 1, total)


@jit
def fetch(port: tl.tensor, ref: tl.tensor, data: tl.tensor, out: tl.tensor, nbytes: tl.tensor) -> None:
    report(out, 0, ft.get(port, ref, ROW + 4, ref, 8, nbytes) | ft.flush(port))
    report(out, 1, tl.load(data + N + tl.arange(0, N)))


@jit
def stride(port: tl.tensor, ref: tl.tensor, out: tl.tensor) -> None:
    status = ft.put_strided(port, ref, ROW, ref, 0, 8, 16, 32, 8)
    status |= ft.get_strided(port, ref, 2 * ROW, ref, 0, 8, 16, 8, 32)
    report(out, 0, status | ft.flush(port))


@jit
def write_words(port: tl.tensor, ref: tl.tensor, words: tl.tensor, out: tl.tensor, rank: tl.tensor) -> None:
    status = ft.put_inline(port, ref, 0, 0x7777_0000_0100 + rank.to(tl.int64), 4)
    status |= ft.add(port, ref, 8, -3)
    status |= ft.signal_word(port, ref, 8, 1 << 40)
    status |= ft.signal_set(port, ref, 16, 7)
    report(out, 0, status | ft.word_wait(port, words + 2, 7))
    report(out, 1, tl.load(words).to(tl.int32))


@jit
def fail(port: tl.tensor, table: tl.tensor, out: tl.tensor) -> None:
    report(out, 0, ft.wait(port, 0, ft.FOREVER) | ft.wait(port, timeout_ns=1_000_000))
    report(out, 1, ft.poll(port))
    report(out, 2, ft.poll(port, -1))
    report(out, 3, ft.poll(ft.port_find(table, 1 << 32)))


@jit
def broadcast(
    table: tl.tensor, ref: tl.tensor, data: tl.tensor, out: tl.tensor, peer: tl.tensor, nbytes: tl.tensor
) -> None:
    """The first program sends the first half of `data` to the second, and all programs wait for it."""
    port = ft.port_find(table, peer)
    status = 0
    if tl.program_id(0) == 0:
        status = ft.put_signal(port, ref, nbytes, ref, 0, nbytes)
    status |= ft.wait_until(port, 1)
    tl.store(out + tl.program_id(0), status + tl.load(data + nbytes // 2 - 1 - tl.program_id(0)))


@jit
def swap_tiles(port: tl.tensor, ref: tl.tensor, tiles: tl.tensor, out: tl.tensor, rank: tl.tensor) -> None:
    tiles.store([0, 0], tl.full((32, 32), 1, tl.int32) + rank)
    report(out, 0, ft.put_signal(port, ref, ROW, ref, 0, ROW) | ft.wait(port))
    report(out, 1, tiles.load([32, 0]).reshape(N))


@jit
def reduce(team: tl.tensor, floats: tl.tensor, out: tl.tensor, rank: tl.tensor) -> None:
    """Row 0 of the buffers is summed to their row 1, and row 2 gets the largest of the members' numbers."""
    half, i = ROW // 2, tl.arange(0, N)
    status = ft.team_barrier(team)
    status |= ft.team_load_reduce(team, floats, rank * half, half)
    status |= ft.team_store(team, ROW + rank * half, floats, half)
    report(out, 1, i * (1 - 2 * rank))
    report(out, 2, ft.team_reduce(team, 2 * ROW, out + N, ROW, "max"))
    report(out, 0, status | ft.team_barrier(team))
    report(out, 3, ft.team_store(team, ROW, floats, 1 << 20))
    report(out, 4, ft.team_barrier(team, 1 + rank, timeout_ns=1_000_000))
