/* Declares the kernels with which stuck.c blocks the driver. */
#ifndef FERRY_TEST_STUCK_KERNELS_H
#define FERRY_TEST_STUCK_KERNELS_H

#include "harness/kernel.h"

struct wait_state {
    uint64_t started, go, over;
    int bare_status, status;
};

/*
 * Worker 0 waits for `go`. Then it sends itself a put or an inline value with a signal, and while that may be
 * stuck a bare signal on another channel. The other workers only occupy their SMs.
 */
DECLARE_KERNEL(wait_for_copy)
{
    ferry_port bare, port;
    ferry_ref data;
    uint64_t bytes; /* 8 go inline */
    struct wait_state *state;
};

/* The first is loaded by the time that it is needed, and the second never before. */
DECLARE_KERNEL(queued)
{
    int unused;
};

DECLARE_KERNEL(never_launched)
{
    int unused;
};

#endif
