/* The two kernels that move a combine's rows: into messages, and from those into their tokens' sums. */
#ifndef FERRY_EP_COMBINE_H
#define FERRY_EP_COMBINE_H

#include "block.h"

/* The rows that a thread loads before it adds them. */
enum { SUMMANDS = 8 };

/* Tells a call's entries in a table from what the slot held before, so that no table has to be cleared. */
EP_FN ferry_u64 tag_of(ferry_u64 number)
{
    return number * 0x9e3779b97f4a7c15 >> 32;
}

EP_FN ferry_u64 table_offset(ep_call call, ferry_u32 expert, ferry_u32 token)
{
    return sizeof(struct ferry_ep_header) + sizeof(ferry_u64) * (expert * call->terms.of.max_tokens + token);
}

/* Ranks are served from the next one on, so that they do not all store to the same peer at once. */
EP_FN ferry_u32 rank_in_turn(ep_call call, ferry_u32 turn)
{
    const ferry_u32 rank = call->rank + 1 + turn;
    return rank < call->ranks ? rank : rank - call->ranks;
}

/* Numbers the rows to send, by turn and then by expert. Returns false if the ranges are not allowed. */
EP_FN bool count_results(ep_call call, ferry_u32 *starts)
{
    bool is_bad = false;
    FOR_THREADS (pair, call->ranks * call->local) {
        const ferry_u32 rank = rank_in_turn(call, pair / call->local);
        const ferry_u64 range = (ferry_u64)call->ranges[pair % call->local * call->ranks + rank];
        starts[pair] = (ferry_u32)range;
        if (starts[pair] > call->terms.of.max_tokens || (range >> 32) + starts[pair] > call->expert_rows) {
            fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_BAD_RANGE, rank, (int64_t)range, call->expert_rows);
            is_bad = true;
        }
    }
    scan(starts, call->ranks * call->local);
    FOR_THREADS (turn, call->ranks) {
        const ferry_u32 rank = rank_in_turn(call, turn);
        const ferry_u32 rows = starts[(turn + 1) * call->local] - starts[turn * call->local];
        if (rows > call->most_rows) {
            fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_MANY_ROWS, rank, rows, call->most_rows);
            is_bad = true;
        }
        if (BLOCK == 0)
            peer_of(call, rank)->rows_out = rows;
    }
    return !any_in_block(is_bad);
}

/* A warp copies a chunk of a row. In a whole call, this rank's own rows stay where they are. */
EP_FN void send_results(ep_call call)
{
    SHARED char *messages[FERRY_EP_MAX_RANKS];
    SHARED ferry_u32 starts[MOST_COUNTS];
    const ferry_u32 pairs = call->ranks * call->local;
    const ferry_u64 tag = tag_of(call->state->calls + 1);
    FOR_RANKS (rank)
        messages[rank] = next_message(call, rank);
    if (!count_results(call, starts))
        return;
    FOR_WARPS_OF_GRID (unit, starts[pairs] * call->chunks) {
        const struct chunk chunk = chunk_of(call, unit);
        const ferry_u32 pair = find(starts, pairs, chunk.row);
        const ferry_u32 expert = pair % call->local, rank = rank_in_turn(call, pair / call->local);
        const bool stays = rank == call->rank && call->is_whole;
        if (!messages[rank] || (stays && chunk.first > 0))
            continue;
        const ferry_u32 from = expert * call->expert_rows +
                               (ferry_u32)(call->ranges[expert * call->ranks + rank] >> 32) + chunk.row -
                               starts[pair];
        const ferry_u32 to = stays ? from : chunk.row - starts[pair - expert];
        const int32_t token = call->source_tokens[from];
        for (ferry_u32 at = chunk.first + LANE; !stays && at < chunk.end; at += BATCH_VECTORS) {
            struct batch batch;
            load_batch(&batch, call->input + (ferry_u64)from * call->data_bytes, at, chunk.end);
            store_batch(&batch, messages[rank] + call->rows_offset + (ferry_u64)to * call->row_bytes, at,
                        chunk.end, false);
        }
        if (chunk.first > 0 || LANE > 0)
            continue;
        if ((ferry_u32)token < call->terms.of.max_tokens)
            *(ferry_u64 *)(messages[rank] + table_offset(call, expert, (ferry_u32)token)) = tag << 32 | to;
        else
            fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_BAD_TOKEN, rank, token, call->terms.of.max_tokens);
    }
}

/* One of a token's results. Without a row, its weight is 0. */
struct summand {
    const ferry_vector *row;
    float weight;
    ferry_u32 has_failed;
};

EP_FN struct summand summand_at(ep_call call, ferry_u32 token, ferry_u32 k)
{
    const ferry_u32 at = token * call->terms.of.top_k + k;
    const ferry_u64 tag = tag_of(call->state->calls - call->age);
    const float weight = call->weights[at];
    struct summand summand = {NULL, 0, has_failed(call)};
    const ferry_u64 index = index_at(call, at);
    const ferry_u32 expert = expert_of(call, index, token), rank = expert / call->local;
    if (expert == NONE) {
        summand.has_failed |= index != ~(ferry_u64)0;
        return summand;
    }
    const char *message = peer_of(call, rank)->message;
    const bool stays = rank == call->rank && call->is_whole;
    const ferry_u32 rows = stays ? call->local * call->expert_rows : peer_of(call, rank)->rows_in;
    if (!message)
        return summand;
    const ferry_u64 entry = *(const ferry_u64 *)(message + table_offset(call, expert % call->local, token));
    if (entry >> 32 == tag && (ferry_u32)entry < rows) {
        summand.weight = weight;
        summand.row = (const ferry_vector *)((stays ? call->input : message + call->rows_offset) +
                                             (ferry_u64)(ferry_u32)entry * call->row_bytes);
    } else {
        fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_NO_ROW, token, expert, 0);
        summand.has_failed = true;
    }
    return summand;
}

EP_FN ferry_vector sum_at(const struct summand *summands, ferry_u32 count, ferry_u32 at, float start)
{
    float sums[8] = {start, start, start, start, start, start, start, start};
    for (ferry_u32 first = 0; first < count; first += SUMMANDS) {
        ferry_vector vectors[SUMMANDS];
        FERRY_UNROLL
        for (ferry_u32 k = 0; k < SUMMANDS; k++) {
            const ferry_vector zero = {{0, 0, 0, 0}};
            vectors[k] = summands[first + k].row ? load_once(summands[first + k].row + at) : zero;
        }
        ferry_warp_sync(ferry_lanes_here()); /* or the compiler holds loads back, to save registers */
        FERRY_UNROLL
        for (ferry_u32 i = 0; i < 8 * SUMMANDS; i++)
            sums[i % 8] +=
                (float)FERRY_TIMES(element_of(&vectors[i / 8], i % 8), summands[first + i / 8].weight);
    }
    struct ferry_totals totals;
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < 8; i++)
        totals.element[i] = ferry_bits_of_f32(sums[i]);
    return ferry_vector_of(FERRY_BF16, &totals);
}

/* A warp sums a chunk of a token. */
EP_FN void sum_results(ep_call call)
{
    SHARED struct summand summands_of_warps[MOST_WARPS][FERRY_EP_MAX_TOP_K];
    struct summand *summands = summands_of_warps[WARP];
    const ferry_u32 top_k = call->terms.of.top_k;
    FOR_WARPS_OF_GRID (unit, call->tokens * call->chunks) {
        const struct chunk chunk = chunk_of(call, unit);
        bool is_bad = false;
        FOR_LANES (k, (top_k + SUMMANDS - 1) / SUMMANDS * SUMMANDS) {
            const struct summand none = {NULL, 0, false};
            summands[k] = k < top_k ? summand_at(call, chunk.row, k) : none;
            is_bad |= summands[k].has_failed;
        }
        sync_warp();
        const float start = ferry_f32_of(ferry_warp_ballot(~0U, is_bad) ? 0x7fffffff : 0);
        ferry_vector *output = (ferry_vector *)(call->output + (ferry_u64)chunk.row * call->data_bytes);
        for (ferry_u32 at = chunk.first + LANE; at < chunk.end; at += LANES)
            ferry_vector_store(output + at, sum_at(summands, top_k, at, start));
        sync_warp();
    }
}

#endif
