/* The kernels for memory channels. Each leaves a status and a count for every worker. */
#ifndef FERRY_TEST_MEMORY_KERNELS_H
#define FERRY_TEST_MEMORY_KERNELS_H

#include "test/conformance/kernels.h"

struct verdict {
    int status;
    uint64_t count;
};

/* A rank's region is an outbox, an inbox and a place for what it gets, each of this size. */
enum { BOX_BYTES = 40000, PACKETS_AT = 3 * BOX_BYTES, MEMORY_REGION_BYTES = PACKETS_AT + 4 * BOX_BYTES };

/*
 * Both ranks send new data of another length and alignment each round, by a put and a signal or by packets,
 * and count the wrong bytes, those beside it too. Odd rounds go by warps, and even ones by the block.
 */
DECLARE_KERNEL(trade_in_memory)
{
    ferry_memory_port port;
    unsigned char *base;
    uint64_t rank, rounds;
    bool by_packets;
    struct verdict *verdicts;
};

/* Every worker takes the step `times` times, and counts its successes. `own` is the local side of a copy. */
enum { PACKETS_PUT = LOAD + 1, PACKETS_WAIT };

DECLARE_KERNEL(step_in_memory)
{
    ferry_memory_port port;
    int verb;
    uint64_t offset, bytes, value, timeout_ms, times;
    unsigned char *own;
    struct verdict *verdicts;
};

#endif
