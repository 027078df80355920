/* Planning algorithms/one_shot_rails.h: when one network hop pays, and how much a shot carries. */
#include "collective/plan/steps.h"

enum {
    /* A longer call gains more by overlapping the islands' work with the network's. */
    MOST_CALL_BYTES = 256 << 10,
    /* From one rank to all islands. The hierarchical algorithm sends less, in two hops. */
    MOST_SENT_BYTES = 256 << 10,
    /* Each block sends messages of its own, so a call takes few. */
    BLOCK_BYTES = 64 << 10,
};

static uint32_t widening(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    return ferry_plan_widens(coll, args) ? 4 / ferry_element_bytes(args->type) : 1;
}

/* The most that a block moves with one shot. */
static uint64_t round_bytes(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const struct ferry_dev_comm *dev = &coll->dev;
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a narrow float has fewer than 4 bytes */
    const uint64_t slice_bytes = (dev->rail_slots.part_bytes - FERRY_SIGNATURE_BYTES) / widening(coll, args);
    return MIN(slice_bytes / FERRY_LINE_BYTES * FERRY_LINE_BYTES * dev->owners, dev->scratch_bufs.part_bytes);
}

bool ferry_one_shot_rails_is_best(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const struct ferry_dev_comm *dev = &coll->dev;
    return args->kind == FERRY_ALLREDUCE && dev->islands <= FERRY_MAX_SHOT_ISLANDS &&
           args->bytes <= MIN(coll->rail_blocks * round_bytes(coll, args), MOST_CALL_BYTES) &&
           args->bytes / dev->owners * widening(coll, args) * (dev->islands - 1) <= MOST_SENT_BYTES;
}

void ferry_one_shot_rails_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const uint64_t bytes = MAX(args->bytes, 1);
    args->widens = ferry_plan_widens(coll, args);
    args->round_bytes = round_bytes(coll, args);
    const uint64_t blocks = MIN(ferry_divide_up(bytes, MIN(args->round_bytes, BLOCK_BYTES)), most_blocks);
    args->block_bytes = ferry_round_up(ferry_divide_up(bytes, blocks), FERRY_LINE_BYTES);
    plan->blocks = (uint32_t)ferry_divide_up(bytes, args->block_bytes);
    plan->threads = FERRY_COLL_THREADS;
}
