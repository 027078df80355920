/* Declares the kernels of ferry-bench latency and idle over a port channel. */
#ifndef FERRY_BENCH_LATENCY_PING_KERNELS_H
#define FERRY_BENCH_LATENCY_PING_KERNELS_H

#include "harness/kernel.h"

/* A put's first and last byte, and all of an inline one, say which round it belongs to. */
FERRY_FN uint64_t ping_stamp(uint64_t round)
{
    return (round % 251 + 1) * 0x0101010101010101;
}

enum ping_role { PING_FIRST, PING_SECOND, PING_SELF };

/* Sends `bytes` and a signal back and forth. The region has a source and then a destination, `half` apart. */
DECLARE_KERNEL(ping_pong)
{
    ferry_port port;
    enum ping_role role;
    uint64_t first_round, rounds;
    uint64_t gap_ns, gap_step_ns; /* the pause before a round, and how much longer each next one is */
    ferry_ref data;
    unsigned char *base;
    uint64_t half, bytes;
    uint64_t *round_trips_ns;
    uint64_t *wrong;
    int *status;
};

/* The same with each put made by the launch's one warp, or its one block. They take ping_pong_arguments. */
DECLARE_KERNEL(warp_ping_pong)
{
    struct ping_pong_arguments pingpong;
};

DECLARE_KERNEL(block_ping_pong)
{
    struct ping_pong_arguments pingpong;
};

#endif
