/*
 * Plain sums that are too long for one_shot.h, and too short to pay for barriers. GPU only.
 *
 * A dense packet is a vector whose words are their own flags: none is 0, and the receiver clears them for a
 * later call. So it takes half the room and traffic of the packets in packets.h. A block has two parts for
 * them, and uses one in a call. No member writes to that again before it has this rank's next header, which
 * a later kernel sends.
 *
 * `is_quick` stands for the kernel that does only this. Its buffers are aligned, and one more warp exchanges
 * the headers while the data travels. Otherwise the headers have been exchanged already.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_DENSE_PACKETS_H
#define FERRY_COLLECTIVE_ALGORITHMS_DENSE_PACKETS_H

#include "buffers.h"
#include "packets.h"

enum { ROW_BYTES = FERRY_COLL_THREADS * VECTOR, ROWS = FERRY_DENSE_BLOCK_BYTES / ROW_BYTES };

/* Only a word of all ones changes, from one NaN to another in each type. A sum keeps no NaN's payload. */
BLOCK_FN void send_dense(char *to, ferry_vector vector)
{
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to),
                 "r"(max(~vector.word[0], 1U)), "r"(max(~vector.word[1], 1U)), "r"(max(~vector.word[2], 1U)),
                 "r"(max(~vector.word[3], 1U))
                 : "memory");
}

BLOCK_FN bool has_arrived(ferry_vector packet)
{
    return min(min(packet.word[0], packet.word[1]), min(packet.word[2], packet.word[3])) != 0;
}

/* Clears the place of a packet that has arrived, and returns its data. */
BLOCK_FN ferry_vector take_dense(char *from, ferry_vector packet)
{
    ferry_vector_store(from, ferry_vector{});
    return {{~packet.word[0], ~packet.word[1], ~packet.word[2], ~packet.word[3]}};
}

/*
 * Checking a long wait takes most of a thread's registers, and the threads with data would spill theirs. So
 * in the quick kernel they leave it to the header's warp.
 */
struct watch {
    uint32_t late_member; /* plus 1; or 0 */
    uint32_t warps_done, has_failed;
};

BLOCK_FN volatile watch *the_watch(void)
{
    __shared__ watch words;
    return &words;
}

BLOCK_FN void start_watch(void)
{
    volatile watch *words = the_watch();
    words->late_member = 0;
    words->warps_done = 0;
    words->has_failed = 0;
}

BLOCK_FN void count_warp_done(void)
{
    __syncwarp();
    if (threadIdx.x % 32 == 0)
        atomicAdd((uint32_t *)&the_watch()->warps_done, 1);
}

/* All that the header's warp does. */
BLOCK_FN bool watch_waits(const struct block *block)
{
    volatile watch *words = the_watch();
    const uint32_t lane = threadIdx.x - FERRY_COLL_THREADS;
    bool ok = __all_sync(~0U, exchange_headers(block, {lane, FERRY_HEADER_THREADS}));
    if (lane != 0)
        return ok;
    for (uint64_t started_ns = 0; ok && words->warps_done < FERRY_COLL_THREADS / 32;) {
        const uint32_t late_member = words->late_member;
        if (RARELY(late_member != 0)) {
            ok = may_wait_on(block->dev, &started_ns, FERRY_CAUSE_MEMBER, late_member - 1);
            words->late_member = 0;
        }
    }
    words->has_failed = !ok;
    return ok;
}

/* Waits for those of the packets, `step` apart, that have a bit in `wanted`. */
template <bool is_quick, int count, typename Sender>
BLOCK_FN bool await_dense(const struct block *block, const char *from, uint32_t step, uint32_t wanted,
                          ferry_vector (&packets)[count], Sender sender_of)
{
    uint64_t started_ns = 0;
    ONE_BY_ONE
    for (uint32_t polls = 1;; polls++) {
#pragma unroll
        for (int i = 0; i < count; i++)
            if (wanted >> i & 1)
                packets[i] = ferry_vector_load(from + i * step);
#pragma unroll
        for (int i = 0; i < count; i++)
            wanted &= ~((uint32_t)has_arrived(packets[i]) << i);
        if (wanted == 0)
            return true;
        if (RARELY(polls % FERRY_WORD_POLLS_PER_CHECK == 0)) {
            const uint32_t sender = sender_of(__ffs(wanted) - 1);
            if (is_quick)
                the_watch()->late_member = sender + 1;
            if (is_quick ? the_watch()->has_failed
                         : !poll_packets_again(block->dev, polls, &started_ns, sender))
                return false;
        }
    }
}

/* ---- A thread's vectors of its block's share, one in each row ---- */

BLOCK_FN uint32_t row_at(int row)
{
    return row * ROW_BYTES + threadIdx.x * VECTOR;
}

/* A bit for each that lies outside the bytes that this member keeps. The header's warp has none. */
BLOCK_FN uint32_t rows_to_send(const struct block *block, uint32_t kept_at, uint32_t kept_bytes)
{
    const uint32_t bytes = threadIdx.x < FERRY_COLL_THREADS ? (uint32_t)(block->end - block->begin) : 0;
    uint32_t rows = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row++)
        rows |= (uint32_t)(row_at(row) < bytes && row_at(row) - kept_at >= kept_bytes) << row;
    return rows;
}

template <bool is_quick> BLOCK_FN ferry_vector load_input(const struct block *block, uint32_t at)
{
    const char *from = block->args->input + block->begin + at;
    return is_quick ? ferry_vector_load(from) : load_part(from, VECTOR);
}

template <bool is_quick> BLOCK_FN void store_output(const struct block *block, uint32_t at, ferry_vector sum)
{
    char *to = block->args->output + block->begin + at;
    if (is_quick)
        ferry_vector_store(to, sum);
    else
        store_part(to, sum, VECTOR);
}

template <bool is_quick>
BLOCK_FN void load_rows(const struct block *block, uint32_t rows, ferry_vector (&vectors)[ROWS])
{
#pragma unroll
    for (int row = 0; row < ROWS; row++)
        vectors[row] = rows >> row & 1 ? load_input<is_quick>(block, row_at(row)) : ferry_vector{};
}

BLOCK_FN uint32_t dense_part(const struct block *block)
{
    return (uint32_t)part_offset(block->args->dense, 2 * block->index + (uint32_t)block->counts.rounds % 2);
}

/* ---- A block's first call. Its parts lie in the team's extension, which only a resume zeroes. ---- */

/* The last word in the line of the block's counts, which nothing else uses. All members set it in one call.
 */
BLOCK_FN uint64_t *parts_are_clear(const struct block *block)
{
    return (uint64_t *)((char *)kept_counts(block) + FERRY_LINE_BYTES) - 1;
}

/* The headers go first, so that a mismatch is found. Exchanging them again in the same round does no harm. */
template <bool is_quick> BLOCK_FN bool clear_parts(struct block *block)
{
    const ferry_area area = block->args->dense;
    char *parts = block->dev->scratch.own + part_offset(area, 2 * block->index);
    if (is_quick && !holds_for_all(exchange_headers(block, block->crew)))
        return false;
    ONE_BY_ONE
    for (uint32_t at = threadIdx.x * VECTOR; at < 2 * area.part_bytes; at += blockDim.x * VECTOR)
        ferry_vector_store(parts + at, ferry_vector{});
    if (!barrier(block))
        return false;
    /* The same counts again. Holding them during the wait would make the quick kernel spill. */
    block->counts = block->shared->counts;
    block->counts.barriers++;
    if (threadIdx.x == 0)
        ferry_store_sys(parts_are_clear(block), 1);
    return true;
}

/* ---- Two members, for which one shot sends no more than two would ---- */

template <ferry_datatype type, bool is_quick>
BLOCK_FN bool sum_pair(const struct block *block, uint32_t rows, ferry_vector (&own)[ROWS])
{
    const uint32_t peer = 1 - block->member;
    char *to = block->shared->scratch[peer] + dense_part(block);
    char *from = block->dev->scratch.own + dense_part(block);
#pragma unroll
    for (int row = 0; row < ROWS; row++)
        if (rows >> row & 1)
            send_dense(to + row_at(row), own[row]);
    ferry_vector packets[ROWS] = {};
    if (!await_dense<is_quick>(block, from + row_at(0), ROW_BYTES, rows, packets, [&](int) { return peer; }))
        return false;
#pragma unroll
    for (int row = 0; row < ROWS && rows >> row & 1; row++) {
        ferry_totals totals = ferry_totals_of(type, own[row]);
        const ferry_totals more = ferry_totals_of(type, take_dense(from + row_at(row), packets[row]));
        ferry_totals_fold(type, FERRY_SUM, &totals, &more);
        store_output<is_quick>(block, row_at(row), ferry_vector_of(type, &totals));
    }
    return true;
}

/* ---- Two shots. A part has each member's copy of this rank's slice, and then all slices' sums. ---- */

/* Adds the members' packets, which are `each` apart, with `vector` in this member's turn. */
template <ferry_datatype type, bool is_quick>
BLOCK_FN bool sum_members(const struct block *block, char *from, uint32_t each, ferry_vector *vector)
{
    const uint32_t others = (1U << block->members) - 1 - (1U << block->member);
    ferry_totals totals = {};
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE, from += AT_ONCE * each) {
        const uint32_t wanted = (others >> first) % (1U << AT_ONCE);
        ferry_vector packets[AT_ONCE] = {};
        if (!await_dense<is_quick>(block, from, each, wanted, packets, [&](int i) { return first + i; }))
            return false;
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i < block->members; i++) {
            const ferry_vector more = wanted >> i & 1 ? take_dense(from + i * each, packets[i]) : *vector;
            accumulate<type>({type, FERRY_SUM, nullptr, 0}, &totals, ferry_totals_of(type, more), first + i);
        }
    }
    *vector = ferry_vector_of(type, &totals);
    return true;
}

template <ferry_datatype type, bool is_quick>
BLOCK_FN bool sum_in_two_shots(const struct block *block, uint32_t rows, ferry_vector (&vectors)[ROWS])
{
    const uint32_t each = (uint32_t)block->args->slice_bytes;
    const uint32_t own_at = block->member * each;
    const uint32_t copies = dense_part(block), sums = copies + block->members * each;
    char *const *scratch = block->shared->scratch;
    char *own = block->dev->scratch.own;
    const uint32_t inverse = UINT32_MAX / each + 1; /* divides numbers of 16 bits exactly */
    const auto owner_of = [&](int row) { return __umulhi(row_at(row), inverse); };
#pragma unroll
    for (int row = 0; row < ROWS; row++)
        if (rows >> row & 1)
            send_dense(scratch[owner_of(row)] + (copies + own_at + row_at(row) - owner_of(row) * each),
                       vectors[row]);

    const uint32_t end = min(own_at + each, (uint32_t)(block->end - block->begin));
    ONE_BY_ONE
    for (uint32_t at = own_at + row_at(0); at < end; at += ROW_BYTES) {
        ferry_vector sum = load_input<is_quick>(block, at);
        if (!sum_members<type, is_quick>(block, own + copies + (at - own_at), each, &sum))
            return false;
        ONE_BY_ONE
        for (uint32_t step = 1; step < block->members; step++)
            send_dense(scratch[member_after(block, step)] + sums + at, sum);
        store_output<is_quick>(block, at, sum);
    }

    if (!await_dense<is_quick>(block, own + sums + row_at(0), ROW_BYTES, rows, vectors, owner_of))
        return false;
#pragma unroll
    for (int row = 0; row < ROWS; row++)
        if (rows >> row & 1)
            store_output<is_quick>(block, row_at(row), take_dense(own + sums + row_at(row), vectors[row]));
    return true;
}

template <ferry_datatype type, bool is_quick> BLOCK_FN bool run_dense(struct block *block)
{
    const bool is_pair = block->members == 2;
    const uint32_t kept_bytes = is_pair ? 0 : (uint32_t)block->args->slice_bytes;
    const uint32_t rows = rows_to_send(block, block->member * kept_bytes, kept_bytes);
    ferry_vector vectors[ROWS];
    load_rows<is_quick>(block, rows, vectors); /* in flight together with the loads of enter() */
    const uint64_t are_clear = ferry_load_sys(parts_are_clear(block));
    if (is_quick && threadIdx.x == 0)
        start_watch();
    if (is_quick && !enter(block))
        return false;
    if (RARELY(are_clear == 0)) {
        if (!clear_parts<is_quick>(block))
            return false;
        load_rows<is_quick>(block, rows, vectors); /* again, so that they hold no registers meanwhile */
    }
    bool ok;
    if (is_quick && threadIdx.x >= FERRY_COLL_THREADS)
        ok = watch_waits(block);
    else if (is_pair)
        ok = sum_pair<type, is_quick>(block, rows, vectors);
    else
        ok = sum_in_two_shots<type, is_quick>(block, rows, vectors);
    if (is_quick && threadIdx.x < FERRY_COLL_THREADS)
        count_warp_done();
    if (!holds_for_all(ok))
        return false;
    end_round(block);
    return leave(block);
}

/* For buffers that are not aligned, or that are in teams where the call cannot be direct. */
template <ferry_datatype type>
RARE_FN bool run_dense_after_headers(const ferry_coll_args *args, block_shared *shared)
{
    struct block block = block_of(args, shared, {threadIdx.x, blockDim.x}, blockIdx.x, FERRY_ALLREDUCE, type);
    block.counts = shared->counts;
    return run_dense<type, false>(&block);
}

#endif
