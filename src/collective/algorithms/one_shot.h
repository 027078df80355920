/*
 * One shot: every rank sends its data straight to the ranks that need it, beside the call header. On a CPU it
 * is only for allreduces.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_ONE_SHOT_H
#define FERRY_COLLECTIVE_ALGORITHMS_ONE_SHOT_H

#include "block.h"

#ifdef __CUDACC__

#include "packets.h"

/* On a GPU a thread has one vector in a round, and the block's last warp exchanges the headers. */

template <ferry_datatype type, typename Owner>
BLOCK_FN bool reduce_packets(const Owner *owner, uint32_t members, const arithmetic &how,
                             ferry_vector *vector)
{
    ferry_totals totals = {};
    ONE_BY_ONE
    for (uint32_t first = 0; first < members; first += AT_ONCE) {
        ferry_vector vectors[AT_ONCE] = {*vector, *vector, *vector, *vector};
        if (!await_packets(owner, threadIdx.x * VECTOR, first, members, vectors))
            return false;
        ONE_BY_ONE
        for (uint32_t member = first; member < min(first + AT_ONCE, members); member++) {
            accumulate<type>(how, &totals, ferry_totals_of(type, vectors[0]), member);
#pragma unroll
            for (int i = 1; i < AT_ONCE; i++)
                vectors[i - 1] = vectors[i];
        }
    }
    *vector = final_vector<type>(how, &totals);
    return true;
}

struct reduced {
    ferry_vector vector;
    bool ok;
};

/* Out of line, since those of all types together are long. */
template <ferry_datatype type>
static __device__ __noinline__ reduced reduce_any_packets(inbox from, uint32_t members, arithmetic how,
                                                          ferry_vector own)
{
    const bool ok = reduce_packets<type>(&from, members, how, &own);
    return {own, ok};
}

/* Reduces this thread's vector with the other members', and stores `bytes` of the result. */
BLOCK_FN bool reduce_into(const struct block *block, char *to, uint32_t bytes, ferry_vector own)
{
    reduced result = {own, false};
    if (ONLY_PLAIN_SUMS ||
        (block->reduction == FERRY_SUM && block->type >= FERRY_F16 && block->type <= FERRY_F32))
        WITH_SUM_TYPE(block->type, result.ok = reduce_packets<TYPE>(
                                       block, block->members, {TYPE, FERRY_SUM, nullptr, 0}, &result.vector))
    else
        WITH_TYPE(block->type, result = reduce_any_packets<TYPE>(inbox_of(block), block->members,
                                                                 arithmetic_of(block), own))
    if (result.ok)
        store_part(to, result.vector, bytes);
    return result.ok;
}

/* What this thread has of the round that starts at `at`. */
BLOCK_FN uint32_t own_bytes(const struct block *block, uint64_t at)
{
    const uint64_t first = at + threadIdx.x * VECTOR;
    return threadIdx.x * VECTOR < block->args->round_bytes && first < block->end
               ? (uint32_t)least_of(block->end - first, VECTOR)
               : 0;
}

BLOCK_FN bool sends_parts(const struct block *block)
{
    return block->kind == FERRY_REDUCE_SCATTER || block->kind == FERRY_ALLTOALL ||
           block->kind == FERRY_SCATTER;
}

BLOCK_FN bool is_from_root(const struct block *block)
{
    return block->kind == FERRY_BROADCAST || block->kind == FERRY_SCATTER;
}

BLOCK_FN bool is_for_root(const struct block *block)
{
    return block->kind == FERRY_REDUCE || block->kind == FERRY_GATHER;
}

/* This thread's vector of what goes to `member`. */
BLOCK_FN ferry_vector load_for(const struct block *block, uint32_t member, uint64_t at)
{
    const uint32_t bytes =
        is_from_root(block) && block->member != block->args->root ? 0 : own_bytes(block, at);
    const char *part = block->args->input + (sends_parts(block) ? member * block->args->bytes : 0);
    return bytes > 0 ? load_part(part + at + threadIdx.x * VECTOR, bytes) : ferry_vector{};
}

BLOCK_FN void send_shares(const struct block *block, uint64_t at, ferry_vector own)
{
    if (is_from_root(block) && block->member != block->args->root)
        return;
    if (is_for_root(block))
        return send_packets_to(block, block->args->root, threadIdx.x * VECTOR, own);
    if (!sends_parts(block))
        return send_packets(block, threadIdx.x * VECTOR, own);
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += AT_ONCE) {
        ferry_vector vectors[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < block->members)
                vectors[i] = load_for(block, first + i, at);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < block->members)
                send_packets_to(block, first + i, threadIdx.x * VECTOR, vectors[i]);
    }
}

BLOCK_FN bool copy_packets(const struct block *block, char *to, uint32_t bytes, ferry_vector own)
{
    const uint32_t begin = is_from_root(block) ? block->args->root : 0;
    const uint32_t end = is_from_root(block) ? begin + 1 : block->members;
    ONE_BY_ONE
    for (uint32_t first = begin; first < end; first += AT_ONCE) {
        ferry_vector vectors[AT_ONCE] = {own, own, own, own};
        if (!await_packets(block, threadIdx.x * VECTOR, first, end, vectors))
            return false;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < end)
                store_part(to + (first + i - begin) * block->args->bytes, vectors[i], bytes);
    }
    return true;
}

BLOCK_FN bool one_shot_round(const struct block *block, uint64_t at, ferry_vector vector)
{
    const uint32_t bytes = own_bytes(block, at);
    const uint32_t first_header_thread = blockDim.x - FERRY_HEADER_THREADS;
    char *to = block->args->output + at + threadIdx.x * VECTOR;
    bool ok = true;
    if (threadIdx.x >= first_header_thread)
        ok = exchange_headers(block, {threadIdx.x - first_header_thread, FERRY_HEADER_THREADS});
    else if (bytes > 0)
        send_shares(block, at, vector);
    if (block->reduction == FERRY_PREMULTIPLIED_SUM && !holds_for_all(ok))
        return false;
    if (bytes > 0 && (!is_for_root(block) || block->member == block->args->root))
        ok = block->kind <= FERRY_REDUCE_SCATTER ? reduce_into(block, to, bytes, vector)
                                                 : copy_packets(block, to, bytes, vector);
    return holds_for_all(ok);
}

BLOCK_FN bool run_one_shot(struct block *block)
{
    /* In flight together with the loads of enter(). */
    ferry_vector vector = load_for(block, block->member, block->begin);
    if (!enter(block))
        return false;
    for (uint64_t at = block->begin;; vector = load_for(block, block->member, at)) {
        if (!one_shot_round(block, at, vector))
            return false;
        end_round(block);
        at += block->args->round_bytes;
        if (at >= block->end)
            break;
    }
    return leave(block);
}

#else

/* On a CPU a release is free, so the header is ordered after the data, which needs no flags of its own. */
BLOCK_FN bool run_one_shot(struct block *block)
{
    const struct ferry_coll_args *args = block->args;
    uint64_t at = block->begin;
    if (!enter(block))
        return false;
    do {
        const uint64_t bytes = least_of(block->end - at, args->round_bytes);
        const uint64_t offset = part_offset(args->dev.packets, round_part(block, 0));
        copy_span(args->dev.scratch.own + offset, args->input + at, bytes);
        if (!exchange_headers(block, block->crew))
            return false;
        ferry_reduce_span(arithmetic_of(block), one_place(args->output + at),
                          all_members(block, block->shared->scratch, offset, NULL), bytes);
        end_round(block);
        at += bytes;
    } while (at < block->end);
    return leave(block);
}

#endif

#endif
