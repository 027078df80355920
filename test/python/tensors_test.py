"""PyTorch's CPU tensors and process groups, with `import ferry` alone."""

import os
import sys
import tempfile

import ferry
from programs import TORCH, python_of
from ranks import main, on_ranks, raises


def check_pytorch(world):
    import torch
    import torch.distributed as distributed

    store = f"file://{os.environ['TEST_STORE']}"
    distributed.init_process_group("gloo", init_method=store, rank=world.rank, world_size=2)
    with ferry.Communicator.from_torch() as comm, comm.coll() as coll:
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int16, torch.float32):
            plain = torch.full((2, 3), comm.rank + 1.0).to(dtype)
            exported = torch.from_dlpack(comm.alloc((2, 3), dtype))
            coll.allreduce(plain, exported)
            assert exported.dtype == dtype and exported.float().tolist() == [[3.0] * 3] * 2
        parameter = torch.nn.Parameter(torch.full((4,), float(comm.rank)))
        coll.broadcast(parameter[1:], root=1)
        assert parameter.tolist() == [comm.rank, 1, 1, 1]

        freed, shrunk = torch.zeros(8)[4:], torch.zeros(8)
        freed.untyped_storage().resize_(0)
        shrunk.untyped_storage().resize_(4)
        for tensor, words in (
            (torch.zeros(4, 4).T, "not contiguous"),
            (torch.zeros(1).expand(1 << 30), "not contiguous"),
            (torch.zeros(4).to_sparse(), "not contiguous"),
            (torch.zeros(4, device="meta"), "device"),
            (torch.zeros(4, dtype=torch.complex64), "unknown"),
            (torch.zeros(4, dtype=torch.float8_e4m3fnuz), "unknown"),
            (freed, "storage"),
            (shrunk, "storage"),
        ):
            with raises(ferry.ArgumentError, words):
                coll.allreduce(tensor)

        data = torch.full((1 << 16,), comm.rank)
        region, channel = comm.share(data), comm.channel(1 - comm.rank)
        kept = data[:2]
        data.set_()  # which lets the storage go
        channel.put(region, dst_offset=8, nbytes=8, signal=True)
        channel.wait()
        assert kept.tolist() == [comm.rank, 1 - comm.rank]
        if "numpy" in sys.modules:
            with raises(RuntimeError, "not resizable"):
                kept.untyped_storage().resize_(0)
        buffer = comm.alloc(1 << 16, "float32")
        lent = torch.frombuffer(buffer, dtype=torch.float32)
        buffer.close()
    assert lent.sum() == 0 and exported.sum() == 18
    distributed.destroy_process_group()


def test_pytorch():
    if "TEST_RANK" in os.environ:
        return on_ranks(2)(check_pytorch)()
    with tempfile.TemporaryDirectory() as folder:
        variables = {"TEST_STORE": f"{folder}/store", "FERRY_GPU": "none", "GLOO_SOCKET_IFNAME": "lo"}
        on_ranks(2, python=python_of(TORCH), **variables)(check_pytorch)()


main({**globals(), "check_pytorch": test_pytorch})
