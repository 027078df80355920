"""`import ferry` on a GPU, with PyTorch and with CuPy. Ranks that share the GPU need MPS."""

import importlib.util
import os
import signal
import sys
import threading
import weakref

import ferry
from programs import SOURCE, Skip, run
from ranks import main, on_ranks, raises
from reports import mpirun, need_gpu

DELAY = 100_000_000  # cycles, for which a call on the wrong stream would run too early


def needs(module):
    def decorate(case):
        def checked():
            if "TEST_RANK" not in os.environ:
                need_gpu()
                if not importlib.util.find_spec(module):
                    raise Skip(f"{module} is not installed")
            case()

        return checked

    return decorate


@needs("torch")
@on_ranks(2, FERRY_TIMEOUT_MS="30000")
def test_pytorch(comm):
    import torch

    coll, side, peer = comm.coll(), torch.cuda.Stream(), 1 - comm.rank
    assert torch.cuda.current_device() == comm.gpu
    exported = torch.from_dlpack(comm.alloc(1 << 20, torch.bfloat16))
    for data in (torch.zeros(1 << 20, device="cuda"), exported):
        for stream in (torch.cuda.default_stream(), side):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY)
                data.fill_(comm.rank + 1)
                coll.allreduce(data)
                assert (data == 3).all()

    dropped = torch.ones(1 << 20, device="cuda")
    out, alive = torch.zeros_like(dropped), weakref.ref(dropped)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
    coll.allreduce(dropped, out, stream=side)
    del dropped
    torch.full((1 << 20,), 7.0, device="cuda")  # which would take its memory
    coll.synchronize(side)
    assert (out == 2).all() and alive() is None

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        coll.allreduce(out)
    graph.replay()
    comm.suspend()
    comm.resume()
    graph.replay()
    assert (out == 8).all()

    for transport in ("cuda_ipc", "tcp"):
        rows = torch.zeros(2, 1024, device="cuda")
        with (
            comm.share(rows) as region,
            comm.channel(peer, transport=transport) as channel,
            torch.cuda.stream(side),
        ):
            torch.cuda._sleep(DELAY)
            rows[0] = comm.rank + 1
            channel.put(region, dst_offset=4096, nbytes=4096, signal=True)
            channel.wait()
            channel.flush()
            assert (rows[1] == peer + 1).all()
            channel.check()
            comm.barrier()

    with raises(ferry.ArgumentError, "wrong device"):
        comm.coll("host").allreduce(out)
    if comm.rank == 0:
        coll.barrier()
        with raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            coll.synchronize()
    else:
        with raises(ferry.PeerGoneError):
            comm.recv_bytes(0)
        comm.abort()
    comm.close()
    assert (exported == 3).all()


@needs("cupy")
@on_ranks(2, FERRY_TIMEOUT_MS="30000")
def test_cupy(comm):
    import cupy

    source = """extern "C" __global__ void delay(long long cycles)
                { for (long long end = clock64() + cycles; clock64() < end;); }"""
    coll, delay = comm.coll(), cupy.RawKernel(source, "delay")
    arrays = (
        cupy.zeros(1024),
        cupy.from_dlpack(comm.alloc(1024, "int32")),
        cupy.asarray(comm.alloc(1024, "int8")),
    )
    for data in arrays:
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True):
            delay((1,), (1,), (DELAY,))
            data.fill(comm.rank + 1)
            coll.allreduce(data)
            assert (data.get() == 3).all()
    with raises(ferry.ArgumentError, "not contiguous"):
        coll.allreduce(arrays[0][::2])
    comm.close()


@needs("cupy")
def test_the_cupy_example():
    for ranks in (1, 2, 3):
        printed = run(*mpirun(ranks), sys.executable, "-B", SOURCE / "examples/cupy/ring.py").stdout
        assert printed.count("right") == ranks


main(globals())
