/* Finding a call's buffers in teams, so that it can skip the scratch memory. */
#include "collective/plan/steps.h"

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
void ferry_plan_place_buffers(const ferry_coll *coll, struct ferry_plan *plan, bool needs_multicast)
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
        plan->copies_by_p2p || plan->goes_by_roots ||
        (needs_aligned_parts && args->bytes % sizeof(ferry_vector) != 0))
        return;
    const uint64_t teams = ferry_hash_mix(ferry_hash_mix(0, input_team), output_team);
    args->placement =
        ferry_hash_mix(ferry_hash_mix(teams, args->team_input.offset), args->team_output.offset) | 1;
}
