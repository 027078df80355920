/* Declares the kernels of ferry-bench bandwidth. */
#ifndef FERRY_BENCH_BANDWIDTH_TRANSFER_KERNELS_H
#define FERRY_BENCH_BANDWIDTH_TRANSFER_KERNELS_H

#include "bench/bandwidth/cell.h"

/* The channels to each peer. A signal waits for the puts ahead of it, so each kind has its own. */
enum { CHANNEL_READY, CHANNEL_GO, CHANNEL_STOP, CHANNEL_DATA, CHANNELS_A_PEER = CHANNEL_DATA + 2 };

enum { SOURCE_STEP = 256, SOURCE_STEPS = 61 };

/* Each repeat reads from further on in the source, so that an earlier one cannot pass for the last. */
FERRY_FN uint64_t source_offset(uint64_t repeat)
{
    return repeat % SOURCE_STEPS * SOURCE_STEP;
}

/* The region is in parts of one size: the source, and then the destinations. */
FERRY_FN uint64_t destination_offset(uint64_t part_bytes, unsigned destination)
{
    return (1 + (uint64_t)destination) * part_bytes;
}

struct transfer_result {
    uint64_t repeats, took_ns;
};

/* Worker w repeats the cell's copy `first` + w. The worker of copy 0 also starts and stops the others. */
DECLARE_KERNEL(run_transfers)
{
    ferry_port_table ports;
    ferry_port to_team; /* for the multicast pattern */
    ferry_ref data;
    struct cell cell;
    unsigned first;
    bool others_interfere; /* they repeat theirs from before copy 0 starts until it has ended */
    uint64_t bytes, part_bytes, iters;
    struct transfer_result *results; /* by copy */
    int *statuses;                   /* by worker */
};

enum span_step { SPAN_FILL, SPAN_CLEAR, SPAN_CHECK };

/* Goes over `bytes` a word at a time. They stand for a sender's data, from `offset` on. */
DECLARE_KERNEL(span_verifier)
{
    enum span_step step;
    uint64_t *words;
    uint64_t bytes, offset;
    uint64_t seed;   /* one for each run and sender */
    uint64_t *wrong; /* by worker */
};

#endif
