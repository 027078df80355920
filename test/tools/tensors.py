"""One of two ranks that exchange a framework's arrays through Ferry: tensors.py torch|cupy VARIANT WAY."""

import ctypes
import importlib
import sys
from collections.abc import Callable
from ctypes import byref, c_char, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from programs import BUILD

WAYS = ["none", "address", "shared-memory", "legacy-ipc", "descriptor", "fabric", "pool", "staged", "network"]
COUNT = 30_000_001  # several of PyTorch's segments, and no whole number of anything
HALF = c_uint64(4 * COUNT)

ferry = ctypes.CDLL(str(BUILD / "src/libferry.so"))
ferry.ferry_last_error.restype = ctypes.c_char_p
ferry.ferry_region_ref.restype = c_uint32


class RegionInfo(ctypes.Structure):
    _fields_ = (("way", c_int), ("bytes", c_uint64), ("memory", c_char * 32), ("reason", c_char * 400))


def call(name: str, *arguments: object) -> None:
    if getattr(ferry, f"ferry_{name}")(*arguments) != 0:
        raise RuntimeError(f"ferry_{name}: {ferry.ferry_last_error().decode()}")


class Exchange:
    """The first half of an array goes to the second half of the peer's."""

    def __init__(self, address: int, way: str) -> None:
        self.comm, self.channel, region, peers = c_void_p(), c_void_p(), c_void_p(), RegionInfo()
        call("comm_create", None, byref(self.comm))
        self.rank: int = ferry.ferry_comm_rank(self.comm)
        call("region_share", self.comm, c_void_p(address), c_size_t(2 * HALF.value), byref(region))
        call("channel_open_sized", self.comm, 1 - self.rank, None, c_size_t(0), byref(self.channel))
        call("region_query_sized", region, self.channel, None, byref(peers), c_size_t(ctypes.sizeof(peers)))
        assert WAYS[peers.way] == way, (WAYS[peers.way], peers.memory, peers.reason)
        self.ref = c_uint32(ferry.ferry_region_ref(region))

    def queue(self, stream: int) -> None:
        on = c_void_p(stream)
        call("put_signal_on_stream", self.channel, self.ref, HALF, self.ref, c_uint64(0), HALF, on)
        call("flush_on_stream", self.channel, on)
        call("wait_on_stream", self.channel, c_uint64(1), on)

    def check(self, run_round: Callable[[int], None], is_correct: Callable[[int], bool]) -> None:
        for number in range(1, 4):
            run_round(10 * number + self.rank)
            call("status_on_streams", self.channel)
            assert is_correct(10 * number + 1 - self.rank)
            call("barrier", self.comm)
        call("comm_destroy", self.comm)


def with_torch(variant: str, way: str) -> None:
    torch: Any = importlib.import_module("torch")
    neighbour = torch.ones(1000, device="cuda")
    whole = torch.zeros(2 * COUNT + 3, dtype=torch.int32, device="cuda")
    data, ramp = whole[1:-2], torch.arange(COUNT, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    exchange = Exchange(data.data_ptr(), way)
    graph = torch.cuda.CUDAGraph()
    if variant == "graph":
        with torch.cuda.graph(graph):
            exchange.queue(torch.cuda.current_stream().cuda_stream)

    def run_round(seed: int) -> None:
        torch.add(ramp, seed, out=data[:COUNT])
        if variant == "graph":
            graph.replay()
        else:
            exchange.queue(torch.cuda.current_stream().cuda_stream)
        torch.cuda.synchronize()

    exchange.check(run_round, lambda seed: bool(torch.equal(data[COUNT:], ramp + seed)))
    assert whole[0] == 0 and not whole[-2:].any() and neighbour.all()


def with_cupy(variant: str, way: str) -> None:
    cupy: Any = importlib.import_module("cupy")
    if variant == "managed":
        cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
    data, ramp = cupy.zeros(2 * COUNT, dtype=cupy.int32), cupy.arange(COUNT, dtype=cupy.int32)
    stream = cupy.cuda.get_current_stream()
    stream.synchronize()
    exchange = Exchange(data.data.ptr, way)

    def run_round(seed: int) -> None:
        cupy.add(ramp, seed, out=data[:COUNT])
        exchange.queue(stream.ptr)
        stream.synchronize()

    exchange.check(run_round, lambda seed: bool(cupy.array_equal(data[COUNT:], ramp + seed)))


{"torch": with_torch, "cupy": with_cupy}[sys.argv[1]](sys.argv[2], sys.argv[3])
