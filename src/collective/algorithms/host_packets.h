/*
 * A short sum in an island whose scratch memory is on the host. A member stores packets in its own memory,
 * and the others poll them there. GPU only.
 *
 * To spare the link, these packets have a flag of one byte in each atomic half. A warp moves a
 * strip of 32 packets at once. In each group of eight lanes, seven have a vector, and the last carries the
 * bytes that their flags displace.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_HOST_PACKETS_H
#define FERRY_COLLECTIVE_ALGORITHMS_HOST_PACKETS_H

#include "packets.h"
#include "through_host.h"

enum {
    STRIP_GROUP = 8,
    STRIP_FLAGS = 255,    /* 0 is none */
    CALLS_PER_WIPE = 250, /* even, and so few that no packet lasts until its flag recurs */
    EAGER_POLLS = 2,      /* for what the members store at once */
    POLLS_BEFORE_PAUSES = 16,
    STRIP_PAUSE_NS = 2000,
};

/* They follow a block's other counts. Calls take turns at two buffers. */
struct strip_counts {
    uint64_t calls;
    uint32_t used_bytes[2]; /* of each buffer, since it was wiped */
};

/* Each thread has its own. */
struct strips {
    uint32_t count, flag;
    uint64_t offset; /* of the buffer, in each member's scratch memory */
};

/* ---- A warp's vectors as packets ---- */

BLOCK_FN bool carries_displaced_bytes(void)
{
    return threadIdx.x % STRIP_GROUP == STRIP_GROUP - 1;
}

/* The last lane has the top bytes of the seven low halves in its low half, and likewise the high ones. */
BLOCK_FN ferry_packet pack_strip(ferry_vector vector, uint32_t flag)
{
    const uint32_t lane = threadIdx.x % STRIP_GROUP;
    const uint32_t tops = __byte_perm(vector.word[1], vector.word[3], 0x73);
    uint64_t displaced[2] = {};
#pragma unroll
    for (int i = 0; i < STRIP_GROUP - 1; i++) {
        const uint32_t theirs = __shfl_sync(~0U, tops, i, STRIP_GROUP);
        displaced[0] |= (uint64_t)(theirs & 0xff) << 8 * i;
        displaced[1] |= (uint64_t)(theirs >> 8 & 0xff) << 8 * i;
    }
    ferry_packet packet;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const uint64_t own = (uint64_t)(vector.word[2 * i + 1] & 0xffffff) << 32 | vector.word[2 * i];
        packet.half[i] = (uint64_t)flag << 56 | (lane == STRIP_GROUP - 1 ? displaced[i] : own);
    }
    return packet;
}

BLOCK_FN ferry_vector unpack_strip(ferry_packet packet)
{
    ferry_vector vector;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const uint64_t displaced = __shfl_sync(~0U, packet.half[i], STRIP_GROUP - 1, STRIP_GROUP);
        const uint32_t top = (uint32_t)(displaced >> 8 * (threadIdx.x % STRIP_GROUP));
        vector.word[2 * i] = (uint32_t)packet.half[i];
        vector.word[2 * i + 1] = top << 24 | ((uint32_t)(packet.half[i] >> 32) & 0xffffff);
    }
    return vector;
}

/* ---- Where a lane's part of a strip lies ---- */

/* In the caller's buffers. */
BLOCK_FN slice vector_in_strip(const struct block *block, uint32_t strip)
{
    const uint32_t lane = threadIdx.x % 32;
    const uint64_t at = block->begin + strip * FERRY_STRIP_DATA_BYTES + (lane - lane / STRIP_GROUP) * VECTOR;
    return {at, at < block->end && !carries_displaced_bytes() ? least_of(block->end - at, VECTOR) : 0};
}

BLOCK_FN ferry_vector load_strip_input(const struct block *block, uint32_t strip)
{
    const slice own = vector_in_strip(block, strip);
    return own.bytes > 0 ? load_part(block->args->input + own.begin, (uint32_t)own.bytes) : ferry_vector{};
}

BLOCK_FN void store_strip_output(const struct block *block, uint32_t strip, ferry_vector vector)
{
    const slice own = vector_in_strip(block, strip);
    if (own.bytes > 0)
        store_part(block->args->output + own.begin, vector, (uint32_t)own.bytes);
}

BLOCK_FN ferry_packet *packet_at(const struct block *block, const strips &all, uint32_t member,
                                 uint32_t strip)
{
    return (ferry_packet *)(block->shared->scratch[member] + all.offset + strip * FERRY_STRIP_BYTES) +
           threadIdx.x % 32;
}

/* ---- Storing and awaiting strips. A whole warp does each. ---- */

BLOCK_FN void store_strip(const struct block *block, const strips &all, uint32_t strip, ferry_vector vector)
{
    ferry_store_packet_sys(packet_at(block, all, block->member, strip), pack_strip(vector, all.flag));
}

/* Hundreds of warps may wait, so they seldom read the host's abort flag. The header's warp does that. */
BLOCK_FN bool poll_strip_again(const struct block *block, uint32_t polls, uint64_t *started_ns,
                               uint32_t member)
{
    if (polls >= POLLS_BEFORE_PAUSES)
        __nanosleep(STRIP_PAUSE_NS);
    return !RARELY(polls % FERRY_WORD_POLLS_PER_CHECK == 0) ||
           (polls % POLLS_PER_FULL_CHECK != 0 && ferry_load_sys(&local_words(block->dev)->flag) == 0) ||
           may_wait_on(block->dev, started_ns, FERRY_CAUSE_MEMBER, member);
}

/*
 * Loads the strip of the members from `first` on that have a bit in `missing`. Polls take the link from the
 * data, so after `eager` of them one lane goes on alone, until its packets have come.
 */
template <int most>
BLOCK_FN bool await_strip(const struct block *block, const strips &all, uint32_t strip, uint32_t first,
                          uint32_t missing, uint32_t eager, ferry_packet *packets)
{
    uint64_t started_ns = 0;
    uint32_t waiting = ~0U;
    for (uint32_t polls = 1;; polls++) {
        const uint32_t last = 31 - __clz(waiting);
        const uint32_t polled = eager > 0 || threadIdx.x % 32 == last ? missing : 0;
#pragma unroll
        for (int i = 0; i < most; i++)
            if (polled >> i & 1)
                packets[i] = ferry_load_packet_sys(packet_at(block, all, first + i, strip));
#pragma unroll
        for (int i = 0; i < most; i++)
            if (polled >> i & 1 && packets[i].half[0] >> 56 == all.flag &&
                packets[i].half[1] >> 56 == all.flag)
                missing &= ~(1U << i);
        waiting = __ballot_sync(~0U, missing != 0);
        if (waiting == 0)
            return true;
        eager = waiting >> last & 1 ? eager - (eager > 0) : max(eager, 1U);
        if (__any_sync(~0U,
                       missing && !poll_strip_again(block, polls, &started_ns, first + __ffs(missing) - 1)))
            return false;
    }
}

/* Replaces this lane's vector with the sum. */
template <ferry_datatype type>
BLOCK_FN bool sum_strip(const struct block *block, const strips &all, uint32_t strip, ferry_vector *vector)
{
    const arithmetic how = {type, FERRY_SUM, nullptr, 0};
    ferry_totals totals = {};
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        ferry_packet packets[AT_ONCE] = {};
        const uint32_t count = min(block->members - first, (uint32_t)AT_ONCE);
        const uint32_t own = block->member - first < count ? 1U << (block->member - first) : 0;
        if (!await_strip<AT_ONCE>(block, all, strip, first, ((1U << count) - 1) & ~own, EAGER_POLLS, packets))
            return false;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (i < count)
                accumulate<type>(how, &totals,
                                 ferry_totals_of(type, own >> i & 1 ? *vector : unpack_strip(packets[i])),
                                 first + i);
    }
    *vector = ferry_vector_of(type, &totals);
    return true;
}

/* ---- The call ---- */

/*
 * With one shot, each member sums every strip. With two, a strip has an owner, who stores the sum where the
 * others store their input. `vector` is of the warp's first strip.
 */
template <ferry_datatype type>
BLOCK_FN bool sum_strips(const struct block *block, const strips &all, ferry_vector vector)
{
    const uint32_t first = threadIdx.x / 32, warps = blockDim.x / 32 - 1;
    const bool has_owners = block->args->slice_bytes > 0;
    const auto owner_of = [&](uint32_t strip) {
        return has_owners ? (block->index * all.count + strip) % block->members : block->member;
    };
    const auto input_of = [&](uint32_t strip) {
        return strip == first ? vector : load_strip_input(block, strip);
    };
    ONE_BY_ONE
    for (uint32_t strip = first; strip < all.count; strip += warps)
        if (!has_owners || owner_of(strip) != block->member)
            store_strip(block, all, strip, input_of(strip));
    ONE_BY_ONE
    for (uint32_t strip = first; strip < all.count; strip += warps) {
        if (owner_of(strip) != block->member)
            continue;
        ferry_vector sum = input_of(strip);
        if (!sum_strip<type>(block, all, strip, &sum))
            return false;
        if (has_owners)
            store_strip(block, all, strip, sum);
        store_strip_output(block, strip, sum);
    }
    ONE_BY_ONE
    for (uint32_t strip = first; strip < all.count; strip += warps) {
        ferry_packet packet = {};
        if (owner_of(strip) == block->member)
            continue;
        if (!await_strip<1>(block, all, strip, owner_of(strip), 1, 0, &packet))
            return false;
        store_strip_output(block, strip, unpack_strip(packet));
    }
    return true;
}

/* The members see this before they see the call's strips. */
BLOCK_FN void wipe_strips(const struct block *block, const strips &all, uint32_t bytes)
{
    ONE_BY_ONE
    for (uint32_t at = threadIdx.x * VECTOR; at < bytes; at += blockDim.x * VECTOR)
        ferry_store_packet_sys((ferry_packet *)(block->dev->scratch.own + all.offset + at), ferry_packet{});
    __threadfence_system();
    synchronise();
}

/*
 * The last warp is the header's, and only block 0 needs one. A block that ends has seen that all members have
 * begun the call, so they have read the other buffer.
 */
template <ferry_datatype type> BLOCK_FN bool run_host_packets(struct block *block)
{
    strip_counts *kept = (strip_counts *)(kept_counts(block) + 1);
    const ferry_crew greeters = header_crew(block);
    /* In flight together with the loads of enter_after(). */
    const ferry_vector vector =
        greeters.size == 0 ? load_strip_input(block, threadIdx.x / 32) : ferry_vector{};
    const uint64_t calls = ferry_load_sys(&kept->calls);
    const uint64_t both_used = ferry_load_sys((const uint64_t *)kept->used_bytes);
    if (!enter_after(block, &local_words(block->dev)->flag))
        return false;
    const uint32_t buf = calls % 2;
    const strips all = {((uint32_t)(block->end - block->begin) + FERRY_STRIP_DATA_BYTES - 1) /
                            FERRY_STRIP_DATA_BYTES,
                        (uint32_t)(calls % STRIP_FLAGS) + 1,
                        part_offset(block->dev->packets, (2 * block->index + buf) * block->members)};
    uint32_t used_bytes = (uint32_t)(both_used >> 32 * buf);
    if (RARELY(calls % CALLS_PER_WIPE < 2)) {
        wipe_strips(block, all, used_bytes);
        used_bytes = 0;
    }
    const bool has_header = block->index == 0;
    const bool ok = greeters.size == 0 ? sum_strips<type>(block, all, vector)
                                       : !has_header || exchange_headers_and_check(block, greeters);
    if (!holds_for_all(ok))
        return false;
    if (threadIdx.x == 0) {
        kept->calls = calls + 1;
        kept->used_bytes[buf] = max(used_bytes, all.count * FERRY_STRIP_BYTES);
    }
    block->counts.rounds += has_header;
    return leave(block);
}

#endif
