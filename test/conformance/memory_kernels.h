/* Declares the kernels of the memory channel tests. Each leaves a status and a count for every worker. */
#ifndef FERRY_TEST_MEMORY_KERNELS_H
#define FERRY_TEST_MEMORY_KERNELS_H

#include "test/conformance/kernels.h"

struct worker_result {
    int status;
    uint64_t count;
};

/* A rank's region is a send buffer, a receive buffer and a buffer for gets, each of this size. */
enum {
    BUFFER_BYTES = 40000,
    PACKETS_AT = 3 * BUFFER_BYTES,
    MEMORY_REGION_BYTES = PACKETS_AT + 4 * BUFFER_BYTES
};

/*
 * Both ranks send new data of another length and alignment each round, by a put and a signal or by packets,
 * and count the wrong bytes, those beside it too. Odd rounds go by warps, and even ones by the block.
 */
DECLARE_KERNEL(exchange_in_memory)
{
    ferry_memory_port port;
    unsigned char *base;
    uint64_t rank, rounds;
    bool by_packets;
    struct worker_result *results;
};

/* Every worker takes the step `times` times, and counts its successes. `own` is the local side of a copy. */
enum { PACKETS_PUT = LOAD + 1, PACKETS_WAIT };

DECLARE_KERNEL(step_in_memory)
{
    ferry_memory_port port;
    int op;
    uint64_t offset, bytes, value, timeout_ms, times;
    unsigned char *own;
    struct worker_result *results;
};

#endif
