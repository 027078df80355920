/* The producer's half of the ring. The consumer is src/proxy/ring.c, and test/model/ring.pml models both. */
#ifndef FERRY_DETAIL_FIFO_H
#define FERRY_DETAIL_FIFO_H

#include "await.h"
#include "lanes.h"
#include "trigger.h"

/* What a kernel needs only when the ring is full. It lies with `head`, so that no register has to hold it. */
struct ferry_fifo_context {
    ferry_u64 head;
    __attribute__((aligned(128))) struct ferry_fifo fifo;
    struct ferry_lookout *lookout;
};

/*
 * Waits for the tail to reach `goal`. A claimed slot cannot be given back, so when the tail stands still for
 * a whole deadline the ring fails as a whole.
 */
FERRY_FN int ferry_fifo_await_room(const struct ferry_fifo *fifo, ferry_u64 goal, ferry_u64 *tail)
{
    for (ferry_u32 before = (ferry_u32)ferry_source_peek(&fifo->tail);; before = (ferry_u32)*tail) {
        struct ferry_lookout *lookout = FERRY_THIS_SIDE == FERRY_SIDE_KERNEL
                                            ? ((const struct ferry_fifo_context *)fifo->head)->lookout
                                            : 0;
        /* It writes no wait record, since the host sees a full ring for itself. */
        struct ferry_timer timer = ferry_timer_of(fifo->timeout_ns, lookout, 0, FERRY_AWAITS_NOTHING);
        const struct ferry_source source = ferry_gauge_source(&fifo->tail);
        int status = ferry_await(&source, goal, &timer, tail);
        if (status != FERRY_ERR_TIMEOUT || ferry_source_failure(&fifo->tail) != FERRY_OK)
            return status;
        if ((ferry_u32)*tail == before) {
            ferry_store_sys(fifo->tail.failure, (ferry_u64)FERRY_ERR_TIMEOUT);
            return status;
        }
    }
}

/*
 * The slots that a group of lanes has claimed, from `first` up to `end`. The caller's trigger is at `mine`.
 */
struct ferry_claim {
    ferry_u64 first, end, mine;
    ferry_u64 tail; /* as the group's first lane last saw it */
};

/*
 * Claims `count` slots, and makes the fence that must come before they are written. Only a lane that `leads`
 * claims any, or learns where they are. The fence also covers the earlier stores and posts of the lanes in
 * `sharing`, because a shared trigger is ordered after those.
 */
FERRY_FN struct ferry_claim ferry_fifo_claim(const struct ferry_fifo *fifo, bool leads, ferry_u32 count,
                                             ferry_lanes sharing)
{
    struct ferry_claim claim = {0, 0, 0, 0};
    if (leads) {
        claim.first = ferry_add_gpu(fifo->head, count);
        claim.tail = ferry_source_peek(&fifo->tail);
    }
    ferry_lanes_sync(sharing);
    /*
     * [slot-ready] Pairs with the acquires in ferry_ring_read_slot(). It also orders the peek before the
     * write, so the proxy's read of the slot's last trigger, which came before that tail, cannot see the
     * write.
     */
    ferry_fence_release_sys();
    claim.end = claim.first + count;
    claim.mine = claim.first;
    return claim;
}

FERRY_FN void ferry_fifo_write(const struct ferry_fifo *fifo, ferry_u64 position,
                               const struct ferry_slot *slot)
{
    const ferry_u64 index = position & (((ferry_u64)1 << fifo->shift) - 1);
    ferry_slot_store(&fifo->slots[index], slot, ferry_lap_tag(position, fifo->shift));
}

FERRY_FN bool ferry_fifo_has_room(const struct ferry_fifo *fifo, struct ferry_claim claim)
{
    return ferry_reached(claim.tail + ((ferry_u64)1 << fifo->shift), claim.end);
}

/* Writes the caller's trigger if there is room for the whole claim, and returns whether there was. */
FERRY_FN bool ferry_fifo_try_write(const struct ferry_fifo *fifo, struct ferry_claim claim,
                                   const struct ferry_slot *slots, ferry_u32 span)
{
    if (!ferry_fifo_has_room(fifo, claim))
        return false;
    for (ferry_u32 i = 0; i < span; i++)
        ferry_fifo_write(fifo, claim.mine + i, &slots[i]);
    return true;
}

/*
 * A post that has found the ring full. Its group's claim is `count` slots from `first`, of which it has
 * `span` from `mine` on. It is in memory, since every kernel that posts would pay for its registers.
 */
struct ferry_blocked_post {
    ferry_u64 first;
    ferry_u32 count, mine, span;
    ferry_lanes group;
    struct ferry_slot slots[FERRY_STRIDED_SPAN]; /* no trigger is longer */
};

/* A kernel that has registers to spare can make this FERRY_FN, and then has no stack, which slows a launch.
 */
#ifndef FERRY_BLOCKED_POST_FN
#define FERRY_BLOCKED_POST_FN FERRY_RARE_FN
#endif

/* Writes each slot as soon as it is free, so a group's claim may be larger than the ring. */
FERRY_BLOCKED_POST_FN int ferry_fifo_fill_slowly(const struct ferry_fifo *fifo,
                                                 struct ferry_blocked_post *post)
{
    while (post->count > 0) {
        ferry_u64 tail = 0;
        int status = FERRY_OK;
        if (ferry_lane() == ferry_lanes_first(post->group))
            status = ferry_fifo_await_room(fifo, post->first - ((ferry_u64)1 << fifo->shift) + 1, &tail);
        status = (int)ferry_lanes_share_u32(post->group, (ferry_u32)status);
        if (status != FERRY_OK)
            return status;
        const ferry_u32 free_slots =
            ferry_lanes_share_u32(post->group, (ferry_u32)(tail - post->first)) + (1U << fifo->shift);
        const ferry_u32 room = free_slots < post->count ? free_slots : post->count;
        for (ferry_u32 i = 0; i < FERRY_STRIDED_SPAN; i++)
            if (i < post->span && post->mine + i < room)
                ferry_fifo_write(fifo, post->first + (post->mine + i), &post->slots[i]);
        post->first += room, post->mine -= room, post->count -= room;
    }
    return FERRY_OK;
}

FERRY_FN int ferry_fifo_fill(const struct ferry_fifo *fifo, ferry_lanes group, struct ferry_claim claim,
                             bool owns, const struct ferry_slot *slots, ferry_u32 span)
{
    claim.tail = ferry_lanes_share(group, claim.tail);
    if (FERRY_USUALLY(owns ? ferry_fifo_try_write(fifo, claim, slots, span)
                           : ferry_fifo_has_room(fifo, claim)))
        return FERRY_OK;
    struct ferry_blocked_post post;
    post.first = claim.first;
    post.count = (ferry_u32)(claim.end - claim.first);
    post.mine = (ferry_u32)(claim.mine - claim.first);
    post.span = owns ? span : 0;
    post.group = group;
    for (ferry_u32 i = 0; i < span; i++)
        post.slots[i] = slots[i];
    return ferry_fifo_fill_slowly(
        FERRY_THIS_SIDE == FERRY_SIDE_KERNEL ? &((const struct ferry_fifo_context *)fifo->head)->fifo : fifo,
        &post);
}

/*
 * Posts a trigger of `span` slots. If it `merges`, lanes that post the same one share it, and signals add up.
 * `ticket` is the position after the trigger's last slot. If the caller `is_for_crew`, it is a warp's first
 * lane, and no other lane posts with it.
 */
FERRY_FN int ferry_fifo_push_as(const struct ferry_fifo *fifo, bool is_for_crew, struct ferry_slot *slots,
                                ferry_u32 span, bool merges, ferry_ticket *ticket)
{
    if (fifo->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    ferry_lanes group = is_for_crew ? 1 : ferry_lanes_here();
    struct ferry_claim claim;
    bool owns = true;
    if (ferry_lanes_alone(group)) {
        /*
         * No other work hides the latency of a lone thread's instructions, so it has a fast path. The factor
         * is always 1. Given a constant, ptxas would add the steps that aggregate an atomic over the warp.
         */
        claim = ferry_fifo_claim(fifo, true, (group >> ferry_lane()) * span, 0);
        ticket->position = claim.end;
        if (ferry_fifo_try_write(fifo, claim, slots, span))
            return FERRY_OK;
    } else {
        /*
         * The lanes that are posting to this FIFO in the same way at this instant share one claim and one
         * fence. A head has a cache line to itself, so no two keys collide.
         */
        group = ferry_lanes_alike(group, (ferry_u64)fifo->head + 2 * span + merges);
        const ferry_lanes sharers = merges ? ferry_lanes_alike(group, slots[0].word[0]) : 1U << ferry_lane();
        const ferry_u32 owner = ferry_lanes_first(sharers);
        const bool is_signal = merges && ferry_unpack_opcode(slots) == FERRY_OPCODE_SIGNAL;
        if (is_signal)
            slots[0] = ferry_pack_signal(ferry_unpack_channel(slots), ferry_lanes_count(sharers));
        owns = ferry_lane() == owner;
        /*
         * Usually all lanes share one signal. Its owner writes it at once, and tells the others while that
         * store is in flight.
         */
        const bool is_one_signal = is_signal && sharers == group;
        const ferry_lanes owners = is_one_signal ? 1U << owner
                                   : merges      ? ferry_lanes_where(group, owns)
                                                 : group;
        const ferry_u32 count = ferry_lanes_count(owners) * span;
        claim = ferry_fifo_claim(fifo, ferry_lane() == ferry_lanes_first(group), count, merges ? group : 0);
        const bool is_written = is_one_signal && owns && ferry_fifo_try_write(fifo, claim, slots, span);
        /* Given `first` itself, ptxas copies the atomic's result, and so waits for it, ahead of the fence. */
        claim.end = ticket->position = ferry_lanes_broadcast(group, claim.end);
        if (is_one_signal && ferry_lanes_share_u32(group, is_written))
            return FERRY_OK;
        claim.first = claim.end - count;
        claim.mine = claim.first + ferry_lanes_before(owners, owner) * span;
        ticket->position = claim.mine + span;
    }
    return ferry_fifo_fill(fifo, group, claim, owns, slots, span);
}

FERRY_FN int ferry_fifo_push(const struct ferry_fifo *fifo, struct ferry_slot *slots, ferry_u32 span,
                             bool merges, ferry_ticket *ticket)
{
    return ferry_fifo_push_as(fifo, false, slots, span, merges, ticket);
}

#endif
