/* Declares the kernels of ferry-bench put. */
#ifndef FERRY_BENCH_PUT_PUT_KERNELS_H
#define FERRY_BENCH_PUT_PUT_KERNELS_H

#include "bench/options/flags.h"
#include "harness/kernel.h"

/* Copy n takes source slot n % slots to a slot of its own at `dst_offset`, in blocks. */
struct copy_plan {
    enum put_op op;
    uint64_t bytes, blocks, dst_offset;
    uint64_t slots; /* a power of two, if they are posted or shuffled */
};

/* Each of at most PUT_THREADS workers posts `iters` copies, and flushes. */
DECLARE_KERNEL(post_copies)
{
    ferry_port port;
    ferry_ref data;
    const unsigned char *base; /* of `data`, for inline puts */
    enum crew_kind crew;
    struct copy_plan plan;
    uint64_t iters;
    int *statuses;
};

/* The same for more workers. It takes post_copies_arguments. */
DECLARE_KERNEL(post_widely)
{
    struct post_copies_arguments copies;
};

/* The same copies, each made by a warp or by the block. It takes post_copies_arguments. */
DECLARE_KERNEL(post_by_crews)
{
    struct post_copies_arguments copies;
};

enum slot_step { SLOTS_FILL, SLOTS_CLEAR, SLOTS_CHECK };

/* Goes over every byte: fills the source, clears the destination, or checks that, gaps included. */
DECLARE_KERNEL(slot_verifier)
{
    enum slot_step step;
    struct copy_plan plan;
    unsigned char *base;
    uint64_t run;    /* each has other bytes */
    uint64_t copies; /* slots beyond these stay clear */
    uint64_t *wrong; /* by worker */
};

#endif
