/*
 * Exchanges among some lanes of a warp, all of which make the same call with the same `lanes`. Other lanes
 * may run the same instruction at the same moment for a set of their own, so every result is masked.
 */
#ifndef FERRY_DETAIL_LANES_H
#define FERRY_DETAIL_LANES_H

#include "platform.h"

/* A warp's exchanges take a hundred cycles each, which a lone lane need not spend. */
FERRY_FN bool ferry_lanes_alone(ferry_lanes lanes)
{
    return FERRY_WARP_SIZE == 1 || (lanes & (lanes - 1)) == 0;
}

/* How many of `lanes` come before `lane`. */
FERRY_FN ferry_u64 ferry_lanes_before(ferry_lanes lanes, ferry_u32 lane)
{
    return ferry_lanes_count(lanes & ((1U << lane) - 1));
}

/* Those of `lanes` that hold the same key as the caller. */
FERRY_FN ferry_lanes ferry_lanes_alike(ferry_lanes lanes, ferry_u64 key)
{
    return ferry_lanes_alone(lanes) ? lanes : ferry_warp_match(lanes, key) & lanes;
}

/* Those of `lanes` for which the condition holds. */
FERRY_FN ferry_lanes ferry_lanes_where(ferry_lanes lanes, bool condition)
{
    if (ferry_lanes_alone(lanes))
        return condition ? lanes : 0;
    return ferry_warp_ballot(lanes, condition) & lanes;
}

/* Orders each lane's earlier accesses before the others' later ones, which a match or a ballot does not. */
FERRY_FN void ferry_lanes_sync(ferry_lanes lanes)
{
    if (!ferry_lanes_alone(lanes))
        ferry_warp_sync(lanes);
}

/* The first lane's value. It orders no access. */
FERRY_FN ferry_u64 ferry_lanes_broadcast(ferry_lanes lanes, ferry_u64 value)
{
    return ferry_lanes_alone(lanes) ? value : ferry_warp_shuffle(lanes, value, ferry_lanes_first(lanes));
}

/* The first lane's value, after a ferry_lanes_sync(). */
FERRY_FN ferry_u64 ferry_lanes_share(ferry_lanes lanes, ferry_u64 value)
{
    if (ferry_lanes_alone(lanes))
        return value;
    ferry_warp_sync(lanes);
    return ferry_warp_shuffle(lanes, value, ferry_lanes_first(lanes));
}

/*
 * The number of `lanes` for the first of them, and 0 for the others. Given an amount that is the same for all
 * lanes, ptxas would add the steps that aggregate an atomic over the warp.
 */
FERRY_FN ferry_u32 ferry_lanes_led(ferry_lanes lanes)
{
    return ferry_lanes_before(lanes, ferry_lane()) == 0 ? ferry_lanes_count(lanes >> ferry_lane()) : 0;
}

/* The value of the lane `owner`. It orders no access. */
FERRY_FN ferry_u64 ferry_lanes_pick(ferry_lanes lanes, ferry_u64 value, ferry_u32 owner)
{
    return ferry_warp_shuffle(lanes, value, owner);
}

/* As those above, in half the instructions. */
FERRY_FN ferry_u32 ferry_lanes_pick_u32(ferry_lanes lanes, ferry_u32 value, ferry_u32 owner)
{
    return ferry_warp_shuffle_u32(lanes, value, owner);
}

FERRY_FN ferry_u32 ferry_lanes_share_u32(ferry_lanes lanes, ferry_u32 value)
{
    if (ferry_lanes_alone(lanes))
        return value;
    ferry_warp_sync(lanes);
    return ferry_warp_shuffle_u32(lanes, value, ferry_lanes_first(lanes));
}

FERRY_FN ferry_u32 ferry_lanes_sum(ferry_lanes lanes, ferry_u32 value)
{
    if (ferry_lanes_alone(lanes))
        return value;
#ifdef FERRY_WARP_SUM
    return FERRY_WARP_SUM(lanes, value);
#else
    ferry_u32 sum = 0;
    for (ferry_lanes left = lanes; left; left &= left - 1)
        sum += ferry_lanes_pick_u32(lanes, value, ferry_lanes_first(left));
    return sum;
#endif
}

#endif
