/* A post by a thread, a warp or a block: direct if it can be, and otherwise a trigger. */
#ifndef FERRY_DETAIL_POST_H
#define FERRY_DETAIL_POST_H

#include "direct.h"
#include "fifo.h"

FERRY_FN struct ferry_post ferry_post_of_copy(ferry_u32 opcode, ferry_ref to, ferry_u64 to_offset,
                                              ferry_ref from, ferry_u64 from_offset, ferry_u64 bytes)
{
    const struct ferry_post post = {opcode, to, from, 0, to_offset, from_offset, bytes, 0, false};
    return post;
}

FERRY_FN struct ferry_post ferry_post_of_value(ferry_u32 opcode, ferry_ref to, ferry_u64 to_offset,
                                               ferry_u64 value, ferry_u64 bytes)
{
    const struct ferry_post post = {opcode, to, {0}, 0, to_offset, 0, bytes, value, false};
    return post;
}

/* A signal or a flush. */
FERRY_FN struct ferry_post ferry_post_of(ferry_u32 opcode)
{
    const struct ferry_post post = {opcode, {0}, {0}, 0, 0, 0, 0, 0, false};
    return post;
}

/* ---- Through the proxy ---- */

/* Every trigger of a port goes through here, which keeps the channel off the direct path until it is done. */
FERRY_FN int ferry_post_slots_as(const ferry_port *port, bool is_for_crew, struct ferry_slot *slots,
                                 ferry_u32 span, bool merges, ferry_ticket *ticket)
{
    /* After the push's fence, a read of a port in global memory would cost a trip to L2. */
    struct ferry_posters *posters = port->posters;
    const int status = ferry_fifo_push_as(&port->fifo, is_for_crew, slots, span, merges, ticket);
    if (posters && status != FERRY_ERR_PORT) {
        ferry_max_gpu(&posters->positions.word[FERRY_POSTED], ticket->position - port->first_position);
        if (FERRY_THIS_SIDE == FERRY_SIDE_KERNEL)
            ferry_store_gpu(&posters->posted_ns, ferry_now_ns());
    }
    return status;
}

FERRY_FN int ferry_post_slots(const ferry_port *port, struct ferry_slot *slots, ferry_u32 span, bool merges,
                              ferry_ticket *ticket)
{
    return ferry_post_slots_as(port, false, slots, span, merges, ticket);
}

/* A trigger whose ticket nobody wants. `strides` is NULL unless it is a strided copy. */
FERRY_FN int ferry_post_slot(const ferry_port *port, struct ferry_slot slot, const ferry_strides *strides)
{
    ferry_ticket unused;
    struct ferry_slot slots[FERRY_STRIDED_SPAN];
    slots[0] = slot;
    if (strides)
        ferry_pack_strides(slots, *strides);
    return ferry_post_slots(port, slots, strides ? FERRY_STRIDED_SPAN : 1, false, &unused);
}

/* Posts the trigger for what the direct path has left. Lanes share their signals and their flushes. */
FERRY_FN int ferry_post_rest(const ferry_port *port, const struct ferry_post *post, enum ferry_rest rest,
                             ferry_ticket *ticket)
{
    const enum ferry_opcode opcode = (enum ferry_opcode)post->opcode;
    if (rest == FERRY_REST_NONE)
        return FERRY_OK;
    struct ferry_slot slot =
        rest == FERRY_REST_SIGNAL || opcode == FERRY_OPCODE_SIGNAL ? ferry_pack_signal(port->channel, 1)
        : opcode == FERRY_OPCODE_FLUSH ? ferry_pack_header(opcode, 1, port->channel, 0)
        : ferry_post_copies(post)
            ? ferry_pack_put(opcode, port->channel, post->to, post->to_offset, post->from, post->from_offset,
                             post->bytes)
            : ferry_pack_inline(opcode, port->channel, post->to, post->to_offset, post->value, post->bytes);
    return ferry_post_slots_as(port, post->is_for_crew, &slot, 1, !ferry_post_has_data(post), ticket);
}

/* For code that knows that its channels have no direct path, and would not pay for one in registers. */
FERRY_FN int ferry_post_to_proxy(const ferry_port *port, struct ferry_post post)
{
    ferry_ticket unused;
    return ferry_post_rest(port, &post, FERRY_REST_ALL, &unused);
}

/* ---- On either path ---- */

/* The end of a post that has tried the direct path. */
FERRY_FN int ferry_post_conclude(const ferry_port *port, const struct ferry_post *post, enum ferry_rest rest,
                                 const struct ferry_admission *admission)
{
    ferry_ticket unused;
    const int status = ferry_post_rest(port, post, rest, &unused);
    ferry_direct_check(port, admission);
    return status;
}

FERRY_FN int ferry_post_by_thread(const ferry_port *port, struct ferry_post post)
{
    struct ferry_admission admission = {0, 0, 0, 0, false};
    return ferry_post_conclude(port, &post, ferry_direct_post(port, &post, &admission), &admission);
}

/* A flush that goes direct leaves the FIFO's first position as its ticket, which is complete from the start.
 */
FERRY_FN int ferry_post_flush(const ferry_port *port, ferry_ticket *ticket)
{
    const struct ferry_post post = ferry_post_of(FERRY_OPCODE_FLUSH);
    struct ferry_admission admission = {0, 0, 0, 0, false};
    ticket->position = port->first_position;
    return ferry_post_rest(port, &post, ferry_direct_post(port, &post, &admission), ticket);
}

FERRY_FN int ferry_post_packet(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_u64 value,
                               ferry_u32 flag)
{
    const struct ferry_post post = {FERRY_POST_PACKET,    to,    {0},  flag, to_offset, 0,
                                    sizeof(ferry_packet), value, false};
    const ferry_packet packet = ferry_packet_of(value, flag);
    struct ferry_admission admission = {0, 0, 0, 0, false};
    int status = FERRY_OK;
    const bool is_done = ferry_direct_post(port, &post, &admission) == FERRY_REST_NONE;
    /* No transport tears an inline word. The second half comes first, since a range ends there. */
    FERRY_NO_UNROLL
    for (ferry_u64 half = is_done ? 0 : 2; half-- > 0 && status == FERRY_OK;)
        status = ferry_post_to_proxy(port, ferry_post_of_value(FERRY_OPCODE_INLINE, to, to_offset + 8 * half,
                                                               half ? packet.half[1] : packet.half[0], 8));
    ferry_direct_check(port, &admission);
    return status;
}

/* The first lane enters the gate, or posts the trigger, for all. */
FERRY_FN int ferry_post_by_warp(const ferry_port *port, struct ferry_post post)
{
    const ferry_lanes warp = ~0U >> (32 - FERRY_WARP_SIZE);
    const ferry_crew crew = {ferry_lane(), FERRY_WARP_SIZE};
    struct ferry_admission admission = {0, 0, 0, 0, false};
    int status = FERRY_OK;
    post.is_for_crew = true;
    ferry_lanes_sync(warp);
    const bool goes = crew.member == 0 && ferry_direct_may_take(port, &post, crew.size) &&
                      ferry_direct_admit(port, 1, &post, crew.size, &admission);
    if (ferry_lanes_share_u32(warp, goes)) {
        ferry_copy_short(crew, ferry_lanes_broadcast(warp, admission.to),
                         ferry_lanes_broadcast(warp, admission.from), (ferry_u32)post.bytes);
        ferry_lanes_sync(warp);
    }
    if (crew.member == 0)
        status = ferry_post_conclude(
            port, &post,
            goes ? ferry_direct_finish(port, 1, &post, admission.signal, (ferry_u32)post.bytes)
                 : FERRY_REST_ALL,
            &admission);
    return (int)ferry_lanes_share_u32(warp, (ferry_u32)status);
}

/*
 * The same for a block. With no shared memory, the first thread can tell the others only yes or no. They read
 * the entries for themselves, which cannot change while it is inside the gate.
 */
FERRY_FN int ferry_post_by_block(const ferry_port *port, struct ferry_post post)
{
#ifdef __CUDA_ARCH__
    const ferry_crew crew = ferry_crew_of_block();
    const struct ferry_gate *gate = port->gate;
    struct ferry_admission admission = {0, 0, 0, 0, false};
    int status = FERRY_OK;
    post.is_for_crew = true;
    ferry_cuda_syncthreads();
    const bool goes = crew.member == 0 && ferry_direct_may_take(port, &post, crew.size) &&
                      ferry_direct_admit(port, 1, &post, crew.size, &admission);
    if (ferry_cuda_syncthreads_or(goes)) {
        const ferry_u64 to =
            ferry_load_gpu(gate->entries[ferry_post_writes(&post)][post.to.id % FERRY_GATE_SLOTS].word);
        const ferry_u64 from =
            ferry_load_gpu(gate->entries[ferry_post_reads(&post)][post.from.id % FERRY_GATE_SLOTS].word);
        ferry_copy_short(crew, ferry_dirent_address(to, post.to_offset),
                         ferry_dirent_address(from, post.from_offset), (ferry_u32)post.bytes);
        ferry_cuda_syncthreads();
    }
    if (crew.member == 0)
        status = ferry_post_conclude(
            port, &post,
            goes ? ferry_direct_finish(port, 1, &post, admission.signal, (ferry_u32)post.bytes)
                 : FERRY_REST_ALL,
            &admission);
    if (!ferry_cuda_syncthreads_or(status != FERRY_OK))
        return FERRY_OK;
    if (port->fifo.key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    return ferry_source_failure(&port->fifo.tail);
#else
    return ferry_post_by_thread(port, post);
#endif
}

#endif
