/* The one-shot allreduce: every rank gets all the others' data and reduces it, in the time of one greeting.
 */
#ifndef FERRY_COLLECTIVE_ONE_SHOT_H
#define FERRY_COLLECTIVE_ONE_SHOT_H

#include "block.h"

#ifdef __CUDACC__

#include "packets.h"

/* On a GPU a thread has one vector in a round, and the block's last warp does the greeting. */

template <ferry_datatype type> BLOCK_FN bool reduce_packets(const struct block *block, ferry_vector *vector)
{
    const arithmetic how = arithmetic_of(block);
    ferry_totals totals = {};
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        ferry_vector vectors[AT_ONCE] = {*vector, *vector, *vector, *vector};
        if (!await_packets(block, threadIdx.x * VECTOR, first, block->members, vectors))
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
        send_packets(block, threadIdx.x * VECTOR, vector);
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
