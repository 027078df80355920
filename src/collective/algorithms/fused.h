/*
 * Several one-shot allreduces in one launch. The ranks need not have grouped their calls alike, so the first
 * call runs as it would alone, with a hash of the whole group in its headers. If all members have the same
 * hash, the other calls run as one. Otherwise each runs as it would alone, which also finds any mismatch.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_FUSED_H
#define FERRY_COLLECTIVE_ALGORITHMS_FUSED_H

#include "one_shot.h"

/* A block's share of one call, or of all the calls that run as one. */
struct share {
    struct ferry_signature signature;
    uint64_t placement;
    uint32_t begin, end;
    bool exists; /* a call with no bytes still has a round */
};

enum verdict { VERDICT_NONE, VERDICT_TOGETHER, VERDICT_APART, VERDICT_FAILED };

BLOCK_FN struct share share_of_call(const struct block *block, const struct ferry_fused_call *call)
{
    const struct ferry_call_form form = {
        FERRY_ALLREDUCE,    call->type, call->reduction, FERRY_ALGORITHM_ONE_SHOT, call->blocks,
        call->reproducible, 0};
    const struct slice own = slice_at(call->bytes, call->block_bytes, block->index);
    const uint32_t begin = call->begin + (uint32_t)own.begin;
    struct share share = {{call->bytes / ferry_element_bytes((enum ferry_datatype)call->type), 0},
                          0,
                          begin,
                          begin + (uint32_t)own.bytes,
                          block->index < call->blocks};
    memcpy(&share.signature.form, &form, sizeof(form));
    return share;
}

BLOCK_FN struct share share_of_rest(const struct block *block, const struct ferry_fused_call *calls)
{
    const struct share share = {block->args->signature, 0, calls[1].begin + (uint32_t)block->begin,
                                calls[1].begin + (uint32_t)block->end, block->begin < block->end};
    return share;
}

/* The last call that begins at or before `at`. */
BLOCK_FN const struct ferry_fused_call *call_at(const struct ferry_fused_call *calls, uint32_t count,
                                                uint32_t at)
{
    while (count > 1) {
        const uint32_t half = count / 2;
        calls += calls[half].begin <= at ? half : 0;
        count -= half;
    }
    return calls;
}

#ifdef __CUDACC__

BLOCK_FN bool fused_round(struct block *block, const ferry_fused_call *calls, uint32_t count,
                          const struct share *share, uint32_t begin, uint32_t end)
{
    const uint32_t first_header_thread = blockDim.x - FERRY_HEADER_THREADS;
    const uint32_t at = begin + threadIdx.x * VECTOR;
    bool ok = true;
    if (threadIdx.x >= first_header_thread) {
        block->reduction = FERRY_SUM; /* no fused call has a factor */
        ok = exchange_headers_of(block, {threadIdx.x - first_header_thread, FERRY_HEADER_THREADS},
                                 share->signature, share->placement);
    } else if (at < end) {
        const ferry_fused_call *call = call_at(calls, count, at);
        const uint32_t offset = at - call->begin;
        const uint32_t bytes = min(call->bytes - offset, VECTOR);
        const ferry_vector own = load_part(call->input + offset, bytes);
        block->type = (ferry_datatype)call->type;
        block->reduction = (ferry_reduction)call->reduction;
        send_packets(block, threadIdx.x * VECTOR, own);
        ok = reduce_into(block, call->output + offset, bytes, own);
    }
    return holds_for_all(ok);
}

/* It is 0 between calls. */
BLOCK_FN uint64_t *verdict_word(const struct block *block, uint32_t index)
{
    return (uint64_t *)(block->dev->local + part_offset(block->dev->counts, index) +
                        sizeof(ferry_block_counts));
}

/* Block 0 gives a verdict even if it fails. So only calls that overlap can need the check. */
BLOCK_FN enum verdict await_verdict(const struct block *block)
{
    uint64_t *word = verdict_word(block, block->index);
    uint64_t verdict;
    for (uint32_t polls = 1; (verdict = ferry_load_sys(word)) == VERDICT_NONE; polls++)
        if (polls % POLLS_PER_FULL_CHECK == 0 && !check_abort(block->dev, FERRY_CAUSE_NONE, 0))
            return VERDICT_FAILED;
    ferry_store_sys(word, VERDICT_NONE);
    return (enum verdict)verdict;
}

/* The blocks from `knowing` on had no share of the first call, and get their verdict from block 0. */
BLOCK_FN enum verdict share_verdict(const struct block *block, uint32_t knowing, enum verdict own)
{
    for (uint32_t other = knowing + threadIdx.x; block->index == 0 && other < gridDim.x; other += blockDim.x)
        ferry_store_sys(verdict_word(block, other), own);
    if (block->index < knowing || own == VERDICT_FAILED)
        return own;
    const enum verdict told = threadIdx.x == 0 ? await_verdict(block) : VERDICT_TOGETHER;
    if (holds_for_all(told == VERDICT_TOGETHER))
        return VERDICT_TOGETHER;
    return holds_for_all(told != VERDICT_FAILED) ? VERDICT_APART : VERDICT_FAILED;
}

#else

/* What a call has of the round from `begin` up to `end`. */
BLOCK_FN struct slice slice_in_round(const struct ferry_fused_call *call, uint32_t begin, uint32_t end)
{
    const uint64_t skipped = least_of(begin > call->begin ? begin - call->begin : 0, call->bytes);
    return (struct slice){skipped, least_of(end - call->begin, call->bytes) - skipped};
}

BLOCK_FN bool fused_round(struct block *block, const struct ferry_fused_call *calls, uint32_t count,
                          const struct share *share, uint32_t begin, uint32_t end)
{
    const uint64_t offset = part_offset(block->dev->packets, round_part(block, 0)) - begin;
    const struct ferry_fused_call *first = call_at(calls, count, begin), *last = first;
    for (; last < calls + count && last->begin < end; last++) {
        const struct slice own = slice_in_round(last, begin, end);
        if (own.bytes > 0)
            copy_span(block->dev->scratch.own + (offset + last->begin + own.begin), last->input + own.begin,
                      own.bytes);
    }
    if (!exchange_headers_of(block, block->crew, share->signature, share->placement))
        return false;
    for (const struct ferry_fused_call *call = first; call < last; call++) {
        const struct slice own = slice_in_round(call, begin, end);
        block->type = (enum ferry_datatype)call->type;
        block->reduction = (enum ferry_reduction)call->reduction;
        if (own.bytes > 0)
            ferry_reduce_span(
                arithmetic_of(block), one_place(call->output + own.begin),
                all_members(block, block->shared->scratch, offset + call->begin + own.begin, NULL),
                own.bytes);
    }
    return true;
}

#define share_verdict(block, knowing, own) (own)

#endif

/* `calls` may be a copy of the arguments', which the block has only just written. */
BLOCK_FN bool run_fused(struct block *block, const struct ferry_fused_args *args,
                        const struct ferry_fused_call *calls)
{
    const uint32_t round_bytes = (uint32_t)args->rest.round_bytes;
    enum verdict verdict = VERDICT_APART;
    bool ok = enter(block);
    if (block->crew.member == 0)
        block->shared->is_symmetric = true;
    synchronise();
    ONE_BY_ONE
    for (uint32_t index = 0; index < (verdict == VERDICT_TOGETHER ? 2 : args->count); index++) {
        struct share share =
            verdict == VERDICT_TOGETHER ? share_of_rest(block, calls) : share_of_call(block, &calls[index]);
        share.placement = index == 0 ? args->hash : 0;
        ONE_BY_ONE
        for (uint32_t at = share.begin; ok && share.exists && (at == share.begin || at < share.end);
             at += round_bytes) {
            ok = fused_round(block, calls, args->count, &share, at,
                             (uint32_t)least_of(share.end, at + round_bytes));
            if (ok)
                end_round(block);
        }
        if (index == 0) {
            const bool are_alike = block->shared->is_symmetric;
            synchronise(); /* before a later header changes it */
            verdict = share_verdict(block, calls[0].blocks,
                                    !ok         ? VERDICT_FAILED
                                    : are_alike ? VERDICT_TOGETHER
                                                : VERDICT_APART);
        }
        if (!ok || verdict == VERDICT_FAILED)
            return false;
    }
    return leave(block);
}

#endif
