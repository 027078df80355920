"""One of two ranks that exchange a framework's arrays through Ferry: tensors.py FRAMEWORKS VARIANT WAY."""

import ctypes
import importlib
import sys
from collections.abc import Callable
from ctypes import byref, c_char, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from programs import BUILD, SOURCE

WAYS = ["none", "address", "shared-memory", "legacy-ipc", "descriptor", "fabric", "pool", "staged", "network"]
COUNT = 30_000_001  # several of PyTorch's segments, and no whole number of anything
HALF = c_uint64(4 * COUNT)

# It posts only once the host has had time to enter its next call.
KERNEL = """
#include <ferry/device.h>

extern "C" __global__ void exchange(ferry_port port, ferry_ref ref, ferry_u64 to_offset, ferry_u64 bytes,
                                    int *status)
{
    for (const ferry_u64 start_ns = ferry_now_ns(); ferry_now_ns() - start_ns < 200000000;)
        continue;
    *status = ferry_put_signal(&port, ref, to_offset, ref, 0, bytes);
    if (*status == FERRY_OK)
        *status = ferry_wait(&port, 1);
    if (*status == FERRY_OK)
        *status = ferry_flush(&port);
}
"""


class Port(ctypes.Structure):
    _fields_ = (("opaque", c_uint64 * 23),)


ferry = ctypes.CDLL(str(BUILD / "src/libferry.so"))
ferry.ferry_last_error.restype = ctypes.c_char_p
ferry.ferry_region_ref.restype = c_uint32
ferry.ferry_channel_port.restype = Port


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


def with_torch_and_kernel(variant: str, way: str) -> None:
    """A kernel that posts and waits, followed by calls that block the driver until it has ended."""
    torch: Any = importlib.import_module("torch")
    cupy: Any = importlib.import_module("cupy")  # only to compile and launch the kernel
    numpy: Any = importlib.import_module("numpy")
    count, far = {"short": 256, "long": 1 << 20}[variant], 1 << 24
    data = torch.zeros(2 * COUNT, dtype=torch.int32, device="cuda")
    status = torch.zeros(1, dtype=torch.int32, device="cuda")
    sent, received, ramp = data[:count], data[far : far + count], torch.arange(count, dtype=torch.int32)
    torch.cuda.synchronize()
    exchange = Exchange(data.data_ptr(), way)
    port = numpy.frombuffer(ferry.ferry_channel_port(exchange.channel), f"V{ctypes.sizeof(Port)}")
    numbers = (numpy.uint64(number) for number in (4 * far, 4 * count, status.data_ptr()))
    arguments = (port, numpy.uint32(exchange.ref.value), *numbers)
    kernel = cupy.RawKernel(KERNEL, "exchange", options=(f"-I{SOURCE / 'include'}",))
    kernel.compile()
    sequels: dict[str, Callable[[], object]] = {
        "cpu()": received.cpu,
        "item()": status.item,
        "a first launch": lambda: received.float().tanh(),
        "a free": torch.cuda.empty_cache,
    }
    for number, (name, sequel) in enumerate(sequels.items(), 1):
        sent.copy_(ramp + 10 * number + exchange.rank)
        status.fill_(1)
        torch.empty(64 << 20, dtype=torch.uint8, device="cuda")  # leaves the allocator a segment to free
        torch.cuda.synchronize()
        call("barrier", exchange.comm)
        kernel((1,), (1,), arguments)  # both frameworks use the default stream
        sequel()
        torch.cuda.synchronize()
        assert status.item() == 0, (name, status.item())
        assert torch.equal(received.cpu(), ramp + 10 * number + 1 - exchange.rank), name
    call("barrier", exchange.comm)
    call("comm_destroy", exchange.comm)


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


programs = {"torch": with_torch, "torch+cupy": with_torch_and_kernel, "cupy": with_cupy}
programs[sys.argv[1]](sys.argv[2], sys.argv[3])
