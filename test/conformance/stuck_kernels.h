/* Declares the kernels with which stuck.c blocks the driver. */
#ifndef FERRY_TEST_STUCK_KERNELS_H
#define FERRY_TEST_STUCK_KERNELS_H

#include "harness/kernel.h"

enum way_to_wait { BY_WAIT, BY_POLL, BY_FLUSH, BY_TICKET_TEST, BY_WORD_WAIT, WAYS_TO_WAIT };

/* A put from the start of a region to the peer's, at `bytes`. 8 bytes go inline. */
struct transfer {
    ferry_ref data;
    uint64_t bytes;
    enum way_to_wait way;
    int status;
};

enum { MOST_TRANSFERS = 64 };

struct wait_state {
    uint64_t started, go, over;
    unsigned count;
    struct transfer transfers[MOST_TRANSFERS];
};

/* Worker 0 waits for `go`, and exchanges each transfer with the peer. The others only occupy their SMs. */
DECLARE_KERNEL(wait_for_copies)
{
    ferry_port port;
    ferry_ref words;
    const ferry_u64 *word;
    struct wait_state *state;
};

enum { RACED_WORDS = 8192 };

struct race_memory {
    ferry_u64 source[RACED_WORDS], target[RACED_WORDS];
    ferry_u64 adds, signalled;
};

/*
 * The first warp puts and adds to its own rank and flushes. It then checks the memory, and clears the target.
 * The other blocks keep the copy kernel from starting for `busy_ns`.
 */
DECLARE_KERNEL(race_with_launch)
{
    ferry_port port;
    ferry_ref data;
    struct race_memory *memory;
    uint64_t round, busy_ns;
    ferry_u64 *errors;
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
