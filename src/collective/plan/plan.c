/* Checking a call, and choosing its algorithm and kernel arguments. Only the buffers depend on the rank. */
#include "collective/coll.h"

#include <assert.h>
#include <string.h>

#include <ferry/detail/number.h>

#include "device/memory.h"

enum {
    /* One shot is quicker while all ranks' data together is no more than this. */
    GPU_ONE_SHOT_BYTES = 512 << 10,
    GPU_OTHER_ONE_SHOT_BYTES = 1 << 20, /* in the kinds but allreduce */
    CPU_ONE_SHOT_BYTES = 32 << 10,
    /* Packets double the second shot's traffic, but save a fence and a barrier. */
    MOST_GATHERED_BY_PACKETS = 1 << 20,
    /* A call takes one block for each so many bytes. */
    ONE_SHOT_BLOCK_BYTES = 1 << 10,
    ROUNDS_BLOCK_BYTES = 8 << 10,
    RAIL_BLOCK_BYTES = 128 << 10,
    /* About Hopper's L2 cache. All inputs and outputs on the GPU count against it, in place too. */
    CACHED_BYTES = 48 << 20,
    /* With more ranks on a GPU, a reduction uses half of each scratch buffer, to stay in the cache. */
    RANKS_WITH_WHOLE_BUFS = 2,
    /*
     * Through host memory, a barrier takes about as long as a link needs for 256 KiB. So that is the least of
     * a step, and the most that one shot may read beyond what two would. Packets save it, but double the
     * bytes.
     */
    HOST_BARRIER_BYTES = 256 << 10,
    MOST_READ_AS_HOST_PACKETS = 96 << 10,
    HOST_PACKET_BLOCK_BYTES = 2 << 10,
    HOST_STEPS = 32, /* the first and last use only one direction of the link */
    /* What one round of all ranks on a GPU may put in the scratch buffers, and still find in the cache. */
    CACHED_ROUND_BYTES = 24 << 20,
    BYTES_IN_FLIGHT = 64 << 10, /* of a block that copies */
    /* A shorter copy mostly waits for its first load. */
    LEAST_COPY_BYTES = 32 << 10,
    WARP_BYTES = 32 * sizeof(ferry_vector),
};

static bool reduces(enum ferry_collective_kind kind)
{
    return kind <= FERRY_REDUCE_SCATTER;
}

static bool has_root(enum ferry_collective_kind kind)
{
    return kind == FERRY_REDUCE || kind == FERRY_BROADCAST || kind == FERRY_GATHER || kind == FERRY_SCATTER;
}

/* Whether the input has a part for each rank. */
static bool scatters(enum ferry_collective_kind kind)
{
    return kind == FERRY_REDUCE_SCATTER || kind == FERRY_ALLTOALL || kind == FERRY_SCATTER;
}

/* Whether the output has a part from each. */
static bool gathers(enum ferry_collective_kind kind)
{
    return kind == FERRY_ALLGATHER || kind == FERRY_ALLTOALL || kind == FERRY_GATHER;
}

/* ---- Arguments ---- */

static int check_form(const ferry_coll *coll, const ferry_collective *call)
{
    if ((unsigned)call->kind > FERRY_BARRIER)
        return ferry_fail(FERRY_ERR_ARGUMENT, "kind is %d, which is no ferry_collective_kind",
                          (int)call->kind);
    if (call->kind == FERRY_BARRIER)
        return FERRY_OK;
    if ((unsigned)call->type > FERRY_F64)
        return ferry_fail(FERRY_ERR_ARGUMENT, "type is %d, which is no ferry_datatype", (int)call->type);
    if (reduces(call->kind) && (unsigned)call->reduction > FERRY_PREMULTIPLIED_SUM)
        return ferry_fail(FERRY_ERR_ARGUMENT, "reduction is %d, which is no ferry_reduction of %s",
                          (int)call->reduction, ferry_datatype_name(call->type));
    if (reduces(call->kind) && call->reduction == FERRY_PREMULTIPLIED_SUM && !call->factor)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "a premultiplied-sum needs a factor, which ferry_coll_run() takes");
    if (has_root(call->kind) && (unsigned)call->root >= coll->dev.size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "root is %d; allowed: 0 to %u", call->root, coll->dev.size - 1);
    if (call->blocks < 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "blocks is %d; allowed: 0 or more", call->blocks);
    return FERRY_OK;
}

static int check_buffers(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan)
{
    const enum ferry_collective_kind kind = call->kind;
    const uint64_t bytes = call->count * ferry_element_bytes(call->type);
    const uint64_t inputs = scatters(kind) ? coll->dev.size : 1;
    const uint64_t outputs = gathers(kind) ? coll->dev.size : 1;
    const bool is_root = call->root == (int)coll->dev.rank;
    const bool has_input = is_root || (kind != FERRY_BROADCAST && kind != FERRY_SCATTER);
    const bool has_output = is_root || (kind != FERRY_REDUCE && kind != FERRY_GATHER);
    if (call->count > FERRY_MAX_BYTES || bytes * MAX(inputs, outputs) > FERRY_MAX_BYTES)
        return ferry_fail(FERRY_ERR_LIMIT, "count is %zu; a buffer holds at most 64 TiB", call->count);
    plan->args.bytes = bytes;
    plan->input = (struct ferry_call_span){call->input, has_input ? inputs * bytes : 0};
    plan->output = (struct ferry_call_span){call->output, has_output ? outputs * bytes : 0};
    if (plan->input.bytes > 0 && !call->input)
        return ferry_fail_null("input");
    if (plan->output.bytes > 0 && !call->output)
        return ferry_fail_null("output");
    const uintptr_t input = (uintptr_t)call->input;
    const uintptr_t output = (uintptr_t)call->output;
    const uint64_t own_part = coll->dev.rank * bytes;
    const bool is_in_place = input + (inputs > 1 ? own_part : 0) == output + (outputs > 1 ? own_part : 0);
    if (plan->input.bytes > 0 && plan->output.bytes > 0 && !is_in_place &&
        input < output + plan->output.bytes && output < input + plan->input.bytes)
        return ferry_fail(FERRY_ERR_ARGUMENT, "input and output overlap, other than in place");
    return FERRY_OK;
}

/* ---- The algorithm ---- */

/* Between two GPUs the switch saves no traffic. */
static bool gains_by_multicast(const ferry_coll *coll)
{
    return coll->dev.scratch.buffers.multicast && coll->dev.scratch.size > 2;
}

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

static enum ferry_algorithm best_algorithm(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    const enum ferry_collective_kind kind = args->kind;
    const uint64_t bytes = args->bytes;
    const struct ferry_dev_comm *dev = &coll->dev;
    const uint64_t most_bytes = ferry_coll_is_on_gpu(coll) ? GPU_ONE_SHOT_BYTES : CPU_ONE_SHOT_BYTES;
    if (dev->islands > 1)
        return ferry_one_shot_rails_is_best(coll, args) ? FERRY_ALGORITHM_ONE_SHOT
                                                        : FERRY_ALGORITHM_HIERARCHICAL;
    if (dev->is_on_host && kind != FERRY_BARRIER)
        return kind <= FERRY_REDUCE && bytes * (dev->size - 1) * (dev->size - 2) > HOST_BARRIER_BYTES
                   ? FERRY_ALGORITHM_TWO_SHOT
                   : FERRY_ALGORITHM_ONE_SHOT;
    if (kind == FERRY_ALLREDUCE && bytes * dev->size <= most_bytes)
        return FERRY_ALGORITHM_ONE_SHOT;
    /* On a CPU, one shot would save the other kinds no fence. */
    if (kind != FERRY_ALLREDUCE && kind != FERRY_BARRIER && ferry_coll_is_on_gpu(coll) &&
        bytes * dev->size <= GPU_OTHER_ONE_SHOT_BYTES)
        return FERRY_ALGORITHM_ONE_SHOT;
    return gains_by_multicast(coll) ? FERRY_ALGORITHM_MULTICAST : FERRY_ALGORITHM_TWO_SHOT;
}

static int check_algorithm(const ferry_coll *coll, enum ferry_algorithm algorithm)
{
    const char *name = ferry_algorithm_name(algorithm);
    ferry_team_info team;
    if (!name)
        return ferry_fail(FERRY_ERR_ARGUMENT, "algorithm is %d, which is no ferry_algorithm", (int)algorithm);
    if (algorithm == FERRY_ALGORITHM_HIERARCHICAL && coll->dev.islands == 1)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "the hierarchical algorithm cannot run: all ranks are in one island "
                          "(FERRY_ISLAND_SIZE makes several)");
    if (algorithm == FERRY_ALGORITHM_ONE_SHOT && coll->dev.islands > FERRY_MAX_SHOT_ISLANDS)
        return ferry_fail(
            FERRY_ERR_UNSUPPORTED,
            "the one-shot algorithm cannot run: the ranks are in %u islands, and the most is %d",
            coll->dev.islands, FERRY_MAX_SHOT_ISLANDS);
    if (algorithm != FERRY_ALGORITHM_HIERARCHICAL && algorithm != FERRY_ALGORITHM_ONE_SHOT &&
        coll->dev.islands > 1)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "the %s algorithm cannot run: the ranks are in %u islands, which "
                          "do not map each other's memory",
                          name, coll->dev.islands);
    if (algorithm != FERRY_ALGORITHM_MULTICAST || coll->dev.scratch.buffers.multicast)
        return FERRY_OK;
    ferry_team_query(coll->scratch, &team);
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "the multicast algorithm cannot run: %s", team.reason);
}

/* ---- Dividing the bytes among blocks and rounds ---- */

static void divide_among_blocks(struct ferry_plan *plan, uint64_t wanted_bytes, uint32_t most_blocks,
                                uint64_t grain)
{
    const uint64_t bytes = plan->args.bytes > 0 ? plan->args.bytes : 1;
    const uint64_t blocks = ferry_clamp(ferry_divide_up(bytes, wanted_bytes), 1, most_blocks);
    plan->args.block_bytes = ferry_round_up(ferry_divide_up(bytes, blocks), grain);
    plan->blocks = (uint32_t)ferry_divide_up(bytes, plan->args.block_bytes);
}

static void shape_one_shot(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    const uint64_t part_bytes = coll->dev.packets.part_bytes;
    const uint64_t threads = FERRY_COLL_THREADS - FERRY_HEADER_THREADS;
    const uint64_t most = ferry_coll_is_on_gpu(coll)
                              ? ferry_clamp(part_bytes / 2, 1, threads * sizeof(ferry_vector))
                              : part_bytes;
    divide_among_blocks(plan, ONE_SHOT_BLOCK_BYTES, most_blocks, WARP_BYTES);
    plan->args.round_bytes = ferry_clamp(plan->args.block_bytes, 1, most);
    plan->threads = (uint32_t)ferry_divide_up(plan->args.round_bytes, WARP_BYTES) * 32 + FERRY_HEADER_THREADS;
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
    divide_among_blocks(plan, HOST_PACKET_BLOCK_BYTES, most_blocks, WARP_BYTES);
    plan->threads = (uint32_t)(args->block_bytes / sizeof(ferry_vector)) + FERRY_HEADER_THREADS;
    return args->block_bytes <= MIN(room, coll->dev.packets.part_bytes / 2);
}

/* `round_bytes` is the size of a chunk, and of a part of a scratch buffer. */
static void shape_through_host(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const bool is_sliced = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT;
    const uint64_t parts = is_sliced || scatters(args->kind) ? coll->dev.size : 1;
    plan->by_host_packets = shape_host_packets(coll, most_blocks, plan);
    if (plan->by_host_packets)
        return;
    divide_among_blocks(plan, ROUNDS_BLOCK_BYTES / (is_sliced ? 1 : parts), most_blocks, FERRY_LINE_BYTES);
    if (is_sliced)
        args->slice_bytes = ferry_round_up(ferry_divide_up(args->block_bytes, parts), FERRY_LINE_BYTES);
    const uint64_t wanted = MAX((is_sliced ? args->slice_bytes : args->block_bytes) / HOST_STEPS,
                                HOST_BARRIER_BYTES / (plan->blocks * parts));
    const uint64_t room = coll->dev.scratch_bufs.part_bytes / (parts + is_sliced);
    args->round_bytes = ferry_clamp(ferry_round_up(wanted, WARP_BYTES), FERRY_LINE_BYTES,
                                    room / FERRY_LINE_BYTES * FERRY_LINE_BYTES);
    plan->threads = FERRY_COLL_THREADS;
}

static bool outgrows_cache(const ferry_coll *coll, const struct ferry_plan *plan)
{
    return (plan->input.bytes + plan->output.bytes) * coll->gpu_ranks > CACHED_BYTES;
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
    if (scatters(args->kind) || (args->kind == FERRY_ALLGATHER && args->spreads_input))
        return part;
    if (args->kind == FERRY_REDUCE && size > 2)
        return MIN(whole, cached_part_bytes(coll, 1));
    if (reduces(args->kind) && coll->gpu_ranks > RANKS_WITH_WHOLE_BUFS)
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

static void shape_rounds(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const struct ferry_dev_comm *dev = &coll->dev;
    args->round_bytes = island_round_bytes(coll, args);
    args->outgrows_cache = outgrows_cache(coll, plan);
    divide_among_blocks(plan, ROUNDS_BLOCK_BYTES, most_blocks, FERRY_LINE_BYTES);
    if (args->kind == FERRY_BROADCAST && dev->size > 2)
        args->relays = count_relays(plan, dev->size - 1);
    args->slice_bytes = ferry_round_up(ferry_divide_up(args->block_bytes, dev->owners), FERRY_LINE_BYTES);
    args->gathers_by_packets = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT &&
                               args->bytes <= MOST_GATHERED_BY_PACKETS &&
                               args->bytes % sizeof(ferry_vector) == 0 &&
                               args->slice_bytes <= ferry_clamp(dev->packets.part_bytes / 2, 0,
                                                                FERRY_COLL_THREADS * sizeof(ferry_vector));
    plan->threads = FERRY_COLL_THREADS;
}

/* A partial needs no more bits if it is one of the inputs. */
bool ferry_plan_widens(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    return reduces(args->kind) && ferry_is_narrow_float(args->type) && args->reduction != FERRY_MIN &&
           args->reduction != FERRY_MAX &&
           (coll->largest_island > 1 || args->reduction == FERRY_PREMULTIPLIED_SUM);
}

static int shape_hierarchical(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const bool has_parts = scatters(args->kind) || gathers(args->kind);
    /* These have nothing to save by the rails, since no byte goes to two ranks. */
    plan->copies_by_p2p = args->bytes > 0 && (args->kind == FERRY_ALLTOALL || args->kind == FERRY_GATHER ||
                                              args->kind == FERRY_SCATTER);
    args->bytes = plan->copies_by_p2p ? 0 : args->bytes;
    args->widens = ferry_plan_widens(coll, args);
    args->reduces_by_multicast &= !args->widens;
    args->outgrows_cache = outgrows_cache(coll, plan);
    divide_among_blocks(plan, MAX(RAIL_BLOCK_BYTES / (has_parts ? coll->dev.size : 1), WARP_BYTES),
                        most_blocks, FERRY_LINE_BYTES);
    plan->threads = FERRY_COLL_THREADS;
    return ferry_plan_pieces(coll, args);
}

/* ---- Team buffers ---- */

/* Returns the team's id, or 0. Memory in a mapped team needs no pinning, so the span is emptied. */
static uint64_t find_place(const ferry_coll *coll, struct ferry_call_span *span,
                           struct ferry_team_place *place)
{
    const ferry_team_options options = ferry_island_team(coll, span->data);
    const ferry_team *team = span->bytes > 0 ? ferry_team_around(coll->comm, &options, span->bytes) : NULL;
    if (!team)
        return 0;
    const ferry_team_port port = ferry_team_port_of(team);
    *place = (struct ferry_team_place){port.buffers, (uint64_t)(span->data - port.own)};
    span->bytes = 0;
    return (uintptr_t)span->data % sizeof(ferry_vector) == 0 ? port.id : 0;
}

/* An allreduce needs both buffers in teams, and the other kinds only the one that the members touch. */
static void place_buffers(const ferry_coll *coll, struct ferry_plan *plan, bool needs_multicast)
{
    struct ferry_coll_args *args = &plan->args;
    const bool is_one_buffer =
        plan->input.data == plan->output.data && plan->input.bytes == plan->output.bytes;
    plan->input.bytes = is_one_buffer ? 0 : plan->input.bytes;
    uint64_t input_team = find_place(coll, &plan->input, &args->team_input);
    uint64_t output_team = find_place(coll, &plan->output, &args->team_output);
    if (is_one_buffer || args->kind == FERRY_BROADCAST || args->kind == FERRY_ALLGATHER ||
        args->kind == FERRY_SCATTER) {
        args->team_input = args->team_output;
        input_team = output_team;
    } else if (args->kind != FERRY_ALLREDUCE) {
        args->team_output = args->team_input;
        output_team = input_team;
    }
    const bool needs_aligned_parts =
        args->kind == FERRY_REDUCE_SCATTER || (args->kind == FERRY_ALLGATHER && coll->dev.islands > 1);
    const bool has_multicast = args->team_input.spread.multicast && args->team_output.spread.multicast;
    if (input_team == 0 || output_team == 0 || coll->dev.is_on_host || (needs_multicast && !has_multicast) ||
        plan->algorithm == FERRY_ALGORITHM_ONE_SHOT || (is_one_buffer && args->kind == FERRY_ALLTOALL) ||
        plan->copies_by_p2p || (needs_aligned_parts && args->bytes % sizeof(ferry_vector) != 0))
        return;
    const uint64_t teams = ferry_hash_mix(ferry_hash_mix(0, input_team), output_team);
    args->placement =
        ferry_hash_mix(ferry_hash_mix(teams, args->team_input.offset), args->team_output.offset) | 1;
}

/* ---- All together ---- */

static void describe_call(const ferry_collective *call, struct ferry_coll_args *args)
{
    args->kind = (uint8_t)call->kind;
    if (call->kind == FERRY_BARRIER)
        return;
    args->input = call->input;
    args->output = call->output;
    args->signature.count = call->count;
    args->type = (uint8_t)call->type;
    args->reduction = reduces(call->kind) ? (uint8_t)call->reduction : FERRY_SUM;
    args->root = has_root(call->kind) ? (uint32_t)call->root : 0;
    if (args->reduction == FERRY_PREMULTIPLIED_SUM && call->factor_on_stream)
        args->factor_at = call->factor;
    else if (args->reduction == FERRY_PREMULTIPLIED_SUM)
        memcpy(&args->factor, call->factor, ferry_element_bytes(call->type));
}

static void sign(struct ferry_plan *plan, bool is_reproducible)
{
    struct ferry_coll_args *args = &plan->args;
    const struct ferry_call_form form = {args->kind,
                                         args->type,
                                         args->reduction,
                                         (uint8_t)plan->algorithm,
                                         (uint8_t)plan->blocks,
                                         is_reproducible,
                                         (uint16_t)args->root};
    static_assert(sizeof(form) == sizeof(args->signature.form), "a form fills a word");
    memcpy(&args->signature.form, &form, sizeof(form));
}

int ferry_plan_make(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const bool is_allreduce = call->kind == FERRY_ALLREDUCE;
    const enum ferry_algorithm setting = (enum ferry_algorithm)coll->options.algorithm;
    const enum ferry_algorithm forced = !is_allreduce     ? FERRY_ALGORITHM_AUTO
                                        : call->algorithm ? call->algorithm
                                                          : setting;
    *plan = (struct ferry_plan){.args.dev = coll->dev};
    int status = check_form(coll, call);
    if (status == FERRY_OK && call->kind != FERRY_BARRIER)
        status = check_buffers(coll, call, plan);
    if (status == FERRY_OK && forced)
        status = check_algorithm(coll, forced);
    if (status != FERRY_OK)
        return status;
    describe_call(call, args);
    plan->algorithm = forced ? forced : best_algorithm(coll, args);
    const bool is_reproducible = reduces(call->kind) && (call->reproducible || coll->options.reproducible);
    args->stores_by_multicast = plan->algorithm == FERRY_ALGORITHM_MULTICAST ||
                                (plan->algorithm == FERRY_ALGORITHM_HIERARCHICAL && gains_by_multicast(coll));
    args->reduces_by_multicast = args->stores_by_multicast && !(is_reproducible && args->type >= FERRY_E4M3);
    if (plan->algorithm == FERRY_ALGORITHM_MULTICAST)
        choose_multicast_forms(coll, args);

    const uint32_t most_blocks =
        (uint32_t)ferry_clamp(call->blocks > 0 ? (uint32_t)call->blocks : UINT32_MAX, 1,
                              coll->dev.islands > 1 ? coll->rail_blocks : coll->blocks);
    plan->goes_through_host = coll->dev.is_on_host && coll->dev.islands == 1 && call->kind != FERRY_BARRIER;
    if (plan->goes_through_host)
        shape_through_host(coll, most_blocks, plan);
    else if (plan->algorithm == FERRY_ALGORITHM_ONE_SHOT && coll->dev.islands > 1)
        ferry_one_shot_rails_shape(coll, most_blocks, plan);
    else if (plan->algorithm == FERRY_ALGORITHM_ONE_SHOT)
        shape_one_shot(coll, most_blocks, plan);
    else if (plan->algorithm == FERRY_ALGORITHM_HIERARCHICAL)
        status = shape_hierarchical(coll, most_blocks, plan);
    else
        shape_rounds(coll, most_blocks, plan);
    place_buffers(coll, plan, forced == FERRY_ALGORITHM_MULTICAST);
    sign(plan, is_reproducible);
    return status;
}

void ferry_plan_fused(const ferry_coll *coll, uint64_t bytes, uint32_t most_blocks, struct ferry_plan *plan)
{
    *plan = (struct ferry_plan){
        .args = {.dev = coll->dev, .signature.count = bytes, .bytes = bytes, .type = FERRY_U8},
        .algorithm = FERRY_ALGORITHM_ONE_SHOT};
    shape_one_shot(coll, most_blocks, plan);
    sign(plan, false);
}
