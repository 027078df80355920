/*
 * A short sum in an island whose scratch memory is on the host. A member stores packets in its own memory,
 * and the others poll them there. Each reader has a copy, so that no two poll one line. GPU only.
 *
 * To spare the link, these packets have a flag of four bits in each atomic half. A warp moves a strip of 32
 * packets at once. In each group of 16 lanes, 15 have a vector, and the last carries the bits that their
 * flags displace.
 *
 * A warp sums a row at a time. With one shot, a row is one strip, which all members sum. With two, it has a
 * strip for each member, who sums it for the others.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_HOST_PACKETS_H
#define FERRY_COLLECTIVE_ALGORITHMS_HOST_PACKETS_H

#include "packets.h"
#include "through_host.h"

enum {
    STRIP_GROUP = 16,
    STRIP_FLAG_AT = 60,
    STRIP_FLAGS = 15,    /* 0 is none */
    CALLS_PER_WIPE = 28, /* even; a packet is gone two calls before its flag recurs in its buffer */
    EAGER_POLLS = 8,
    MOST_EAGER_STRIPS = 128, /* of a member, while it does not know whether the others have begun */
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
    uint32_t rows, shots, flag;
    uint64_t offset; /* of the buffer, in each member's scratch memory */
};

/* ---- A warp's vectors as packets ---- */

BLOCK_FN bool carries_displaced_bits(void)
{
    return threadIdx.x % STRIP_GROUP == STRIP_GROUP - 1;
}

/* The last lane has the top bits of the other lanes' low halves in its low half, and likewise the high ones.
 */
BLOCK_FN ferry_packet pack_strip(ferry_vector vector, uint32_t flag)
{
    uint32_t of_four_lanes = (vector.word[1] >> 28 | vector.word[3] >> 28 << 16) << 4 * (threadIdx.x % 4);
    of_four_lanes |= __shfl_xor_sync(~0U, of_four_lanes, 1);
    of_four_lanes |= __shfl_xor_sync(~0U, of_four_lanes, 2);
    uint64_t displaced[2] = {};
#pragma unroll
    for (int lane = 0; lane < STRIP_GROUP; lane += 4) {
        const uint32_t theirs = __shfl_sync(~0U, of_four_lanes, lane, STRIP_GROUP);
        displaced[0] |= (uint64_t)(theirs & 0xffff) << 4 * lane;
        displaced[1] |= (uint64_t)(theirs >> 16) << 4 * lane;
    }
    ferry_packet packet;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const uint64_t own = (uint64_t)vector.word[2 * i + 1] << 32 | vector.word[2 * i];
        const uint64_t data = carries_displaced_bits() ? displaced[i] : own;
        packet.half[i] = (uint64_t)flag << STRIP_FLAG_AT | data << 4 >> 4;
    }
    return packet;
}

BLOCK_FN ferry_vector unpack_strip(ferry_packet packet)
{
    ferry_vector vector;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const uint64_t displaced = __shfl_sync(~0U, packet.half[i], STRIP_GROUP - 1, STRIP_GROUP);
        const uint32_t top = (uint32_t)(displaced >> 4 * (threadIdx.x % STRIP_GROUP));
        vector.word[2 * i] = (uint32_t)packet.half[i];
        vector.word[2 * i + 1] = top << 28 | ((uint32_t)(packet.half[i] >> 32) & 0xfffffff);
    }
    return vector;
}

/* ---- Where a lane's part of a strip lies ---- */

/* In the caller's buffers. */
BLOCK_FN slice vector_in_strip(const struct block *block, uint32_t strip)
{
    const uint32_t lane = threadIdx.x % 32;
    const uint64_t at = block->begin + strip * FERRY_STRIP_DATA_BYTES + (lane - lane / STRIP_GROUP) * VECTOR;
    return {at, at < block->end && !carries_displaced_bits() ? least_of(block->end - at, VECTOR) : 0};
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

/* In a buffer. Each shot of a row has a strip for each of the other members. */
BLOCK_FN uint32_t shot_offset(const struct block *block, const strips &all, uint32_t row, uint32_t shot)
{
    return (row * all.shots + shot) * (block->members - 1) * FERRY_STRIP_BYTES;
}

BLOCK_FN ferry_packet *packet_at(const struct block *block, const strips &all, uint32_t at, uint32_t writer,
                                 uint32_t reader)
{
    const uint32_t in_shot = (reader - (reader > writer)) * FERRY_STRIP_BYTES + threadIdx.x % 32 * VECTOR;
    return (ferry_packet *)(block->shared->scratch[writer] + all.offset + (at + in_shot));
}

/* ---- Storing and awaiting the strips of a shot, whose offset is `at`. A whole warp does each. ---- */

/* A bit for each of the AT_ONCE members from `first` on, but for this one. */
BLOCK_FN uint32_t others_from(const struct block *block, uint32_t first)
{
    const uint32_t own = block->member - first < AT_ONCE ? 1U << (block->member - first) : 0;
    return ((1U << min(block->members - first, (uint32_t)AT_ONCE)) - 1) & ~own;
}

BLOCK_FN void store_for_all(const struct block *block, const strips &all, uint32_t at, ferry_vector vector)
{
    const ferry_packet packet = pack_strip(vector, all.flag);
    ferry_packet *first = packet_at(block, all, at, block->member, 0);
    ONE_BY_ONE
    for (uint32_t other = 0; other < block->members - 1; other++)
        ferry_store_packet_sys(first + other * 32, packet);
}

BLOCK_FN void scatter_row(const struct block *block, const strips &all, uint32_t at, uint32_t row)
{
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        const uint32_t others = others_from(block, first);
        ferry_vector vectors[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (others >> i & 1)
                vectors[i] = load_strip_input(block, row * block->members + first + i);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (others >> i & 1)
                ferry_store_packet_sys(packet_at(block, all, at, block->member, first + i),
                                       pack_strip(vectors[i], all.flag));
    }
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
 * Loads the strips of others_from(). Polls take the link from the data, so after `eager` of them one lane
 * goes on alone, until its packets have come.
 */
BLOCK_FN bool await_strips(const struct block *block, const strips &all, uint32_t at, uint32_t first,
                           uint32_t eager, ferry_packet *packets)
{
    uint64_t started_ns = 0;
    uint32_t missing = others_from(block, first);
    uint32_t waiting = ~0U;
    for (uint32_t polls = 1;; polls++) {
        const uint32_t last = 31 - __clz(waiting);
        const uint32_t polled = eager > 0 || threadIdx.x % 32 == last ? missing : 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (polled >> i & 1)
                packets[i] = ferry_load_packet_sys(packet_at(block, all, at, first + i, block->member));
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (polled >> i & 1 && packets[i].half[0] >> STRIP_FLAG_AT == all.flag &&
                packets[i].half[1] >> STRIP_FLAG_AT == all.flag)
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
BLOCK_FN bool sum_strips(const struct block *block, const strips &all, uint32_t at, uint32_t eager,
                         ferry_vector *vector)
{
    const arithmetic how = {type, FERRY_SUM, nullptr, 0};
    ferry_totals totals = {};
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        ferry_packet packets[AT_ONCE] = {};
        if (!await_strips(block, all, at, first, eager, packets))
            return false;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < block->members)
                accumulate<type>(
                    how, &totals,
                    ferry_totals_of(type, first + i == block->member ? *vector : unpack_strip(packets[i])),
                    first + i);
    }
    *vector = ferry_vector_of(type, &totals);
    return true;
}

BLOCK_FN bool gather_row(const struct block *block, const strips &all, uint32_t at, uint32_t row)
{
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        ferry_packet packets[AT_ONCE] = {};
        if (!await_strips(block, all, at, first, EAGER_POLLS, packets))
            return false;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (others_from(block, first) >> i & 1)
                store_strip_output(block, row * block->members + first + i, unpack_strip(packets[i]));
    }
    return true;
}

/* ---- The call ---- */

/*
 * A warp stores a row, sums its previous row, and gathers the one before that. So its loads pace its stores,
 * and both directions of the link are busy. With one shot, `next` is the input of the warp's first row.
 */
template <ferry_datatype type>
BLOCK_FN bool sum_rows(const struct block *block, const strips &all, ferry_vector next)
{
    const uint32_t warps = blockDim.x / 32 - 1, lag = all.rows > warps ? warps : 0;
    const bool is_one_shot = all.shots == 1;
    const bool has_many_strips = gridDim.x * warps * (block->members - 1) > MOST_EAGER_STRIPS;
    ONE_BY_ONE
    for (uint32_t newest = threadIdx.x / 32; newest < all.rows + all.shots * lag; newest += warps) {
        uint32_t row = newest;
        if (row < all.rows && is_one_shot) {
            store_for_all(block, all, shot_offset(block, all, row, 0), next);
            next = load_strip_input(block, row + warps);
        } else if (row < all.rows) {
            scatter_row(block, all, shot_offset(block, all, row, 0), row);
        }
        row -= lag; /* at first, it wraps past all rows */
        if (row < all.rows) {
            const uint32_t strip = is_one_shot ? row : row * block->members + block->member;
            const uint32_t eager = row < warps && has_many_strips ? 1 : EAGER_POLLS;
            ferry_vector sum = load_strip_input(block, strip);
            if (!sum_strips<type>(block, all, shot_offset(block, all, row, 0), eager, &sum))
                return false;
            if (!is_one_shot)
                store_for_all(block, all, shot_offset(block, all, row, 1), sum);
            store_strip_output(block, strip, sum);
        }
        row -= lag;
        if (row < all.rows && !is_one_shot && !gather_row(block, all, shot_offset(block, all, row, 1), row))
            return false;
    }
    return true;
}

/* The members see this before they see the next call's strips. */
BLOCK_FN void wipe_strips(const struct block *block, const strips &all, uint32_t begin, uint32_t end)
{
    ONE_BY_ONE
    for (uint32_t at = begin + threadIdx.x * VECTOR; at < end; at += blockDim.x * VECTOR)
        ferry_store_packet_sys((ferry_packet *)(block->dev->scratch.own + all.offset + at), ferry_packet{});
    __threadfence_system();
}

/*
 * The last warp is the header's, and only block 0 needs one. A block that ends has seen a strip or a header
 * of this call from each member, so they have read the other buffer.
 */
template <ferry_datatype type> BLOCK_FN bool run_host_packets(struct block *block)
{
    strip_counts *kept = (strip_counts *)(kept_counts(block) + 1);
    const ferry_crew greeters = header_crew(block);
    const uint32_t row_bytes = (uint32_t)block->args->round_bytes;
    const uint32_t shots = block->args->slice_bytes > 0 ? 2 : 1;
    /* In flight together with the loads of enter_after(). */
    const ferry_vector vector =
        greeters.size == 0 && shots == 1 ? load_strip_input(block, threadIdx.x / 32) : ferry_vector{};
    const uint64_t calls = ferry_load_sys(&kept->calls);
    const uint64_t both_used = ferry_load_sys((const uint64_t *)kept->used_bytes);
    if (!enter_after(block, &local_words(block->dev)->flag))
        return false;
    const uint32_t buf = calls % 2;
    const strips all = {((uint32_t)(block->end - block->begin) + row_bytes - 1) / row_bytes, shots,
                        (uint32_t)(calls % STRIP_FLAGS) + 1,
                        part_offset(block->dev->packets, (2 * block->index + buf) * block->members)};
    /* The call overwrites all of these bytes, so only what longer calls have left behind needs a wipe. */
    const uint32_t bytes = shot_offset(block, all, all.rows, 0);
    uint32_t used_bytes = max((uint32_t)(both_used >> 32 * buf), bytes);
    if (RARELY(calls % CALLS_PER_WIPE < 2 && used_bytes > bytes)) {
        wipe_strips(block, all, bytes, used_bytes);
        used_bytes = bytes;
    }
    const bool has_header = block->index == 0;
    const bool ok = greeters.size == 0 ? sum_rows<type>(block, all, vector)
                                       : !has_header || exchange_headers_and_check(block, greeters);
    if (!holds_for_all(ok))
        return false;
    if (threadIdx.x == 0) {
        kept->calls = calls + 1;
        kept->used_bytes[buf] = used_bytes;
    }
    block->counts.rounds += has_header;
    return leave(block);
}

#endif
