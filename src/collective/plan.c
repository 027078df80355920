#include "collective/plan.h"

#include <assert.h>
#include <string.h>

#include <ferry/detail/number.h>

#include "device/memory.h"

enum {
    /* One shot is quicker while all ranks' data together is no more than this. */
    GPU_ONE_SHOT_BYTES = 512 << 10,
    GPU_OTHER_ONE_SHOT_BYTES = 1 << 20, /* in the kinds but allreduce */
    CPU_ONE_SHOT_BYTES = 32 << 10,
    /* Packets double the second shot's traffic, and spare it a fence and a barrier. */
    MOST_ANSWERED_BY_PACKETS = 1 << 20,
    /* A block for so many bytes. */
    ONE_SHOT_BLOCK_BYTES = 1 << 10,
    ROUNDS_BLOCK_BYTES = 8 << 10,
    RAIL_BLOCK_BYTES = 128 << 10,
    /* About Hopper's L2 cache. Against it count all inputs and outputs on the GPU, in place too. */
    CACHED_BYTES = 48 << 20,
    /* With more ranks than this on a GPU, a reduction's stages stay in its cache only if half is used. */
    RANKS_WITH_WHOLE_STAGES = 2,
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
    if (has_root(call->kind) && (unsigned)call->root >= coll->ground.size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "root is %d; allowed: 0 to %u", call->root,
                          coll->ground.size - 1);
    if (call->blocks < 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "blocks is %d; allowed: 0 or more", call->blocks);
    return FERRY_OK;
}

static int check_buffers(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan)
{
    const enum ferry_collective_kind kind = call->kind;
    const uint64_t bytes = call->count * ferry_element_bytes(call->type);
    const uint64_t inputs = scatters(kind) ? coll->ground.size : 1;
    const uint64_t outputs = gathers(kind) ? coll->ground.size : 1;
    const bool is_root = call->root == (int)coll->ground.rank;
    const bool has_input = is_root || (kind != FERRY_BROADCAST && kind != FERRY_SCATTER);
    const bool has_output = is_root || (kind != FERRY_REDUCE && kind != FERRY_GATHER);
    if (call->count > FERRY_MAX_BYTES || bytes * (inputs > outputs ? inputs : outputs) > FERRY_MAX_BYTES)
        return ferry_fail(FERRY_ERR_LIMIT, "count is %zu; a buffer holds at most 64 TiB", call->count);
    plan->job.bytes = bytes;
    plan->input = (struct ferry_span_of_call){call->input, has_input ? inputs * bytes : 0};
    plan->output = (struct ferry_span_of_call){call->output, has_output ? outputs * bytes : 0};
    if (plan->input.bytes > 0 && !call->input)
        return ferry_fail_null("input");
    if (plan->output.bytes > 0 && !call->output)
        return ferry_fail_null("output");
    const uintptr_t input = (uintptr_t)call->input;
    const uintptr_t output = (uintptr_t)call->output;
    const uint64_t own_part = coll->ground.rank * bytes;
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
    return coll->ground.scratch.buffers.multicast && coll->ground.scratch.size > 2;
}

static enum ferry_algorithm best_algorithm(const ferry_coll *coll, enum ferry_collective_kind kind,
                                           uint64_t bytes)
{
    const struct ferry_coll_ground *ground = &coll->ground;
    const uint64_t most_bytes = ferry_coll_is_on_gpu(coll) ? GPU_ONE_SHOT_BYTES : CPU_ONE_SHOT_BYTES;
    if (ground->islands > 1)
        return FERRY_ALGORITHM_HIERARCHICAL;
    if (kind == FERRY_ALLREDUCE && bytes * ground->size <= most_bytes)
        return FERRY_ALGORITHM_ONE_SHOT;
    /* On a CPU, the other kinds have no fence to be spared. */
    if (kind != FERRY_ALLREDUCE && kind != FERRY_BARRIER && ferry_coll_is_on_gpu(coll) &&
        bytes * ground->size <= GPU_OTHER_ONE_SHOT_BYTES)
        return FERRY_ALGORITHM_ONE_SHOT;
    return gains_by_multicast(coll) ? FERRY_ALGORITHM_MULTICAST : FERRY_ALGORITHM_TWO_SHOT;
}

static int check_algorithm(const ferry_coll *coll, enum ferry_algorithm algorithm)
{
    const char *name = ferry_algorithm_name(algorithm);
    ferry_team_info team;
    if (!name)
        return ferry_fail(FERRY_ERR_ARGUMENT, "algorithm is %d, which is no ferry_algorithm", (int)algorithm);
    if (algorithm == FERRY_ALGORITHM_HIERARCHICAL && coll->ground.islands == 1)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "the hierarchical algorithm cannot run: all ranks are in one island "
                          "(FERRY_ISLAND_SIZE makes several)");
    if (algorithm != FERRY_ALGORITHM_HIERARCHICAL && coll->ground.islands > 1)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "the %s algorithm cannot run: the ranks are in %u islands, which "
                          "do not map each other's memory",
                          name, coll->ground.islands);
    if (algorithm != FERRY_ALGORITHM_MULTICAST || coll->ground.scratch.buffers.multicast)
        return FERRY_OK;
    ferry_team_query(coll->scratch, &team);
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "the multicast algorithm cannot run: %s", team.reason);
}

/* ---- Sharing out the bytes ---- */

static void share_out(struct ferry_plan *plan, uint64_t wanted_bytes, uint32_t most_blocks, uint64_t grain)
{
    const uint64_t bytes = plan->job.bytes > 0 ? plan->job.bytes : 1;
    const uint64_t blocks = ferry_clamp(ferry_divide_up(bytes, wanted_bytes), 1, most_blocks);
    plan->job.block_bytes = ferry_round_up(ferry_divide_up(bytes, blocks), grain);
    plan->blocks = (uint32_t)ferry_divide_up(bytes, plan->job.block_bytes);
}

static void shape_one_shot(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    const uint64_t part_bytes = coll->ground.packets.part_bytes;
    const uint64_t threads = FERRY_COLL_THREADS - FERRY_GREETER_THREADS;
    const uint64_t most = ferry_coll_is_on_gpu(coll)
                              ? ferry_clamp(part_bytes / 2, 1, threads * sizeof(ferry_vector))
                              : part_bytes;
    share_out(plan, ONE_SHOT_BLOCK_BYTES, most_blocks, WARP_BYTES);
    plan->job.round_bytes = ferry_clamp(plan->job.block_bytes, 1, most);
    plan->threads = (uint32_t)ferry_divide_up(plan->job.round_bytes, WARP_BYTES) * 32 + FERRY_GREETER_THREADS;
}

/* The most that one round can take through the rails' boxes. */
static uint64_t rail_round_bytes(const struct ferry_coll_job *job)
{
    const struct ferry_coll_ground *ground = &job->ground;
    const uint64_t room = ground->inboxes.part_bytes - FERRY_HEADER_BYTES;
    const uint64_t bytes = job->widens ? room * ferry_element_bytes(job->type) / sizeof(float) : room;
    const uint64_t vectors = bytes / sizeof(ferry_vector);
    const uint64_t slice_bytes = vectors * sizeof(ferry_vector) * ground->islands;
    return slice_bytes / FERRY_LINE_BYTES * FERRY_LINE_BYTES * ground->owners;
}

static void shape_rounds(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_job *job = &plan->job;
    const struct ferry_coll_ground *ground = &coll->ground;
    job->round_bytes = ground->stages.part_bytes;
    if (ground->islands > 1)
        job->round_bytes = ferry_clamp(rail_round_bytes(job), 1, job->round_bytes);
    else if (scatters(job->kind))
        job->round_bytes = job->round_bytes / ground->size / FERRY_LINE_BYTES * FERRY_LINE_BYTES;
    else if (reduces(job->kind) && coll->gpu_ranks > RANKS_WITH_WHOLE_STAGES)
        job->round_bytes = ferry_round_up(job->round_bytes / 2, FERRY_LINE_BYTES);
    job->outgrows_cache = (plan->input.bytes + plan->output.bytes) * coll->gpu_ranks > CACHED_BYTES;
    share_out(plan, ground->islands > 1 ? RAIL_BLOCK_BYTES : ROUNDS_BLOCK_BYTES, most_blocks,
              FERRY_LINE_BYTES);
    job->slice_bytes = ferry_round_up(ferry_divide_up(job->block_bytes, ground->owners), FERRY_LINE_BYTES);
    job->answers_by_packets = plan->algorithm == FERRY_ALGORITHM_TWO_SHOT &&
                              job->bytes <= MOST_ANSWERED_BY_PACKETS &&
                              job->bytes % sizeof(ferry_vector) == 0 &&
                              job->slice_bytes <= ferry_clamp(ground->packets.part_bytes / 2, 0,
                                                              FERRY_COLL_THREADS * sizeof(ferry_vector));
    plan->threads = FERRY_COLL_THREADS;
}

/* Across islands, all that reduces is an allreduce of which a rank keeps a part. */
static void choose_what_to_keep(const ferry_coll *coll, struct ferry_plan *plan)
{
    struct ferry_coll_job *job = &plan->job;
    job->keep_bytes = plan->output.bytes;
    if (coll->ground.islands == 1)
        return;
    if (job->kind == FERRY_REDUCE_SCATTER) {
        job->keep_from = coll->ground.rank * job->bytes;
        job->bytes = plan->input.bytes;
    }
    plan->copies_by_pipes = !reduces(job->kind) && job->bytes > 0;
    job->bytes = plan->copies_by_pipes ? 0 : job->bytes;
    job->widens = ferry_is_narrow_float(job->type) &&
                  (coll->largest_island > 1 || job->reduction == FERRY_PREMULTIPLIED_SUM);
}

/* ---- Team buffers ---- */

/* Returns the team's id, or 0. Memory in a mapped team is known to be in reach, so the span is emptied. */
static uint64_t find_place(const ferry_coll *coll, struct ferry_span_of_call *span,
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

static uint64_t stir(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd1342543de82ef95;
    return hash ^ hash >> 29;
}

/* An allreduce needs both buffers in teams, and the other kinds only the one that the members touch. */
static void place_buffers(const ferry_coll *coll, struct ferry_plan *plan, bool needs_multicast)
{
    struct ferry_coll_job *job = &plan->job;
    const bool is_one_buffer =
        plan->input.data == plan->output.data && plan->input.bytes == plan->output.bytes;
    plan->input.bytes = is_one_buffer ? 0 : plan->input.bytes;
    uint64_t input_team = find_place(coll, &plan->input, &job->team_input);
    uint64_t output_team = find_place(coll, &plan->output, &job->team_output);
    if (is_one_buffer || job->kind == FERRY_BROADCAST || job->kind == FERRY_ALLGATHER ||
        job->kind == FERRY_SCATTER) {
        job->team_input = job->team_output;
        input_team = output_team;
    } else if (job->kind != FERRY_ALLREDUCE) {
        job->team_output = job->team_input;
        output_team = input_team;
    }
    const bool has_multicast = job->team_input.spread.multicast && job->team_output.spread.multicast;
    if (input_team == 0 || output_team == 0 || (needs_multicast && !has_multicast) ||
        plan->algorithm == FERRY_ALGORITHM_ONE_SHOT || (is_one_buffer && job->kind == FERRY_ALLTOALL) ||
        (coll->ground.islands > 1 && job->kind != FERRY_ALLREDUCE) ||
        (job->kind == FERRY_REDUCE_SCATTER && job->bytes % sizeof(ferry_vector) != 0))
        return;
    const uint64_t teams = stir(stir(0, input_team), output_team);
    job->placement = stir(stir(teams, job->team_input.offset), job->team_output.offset) | 1;
}

/* ---- All together ---- */

static void describe_call(const ferry_collective *call, struct ferry_coll_job *job)
{
    job->kind = (uint8_t)call->kind;
    if (call->kind == FERRY_BARRIER)
        return;
    job->input = call->input;
    job->output = call->output;
    job->signature.count = call->count;
    job->type = (uint8_t)call->type;
    job->reduction = reduces(call->kind) ? (uint8_t)call->reduction : FERRY_SUM;
    job->root = has_root(call->kind) ? (uint32_t)call->root : 0;
    if (job->reduction == FERRY_PREMULTIPLIED_SUM && call->factor_on_stream)
        job->factor_at = call->factor;
    else if (job->reduction == FERRY_PREMULTIPLIED_SUM)
        memcpy(&job->factor, call->factor, ferry_element_bytes(call->type));
}

static void sign(struct ferry_plan *plan, bool is_reproducible)
{
    struct ferry_coll_job *job = &plan->job;
    const struct ferry_call_form form = {
        job->kind,       job->type,          job->reduction, (uint8_t)plan->algorithm, (uint8_t)plan->blocks,
        is_reproducible, (uint16_t)job->root};
    static_assert(sizeof(form) == sizeof(job->signature.form), "a form fills a word");
    memcpy(&job->signature.form, &form, sizeof(form));
}

int ferry_plan_make(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan)
{
    struct ferry_coll_job *job = &plan->job;
    const bool is_allreduce = call->kind == FERRY_ALLREDUCE;
    const enum ferry_algorithm setting = (enum ferry_algorithm)coll->options.algorithm;
    const enum ferry_algorithm forced = !is_allreduce     ? FERRY_ALGORITHM_AUTO
                                        : call->algorithm ? call->algorithm
                                                          : setting;
    *plan = (struct ferry_plan){.job.ground = coll->ground};
    int status = check_form(coll, call);
    if (status == FERRY_OK && call->kind != FERRY_BARRIER)
        status = check_buffers(coll, call, plan);
    if (status == FERRY_OK && forced)
        status = check_algorithm(coll, forced);
    if (status != FERRY_OK)
        return status;
    describe_call(call, job);
    plan->algorithm = forced ? forced : best_algorithm(coll, call->kind, job->bytes);
    const bool is_reproducible = reduces(call->kind) && (call->reproducible || coll->options.reproducible);
    job->stores_by_multicast = plan->algorithm == FERRY_ALGORITHM_MULTICAST ||
                               (plan->algorithm == FERRY_ALGORITHM_HIERARCHICAL && gains_by_multicast(coll));
    job->reduces_by_multicast = job->stores_by_multicast && !(is_reproducible && job->type >= FERRY_E4M3);

    const uint32_t most_blocks =
        (uint32_t)ferry_clamp(call->blocks > 0 ? (uint32_t)call->blocks : UINT32_MAX, 1, coll->blocks);
    choose_what_to_keep(coll, plan);
    if (plan->algorithm == FERRY_ALGORITHM_ONE_SHOT)
        shape_one_shot(coll, most_blocks, plan);
    else
        shape_rounds(coll, most_blocks, plan);
    place_buffers(coll, plan, forced == FERRY_ALGORITHM_MULTICAST);
    sign(plan, is_reproducible);
    return FERRY_OK;
}
