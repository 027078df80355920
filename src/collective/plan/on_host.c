/* Planning the algorithms of one island in host memory: algorithms/through_host.h and host_packets.h. */
#include "collective/plan/steps.h"

enum {
    /*
     * Through host memory, a barrier takes about as long as a link needs for 256 KiB. So that is the least of
     * a step, and the most that one shot may read beyond what two would. Packets save it, but double the
     * bytes.
     */
    HOST_BARRIER_BYTES = 256 << 10,
    MOST_READ_AS_HOST_PACKETS = 96 << 10,
    HOST_PACKET_BLOCK_BYTES = 2 << 10,
    HOST_STEPS = 32, /* the first and last use only one direction of the link */
};

/* `spared` is what all ranks of an allreduce together read less with two shots. */
enum ferry_algorithm ferry_on_host_best_algorithm(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const uint64_t spared = args->bytes * (coll->dev.size - 1) * (coll->dev.size - 2);
    return args->kind <= FERRY_REDUCE && spared > HOST_BARRIER_BYTES ? FERRY_ALGORITHM_TWO_SHOT
                                                                     : FERRY_ALGORITHM_ONE_SHOT;
}

/* Returns false if the call is no short plain sum that a thread for each vector can make. */
static bool shape_host_packets(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    const struct ferry_coll_args *args = &plan->args;
    const uint64_t room = (FERRY_COLL_THREADS - FERRY_HEADER_THREADS) * sizeof(ferry_vector);
    if (!ferry_coll_is_on_gpu(coll) || plan->algorithm != FERRY_ALGORITHM_ONE_SHOT ||
        args->kind != FERRY_ALLREDUCE || args->reduction != FERRY_SUM || args->type < FERRY_F16 ||
        args->type > FERRY_F32 ||
        args->bytes * coll->dev.size * (coll->dev.size - 1) > MOST_READ_AS_HOST_PACKETS)
        return false;
    ferry_divide_among_blocks(plan, HOST_PACKET_BLOCK_BYTES, most_blocks, FERRY_WARP_BYTES);
    plan->threads = (uint32_t)(args->block_bytes / sizeof(ferry_vector)) + FERRY_HEADER_THREADS;
    return args->block_bytes <= MIN(room, coll->dev.packets.part_bytes / 2);
}

/* `round_bytes` is the size of a chunk, and of a part of a scratch buffer. */
void ferry_on_host_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const bool is_sliced = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT;
    const uint64_t parts = is_sliced || ferry_kind_scatters(args->kind) ? coll->dev.size : 1;
    plan->by_host_packets = shape_host_packets(coll, most_blocks, plan);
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
