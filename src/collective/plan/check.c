/* Refusing a call whose arguments are wrong, or whose algorithm cannot run. */
#include "collective/plan/steps.h"
#include "device/memory.h"

static int check_form(const ferry_coll *coll, const ferry_collective *call)
{
    if ((unsigned)call->kind > FERRY_BARRIER)
        return ferry_fail(FERRY_ERR_ARGUMENT, "kind is %d, which is no ferry_collective_kind",
                          (int)call->kind);
    if (call->kind == FERRY_BARRIER)
        return FERRY_OK;
    if ((unsigned)call->type > FERRY_F64)
        return ferry_fail(FERRY_ERR_ARGUMENT, "type is %d, which is no ferry_datatype", (int)call->type);
    if (ferry_kind_reduces(call->kind) && (unsigned)call->reduction > FERRY_PREMULTIPLIED_SUM)
        return ferry_fail(FERRY_ERR_ARGUMENT, "reduction is %d, which is no ferry_reduction of %s",
                          (int)call->reduction, ferry_datatype_name(call->type));
    if (ferry_kind_reduces(call->kind) && call->reduction == FERRY_PREMULTIPLIED_SUM && !call->factor)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "a premultiplied-sum needs a factor, which ferry_coll_run() takes");
    if (ferry_kind_has_root(call->kind) && (unsigned)call->root >= coll->dev.size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "root is %d; allowed: 0 to %u", call->root, coll->dev.size - 1);
    if (call->blocks < 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "blocks is %d; allowed: 0 or more", call->blocks);
    return FERRY_OK;
}

static int check_buffers(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan)
{
    const enum ferry_collective_kind kind = call->kind;
    const uint64_t bytes = call->count * ferry_element_bytes(call->type);
    const uint64_t inputs = ferry_kind_scatters(kind) ? coll->dev.size : 1;
    const uint64_t outputs = ferry_kind_gathers(kind) ? coll->dev.size : 1;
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

int ferry_plan_check(const ferry_coll *coll, const ferry_collective *call, enum ferry_algorithm forced,
                     struct ferry_plan *plan)
{
    int status = check_form(coll, call);
    if (status == FERRY_OK && call->kind != FERRY_BARRIER)
        status = check_buffers(coll, call, plan);
    return status == FERRY_OK && forced ? check_algorithm(coll, forced) : status;
}
