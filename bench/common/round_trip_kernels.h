/* Declares the kernel that times bare round trips to a host thread. */
#ifndef FERRY_BENCH_COMMON_ROUND_TRIP_KERNELS_H
#define FERRY_BENCH_COMMON_ROUND_TRIP_KERNELS_H

#include "harness/kernel.h"

/* The lower bound for any proxy: a fence, a store to host memory, and a poll for the host's echo. */
DECLARE_KERNEL(bare_round_trip)
{
    uint64_t *call, *echo;
    uint64_t first_round, rounds, timeout_ns;
    uint64_t *source, *received; /* NULL, or what the host copies ahead of its echo */
    uint64_t last_word;          /* of that copy. It and the first hold the round's number. */
    uint64_t *wrong;
    uint64_t *round_trips_ns;
    int *status;
};

#endif
