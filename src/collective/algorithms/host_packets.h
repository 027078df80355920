/*
 * A short sum in an island whose scratch memory is on the host. A thread stores its vector once, as packets
 * in its own rank's memory, and polls the other members' there. GPU only.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_HOST_PACKETS_H
#define FERRY_COLLECTIVE_ALGORITHMS_HOST_PACKETS_H

#include "packets.h"
#include "through_host.h"

/* Polls take the link from the stores that they wait for. After these, only the header's warp goes on. */
enum { POLLS_BEFORE_HEADERS = 3 };

/* This thread's first packet at that member. The second lies half a part further. */
BLOCK_FN char *host_packets_at(const struct block *block, uint32_t member)
{
    return block->shared->scratch[member] + part_offset(block->dev->packets, round_part(block, 0)) +
           threadIdx.x * VECTOR;
}

/* Loads the vectors of the members from `first` on that have a bit in `missing`. Returns the bits left. */
BLOCK_FN uint32_t poll_host_packets(const struct block *block, uint32_t first, uint32_t missing,
                                    ferry_vector *vectors)
{
    const uint32_t half_part = block->dev->packets.part_bytes / 2;
    ferry_packet packets[AT_ONCE][2] = {};
    uint32_t left = 0;
#pragma unroll
    for (int i = 0; i < 2 * AT_ONCE; i++)
        if (missing >> i / 2 & 1)
            packets[i / 2][i % 2] = ferry_load_packet_sys(
                (const ferry_packet *)(host_packets_at(block, first + i / 2) + i % 2 * half_part));
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
        if (!(missing >> i & 1))
            continue;
#pragma unroll
        for (int word = 0; word < 4; word++) {
            const uint64_t half = packets[i][word / 2].half[word % 2];
            vectors[i].word[word] = (uint32_t)half;
            left |= half >> 32 == round_flag(block) ? 0 : 1U << i;
        }
    }
    return left;
}

/* Replaces this thread's vector with the sum. Returns false if it gives up, or if the call has failed. */
template <ferry_datatype type>
BLOCK_FN bool sum_host_packets(const struct block *block, bool has_headers, ferry_vector *vector)
{
    const arithmetic how = {type, FERRY_SUM, nullptr, 0};
    ferry_totals totals = {};
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        ferry_vector vectors[AT_ONCE] = {*vector, *vector, *vector, *vector};
        const uint32_t count = min(block->members - first, (uint32_t)AT_ONCE);
        const uint32_t own = block->member - first < count ? 1U << (block->member - first) : 0;
        uint32_t missing = ((1U << count) - 1) & ~own;
        uint64_t started_ns = 0;
        for (uint32_t polls = 1; (missing = poll_host_packets(block, first, missing, vectors)) != 0; polls++)
            if (has_headers ? !poll_again(block->dev, polls, &started_ns, first + __ffs(missing) - 1)
                            : polls == POLLS_BEFORE_HEADERS)
                return false;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (i < count)
                accumulate<type>(how, &totals, ferry_totals_of(type, vectors[i]), first + i);
    }
    *vector = ferry_vector_of(type, &totals);
    return true;
}

/* The block has a thread for each vector of its share, and then the header's warp. */
template <ferry_datatype type> BLOCK_FN bool run_host_packets(struct block *block)
{
    const uint64_t at = block->begin + threadIdx.x * VECTOR;
    uint32_t bytes = at < block->end ? (uint32_t)least_of(block->end - at, VECTOR) : 0;
    ferry_vector vector = bytes > 0 ? load_part(block->args->input + at, bytes) : ferry_vector{};
    if (!enter_after(block, &local_words(block->dev)->flag))
        return false;
    /* Now, since the members may still be reading them at the end. */
    wipe_old_round(block);
    const ferry_crew greeters = header_crew(block);
    bool ok = greeters.size == 0 || exchange_headers_and_check(block, greeters);
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (bytes > 0)
            ferry_packet_store((ferry_packet *)(host_packets_at(block, block->member) +
                                                half * (block->dev->packets.part_bytes / 2)),
                               (uint64_t)vector.word[2 * half + 1] << 32 | vector.word[2 * half],
                               round_flag(block));
    ONE_BY_ONE
    for (int pass = 0; pass < 2; pass++) {
        if (bytes > 0 && sum_host_packets<type>(block, pass == 1, &vector)) {
            store_part(block->args->output + at, vector, bytes);
            bytes = 0;
        }
        if (!holds_for_all(pass == 0 ? ok : bytes == 0))
            return false;
    }
    block->counts.rounds++;
    return leave(block);
}

#endif
