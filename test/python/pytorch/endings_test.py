"""Starts, failures and endings, with CPU tensors."""

import atexit
import ctypes
import os
import signal
import socket
import threading
import time
from datetime import timedelta

import ferry
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from ferry.torch import _backend, _ending
from ranks import raises
from torch.distributed import distributed_c10d

from .jobs import CPU, DEVICES, HAS_GPU, alone, announce, await_announcement, me, start

KILLED = -signal.SIGKILL
Failure = dist.DistBackendError


def check_sum(group=None, device="cpu"):
    dist.all_reduce(total := torch.ones(3, device=device), group=group)
    assert total.tolist() == [dist.get_world_size(group)] * 3


def hold_the_gil_until(announcement):
    loop = f"until [ -e '{me.folder / announcement}' ] || ! kill -0 $PPID; do sleep 0.02; done"
    ctypes.PyDLL(None).system(loop.encode())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@alone(0, KILLED)
def test_a_death_fails_every_way_of_waiting():
    start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    if me.rank == 1:
        await_announcement("posted"), die()
    work, receive = dist.all_reduce(torch.ones(3), async_op=True), dist.irecv(torch.ones(3), 1)
    future, anybody = work.get_future(), dist.irecv(torch.ones(3))
    with dist._coalescing_manager(device=CPU, async_ops=True) as coalesced:
        dist.all_reduce(torch.ones(3))
    announce("posted")
    with raises(Failure, "rank 1"):
        coalesced.wait()
    for wait in (work.wait, work.is_completed, receive.wait, anybody.wait, check_sum, dist.barrier):
        with raises(Failure, "rank 1"):
            wait()
    for wait in (future.wait, loss.backward):
        with raises(RuntimeError, "rank 1"):
            wait()
    dist.destroy_process_group()


@alone(0, 0)
def test_calls_that_differ_fail_on_both_ranks():
    start()
    dist.send(torch.ones(3 + me.rank), 1 - me.rank), dist.send(torch.ones(2), 1 - me.rank)
    with raises(Failure, f"sends {16 - 4 * me.rank} bytes"):
        dist.recv(torch.zeros(9), 1 - me.rank)
    dist.recv(got := torch.zeros(2), 1 - me.rank)
    assert got.tolist() == [1, 1]
    for _ in range(2):
        with raises(Failure):
            dist.all_reduce(torch.ones(3 + me.rank))


@alone(0, 0)
def test_a_timeout_names_the_late_rank():
    start()
    check_sum()
    if me.rank == 1:
        return await_announcement("failed")
    dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
    with raises(Failure, "waiting for a message from rank 1"):
        dist.recv(torch.ones(1), 1)
    with raises(Failure, "ranks [1] did not reach"):
        dist.group.WORLD.monitored_barrier(timedelta(seconds=0.1))
    for _ in range(2):
        with raises(Failure, "=> look at rank 1"):
            check_sum()
    announce("failed")


@alone(0, 0)
def test_a_timeout_needs_no_gil():
    start()
    check_sum()
    comm = _ending.members[0].by_device[CPU].comm
    if me.rank == 1:
        with raises(ferry.PeerGoneError):
            comm.recv_bytes(0)
        return announce("failed")
    work = dist.all_reduce(torch.ones(3), async_op=True)
    while "rank 0 has waited" not in comm.hang_report():
        time.sleep(0.01)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
    hold_the_gil_until("failed")
    with raises(Failure, "timed out after 0.3 s"):
        work.wait()


@alone(0, 0)
def test_an_exit_aborts_calls_and_starts_without_the_gil():
    start()
    used = dist.new_group()
    check_sum(used)
    if me.rank == 1:
        with raises(ferry.PeerGoneError):
            _ending.members[1].by_device[CPU].comm.recv_bytes(0)
        return announce("failed"), await_announcement("exited0")

    def during_the_exit():
        while len(_ending.members) == 2:
            time.sleep(0.001)
        hold_the_gil_until("failed")

    _ending._EXIT_SECONDS = 0.3
    for group in (None, used):
        dist.all_reduce(torch.ones(3), group=group, async_op=True)
    threading.Thread(target=during_the_exit, daemon=True).start()


@alone(0, 0)
def test_a_receive_that_has_timed_out_takes_no_message():
    start()
    if me.rank == 1:
        await_announcement("failed")
        return dist.send(torch.ones(1), 0), dist.send(torch.full((1,), 2.0), 0)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.01))
    with raises(Failure, "timed out"):
        dist.recv(torch.zeros(1), 1)
    with raises(Failure, "timed out"):
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.zeros(1), 1)])[0].wait()
    dist.group.WORLD.set_timeout(timedelta(seconds=120))
    announce("failed")
    for wanted in (1, 2):
        dist.recv(got := torch.zeros(1), 1)
        assert got == wanted


@alone(0, 0)
def test_an_abort_ends_waits_and_a_new_group_starts():
    start()
    check_sum()
    unused = dist.new_group()
    if me.rank == 0:
        works = [dist.all_reduce(torch.ones(3), group=group, async_op=True) for group in (None, unused)]
        works.append(dist.irecv(torch.ones(3), 1))
    else:
        await_announcement("aborted")
    distributed_c10d._abort_process_group()
    announce("aborted")
    for work in works if me.rank == 0 else []:
        with raises(Failure, "abort"):
            work.wait()
    start(store="second")
    check_sum()


@alone(0, 0)
def test_ctrl_c_ends_a_call():
    start()
    check_sum()
    if me.rank == 1:
        return await_announcement("failed")
    with raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        check_sum()
    with raises(Failure):
        check_sum()
    announce("failed")


@alone(0, 0)
def test_a_signal_handler_may_destroy_the_group_during_a_call():
    start()
    check_sum()
    if me.rank == 1:
        return await_announcement("failed")

    def stop(*_):
        dist.destroy_process_group()
        raise SystemExit

    signal.signal(signal.SIGTERM, stop)
    with raises(SystemExit):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        check_sum()
    announce("failed")


@alone(0, 0, KILLED)
def test_survivors_go_on_and_shrink():
    start()
    pair = dist.new_group([0, 1])
    check_sum()
    dist.group.WORLD.monitored_barrier(timedelta(seconds=120))
    announce(f"summed{me.rank}")
    if me.rank == 2:
        await_announcement("summed0"), await_announcement("summed1"), die()
    await_announcement("exited2")
    check_sum(pair)
    dist.send(torch.ones(1), 1 - me.rank), dist.recv(torch.ones(1), 1 - me.rank)
    check_sum(dist.shrink_group([2], shrink_flags=distributed_c10d.SHRINK_ABORT))
    assert dist.get_world_size() == 2
    dist.destroy_process_group()


@alone(0, 0, finalizes=True)
def test_a_rank_may_leave_before_its_last_message_is_received():
    start()
    check_sum()
    if me.rank == 1:
        dist.irecv(torch.ones(1), 0)  # which nothing answers
        return dist.send(torch.full((1 << 20,), 42), 0)
    await_announcement("exited1")
    dist.recv(got := torch.zeros(1 << 20, dtype=torch.int64), 1)
    assert (got == 42).all()


@alone(0, 0)
def test_a_destroy_finishes_calls_and_waits_for_no_busy_rank():
    start()
    group, total = dist.group.WORLD, torch.ones(1 << 20)
    work = dist.all_reduce(total, async_op=True)
    if me.rank == 1:
        await_announcement("destroyed")
    dist.destroy_process_group()
    announce("destroyed")
    assert work.is_completed() and (total == 2).all()
    for call in (lambda: group.allreduce(total), lambda: group.send([total], 1 - me.rank, 0), group.barrier):
        with raises(Failure, "destroyed"):
            call()


@alone(0, 0)
def test_a_forked_child_is_refused_and_harms_nothing():
    start()
    check_sum()
    if (child := os.fork()) == 0:
        for call in (check_sum, lambda: dist.isend(torch.ones(1), 1 - me.rank)):
            with raises(Failure, "fork"):
                call()
        dist.destroy_process_group()
        atexit._run_exitfuncs()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    check_sum()


def check_that_symmetric_memory_is_refused():
    tensor, operator = torch.ones(4), torch.ops.symm_mem.one_shot_all_reduce
    ours, gloos = dist.new_group(backend="ferry").group_name, dist.group.WORLD.group_name
    for call in (
        lambda: symmetric_memory.rendezvous(tensor, ours),
        lambda: symmetric_memory._SymmetricMemory.empty_strided_p2p(
            (4,), (1,), tensor.dtype, CPU, group_name=ours
        ),
        lambda: operator(tensor, "sum", ours),
    ):
        with raises(ValueError, "symmetric memory cannot use"):
            call()
    with raises(NotImplementedError, "CPU"):  # from PyTorch, so the call has been passed on
        operator(tensor, "sum", gloos)


@alone(0, 0)
def test_groups_with_other_backends():
    start("gloo")
    check_sum(dist.new_group(backend="ferry"), DEVICES[-1])
    for name in ("cpu:gloo,cuda:ferry", "cuda:ferry,cpu:gloo"):
        check_sum(mixed := dist.new_group(backend=name), DEVICES[-1])
        dist.all_reduce(sparse := torch.ones(3).to_sparse(), group=mixed)  # which only gloo takes
        assert sparse.to_dense().tolist() == [2] * 3
        dist.send(torch.ones(1), 1, mixed) if me.rank == 0 else dist.recv(torch.ones(1), group=mixed)
        dist.barrier(mixed)
        dist.destroy_process_group(mixed)
    operators, out = torch.ops._c10d_functional, torch.zeros(2)
    name = dist.group.WORLD.group_name
    operators.wait_tensor(operators.all_gather_into_tensor_out(torch.ones(1) + me.rank, 2, name, out=out))
    assert out.tolist() == [1, 2]
    if not _backend.CAN_SUBCLASS:
        check_that_symmetric_memory_is_refused()
        with raises(ValueError, "make a second group"):
            dist.new_group(backend="cpu:ferry,cuda:nccl")
    if HAS_GPU:
        alone_with_nccl = [dist.new_group([rank], backend="nccl") for rank in range(me.size)][me.rank]
        check_sum(alone_with_nccl, DEVICES[-1])


@alone(0, 0)
def test_the_store_alone_admits_nobody_from_another_node():
    """The ranks pretend to be on two nodes, first with a key file each."""
    socket.gethostname = lambda: f"node{me.rank}"
    os.environ.pop("FERRY_SECRET", None)
    (home := me.folder / f"home{me.rank}").mkdir()
    os.environ["HOME"] = str(home)
    with raises(Failure, "secret"):
        start()
    key = home / ".ferry-key"
    assert key.stat().st_mode & 0o777 == 0o600 and [key] == list(home.glob(".ferry*"))
    key.chmod(0o640)
    with raises(Failure, "other users have access"):
        start(store="second")
    os.environ["HOME"] = str(me.folder)
    start(store="third")
    check_sum()
    assert (me.folder / ".ferry-key").read_bytes().strip() not in (me.folder / "third").read_bytes()
