// A short call spends much of its time fetching instructions, so the usual ones have kernels with no choices
// in them.
#define ONLY_PLAIN_SUMS 1
#include "host_packets.h"
#include "kernel.h"

#define PLAIN_SUM(name, type)                                                                                \
    BOTH_ALGORITHMS(name, FERRY_ALLREDUCE, type)                                                             \
    COLLECTIVE_OF(FERRY_DENSE_THREADS, ferry_##name##_dense, (run_dense<type, true>), FERRY_ALLREDUCE, type) \
    COLLECTIVE(ferry_##name##_host, run_host_packets<type>, FERRY_ALLREDUCE, type)

FERRY_EACH_PLAIN_SUM(PLAIN_SUM)
