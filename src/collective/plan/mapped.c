/* Planning the algorithms of one island with peer access: algorithms/one_shot.h and rounds.h. */
#include "collective/plan/steps.h"

enum {
    /* One shot is quicker while all ranks' data together is no more than this. */
    GPU_ONE_SHOT_BYTES = 512 << 10,
    GPU_OTHER_ONE_SHOT_BYTES = 1 << 20, /* in the kinds but allreduce */
    CPU_ONE_SHOT_BYTES = 32 << 10,
    /* Packets double the second shot's traffic, but save a fence and a barrier. */
    MOST_GATHERED_BY_PACKETS = 1 << 20,
    /* Of a call that suits dense packets. Between two ranks, they overtake one shot at about this size. */
    MOST_ONE_SHOT_BESIDE_DENSE = 192 << 10,
    MOST_DENSE_BYTES = 1 << 20,
    ONE_SHOT_BLOCK_BYTES = 1 << 10, /* a call takes one block for each so many bytes */
    /* With more ranks on a GPU, a reduction uses half of each scratch buffer, to stay in the cache. */
    RANKS_WITH_WHOLE_BUFS = 2,
    /* What one round of all ranks on a GPU may put in the scratch buffers, and still find in the cache. */
    CACHED_ROUND_BYTES = 24 << 20,
    BYTES_IN_FLIGHT = 64 << 10, /* of a block that copies */
    /* A shorter copy mostly waits for its first load. */
    LEAST_COPY_BYTES = 32 << 10,
};

static bool suits_dense_packets(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    return coll->dense.part_bytes > 0 && ferry_is_plain_sum(args) && args->bytes > 0 &&
           args->bytes % sizeof(ferry_vector) == 0 &&
           args->bytes <= MIN(MOST_DENSE_BYTES, (uint64_t)coll->blocks * FERRY_DENSE_BLOCK_BYTES);
}

enum ferry_algorithm ferry_mapped_best_algorithm(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t total = args->bytes * coll->dev.size;
    /* Dense packets need no barrier, so they go before multicast too. */
    if (suits_dense_packets(coll, args) &&
        (total > GPU_ONE_SHOT_BYTES || args->bytes > MOST_ONE_SHOT_BESIDE_DENSE))
        return FERRY_ALGORITHM_TWO_SHOT;
    if (args->kind == FERRY_ALLREDUCE && total <= (on_gpu ? GPU_ONE_SHOT_BYTES : CPU_ONE_SHOT_BYTES))
        return FERRY_ALGORITHM_ONE_SHOT;
    /* On a CPU, one shot would save the other kinds no fence. */
    if (args->kind != FERRY_ALLREDUCE && args->kind != FERRY_BARRIER && on_gpu &&
        total <= GPU_OTHER_ONE_SHOT_BYTES)
        return FERRY_ALGORITHM_ONE_SHOT;
    return ferry_gains_by_multicast(coll) ? FERRY_ALGORITHM_MULTICAST : FERRY_ALGORITHM_TWO_SHOT;
}

void ferry_one_shot_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    const uint64_t part_bytes = coll->dev.packets.part_bytes;
    const uint64_t threads = FERRY_COLL_THREADS - FERRY_HEADER_THREADS;
    const uint64_t most = ferry_coll_is_on_gpu(coll)
                              ? ferry_clamp(part_bytes / 2, 1, threads * sizeof(ferry_vector))
                              : part_bytes;
    ferry_divide_among_blocks(plan, ONE_SHOT_BLOCK_BYTES, most_blocks, FERRY_WARP_BYTES);
    plan->args.round_bytes = ferry_clamp(plan->args.block_bytes, 1, most);
    plan->threads =
        (uint32_t)ferry_divide_up(plan->args.round_bytes, FERRY_WARP_BYTES) * 32 + FERRY_HEADER_THREADS;
}

/* ---- In rounds ---- */

/* Whether every GPU with multicast reduces these in the switch. try_switch() is the kernels' side of it. */
static bool switch_reduces(const struct ferry_coll_args *args)
{
    if (args->type < FERRY_I32 || args->type == FERRY_E4M3 || args->type == FERRY_E5M2)
        return false;
    if (args->reduction == FERRY_MIN || args->reduction == FERRY_MAX)
        return args->type < FERRY_F32;
    return args->reduction == FERRY_SUM || (args->reduction == FERRY_AVERAGE && args->type >= FERRY_F32);
}

/* Narrows the use of multicast within one island to where it saves traffic. */
static void choose_multicast_forms(const ferry_coll *coll, struct ferry_coll_args *args)
{
    const uint64_t part_bytes = coll->dev.scratch_bufs.part_bytes / coll->dev.size;
    args->spreads_input =
        args->kind == FERRY_BROADCAST || (args->kind == FERRY_ALLGATHER && part_bytes >= LEAST_COPY_BYTES);
    /* The root reduces alone with it, and would otherwise load from every member. */
    if (args->kind == FERRY_REDUCE && !switch_reduces(args))
        args->reduces_by_multicast = false;
}

/* The most that each block may put in each of `parts` parts of its scratch buffer, to stay in the cache. */
static uint64_t cached_part_bytes(const ferry_coll *coll, uint32_t parts)
{
    const uint64_t all_parts = MAX((uint64_t)coll->gpu_ranks * coll->blocks * parts, 1);
    return MAX(CACHED_ROUND_BYTES / all_parts / BYTES_IN_FLIGHT, 1) * BYTES_IN_FLIGHT;
}

static uint64_t island_round_bytes(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const uint32_t size = coll->dev.size;
    const uint64_t whole = coll->dev.scratch_bufs.part_bytes;
    const uint64_t part = whole / size / FERRY_LINE_BYTES * FERRY_LINE_BYTES;
    if (args->kind == FERRY_ALLTOALL)
        return MIN(part, cached_part_bytes(coll, size - 1));
    if (ferry_kind_scatters(args->kind) || (args->kind == FERRY_ALLGATHER && args->spreads_input))
        return part;
    if (args->kind == FERRY_REDUCE && size > 2)
        return MIN(whole, cached_part_bytes(coll, 1));
    if (ferry_kind_reduces(args->kind) && coll->gpu_ranks > RANKS_WITH_WHOLE_BUFS)
        return ferry_round_up(whole / 2, FERRY_LINE_BYTES);
    return whole;
}

/*
 * The blocks' slices of a broadcast go round the members other than the root. This finds the fewest for each
 * block with which no member sends a tenth more than the root.
 */
static uint8_t count_relays(const struct ferry_plan *plan, uint32_t others)
{
    const uint64_t most = MIN(plan->args.block_bytes, plan->args.round_bytes) / LEAST_COPY_BYTES;
    uint64_t relays = 1;
    while (relays < most &&
           10 * ferry_divide_up(relays * plan->blocks, others) * (others - 1) > 11 * relays * plan->blocks)
        relays++;
    return (uint8_t)relays;
}

/* A block's share arrives once between two ranks, and otherwise as slices and again as their sums. */
static bool fits_dense_part(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const uint64_t slices = coll->dev.size == 2 ? 0 : coll->dev.size * args->slice_bytes;
    return args->block_bytes <= FERRY_DENSE_BLOCK_BYTES &&
           slices + args->block_bytes <= coll->dense.part_bytes;
}

void ferry_rounds_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const struct ferry_dev_comm *dev = &coll->dev;
    if (plan->algorithm == FERRY_ALGORITHM_MULTICAST)
        choose_multicast_forms(coll, args);
    args->round_bytes = island_round_bytes(coll, args);
    args->outgrows_cache = ferry_outgrows_cache(coll, plan);
    ferry_divide_among_blocks(plan, FERRY_ROUNDS_BLOCK_BYTES, most_blocks, FERRY_LINE_BYTES);
    if (args->kind == FERRY_BROADCAST && dev->size > 2)
        args->relays = count_relays(plan, dev->size - 1);
    args->slice_bytes = ferry_round_up(ferry_divide_up(args->block_bytes, dev->owners), FERRY_LINE_BYTES);
    args->gathers_by_packets = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT &&
                               args->bytes <= MOST_GATHERED_BY_PACKETS &&
                               args->bytes % sizeof(ferry_vector) == 0 &&
                               args->slice_bytes <= ferry_clamp(dev->packets.part_bytes / 2, 0,
                                                                FERRY_COLL_THREADS * sizeof(ferry_vector));
    args->sums_densely = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT && suits_dense_packets(coll, args) &&
                         fits_dense_part(coll, args);
    args->dense = coll->dense;
    plan->threads = FERRY_COLL_THREADS;
}
