"""Passes CuPy arrays round a ring of ranks, from a kernel that is compiled at run time:

ferry-run mpirun -np 2 --bind-to none python3 examples/cupy/ring.py
"""

import cupy  # type: ignore[import-not-found]
import ferry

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

# This chooses the rank's GPU and makes it current, so it comes before CuPy's first call.
with ferry.Communicator() as comm:
    previous = (comm.rank - 1) % comm.size
    kernel = cupy.RawKernel(SOURCE, "pass_on", options=(f"-I{ferry.get_include()}",))
    kernel.compile()

    data, status = cupy.zeros((2, COUNT), cupy.int32), cupy.zeros(1, cupy.int32)
    region = comm.share(data)
    to_next = comm.channel((comm.rank + 1) % comm.size)
    to_previous = comm.channel(previous) if comm.size > 2 else to_next

    count, rank = cupy.int32(COUNT), cupy.int32(comm.rank)
    kernel((1,), (THREADS,), (to_next.port, to_previous.port, region.ref, data, count, rank, status))
    assert int(status[0]) == 0, f"the kernel's status is {status[0]}"
    assert (data[1] == previous * COUNT + cupy.arange(COUNT)).all(), "the array is wrong"
    print(f"rank {comm.rank}: right, with the array of rank {previous}")
