/* Declares the kernel of ferry-bench latency over a memory channel. */
#ifndef FERRY_BENCH_LATENCY_MEMORY_KERNELS_H
#define FERRY_BENCH_LATENCY_MEMORY_KERNELS_H

#include "bench/latency/ping_kernels.h"

/*
 * ping_pong, run by one block on a GPU or one thread on the CPU. Packets arrive behind the destination,
 * and are unpacked into it. `pingpong.status` is written only on a failure.
 */
DECLARE_KERNEL(memory_ping_pong)
{
    ferry_memory_port port;
    struct ping_pong_arguments pingpong;
    bool in_packets;
};

#endif
