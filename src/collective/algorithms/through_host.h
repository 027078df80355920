/*
 * The collectives of one island whose scratch memory is on the host. A member writes each byte once, to its
 * own scratch buffer, and all who need it read it there.
 *
 * A call is a pipeline of steps with a barrier between each two. A step stores one chunk, and uses what the
 * members stored in the step before. The count of barriers picks the buffer, across calls too, so a call's
 * first step waits for nobody.
 *
 * A GPU's loads of one line of host memory take turns, each for a whole round trip. So no two of its loads
 * should want the same line.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_THROUGH_HOST_H
#define FERRY_COLLECTIVE_ALGORITHMS_THROUGH_HOST_H

#include "block.h"

/* ---- Starting a call without waiting for a load over PCIe ---- */

/* The last warp, or a CPU's thread. Its size is 0 on the other threads. */
BLOCK_FN ferry_crew header_crew(const struct block *block)
{
    const uint32_t size = (uint32_t)least_of(block->crew.size, FERRY_HEADER_THREADS);
    const uint32_t first = block->crew.size - size;
    const ferry_crew crew = {block->crew.member - first, block->crew.member >= first ? size : 0};
    return crew;
}

#ifdef __CUDACC__

/* As exchange_headers(), but a header without a factor is one store and one load: a lane has a word. */
BLOCK_FN bool exchange_host_headers(const struct block *block, ferry_crew crew)
{
    const ferry_dev_comm *dev = block->dev;
    const ferry_signature signature = block->args->signature;
    const uint32_t word = crew.member % HEADER_WORDS, at_once = FERRY_HEADER_THREADS / HEADER_WORDS;
    const uint64_t own = word == 0 ? signature.count : word == 1 ? signature.form : 0;
    const auto slot = [&](char *scratch, uint32_t sender) {
        return (ferry_packet *)(scratch + part_offset(dev->headers, round_part(block, sender))) + word;
    };
    if (block->reduction == FERRY_PREMULTIPLIED_SUM)
        return exchange_headers(block, crew);
    ONE_BY_ONE
    for (uint32_t member = crew.member / HEADER_WORDS; member < block->members; member += at_once)
        if (member != block->member)
            ferry_packet_store(slot(block->shared->scratch[member], block->member), own, round_flag(block));
    ONE_BY_ONE
    for (uint32_t first = 0; first < block->members; first += at_once) {
        const uint32_t member = first + crew.member / HEADER_WORDS;
        uint64_t theirs = own, started_ns = 0;
        bool is_missing = member < block->members && member != block->member;
        for (uint32_t polls = 1; __any_sync(~0U, is_missing); polls++) {
            if (is_missing)
                is_missing = !ferry_packet_load(slot(dev->scratch.own, member), round_flag(block), &theirs);
            if (__any_sync(~0U, is_missing && !poll_again(dev, polls, &started_ns, member)))
                return false;
        }
        const ferry_signature seen = {theirs, __shfl_down_sync(~0U, theirs, 1)};
        if (__any_sync(~0U, word == 0 && !check_signature(dev, FERRY_CAUSE_MEMBER, member, signature, seen)))
            return false;
    }
    return true;
}

#else

BLOCK_FN bool exchange_host_headers(const struct block *block, ferry_crew crew)
{
    return exchange_headers(block, crew);
}

#endif

/* The flag that other ranks set is loaded beside the headers. One block is enough to fail the call. */
BLOCK_FN bool exchange_headers_and_check(const struct block *block, ferry_crew crew)
{
    const uint64_t abort_flag =
        block->index == 0 && crew.member == 0 ? ferry_load_sys(&abort_words(block->dev)->flag) : 0;
    return exchange_host_headers(block, crew) && handle_abort(block->dev, abort_flag, FERRY_CAUSE_NONE, 0);
}

/* ---- Who has which bytes ---- */

/* Each member reduces a slice, and stores the result behind its buffer's parts for the others. */
BLOCK_FN bool is_sliced(const struct block *block)
{
    return block->kind <= FERRY_REDUCE && block->args->slice_bytes > 0;
}

BLOCK_FN bool input_has_parts(const struct block *block)
{
    return block->kind == FERRY_REDUCE_SCATTER || block->kind == FERRY_ALLTOALL ||
           block->kind == FERRY_SCATTER;
}

/* Whether a scratch buffer has a part for each member, or else one for all. */
BLOCK_FN bool buf_has_parts(const struct block *block)
{
    return is_sliced(block) || input_has_parts(block);
}

BLOCK_FN bool only_root_gives(const struct block *block)
{
    return block->kind == FERRY_BROADCAST || block->kind == FERRY_SCATTER;
}

BLOCK_FN bool gives(const struct block *block)
{
    return !only_root_gives(block) || block->member == block->args->root;
}

BLOCK_FN bool takes(const struct block *block)
{
    return (block->kind != FERRY_REDUCE && block->kind != FERRY_GATHER) || block->member == block->args->root;
}

BLOCK_FN bool reduces_here(const struct block *block)
{
    return block->kind <= FERRY_REDUCE_SCATTER && (is_sliced(block) || takes(block));
}

/* The chunk at `at` of the block's share, or of the member's slice of that. */
BLOCK_FN struct slice chunk_at(const struct block *block, uint32_t member, uint64_t at)
{
    const uint64_t share = block->end - block->begin;
    const struct slice whole =
        is_sliced(block) ? slice_at(share, block->args->slice_bytes, member) : slice_at(share, share, 0);
    const uint64_t done = least_of(at, whole.bytes);
    const struct slice chunk = {block->begin + whole.begin + done,
                                least_of(whole.bytes - done, block->args->round_bytes)};
    return chunk;
}

BLOCK_FN const char *input_for(const struct block *block, uint32_t member)
{
    return block->args->input + (input_has_parts(block) ? member * block->args->bytes : 0);
}

BLOCK_FN char *output_from(const struct block *block, uint32_t member)
{
    const bool has_parts =
        block->kind == FERRY_ALLGATHER || block->kind == FERRY_ALLTOALL || block->kind == FERRY_GATHER;
    return block->args->output + (has_parts ? member * block->args->bytes : 0);
}

/* The offset of a part of the buffer that is written in this step, or with an `age` of 1 in the last. */
BLOCK_FN uint64_t buf_part(const struct block *block, uint32_t age, uint32_t part)
{
    const uint32_t buf = 2 * block->index + (uint32_t)(block->counts.barriers + age) % 2;
    return part_offset(block->dev->scratch_bufs, buf) +
           (buf_has_parts(block) ? part * block->args->round_bytes : 0);
}

/* A reduction takes only aligned places. Other data of this rank's own goes through its buffer. */
BLOCK_FN bool reduces_own_input(const struct block *block)
{
    return (uint64_t)input_for(block, block->member) % sizeof(ferry_vector) == 0;
}

BLOCK_FN bool reduces_to_output(const struct block *block)
{
    return takes(block) && (!is_sliced(block) || (uint64_t)block->args->output % sizeof(ferry_vector) == 0);
}

/* ---- Copying to and from the host ---- */

struct host_copy {
    char *to;
    const char *from;
    uint32_t bytes;
};

/* What this rank stores for a member. If there are no parts, that is for all. */
BLOCK_FN struct host_copy store_for(const struct block *block, uint32_t member, uint64_t at)
{
    const struct slice chunk = chunk_at(block, member, at);
    const bool is_only_for_itself =
        buf_has_parts(block) ? member == block->member
                             : (block->kind == FERRY_REDUCE || block->kind == FERRY_GATHER) && takes(block);
    const bool stays = is_only_for_itself && (!reduces_here(block) || reduces_own_input(block));
    const struct host_copy copy = {block->dev->scratch.own + buf_part(block, 0, member),
                                   input_for(block, member) + chunk.begin, stays ? 0 : (uint32_t)chunk.bytes};
    return copy;
}

BLOCK_FN struct host_copy load_from(const struct block *block, uint32_t member, uint64_t at)
{
    const struct slice chunk = chunk_at(block, member, at);
    const bool has_it = member == block->member && (!is_sliced(block) || reduces_to_output(block));
    const uint64_t part = buf_part(block, 1, is_sliced(block) ? block->members : block->member);
    const struct host_copy copy = {output_from(block, member) + chunk.begin,
                                   block->shared->scratch[member] + part, has_it ? 0 : (uint32_t)chunk.bytes};
    return copy;
}

#ifdef __CUDACC__

/* All members' copies are in flight together. The host's end is always a whole, aligned vector. */
BLOCK_FN void copy_chunks_of(const struct block *block, bool to_host, uint32_t first, uint32_t count,
                             uint64_t at)
{
    constexpr int depth = 4;
    const uint32_t warp_bytes = 32 * VECTOR;
    const uint32_t each = ((uint32_t)chunk_at(block, 0, at).bytes + warp_bytes - 1) / warp_bytes * warp_bytes;
    ONE_BY_ONE
    for (uint32_t base = threadIdx.x * VECTOR; base < count * each; base += depth * blockDim.x * VECTOR) {
        ferry_vector vectors[depth];
        char *to[depth];
        uint32_t bytes[depth] = {};
#pragma unroll
        for (int i = 0; i < depth; i++) {
            const uint32_t place = base + i * blockDim.x * VECTOR;
            if (place >= count * each)
                continue;
            const uint32_t member = first + place / each, offset = place % each;
            const host_copy copy = to_host ? store_for(block, member, at) : load_from(block, member, at);
            if (offset >= copy.bytes)
                continue;
            to[i] = copy.to + offset;
            bytes[i] = min(copy.bytes - offset, VECTOR);
            vectors[i] =
                to_host ? load_part(copy.from + offset, bytes[i]) : ferry_vector_load(copy.from + offset);
        }
#pragma unroll
        for (int i = 0; i < depth; i++)
            if (bytes[i] > 0)
                store_part(to[i], vectors[i], to_host ? VECTOR : bytes[i]);
    }
}

#else

BLOCK_FN void copy_chunks_of(const struct block *block, bool to_host, uint32_t first, uint32_t count,
                             uint64_t at)
{
    for (uint32_t member = first; member < first + count; member++) {
        const struct host_copy copy = to_host ? store_for(block, member, at) : load_from(block, member, at);
        copy_span(copy.to, copy.from, copy.bytes);
    }
}

#endif

/* ---- The work of a step ---- */

BLOCK_FN void store_chunk(const struct block *block, uint64_t at)
{
    if (!gives(block))
        return;
    copy_chunks_of(block, true, 0, buf_has_parts(block) ? block->members : 1, at);
    if (block->kind <= FERRY_REDUCE_SCATTER || !takes(block))
        return;
    const struct slice own = chunk_at(block, block->member, at);
    const char *from = input_for(block, block->member) + own.begin;
    char *to = output_from(block, block->member) + own.begin;
    if (to != from)
        copy_span(to, from, own.bytes);
}

BLOCK_FN void load_chunk(const struct block *block, uint64_t at)
{
    if (takes(block))
        copy_chunks_of(block, false, only_root_gives(block) ? block->args->root : 0,
                       only_root_gives(block) ? 1 : block->members, at);
}

/* Fills in the tables that reduce_chunk() takes. */
BLOCK_FN void point_at_chunk(const struct block *block, uint64_t at)
{
    struct block_shared *shared = block->shared;
    const uint64_t begin = chunk_at(block, block->member, at).begin;
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < block->members; member += block->crew.size)
        shared->inputs[member] = member == block->member && reduces_own_input(block)
                                     ? (char *)input_for(block, member) + begin
                                     : shared->scratch[member] + buf_part(block, 1, block->member);
    if (block->crew.member == 0) {
        char *result = block->dev->scratch.own + buf_part(block, 0, block->members);
        shared->outputs[0] = reduces_to_output(block) ? block->args->output + begin : result;
        shared->outputs[1] = result;
    }
}

BLOCK_FN void reduce_chunk(const struct block *block, uint64_t at)
{
    const uint64_t bytes = chunk_at(block, block->member, at).bytes;
    struct places to = all_members(block, block->shared->outputs, 0, 0);
    to.count = block->kind == FERRY_ALLREDUCE && is_sliced(block) && reduces_to_output(block) ? 2 : 1;
    if (reduces_here(block) && bytes > 0)
        reduce_span(block, to, all_members(block, block->shared->inputs, 0, 0), bytes);
}

/* ---- The pipeline ---- */

/* The first step's headers travel beside its barrier. `at` is the chunk that the step has stored. */
BLOCK_FN bool end_step(struct block *block, uint64_t at)
{
    const ferry_crew greeters = header_crew(block);
    bool ok = true;
    arrive(block, false);
    if (block->kind <= FERRY_REDUCE_SCATTER)
        point_at_chunk(block, at);
    if (at == 0 && greeters.size > 0)
        ok = exchange_headers_and_check(block, greeters);
    if (!holds_for_all(ok && await_arrivals(block)))
        return false;
    if (at == 0)
        end_round(block);
    return true;
}

BLOCK_FN bool run_through_host(struct block *block)
{
    const uint64_t each = block->args->round_bytes;
    const uint64_t share = block->end - block->begin;
    const uint64_t length = is_sliced(block) ? least_of(share, block->args->slice_bytes) : share;
    const uint32_t stages = is_sliced(block) ? 3 : 2;
    if (!enter_after(block, &local_words(block->dev)->flag))
        return false;
    for (uint64_t at = 0;; at += each) {
        /* A step's stages are independent. Half of the blocks begin with their loads, so that both directions
         * of the link are busy. */
        ONE_BY_ONE
        for (uint32_t turn = 0; turn < stages; turn++) {
            const uint32_t stage = block->index % 2 ? stages - 1 - turn : turn;
            const uint64_t chunk = at - stage * each;
            if (at < stage * each || chunk >= length)
                continue;
            if (stage == 0)
                store_chunk(block, chunk);
            else if (stage == 1 && block->kind <= FERRY_REDUCE_SCATTER)
                reduce_chunk(block, chunk);
            else
                load_chunk(block, chunk);
        }
        if (at > 0 && at >= length + (stages - 2) * each)
            return leave(block);
        if (!end_step(block, at))
            return false;
    }
}

#endif
