/*
 * Vectors that carry their own flags, as in NCCL's LL protocol, so they need no fence or barrier. GPU only.
 * Each goes as two packets that lie half a part apart, so that a warp's stores are dense.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_PACKETS_H
#define FERRY_COLLECTIVE_ALGORITHMS_PACKETS_H

#include "block.h"

enum { AT_ONCE = 4, POLLS_PER_FULL_CHECK = 16384 };

BLOCK_FN void send_packets_to(const struct block *block, uint32_t member, uint32_t at, ferry_vector own)
{
    const ferry_area area = block->dev->packets;
    const uint64_t offset = part_offset(area, round_part(block, block->member)) + at;
    if (member == block->member)
        return;
    char *to = block->shared->scratch[member] + offset;
#pragma unroll
    for (int half = 0; half < 2; half++)
        ferry_packet_store((ferry_packet *)(to + half * area.part_bytes / 2),
                           (uint64_t)own.word[2 * half + 1] << 32 | own.word[2 * half], round_flag(block));
}

BLOCK_FN void send_packets(const struct block *block, uint32_t at, ferry_vector own)
{
    ONE_BY_ONE
    for (uint32_t member = 0; member < block->members; member++)
        send_packets_to(block, member, at, own);
}

/* Where a round's packets arrive. A function that is out of line takes this in place of the block. */
struct inbox {
    const ferry_dev_comm *dev;
    const char *scratch;
    ferry_area area;
    uint32_t first_part, flag, own_member;
};

BLOCK_FN inbox inbox_of(const struct block *block)
{
    const ferry_dev_comm *dev = block->dev;
    return {dev, dev->scratch.own, dev->packets, round_part(block, 0), round_flag(block), block->member};
}

BLOCK_FN inbox inbox_of(const inbox *given)
{
    return *given;
}

/* Polls the other members from `first` up to `end`. Returns one whose packets are missing, or -1. */
BLOCK_FN int poll_packets(const inbox &from, uint32_t at, uint32_t first, uint32_t end, ferry_vector *vectors)
{
    const char *base = from.scratch + part_offset(from.area, from.first_part + first) + at;
    ferry_packet packets[AT_ONCE][2] = {};
    int missing = -1;
#pragma unroll
    for (int i = 0; i < 2 * AT_ONCE; i++)
        if (first + i / 2 < end && first + i / 2 != from.own_member)
            packets[i / 2][i % 2] =
                ferry_load_packet_sys((const ferry_packet *)(base + i * (from.area.part_bytes / 2)));
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
        if (first + i >= end || first + i == from.own_member)
            continue;
#pragma unroll
        for (int word = 0; word < 4; word++) {
            const uint64_t half = packets[i][word / 2].half[word % 2];
            vectors[i].word[word] = (uint32_t)half;
            missing = half >> 32 == from.flag ? missing : first + i;
        }
    }
    return missing;
}

/* Thousands of threads may wait for packets, so they seldom read host memory. The header's warp does. */
BLOCK_FN bool poll_packets_again(const ferry_dev_comm *dev, uint32_t polls, uint64_t *started_ns, int missing)
{
    return polls % FERRY_WORD_POLLS_PER_CHECK != 0 ||
           (polls % POLLS_PER_FULL_CHECK != 0 && ferry_load_sys(&abort_words(dev)->flag) == 0) ||
           may_wait_on(dev, started_ns, FERRY_CAUSE_MEMBER, missing);
}

/* `owner` is a block or an inbox. Making the inbox before the loop would cost registers and time. */
template <typename Owner>
BLOCK_FN bool await_packets(const Owner *owner, uint32_t at, uint32_t first, uint32_t end,
                            ferry_vector *vectors)
{
    uint64_t started_ns = 0;
    for (uint32_t polls = 1;; polls++) {
        const inbox from = inbox_of(owner);
        const int missing = poll_packets(from, at, first, end, vectors);
        if (missing < 0)
            return true;
        if (!poll_packets_again(from.dev, polls, &started_ns, missing))
            return false;
    }
}

/* ---- A short two-shot sum between team buffers, whose second shot is packets: a vector a thread ---- */

template <ferry_datatype type> BLOCK_FN void send_sums(const struct block *block)
{
    const ferry_coll_args *args = block->args;
    const slice own = slice_at(block->end - block->begin, args->slice_bytes, block->member);
    const uint64_t begin = block->begin + own.begin;
    const places from = all_members(block, block->shared->inputs, args->team_input.offset + begin, nullptr);
    const auto send = [&](uint64_t at, ferry_vector sum) {
        send_packets(block, (uint32_t)at, sum);
        ferry_vector_store(args->output + begin + at, sum);
    };
    if (from.count == 2)
        for_each_vector(own.bytes, exact_adder<type, 2>{from, {}}, send);
    else if (from.count == 4)
        for_each_vector(own.bytes, exact_adder<type, 4>{from, {}}, send);
    else
        for_each_vector(own.bytes, adder<type>{from, 0, {}}, send);
}

/* A sum shows that its sender has read that part of this rank's input, so no barrier has to follow. */
BLOCK_FN bool collect_sums(const struct block *block)
{
    const uint32_t bytes = (uint32_t)(block->end - block->begin);
    const uint32_t each = (uint32_t)block->args->slice_bytes;
    char *output = block->args->output + block->begin;
    const uint32_t at = threadIdx.x * VECTOR;
    if (at >= min(each, bytes))
        return true;
    const uint32_t senders =
        RARELY(at + (block->members - 1) * each >= bytes) ? (bytes - at + each - 1) / each : block->members;
    ONE_BY_ONE
    for (uint32_t first = 0; first < senders; first += AT_ONCE) {
        ferry_vector sums[AT_ONCE];
        if (!await_packets(block, at, first, senders, sums))
            return false;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < senders && first + i != block->member)
                ferry_vector_store(output + (first + i) * each + at, sums[i]);
    }
    return true;
}

BLOCK_FN bool sum_with_packets(const struct block *block)
{
    WITH_SUM_TYPE(block->type, send_sums<TYPE>(block))
    return holds_for_all(collect_sums(block));
}

#endif
