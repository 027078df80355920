"""Passes CuPy arrays round a ring of ranks, from a kernel that is compiled at run time:

tools/with-mps mpirun -np 2 python3 examples/cupy/ring.py build/src/libferry.so include
"""

import argparse
import ctypes
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import cupy  # type: ignore[import-not-found]
import numpy

COUNT, THREADS = 1 << 16, 256

# data[0] goes to data[1] of the next rank.
SOURCE = """
#include <ferry/device.h>

extern "C" __global__ void pass_on(ferry_port next, ferry_port previous, ferry_ref ref, int *data, int count,
                                   int rank, int *status)
{
    for (int i = threadIdx.x; i < count; i += blockDim.x)
        data[i] = rank * count + i;
    __syncthreads();
    if (threadIdx.x == 0) {
        const ferry_u64 bytes = count * sizeof(int);
        *status = ferry_put_signal(&next, ref, bytes, ref, 0, bytes);
        if (*status == FERRY_OK)
            *status = ferry_wait(&previous, 1);
    }
}
"""


class Port(ctypes.Structure):
    """docs/installing.md has the size of a ferry_port."""

    _fields_ = (("opaque", ctypes.c_uint64 * 23),)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("library", help="libferry.so")
parser.add_argument("include", type=Path, help="the folder that has ferry/device.h")
arguments = parser.parse_args()

ferry = ctypes.CDLL(arguments.library)
ferry.ferry_last_error.restype = ferry.ferry_status_name.restype = ctypes.c_char_p
ferry.ferry_region_ref.restype = ctypes.c_uint32
ferry.ferry_channel_port.restype = Port


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(ferry.ferry_last_error().decode())


def port_to(peer: int) -> numpy.ndarray[tuple[int, ...], numpy.dtype[numpy.void]]:
    """CuPy passes an array of one element by value."""
    channel = c_void_p()
    check(ferry.ferry_channel_open_sized(comm, peer, None, c_size_t(0), byref(channel)))
    return numpy.frombuffer(ferry.ferry_channel_port(channel), f"V{ctypes.sizeof(Port)}")


# This chooses the rank's GPU and makes it current, so it comes before CuPy's first call.
comm, region = c_void_p(), c_void_p()
check(ferry.ferry_comm_create(None, byref(comm)))
rank, size = ferry.ferry_comm_rank(comm), ferry.ferry_comm_size(comm)
previous = (rank - 1) % size

kernel = cupy.RawKernel(SOURCE, "pass_on", options=(f"-I{arguments.include.resolve()}",))
kernel.compile()
data, status = cupy.zeros((2, COUNT), cupy.int32), cupy.zeros(1, cupy.int32)
cupy.cuda.Device().synchronize()  # or the zeros could overwrite what a peer has put

check(ferry.ferry_region_share(comm, c_void_p(data.data.ptr), c_size_t(data.nbytes), byref(region)))
to_next = port_to((rank + 1) % size)
to_previous = port_to(previous) if size > 2 else to_next
ref = numpy.uint32(ferry.ferry_region_ref(region))

kernel((1,), (THREADS,), (to_next, to_previous, ref, data, numpy.int32(COUNT), numpy.int32(rank), status))
assert int(status[0]) == 0, ferry.ferry_status_name(int(status[0])).decode()
assert numpy.array_equal(data[1].get(), previous * COUNT + numpy.arange(COUNT)), "the array is wrong"
print(f"rank {rank}: right, with the array of rank {previous}")

check(ferry.ferry_region_release(region))
check(ferry.ferry_barrier(comm))  # CUDA wants the array freed only after the peers have unmapped it
check(ferry.ferry_comm_destroy(comm))
