/* The kernel of put_signal.py in CUDA C. A block puts from offset 0 to `inbox`, and waits for the answer. */
#include <ferry/device.h>

extern "C" __global__ void ping(ferry_port port, ferry_ref ref, int *status, int inbox, int bytes, int rank,
                                int rounds)
{
    const bool waits = ferry_block().member == 0;
    int worst = FERRY_OK;
    for (int round = 0; round < rounds; round++) {
        if (rank == 1 && waits)
            worst |= ferry_wait(&port, 1);
        worst |= ferry_put_signal_block(&port, ref, inbox, ref, 0, bytes);
        if (rank == 0 && waits)
            worst |= ferry_wait(&port, 1);
    }
    if (waits)
        *status = worst;
}
