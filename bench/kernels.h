/* The benchmarks' kernels. */
#ifndef FERRY_BENCH_KERNELS_H
#define FERRY_BENCH_KERNELS_H

#include "harness/kernel.h"

/* Every worker signals every peer `iters` times. Then the workers wait for all that the peers sent. */
DECLARE_KERNEL(signal_peers)
{
    ferry_port_table ports;
    int peer_step;     /* every so many ranks may have ports */
    unsigned channels; /* to each peer */
    uint64_t iters;
    ferry_ref data;
    uint64_t payload, slots, landing; /* worker w puts slot w % slots to `landing` plus that slot */
    uint64_t *seen;                   /* by worker */
    int *statuses;
};

/* Leaves FERRY_AGAIN if no port has a signal left to consume. */
DECLARE_KERNEL(find_leftovers)
{
    ferry_port_table ports;
    int *status;
};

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

/* Each trigger holds its worker's id and its number, for a consumer to check. */
DECLARE_KERNEL(fill_ring)
{
    struct ferry_fifo fifo;
    uint64_t iters;
    int *statuses;
};

/* The floor under any proxy: a fence, a store to host memory, and a poll for the host's echo. */
DECLARE_KERNEL(bare_round_trip)
{
    uint64_t *call, *echo;
    uint64_t first_round, rounds, timeout_ns;
    uint64_t *source, *landed; /* NULL, or what the host copies ahead of its echo */
    uint64_t last_word;        /* of that copy. It and the first hold the round's number. */
    uint64_t *wrong;
    uint64_t *round_trips_ns;
    int *status;
};

#endif
