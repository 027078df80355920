/* Groups of collective calls: finding the allreduces that can be fused, and launching algorithms/fused.h. */
#include <assert.h>
#include <string.h>

#include "base/range.h"
#include "base/sized.h"
#include "collective/coll.h"

static_assert(sizeof(struct ferry_fused_args) <= 4096, "a kernel's arguments have a limit");

/* Only a call with a forced algorithm takes one shot beyond this. */
enum { LONGEST_FUSED = 512 << 10 };

struct range {
    uintptr_t begin, end;
};

struct group {
    const char *calls;
    size_t call_size, count;
};

/* The allreduces of one launch. */
struct fusion {
    struct ferry_fused_args args;
    struct range inputs, outputs; /* around all of them */
    uint32_t bytes;
    uint32_t blocks, threads; /* the most that one call takes alone */
    uint32_t most_blocks;     /* the least that one allows */
    uint64_t round_bytes;
};

static ferry_collective call_at(const struct group *group, size_t index)
{
    ferry_collective call;
    ferry_copy_sized(&call, sizeof(call), group->calls + index * group->call_size, group->call_size);
    return call;
}

/* ---- Which calls can be fused ---- */

static struct range range_of(const void *data, uint64_t bytes)
{
    return (struct range){(uintptr_t)data, (uintptr_t)data + bytes};
}

static struct range joined(struct range one, struct range other)
{
    return (struct range){MIN(one.begin, other.begin), MAX(one.end, other.end)};
}

static bool overlap(struct range one, struct range other)
{
    return one.begin < other.end && other.begin < one.end;
}

static bool depends_on(const struct ferry_coll_args *call, struct range input, struct range output)
{
    const struct range own_output = range_of(call->output, call->bytes);
    return overlap(range_of(call->input, call->bytes), output) || overlap(own_output, output) ||
           overlap(own_output, input);
}

/* Fused calls run in no order. */
static bool must_follow(const struct fusion *fusion, const struct ferry_coll_args *call)
{
    if (!depends_on(call, fusion->inputs, fusion->outputs))
        return false;
    for (const struct ferry_fused_call *at = fusion->args.calls; at < fusion->args.calls + fusion->args.count;
         at++)
        if (depends_on(call, range_of(at->input, at->bytes), range_of(at->output, at->bytes)))
            return true;
    return false;
}

/* A header has room for only one call's factor. */
static bool can_be_fused(const struct ferry_plan *plan)
{
    return plan->args.kind == FERRY_ALLREDUCE && !plan->goes_through_host && plan->args.dev.islands == 1 &&
           plan->algorithm == FERRY_ALGORITHM_ONE_SHOT && plan->args.reduction != FERRY_PREMULTIPLIED_SUM &&
           plan->args.bytes <= LONGEST_FUSED;
}

static void add_call(struct fusion *fusion, const ferry_collective *call, const struct ferry_plan *plan)
{
    const struct ferry_coll_args *args = &plan->args;
    struct ferry_call_form form;
    memcpy(&form, &args->signature.form, sizeof(form));
    fusion->args.calls[fusion->args.count++] = (struct ferry_fused_call){
        args->input, args->output,   fusion->bytes, (uint32_t)args->bytes, (uint32_t)args->block_bytes,
        form.type,   form.reduction, form.blocks,   form.reproducible};
    fusion->args.hash =
        ferry_hash_mix(ferry_hash_mix(fusion->args.hash, args->signature.count), args->signature.form);
    fusion->inputs = joined(fusion->inputs, range_of(args->input, args->bytes));
    fusion->outputs = joined(fusion->outputs, range_of(args->output, args->bytes));
    fusion->bytes += (uint32_t)ferry_round_up(args->bytes, sizeof(ferry_vector));
    fusion->blocks = MAX(fusion->blocks, plan->blocks);
    fusion->threads = MAX(fusion->threads, plan->threads);
    fusion->round_bytes = MAX(fusion->round_bytes, args->round_bytes);
    if (call->blocks > 0)
        fusion->most_blocks = MIN(fusion->most_blocks, (uint32_t)call->blocks);
}

/* Takes as many calls from `first` on as can run in one launch, which may be none. */
static void gather_calls(const ferry_coll *coll, const struct group *group, size_t first,
                         struct fusion *fusion)
{
    struct ferry_plan plan;
    *fusion =
        (struct fusion){.inputs = {UINTPTR_MAX, 0}, .outputs = {UINTPTR_MAX, 0}, .most_blocks = coll->blocks};
    for (size_t i = first; i < group->count && fusion->args.count < FERRY_MOST_FUSED; i++) {
        const ferry_collective call = call_at(group, i);
        if (ferry_plan_make(coll, &call, &plan) != FERRY_OK || !can_be_fused(&plan) ||
            must_follow(fusion, &plan.args))
            return;
        add_call(fusion, &call, &plan);
    }
}

/* ---- Launching ---- */

static int launch(ferry_coll *coll, struct fusion *fusion, ferry_cuda_stream stream)
{
    struct ferry_fused_args *args = &fusion->args;
    struct ferry_plan rest;
    ferry_plan_fused(coll, fusion->bytes - args->calls[1].begin, fusion->most_blocks, &rest);
    args->rest = rest.args;
    /* A round is a block's whole share or the longest possible, so the greatest size serves all calls. */
    args->rest.round_bytes = MAX(rest.args.round_bytes, fusion->round_bytes);
    args->hash = ferry_hash_mix(args->hash, rest.args.signature.form) | 1;
    if (ferry_coll_is_on_gpu(coll))
        return ferry_ordered_launch(coll, coll->kernels.fused, MAX(rest.blocks, fusion->blocks),
                                    MAX(rest.threads, fusion->threads), stream, &args->rest.dev);
    return ferry_fused_on_cpu(args) ? FERRY_OK : ferry_coll_status(coll);
}

/* Sets `is_refused` if a call's memory cannot be used. Then none has been made. */
static int run_fused(ferry_coll *coll, struct fusion *fusion, ferry_cuda_stream stream, bool *is_refused)
{
    FERRY_RANGE(coll->comm, "fused allreduces");
    struct ferry_pins pins = {NULL, 0};
    int status = ferry_coll_check(coll);
    for (uint32_t i = 0; i < fusion->args.count && status == FERRY_OK; i++) {
        const struct ferry_fused_call *call = &fusion->args.calls[i];
        status = ferry_pins_take(coll, &pins, call->output, call->bytes, stream);
        if (status == FERRY_OK && call->input != call->output)
            status = ferry_pins_take(coll, &pins, call->input, call->bytes, stream);
        *is_refused = status != FERRY_OK;
    }
    if (status == FERRY_OK)
        status = ferry_coll_launched(coll, launch(coll, fusion, stream));
    return ferry_pins_release(coll, &pins, stream, status);
}

static int run_singly(ferry_coll *coll, const struct group *group, size_t first, size_t count,
                      ferry_cuda_stream stream)
{
    int status = FERRY_OK;
    for (size_t i = first; i < first + count && status == FERRY_OK; i++)
        status = ferry_coll_run_sized(coll, (const ferry_collective *)(group->calls + i * group->call_size),
                                      group->call_size, stream);
    return status;
}

/* With FERRY_CHECK_CALLS, the other ranks wait to hear of a refusal. */
static int check_calls(ferry_coll *coll, const struct group *group)
{
    struct ferry_plan plan;
    for (size_t i = 0; i < group->count; i++) {
        const ferry_collective call = call_at(group, i);
        int status = ferry_plan_make(coll, &call, &plan);
        if (status == FERRY_OK)
            continue;
        status = ferry_fail(status, "call %zu of the group: %s", i, ferry_last_error());
        return coll->options.check_calls ? ferry_coll_compare(coll, status, (struct ferry_signature){0, 0})
                                         : status;
    }
    return FERRY_OK;
}

int ferry_coll_run_group_sized(ferry_coll *coll, const ferry_collective *calls, size_t size, size_t count,
                               ferry_cuda_stream stream)
{
    const struct group group = {(const char *)calls, size, count};
    struct fusion fusion;
    int status = ferry_coll_check_caller(coll);
    if (status == FERRY_OK)
        status = count > 0 && !calls ? ferry_fail_null("calls") : check_calls(coll, &group);
    if (status == FERRY_OK && coll->options.check_calls)
        return run_singly(coll, &group, 0, count, stream);
    for (size_t first = 0; first < count && status == FERRY_OK;) {
        gather_calls(coll, &group, first, &fusion);
        const size_t taken = MAX(fusion.args.count, 1);
        bool goes_singly = taken == 1;
        if (!goes_singly)
            status = run_fused(coll, &fusion, stream, &goes_singly);
        if (goes_singly)
            status = run_singly(coll, &group, first, taken, stream);
        first += taken;
    }
    return status;
}
