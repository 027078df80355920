/*
 * The kernel API for teams, which <ferry/device.h> includes. A call uses `multimem` instructions if the team
 * has multicast and the GPU has an instruction for the type. Otherwise it loops over the members.
 *
 * A load, store or reduction works on the ferry_vector at `offset` in every member's buffer. Only a barrier
 * orders it with what other threads do. Pass constants for the type and the reduction, so that the compiler
 * keeps only the code for those.
 */

/* ---- Loads, stores and reductions ---- */

/*
 * Vector errors:
 *   FERRY_ERR_PORT if the team is not mapped, or the caller is not on its side or was compiled for another
 *     FERRY_TRIGGER_VERSION;
 *   FERRY_ERR_ARGUMENT if the vector does not lie within the buffers, its address is not a multiple of 16, or
 *     the type is unknown.
 */
#ifndef FERRY_MULTICAST_H
#define FERRY_MULTICAST_H

#include "detail/spread.h"

/*
 * Loads every member's vector, and gives their reduction. The NVSwitch may combine them in any order, whereas
 * the loop goes in the order of the members.
 * Errors: the vector errors; FERRY_ERR_ARGUMENT for FERRY_PREMULTIPLIED_SUM or an unknown reduction.
 */
FERRY_FN int ferry_team_load_reduce(const ferry_team_port *team, ferry_u64 offset, enum ferry_datatype type,
                                    enum ferry_reduction reduction, ferry_vector *value)
{
    int status =
        (unsigned)reduction > FERRY_AVERAGE ? FERRY_ERR_ARGUMENT : ferry_team_check(team, offset, type);
    if (status == FERRY_OK)
        *value = ferry_spread_load_reduce(team->buffers, team->size, offset, type, reduction);
    return status;
}

/*
 * Stores `value` to every member's vector.
 * Errors: the vector errors.
 */
FERRY_FN int ferry_team_store(const ferry_team_port *team, ferry_u64 offset, ferry_vector value)
{
    int status = ferry_team_check(team, offset, FERRY_U8);
    if (status == FERRY_OK)
        ferry_spread_store(team->buffers, team->size, offset, value);
    return status;
}

/*
 * Reduces `value` into every member's vector. Each element is updated atomically, and is rounded each time.
 * Between GPUs, the call needs links that are known to have atomics, such as NVLink.
 * Errors: the vector errors; FERRY_ERR_ARGUMENT for a reduction other than sum, product, min and max;
 * FERRY_ERR_UNSUPPORTED, with nothing changed, if a link is not known to have atomics.
 */
FERRY_FN int ferry_team_reduce(const ferry_team_port *team, ferry_u64 offset, enum ferry_datatype type,
                               enum ferry_reduction reduction, ferry_vector value)
{
    int status = (unsigned)reduction > FERRY_MAX ? FERRY_ERR_ARGUMENT : ferry_team_check(team, offset, type);
    if (status == FERRY_OK && team->lacks_atomics)
        status = FERRY_ERR_UNSUPPORTED;
    if (status == FERRY_OK)
        ferry_spread_reduce(team->buffers, team->size, offset, type, reduction, value);
    return status;
}

/* ---- Barriers ---- */

/*
 * Barrier errors:
 *   FERRY_ERR_PORT if the team is not mapped, or the caller is not on its side, was compiled for another
 *     FERRY_TRIGGER_VERSION or is a forked child;
 *   FERRY_ERR_ARGUMENT if `barrier` is not below FERRY_TEAM_BARRIERS, or `crew.member` is not below
 *     `crew.size`;
 *   FERRY_ERR_TIMEOUT if the deadline, or the call's own timeout, passes;
 *   FERRY_ERR_PEER_GONE if a member, or a rank that the team is tied to, has exited or aborted;
 *   FERRY_ERR_ABORTED if this rank has aborted.
 */

/*
 * Works as ferry_team_barrier(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the barrier errors.
 */
FERRY_FN int ferry_team_barrier_within(const ferry_team_port *team, ferry_crew crew, ferry_u32 barrier,
                                       ferry_u64 timeout_ns)
{
    if (team->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    if (barrier >= FERRY_TEAM_BARRIERS || crew.member >= crew.size)
        return FERRY_ERR_ARGUMENT;
    const ferry_u64 *arrivals =
        (ferry_u64 *)(team->own_flags + ferry_arrivals_offset(team->size, barrier, 0));
    ferry_u64 *counts = (ferry_u64 *)arrivals + FERRY_TEAM_ROW_BYTES(team->size) / sizeof(ferry_u64);
    ferry_u64 *check =
        (ferry_u64 *)(team->own_flags + ferry_arrivals_offset(team->size, FERRY_TEAM_BARRIERS, 0));
    struct ferry_timer timer = ferry_timer_of(timeout_ns, team->lookout, team->failure, FERRY_AWAITS_BARRIER);
    int status = FERRY_OK;
    if (crew.member < team->size)
        ferry_fence_before_arrival(team->flags);
    for (ferry_u32 member = crew.member; member < team->size; member += crew.size)
        ferry_spread_arrive(team->flags, member, ferry_arrivals_offset(team->size, barrier, team->member),
                            ++counts[member]);
    for (ferry_u32 member = crew.member; member < team->size && status == FERRY_OK; member += crew.size) {
        ferry_u64 seen;
        timer.record.subject = member;
        status = ferry_await_word(&arrivals[member], counts[member], team->failure, check, 0, &timer,
                                  &seen); /* [arrival] */
    }
    return status;
}

/*
 * Waits until every member has reached barrier number `barrier` as often as this member has. What the
 * members' threads did before the barrier is visible after it.
 *
 * One crew of each member makes the call. The call does not synchronise the crew's threads, so do that before
 * and after it. Each thread waits for some of the members, and gets the status of its own share. After a
 * failure, that barrier cannot be used again.
 * Errors: the barrier errors.
 */
FERRY_FN int ferry_team_barrier(const ferry_team_port *team, ferry_crew crew, ferry_u32 barrier)
{
    return ferry_team_barrier_within(team, crew, barrier, team->timeout_ns);
}

#endif
