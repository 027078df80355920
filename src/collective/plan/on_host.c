/* Planning the algorithms of one island in host memory: algorithms/through_host.h and host_packets.h. */
#include "collective/plan/steps.h"

enum {
    /*
     * Through host memory, a barrier takes about as long as a link needs for 256 KiB. So that is the least of
     * a step, and the most that one shot may read beyond what two would. Packets need no barrier, so their
     * second shot costs less, but they take more bytes.
     */
    HOST_BARRIER_BYTES = 256 << 10,
    HOST_PACKET_SHOT_BYTES = 96 << 10,
    MOST_AS_HOST_PACKETS = 256 << 10, /* twice that between two ranks, where no byte needs copies */
    STRIPS_OF_A_BLOCK = 4,
    /* Enough loads to fill PCIe 5. With more warps, the first loads would wait behind more stores. */
    STRIPS_ON_A_LINK = 320,
    HOST_STEPS = 32, /* the first and last use only one direction of the link */
};

static bool suits_host_packets(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    return ferry_coll_is_on_gpu(coll) && args->kind == FERRY_ALLREDUCE && args->reduction == FERRY_SUM &&
           args->type >= FERRY_F16 && args->type <= FERRY_F32 &&
           args->bytes <= (coll->dev.size == 2 ? 2U : 1U) * MOST_AS_HOST_PACKETS;
}

/* `spared` is what all ranks of an allreduce together read less with two shots. */
enum ferry_algorithm ferry_on_host_best_algorithm(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const uint64_t spared = args->bytes * (coll->dev.size - 1) * (coll->dev.size - 2);
    const uint64_t cost = suits_host_packets(coll, args) ? HOST_PACKET_SHOT_BYTES : HOST_BARRIER_BYTES;
    return args->kind <= FERRY_REDUCE && spared > cost ? FERRY_ALGORITHM_TWO_SHOT : FERRY_ALGORITHM_ONE_SHOT;
}

/*
 * `round_bytes` is the size of a row. Returns false if a block's strips do not fit in its parts for all
 * members, which make one buffer.
 */
static bool shape_host_packets(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const bool is_sliced = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT;
    const uint64_t ranks = coll->dev.size, row_bytes = (is_sliced ? ranks : 1) * FERRY_STRIP_DATA_BYTES;
    ferry_divide_among_blocks(plan, MAX(STRIPS_OF_A_BLOCK * FERRY_STRIP_DATA_BYTES, row_bytes), most_blocks,
                              row_bytes);
    const uint64_t rows = args->block_bytes / row_bytes;
    if (rows * (1 + is_sliced) * (ranks - 1) * FERRY_STRIP_BYTES > coll->dev.packets.part_bytes * ranks)
        return false;
    args->round_bytes = row_bytes;
    args->slice_bytes = is_sliced ? FERRY_STRIP_DATA_BYTES : 0;
    const uint64_t warps =
        ferry_clamp(STRIPS_ON_A_LINK / (coll->gpu_ranks * plan->blocks * (ranks - 1)), 1, rows);
    plan->threads = (uint32_t)MIN(warps * 32 + FERRY_HEADER_THREADS, FERRY_COLL_THREADS);
    return true;
}

/* `round_bytes` is the size of a chunk, and of a part of a scratch buffer. */
void ferry_on_host_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const bool is_sliced = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT;
    const uint64_t parts = is_sliced || ferry_kind_scatters(args->kind) ? coll->dev.size : 1;
    plan->by_host_packets = suits_host_packets(coll, args) && shape_host_packets(coll, most_blocks, plan);
    if (plan->by_host_packets)
        return;
    ferry_divide_among_blocks(plan, FERRY_ROUNDS_BLOCK_BYTES / (is_sliced ? 1 : parts), most_blocks,
                              FERRY_LINE_BYTES);
    if (is_sliced)
        args->slice_bytes = ferry_round_up(ferry_divide_up(args->block_bytes, parts), FERRY_LINE_BYTES);
    const uint64_t wanted = MAX((is_sliced ? args->slice_bytes : args->block_bytes) / HOST_STEPS,
                                HOST_BARRIER_BYTES / (plan->blocks * parts));
    const uint64_t room = coll->dev.scratch_bufs.part_bytes / (parts + is_sliced);
    args->round_bytes = ferry_clamp(ferry_round_up(wanted, FERRY_WARP_BYTES), FERRY_LINE_BYTES,
                                    room / FERRY_LINE_BYTES * FERRY_LINE_BYTES);
    plan->threads = FERRY_COLL_THREADS;
}
