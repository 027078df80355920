/* Choosing a call's algorithm and its kernel's arguments. Only the buffers depend on the rank. */
#include <assert.h>
#include <string.h>

#include "collective/plan/steps.h"

static enum ferry_algorithm best_algorithm(const ferry_coll *coll, const struct ferry_plan *plan)
{
    if (coll->dev.islands > 1)
        return ferry_one_shot_rails_is_best(coll, &plan->args) ? FERRY_ALGORITHM_ONE_SHOT
                                                               : FERRY_ALGORITHM_HIERARCHICAL;
    return plan->goes_through_host ? ferry_on_host_best_algorithm(coll, &plan->args)
                                   : ferry_mapped_best_algorithm(coll, &plan->args);
}

static void describe_call(const ferry_collective *call, struct ferry_coll_args *args)
{
    args->kind = (uint8_t)call->kind;
    if (call->kind == FERRY_BARRIER)
        return;
    args->input = call->input;
    args->output = call->output;
    args->signature.count = call->count;
    args->type = (uint8_t)call->type;
    args->reduction = ferry_kind_reduces(call->kind) ? (uint8_t)call->reduction : FERRY_SUM;
    args->root = ferry_kind_has_root(call->kind) ? (uint32_t)call->root : 0;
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
    int status = ferry_plan_check(coll, call, forced, plan);
    if (status != FERRY_OK)
        return status;
    describe_call(call, args);
    plan->goes_through_host = coll->dev.is_on_host && coll->dev.islands == 1 && call->kind != FERRY_BARRIER;
    plan->algorithm = forced ? forced : best_algorithm(coll, plan);
    const bool is_reproducible =
        ferry_kind_reduces(call->kind) && (call->reproducible || coll->options.reproducible);
    args->stores_by_multicast =
        plan->algorithm == FERRY_ALGORITHM_MULTICAST ||
        (plan->algorithm == FERRY_ALGORITHM_HIERARCHICAL && ferry_gains_by_multicast(coll));
    args->reduces_by_multicast = args->stores_by_multicast && !(is_reproducible && args->type >= FERRY_E4M3);

    const uint32_t most_blocks =
        (uint32_t)ferry_clamp(call->blocks > 0 ? (uint32_t)call->blocks : UINT32_MAX, 1,
                              coll->dev.islands > 1 ? coll->rail_blocks : coll->blocks);
    if (plan->goes_through_host)
        ferry_on_host_shape(coll, most_blocks, plan);
    else if (plan->algorithm == FERRY_ALGORITHM_ONE_SHOT && coll->dev.islands > 1)
        ferry_one_shot_rails_shape(coll, most_blocks, plan);
    else if (plan->algorithm == FERRY_ALGORITHM_ONE_SHOT)
        ferry_one_shot_shape(coll, most_blocks, plan);
    else if (plan->algorithm == FERRY_ALGORITHM_HIERARCHICAL)
        ferry_hierarchical_shape(coll, most_blocks, plan);
    else
        ferry_rounds_shape(coll, most_blocks, plan);
    ferry_plan_place_buffers(coll, plan, forced == FERRY_ALGORITHM_MULTICAST);
    sign(plan, is_reproducible);
    return FERRY_OK;
}

void ferry_plan_fused(const ferry_coll *coll, uint64_t bytes, uint32_t most_blocks, struct ferry_plan *plan)
{
    *plan = (struct ferry_plan){
        .args = {.dev = coll->dev, .signature.count = bytes, .bytes = bytes, .type = FERRY_U8},
        .algorithm = FERRY_ALGORITHM_ONE_SHOT};
    ferry_one_shot_shape(coll, most_blocks, plan);
    sign(plan, false);
}
