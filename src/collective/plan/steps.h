/* The steps of ferry_plan_make(), and what they share. */
#ifndef FERRY_COLLECTIVE_PLAN_STEPS_H
#define FERRY_COLLECTIVE_PLAN_STEPS_H

#include <ferry/detail/number.h>

#include "collective/coll.h"

enum {
    FERRY_WARP_BYTES = 32 * sizeof(ferry_vector),
    FERRY_ROUNDS_BLOCK_BYTES = 8 << 10, /* a call with barriers takes one block for each so many bytes */
    /* About Hopper's L2 cache. All inputs and outputs on the GPU count against it, in place too. */
    FERRY_CACHED_BYTES = 48 << 20,
};

static inline bool ferry_kind_reduces(enum ferry_collective_kind kind)
{
    return kind <= FERRY_REDUCE_SCATTER;
}

static inline bool ferry_kind_has_root(enum ferry_collective_kind kind)
{
    return kind == FERRY_REDUCE || kind == FERRY_BROADCAST || kind == FERRY_GATHER || kind == FERRY_SCATTER;
}

/* Whether the input has a part for each rank. */
static inline bool ferry_kind_scatters(enum ferry_collective_kind kind)
{
    return kind == FERRY_REDUCE_SCATTER || kind == FERRY_ALLTOALL || kind == FERRY_SCATTER;
}

/* Whether the output has a part from each. */
static inline bool ferry_kind_gathers(enum ferry_collective_kind kind)
{
    return kind == FERRY_ALLGATHER || kind == FERRY_ALLTOALL || kind == FERRY_GATHER;
}

/* Between two GPUs the switch saves no traffic. */
static inline bool ferry_gains_by_multicast(const ferry_coll *coll)
{
    return coll->dev.scratch.buffers.multicast && coll->dev.scratch.size > 2;
}

static inline bool ferry_outgrows_cache(const ferry_coll *coll, const struct ferry_plan *plan)
{
    return (plan->input.bytes + plan->output.bytes) * coll->gpu_ranks > FERRY_CACHED_BYTES;
}

static inline void ferry_divide_among_blocks(struct ferry_plan *plan, uint64_t wanted_bytes,
                                             uint32_t most_blocks, uint64_t grain)
{
    const uint64_t bytes = plan->args.bytes > 0 ? plan->args.bytes : 1;
    const uint64_t blocks = ferry_clamp(ferry_divide_up(bytes, wanted_bytes), 1, most_blocks);
    plan->args.block_bytes = ferry_round_up(ferry_divide_up(bytes, blocks), grain);
    plan->blocks = (uint32_t)ferry_divide_up(bytes, plan->args.block_bytes);
}

/* ---- check.c ---- */

/* Also fills in the call's bytes and spans. `forced` is the algorithm that it must use, if any. */
int ferry_plan_check(const ferry_coll *coll, const ferry_collective *call, enum ferry_algorithm forced,
                     struct ferry_plan *plan);

/* ---- mapped.c. Each *_shape() divides a call among blocks, threads and rounds. ---- */

enum ferry_algorithm ferry_mapped_best_algorithm(const ferry_coll *coll, const struct ferry_coll_args *args);
void ferry_one_shot_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan);
void ferry_rounds_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan);

/* ---- on_host.c ---- */

enum ferry_algorithm ferry_on_host_best_algorithm(const ferry_coll *coll, const struct ferry_coll_args *args);
void ferry_on_host_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan);

/* ---- hierarchical.c ---- */

/* Whether the partial results that cross between islands are f32, where the call's type is narrower. */
bool ferry_plan_widens(const ferry_coll *coll, const struct ferry_coll_args *args);

void ferry_hierarchical_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan);

/* ---- one_shot_rails.c ---- */

/* Whether an allreduce among several islands is quicker with one shot. */
bool ferry_one_shot_rails_is_best(const ferry_coll *coll, const struct ferry_coll_args *args);

void ferry_one_shot_rails_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan);

/* ---- placement.c ---- */

/* Sets `placement` if the call can run straight between team buffers. */
void ferry_plan_place_buffers(const ferry_coll *coll, struct ferry_plan *plan, bool needs_multicast);

#endif
