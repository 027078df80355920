"""Runs every call, the examples and the benchmark on two ranks: calls_test.py TRANSPORT..."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import every_call as kernels
import ferry
import ferry.triton as ft
import torch
from one_job import run_cases
from triton.tools.tensor_descriptor import TensorDescriptor

SOURCE = Path(__file__).resolve().parents[3]
N = kernels.N.value
ON_GPU = "TRITON_INTERPRET" not in os.environ


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(*shape, dtype=dtype, device="cuda")


def outputs():
    return zeros(5, N) + 1


def count():
    return torch.arange(N, dtype=torch.int32, device="cuda")


def test_a_signal_follows_all_threads_stores_and_precedes_their_loads(comm):
    peer, rounds = 1 - comm.rank, 200 if ON_GPU else 4
    data = zeros(5, N)
    port, ref = comm.channel(peer).port, comm.share(data).ref
    for warps in 1, 4, 32:
        out = outputs()
        kernels.exchange[(1,)](port, ref, data, out, comm.rank, rounds, num_warps=warps)
        assert not out[0].any()
        assert torch.equal(out[1], rounds * (1000 * peer + count().flip(0)) + sum(range(rounds)))


def test_a_get_can_be_loaded_after_a_flush(comm):
    data, out = torch.stack([count() + comm.rank, zeros(N)]), outputs()
    kernels.fetch[(1,)](comm.channel(1 - comm.rank).port, comm.share(data).ref, data, out, 400)
    assert not out[0].any() and out[1, 0] == 0 and not out[1, 101:].any()
    assert torch.equal(out[1, 1:101], count()[2:102] + 1 - comm.rank)


def test_strided_copies_move_only_their_blocks(comm):
    data, out = torch.stack([count() + comm.rank, zeros(N), zeros(N)]), outputs()
    kernels.stride[(1,)](comm.channel(1 - comm.rank).port, comm.share(data).ref, out)
    assert not out[0].any()
    comm.barrier()
    peers, expected = count() + 1 - comm.rank, zeros(2, N)
    expected[0, :128].view(16, 8)[:, :2] = peers[:32].view(16, 2)
    expected[1, :32].view(16, 2)[:] = peers[:128].view(16, 8)[:, :2]
    assert torch.equal(data[1:], expected)


def test_words_are_written_added_to_and_waited_for(comm):
    words, out, peer = zeros(3, dtype=torch.int64), outputs(), 1 - comm.rank
    kernels.write_words[(1,)](comm.channel(peer).port, comm.share(words).ref, words, out, comm.rank)
    assert not out[0].any() and (out[1] == 0x100 + peer).all()
    assert words.tolist() == [0x100 + peer, (1 << 40) - 3, 7]


def test_all_threads_get_the_status_of_a_timeout_or_a_wrong_call(comm):
    channel, out = comm.channel(comm.rank), outputs()
    arguments = channel.port, comm.port_table([channel]).port, out
    kernels.fail[(1,)](*arguments)
    statuses = [ft.TIMEOUT.value, ft.AGAIN.value, ferry.ArgumentError.status, ferry.PortError.status]
    assert [row.unique().item() for row in out[:4]] == statuses
    try:
        ft.check(out[0, 0])
    except ferry.TimeoutError:
        pass
    else:
        raise AssertionError("the check has raised nothing")
    for _ in range(2):
        channel.signal()
    channel.wait_until(2)
    kernels.fail[(1,)](*arguments)
    assert not out[:2].any()


def test_programs_that_fill_the_gpu_wait_for_one_long_put(comm):
    """It goes to the same rank, since a peer on this GPU might find no SM."""
    data = torch.arange(2 << 18, dtype=torch.int32, device="cuda").view(2, -1)
    out = zeros(8192 if ON_GPU else 3)
    table = comm.port_table([comm.channel(comm.rank)])
    kernels.broadcast[(len(out),)](table.port, comm.share(data).ref, data, out, comm.rank, data[0].nbytes)
    assert torch.equal(out, data[0].flip(0)[: len(out)])


def test_a_descriptors_stores_and_loads_are_ordered_too(comm):
    data, out = zeros(64, 32), outputs()
    port, ref = comm.channel(1 - comm.rank).port, comm.share(data).ref
    kernels.swap_tiles[(1,)](port, ref, TensorDescriptor.from_tensor(data, [32, 32]), out, comm.rank)
    assert not out[0].any() and (out[1] == 2 - comm.rank).all()


def test_a_team_reduces_if_it_is_mapped(comm):
    buffer, out = torch.from_dlpack(comm.alloc((3, N), "float32")), outputs()
    buffer[0] = count() * (1 + comm.rank)
    team = comm.team(buffer)
    kernels.reduce[(1,)](team.port, zeros(N, dtype=torch.float32), out, comm.rank)
    statuses = [out[row].unique().item() for row in (0, 2, 3, 4)]
    assert team.is_mapped == (os.environ["FERRY_TRANSPORT"] != "tcp"), team.reason
    if not team.is_mapped:
        assert statuses == [ferry.PortError.status] * 4
        return
    has_atomics = statuses[1] != ferry.UnsupportedError.status or comm.rank_info().gpu_ranks != 1
    assert statuses == [0, 0 if has_atomics else statuses[1], ferry.ArgumentError.status, ft.TIMEOUT.value]
    assert torch.equal(buffer[1], 3.0 * count())
    assert torch.equal(buffer[2].view(torch.int32), count() * has_atomics)


def run_program(path, *small):
    sys.argv = [path, *([] if ON_GPU else small)]
    runpy.run_path(str(SOURCE / path), run_name="__main__")


def test_the_first_put_is_right(comm):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_program("examples/triton/first_put.py")
    assert output.getvalue() == f"rank {comm.rank}: right\n"


def test_the_overlapped_product_is_right(comm):
    run_program("examples/triton/allgather_matmul.py", "-m1024", "-n128", "-k64", "--repeats=1")


def test_the_benchmarks_data_arrives(comm):
    sys.argv = ["put_signal.py", "--rounds=3", "--repeats=1"]
    runpy.run_path(str(SOURCE / "bench/compare/triton/put_signal.py"), run_name="__main__")


def on_each_transport(case):
    for transport in TRANSPORTS:
        os.environ["FERRY_TRANSPORT"] = transport
        with ferry.Communicator() as comm:
            case(comm)
            torch.cuda.synchronize()
            comm.barrier()


TRANSPORTS = sys.argv[1:]
run_cases(globals(), on_each_transport)
