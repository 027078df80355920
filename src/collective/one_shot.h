/* The one-shot allreduce: every rank gets all the others' data and reduces it, in the time of one greeting.
 */
#ifndef FERRY_COLLECTIVE_ONE_SHOT_H
#define FERRY_COLLECTIVE_ONE_SHOT_H

#include "block.h"

#ifdef __CUDACC__

/*
 * On a GPU the data goes in packets, which need no fence. A thread has one vector in a round, and the block's
 * last warp does the greeting. A vector's two packets are half a part apart, so that a warp's stores are
 * dense.
 */

enum { AT_ONCE = 4, LOOKS_PER_HOPE = 16384 };

BLOCK_FN void send_packets(const struct block *block, ferry_vector own)
{
    const ferry_area area = block->ground->packets;
    const uint64_t offset =
        part_offset(area, round_part(block, block->member)) + threadIdx.x * sizeof(ferry_packet);
    ONE_BY_ONE
    for (uint32_t member = 0; member < block->members; member++) {
        if (member == block->member)
            continue;
        char *to = block->shared->scratch[member] + offset;
#pragma unroll
        for (int half = 0; half < 2; half++)
            ferry_packet_store((ferry_packet *)(to + half * area.part_bytes / 2),
                               (uint64_t)own.word[2 * half + 1] << 32 | own.word[2 * half],
                               round_flag(block));
    }
}

/* Of the members from `first` on. Returns one whose packets have not arrived, or -1. */
BLOCK_FN int look_for_packets(const struct block *block, uint32_t first, ferry_vector *vectors)
{
    const ferry_area area = block->ground->packets;
    const char *base = block->ground->scratch.own + part_offset(area, round_part(block, first)) +
                       threadIdx.x * sizeof(ferry_packet);
    ferry_packet packets[AT_ONCE][2] = {};
    int missing = -1;
#pragma unroll
    for (int i = 0; i < 2 * AT_ONCE; i++)
        if (first + i / 2 < block->members && first + i / 2 != block->member)
            packets[i / 2][i % 2] =
                ferry_far_load_packet((const ferry_packet *)(base + i * (area.part_bytes / 2)));
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
        if (first + i >= block->members || first + i == block->member)
            continue;
#pragma unroll
        for (int word = 0; word < 4; word++) {
            const uint64_t half = packets[i][word / 2].half[word % 2];
            vectors[i].word[word] = (uint32_t)half;
            missing = half >> 32 == round_flag(block) ? missing : first + i;
        }
    }
    return missing;
}

/* Thousands of threads may wait here, so they seldom look at host memory. The greeters do that for them. */
BLOCK_FN bool await_packets(const struct block *block, uint32_t first, ferry_vector *vectors)
{
    uint64_t started_ns = 0;
    for (uint32_t looks = 1;; looks++) {
        const int missing = look_for_packets(block, first, vectors);
        if (missing < 0)
            return true;
        if (looks % FERRY_WORD_LOOKS_PER_CHECK == 0 &&
            (looks % LOOKS_PER_HOPE == 0 || peek(&own_alarm(block->ground)->raised) != 0) &&
            !has_hope(block->ground, &started_ns, FERRY_CAUSE_MEMBER, missing))
            return false;
    }
}

template <ferry_datatype type> BLOCK_FN bool reduce_packets(const struct block *block, ferry_vector *vector)
{
    const arithmetic how = arithmetic_of(block);
    ferry_totals totals = {};
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        ferry_vector vectors[AT_ONCE] = {*vector, *vector, *vector, *vector};
        if (!await_packets(block, first, vectors))
            return false;
        ONE_BY_ONE
        for (uint32_t member = first; member < min(first + AT_ONCE, block->members); member++) {
            take_in<type>(how, &totals, ferry_totals_of(type, vectors[0]), member);
#pragma unroll
            for (int i = 1; i < AT_ONCE; i++)
                vectors[i - 1] = vectors[i];
        }
    }
    *vector = conclude<type>(how, &totals);
    return true;
}

/* What this thread has of the round that starts at `at`. */
BLOCK_FN uint32_t own_bytes(const struct block *block, uint64_t at)
{
    const uint64_t first = at + threadIdx.x * VECTOR;
    return threadIdx.x * VECTOR < block->job->round_bytes && first < block->end
               ? (uint32_t)least_of(block->end - first, VECTOR)
               : 0;
}

BLOCK_FN ferry_vector load_own(const struct block *block, uint64_t at)
{
    const uint32_t bytes = own_bytes(block, at);
    return bytes > 0 ? load_part(block->job->input + at + threadIdx.x * VECTOR, bytes) : ferry_vector{};
}

BLOCK_FN bool one_shot_round(const struct block *block, uint64_t at, ferry_vector vector)
{
    const uint32_t bytes = own_bytes(block, at);
    const uint32_t first_greeter = blockDim.x - FERRY_GREETER_THREADS;
    bool is_well = true;
    if (threadIdx.x >= first_greeter)
        is_well = greet(block, {threadIdx.x - first_greeter, FERRY_GREETER_THREADS});
    else if (bytes > 0)
        send_packets(block, vector);
    if (block->reduction == FERRY_PREMULTIPLIED_SUM && !holds_for_all(is_well))
        return false;
    if (bytes > 0) {
        WITH_TYPE(block->type, is_well = reduce_packets<TYPE>(block, &vector))
        if (is_well)
            store_part(block->job->output + at + threadIdx.x * VECTOR, vector, bytes);
    }
    return holds_for_all(is_well);
}

BLOCK_FN void run_one_shot(struct block *block)
{
    /* In flight together with the loads of enter(). */
    ferry_vector vector = load_own(block, block->begin);
    if (!enter(block))
        return;
    for (uint64_t at = block->begin;; vector = load_own(block, at)) {
        if (!one_shot_round(block, at, vector))
            return;
        end_round(block);
        at += block->job->round_bytes;
        if (at >= block->end)
            break;
    }
    leave(block);
}

#else

/* On a CPU a release costs nothing, so the greeting vouches for the data, and no flags halve the cache lines.
 */
BLOCK_FN void run_one_shot(struct block *block)
{
    const struct ferry_coll_job *job = block->job;
    uint64_t at = block->begin;
    if (!enter(block))
        return;
    do {
        const uint64_t bytes = least_of(block->end - at, job->round_bytes);
        const uint64_t offset = part_offset(job->ground.packets, round_part(block, 0));
        copy_span(job->ground.scratch.own + offset, job->input + at, bytes);
        if (!greet(block, block->crew))
            return;
        ferry_reduce_span(arithmetic_of(block), one_place(job->output + at),
                          all_members(block, block->shared->scratch, offset, NULL), bytes);
        end_round(block);
        at += bytes;
    } while (at < block->end);
    leave(block);
}

#endif

#endif
