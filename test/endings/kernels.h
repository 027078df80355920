/* The kernels of the cases for endings. */
#ifndef FERRY_TEST_ENDINGS_KERNELS_H
#define FERRY_TEST_ENDINGS_KERNELS_H

#include "harness/kernel.h"

enum way {
    BY_WAIT,
    BY_WAIT_UNTIL,
    BY_WORD_WAIT,
    BY_FLUSH,
    BY_PUSH, /* until the FIFO is full, and then a flush */
    BY_MEMORY_WAIT,
    BY_PACKETS_WAIT,
    BY_TEAM_BARRIER,
    BY_BYSTANDER, /* at the cue, swaps signals with another peer */
    WAYS
};

/* In host memory. */
struct progress {
    ferry_packet nothing; /* stays zero */
    uint64_t cue, pushes;
    uint64_t started[WAYS], ended[WAYS];
    int statuses[WAYS];
};

/* Worker w waits in way w, for what never comes. The handler holds back the channels that it is called on. */
DECLARE_KERNEL(wait_every_way)
{
    unsigned ways; /* a bit for each to take */
    ferry_port waiting, flushing, pushing, bystander;
    ferry_memory_port memory;
    ferry_team_port team;
    ferry_handler holder;
    ferry_ref far, near; /* memory that takes the peer's help to reach, and memory that takes the driver's */
    uint64_t rank, far_bytes; /* each rank has that much of the first, and 16 bytes of the second */
    uint64_t pushes;
    struct progress *progress;
};

/* Runs until the word is set, or for a minute. */
DECLARE_KERNEL(hold_stream)
{
    const uint64_t *release;
};

/*
 * In each round every sending worker stamps `rows` words, posts a trigger for each, and signals. Every
 * checking worker reads the same words, and one answers. `width` workers in a row have adjacent words.
 */
DECLARE_KERNEL(soak)
{
    ferry_port port;
    ferry_ref region;
    uint64_t *words; /* one more for each worker than the rows take */
    bool sends;
    uint64_t first_round, rounds, rows, width;
    uint64_t *wrong; /* by worker */
    int *statuses;
};

#endif
