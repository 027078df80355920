"""Streams, graphs and failures with CUDA tensors. Mock streams let CPU tensors take the same code."""

import contextlib
import ctypes
import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from ferry.torch import _backend, _connections, _cuda, _ending, _queue
from ranks import raises
from torch.distributed import distributed_c10d

from . import calls_test
from .jobs import CPU, GPU, alone, announce, await_announcement, me, start

KILLED = -signal.SIGKILL


def mock_streams():
    """Returns the log of what is queued. A mock stream does its work at once, on a coll of the host."""
    log = []

    class Stream:
        def __init__(self, device=None, priority=0, name="own"):
            self.name, self.cuda_stream = name, id(self)

    class Event:
        def record(self, stream):
            self.behind = stream.name

        def wait(self, stream):
            log.append(f"{stream.name} waits for {self.behind}")

        def query(self):
            return True

    current, future, run = Stream(name="current"), torch.futures.Future, _cuda.CudaQueue.run

    def logged_run(queue, *arguments):
        log.append(f"call on {'current' if queue._stream == current.cuda_stream else 'own'}")
        run(queue, *arguments)

    _cuda.torch = SimpleNamespace(
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda _: current.cuda_stream),
        cuda=SimpleNamespace(
            Stream=Stream, Event=Event, current_stream=lambda _: current, stream=contextlib.nullcontext
        ),
        futures=SimpleNamespace(Future=lambda devices: future()),
        inference_mode=torch.inference_mode,
    )
    torch.Tensor.record_stream = lambda tensor, stream: log.append(f"keep for {stream.name}")
    create, open = _queue.Queue.__init__, _queue.Queue._open
    _queue.Queue.__init__ = lambda queue, members, gpu=-1: create(queue, members, gpu or 0)
    _queue.Queue._open = lambda queue, _, flags: open(queue, "host", flags)
    _cuda.CudaQueue.run = logged_run
    _connections.Connections._check_gpu = lambda *_: None
    _backend.CPU = _connections.CPU = torch.device("cpu", 1)  # which no tensor is on
    return log


@alone(0, 0, 0)
def test_calls_on_mock_streams():
    log = mock_streams()
    start()
    me.gloo = dist.new_group(backend="gloo")
    dist.all_reduce(tensor := torch.ones(3))
    assert log == ["call on current"]
    dist.all_reduce(tensor, async_op=True).wait()
    assert log[1:] == ["own waits for current", "call on own", "current waits for own"]
    assert dist.all_reduce(tensor, async_op=True).get_future().wait()[0].tolist() == [27] * 3
    assert log[4:] == ["own waits for current", "call on own", "keep for own"]
    work, queue = dist.all_reduce(tensor, async_op=True), _ending.members[0].gpu
    with mock.patch.object(queue, "current_stream", lambda: SimpleNamespace(name="another")):
        work.wait()
    del work
    assert log[9:] == ["another waits for own", "keep for own"]
    dist.barrier()
    calls_test.DEVICES[:] = [CPU]
    calls_test.check_copies()
    for check in ("uneven_lists", "strides", "coalescing", "transfers"):
        getattr(calls_test, "check_" + check)(CPU)
    dist.destroy_process_group()


def fail_behind_the_programs_back():
    """A call on the host returns its failure, which one on a GPU cannot."""
    mock_streams()
    start()
    dist.all_reduce(torch.ones(1))
    _cuda.CudaQueue._error, error = lambda *_: InterruptedError(), _cuda.CudaQueue._error
    with raises(InterruptedError):
        dist.all_reduce(torch.ones(1 + me.rank))
    _cuda.CudaQueue._error = error


@alone(1, 1, says="the process ends")
def test_the_watchdog_ends_a_process_whose_mock_stream_has_failed():
    os.environ.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
    _queue._GRACE_SECONDS = 0.3
    fail_behind_the_programs_back()
    ctypes.PyDLL(None).sleep(300)  # with the GIL


@alone(0, 0)
def test_a_destroy_raises_a_failure_that_the_program_has_not_seen():
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    fail_behind_the_programs_back()
    with raises(dist.DistBackendError):
        dist.destroy_process_group()
    dist.destroy_process_group()


def full(count, value):
    return torch.full((count,), float(value), device=GPU)


@alone(0, 0, needs_gpu=True)
def test_streams_graphs_and_lifetimes_on_the_gpu():
    start()
    dist.all_reduce(full(1 << 22, 1))
    calls = [dist.isend(full(1 << 22, 5), 1)] if me.rank == 0 else [dist.irecv(got := full(1 << 22, 0), 0)]
    dist.all_reduce(full(9, 1))  # it passes the transfer, whose pair has a queue of its own
    assert calls.pop().wait() and (me.rank == 0 or (got == 5).all())

    # Rank 0's allocator has every chance to hand out the input while the call waits for rank 1.
    gathered = full(2 << 20, 0)
    if me.rank == 1:
        await_announcement("overwritten")
    dist.all_gather_into_tensor(gathered, full(1 << 20, 7), async_op=True)
    others = [full(1 << 20, -1) for _ in range(4)]
    announce("overwritten")
    dist.barrier()
    assert (gathered == 7).all() and all((other == -1).all() for other in others)

    first, second, graph = full(1 << 22, 1), full(100, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work = dist.all_reduce(first, async_op=True)
        dist.all_reduce(second[::2])
        work.wait()
    for _ in range(3):
        eager = dist.all_reduce(third := full(1 << 20, 1), async_op=True)
        graph.replay()
        eager.wait()
        assert (third == 2).all()
    assert (first == 8).all() and second.tolist() == [8, 1] * 50
    dist.destroy_process_group()


@alone(0, 0, needs_gpu=True, says="has timed out")
def test_a_timeout_holds_the_stream_until_an_abort():
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    start(device_id=GPU)
    dist.barrier()  # the first one also connects, and would time out on that
    if me.rank == 1:
        return await_announcement("exited0")
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    dist.all_reduce(full(9, 1))
    with raises(dist.DistBackendError, "look at rank 1"):
        dist.barrier()
    time.sleep(1)
    assert not torch.cuda.current_stream().query()
    distributed_c10d._abort_process_group()
    torch.cuda.synchronize()


@alone(1, KILLED, needs_gpu=True, says="rank 1", uses_mps=False)
def test_a_death_ends_the_process_before_its_stream_goes_on():
    os.environ.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
    _queue._GRACE_SECONDS = 0.3
    start(device_id=GPU)
    dist.all_reduce(total := full(1 << 20, 1))
    assert (total == 2).all()
    if me.rank == 1:
        await_announcement("queued"), os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(total)
    announce("queued")
    total.cpu()


@alone(1, 0, needs_gpu=True, says="look at rank 1", uses_mps=False)
def test_a_timeout_ends_a_process_that_holds_the_gil_in_the_driver():
    os.environ.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
    _queue._GRACE_SECONDS = 0.3
    start(device_id=GPU)
    dist.all_reduce(total := full(9, 1))
    assert (total == 2).all()
    if me.rank == 1:
        return announce("idle"), await_announcement("exited0")
    await_announcement("idle")
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    dist.all_reduce(total)
    result = ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()
    raise AssertionError(f"the wait for the GPU has ended, with CUDA's result {result}")
