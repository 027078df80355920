/* Declares the kernels of the abort, exit and soak tests. */
#ifndef FERRY_TEST_ENDINGS_KERNELS_H
#define FERRY_TEST_ENDINGS_KERNELS_H

#include "harness/kernel.h"

enum wait_kind {
    BY_WAIT,
    BY_WAIT_UNTIL,
    BY_WORD_WAIT,
    BY_FLUSH,
    BY_PUSH, /* until the FIFO is full, and then a flush */
    BY_MEMORY_WAIT,
    BY_PACKETS_WAIT,
    BY_TEAM_BARRIER,
    BY_OTHER_PEER, /* once `go` is set, exchanges signals with another peer */
    WAIT_KINDS
};

/* In host memory. */
struct progress {
    ferry_packet nothing; /* stays zero */
    uint64_t go, pushes;
    uint64_t started[WAIT_KINDS], ended[WAIT_KINDS];
    int statuses[WAIT_KINDS];
};

/*
 * Worker w makes a wait of kind w, which is never satisfied. The handler blocks each channel that it is
 * called on.
 */
DECLARE_KERNEL(wait_every_kind)
{
    unsigned kinds; /* a bit for each kind of wait to make */
    ferry_port waiting, flushing, pushing, other_peer;
    ferry_memory_port memory;
    ferry_team_port team;
    ferry_handler blocker;
    ferry_ref staged, direct;    /* copies to the first need the peer's proxy, and to the second the driver */
    uint64_t rank, staged_bytes; /* each rank has that much of the first, and 16 bytes of the second */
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
