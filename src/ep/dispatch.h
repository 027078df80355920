/* The two kernels that move a dispatch's tokens: into messages, and from those to their experts' rows. */
#ifndef FERRY_EP_DISPATCH_H
#define FERRY_EP_DISPATCH_H

#include <math.h>

#include "block.h"

/* This many lanes share the 16 vectors of a group of elements. */
#define GROUP_LANES (LANES > 1 ? 8U : 1U)
#define GROUP_VECTORS (16 / GROUP_LANES)

/* Where one index sends its token. A rank or an expert that an earlier index has named is not new. */
struct route {
    ferry_u32 rank, expert; /* the expert is NONE unless it is new */
    bool is_new_rank;
};

EP_FN struct route route_at(ep_call call, ferry_u32 at)
{
    const ferry_u32 expert = expert_at(call, at);
    struct route route = {expert / call->local, expert, expert != NONE};
    for (ferry_u32 i = at - at % call->terms.of.top_k; i < at; i++) {
        const ferry_u32 earlier = (ferry_u32)index_at(call, i);
        route.is_new_rank &= earlier - route.rank * call->local >= call->local;
        route.expert = earlier == expert ? NONE : route.expert;
    }
    return route;
}

EP_FN void load_group(ep_call call, ferry_vector *vectors, ferry_u32 token, ferry_u32 group)
{
    const ferry_vector *row =
        (const ferry_vector *)call->input + (ferry_u64)token * (call->terms.of.hidden / 8);
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < GROUP_VECTORS; i++)
        vectors[i] = row[group * 16 + i * GROUP_LANES + THREAD % GROUP_LANES];
}

/* It passes over an `other` that is NaN. */
EP_FN float larger(float one, float other)
{
    return other > one ? other : one;
}

/* Converts a lane's vectors of a group to e4m3, and returns the group's scale. */
EP_FN float quantise(ep_call call, const ferry_vector *vectors, ferry_u64 *narrow)
{
    float largest = 1e-4F;
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < 8 * GROUP_VECTORS; i++)
        largest = larger(largest, fabsf(element_of(&vectors[i / 8], i % 8)));
    for (ferry_u32 distance = 1; distance < GROUP_LANES; distance *= 2)
        largest = larger(largest, ferry_f32_of(ferry_warp_shuffle_u32(
                                      0xffU << (LANE & 24), ferry_bits_of_f32(largest), LANE ^ distance)));
    float scale = largest * (1.0F / 448);
    const bool rounds = call->terms.of.format != FERRY_EP_FP8;
    if (rounds)
        scale = ferry_f32_of((ferry_bits_of_f32(scale) + 0x7fffff) & 0x7f800000);
    const float factor = (rounds ? 1 : 448.0F) / (rounds ? scale : largest);
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < GROUP_VECTORS; i++) {
        narrow[i] = 0;
        FERRY_UNROLL
        for (ferry_u32 j = 0; j < 8; j++)
            narrow[i] |=
                (ferry_u64)ferry_narrow(FERRY_E4M3, ferry_bits_of_f32(element_of(&vectors[i], j) * factor))
                << 8 * j;
    }
    return scale;
}

/* Stores a lane's vectors of a group in each of the token's `rows` that is not NULL. */
EP_FN void store_group(ep_call call, const ferry_vector *vectors, char *const *rows, ferry_u32 group)
{
    const ferry_u32 first = group * 16 + THREAD % GROUP_LANES;
    const bool is_fp8 = call->terms.of.format != FERRY_EP_BF16;
    ferry_u64 narrow[GROUP_VECTORS];
    const float scale = is_fp8 ? quantise(call, vectors, narrow) : 0;
    for (ferry_u32 k = 0; k < call->terms.of.top_k; k++) {
        char *row = rows[k];
        if (!row)
            continue;
        FERRY_UNROLL
        for (ferry_u32 i = 0; i < GROUP_VECTORS; i++)
            if (is_fp8)
                ((ferry_u64 *)row)[first + i * GROUP_LANES] = narrow[i];
            else
                ferry_vector_store((ferry_vector *)row + first + i * GROUP_LANES, vectors[i]);
        if (is_fp8 && THREAD % GROUP_LANES == 0)
            ((float *)(row + call->data_bytes))[group] = scale;
    }
}

/* What a block knows while it sends a token. */
struct token_plan {
    char *messages[FERRY_EP_MAX_RANKS];
    ferry_u32 counts[MOST_COUNTS]; /* of the earlier tokens: for each expert, and then for each rank */
    struct route routes[FERRY_EP_MAX_TOP_K];
    char *rows[FERRY_EP_MAX_TOP_K];
};

/* Adds the tokens from `first` on and before `token` to the counts, and finds the routes of that one. */
EP_FN void count_tokens(ep_call call, struct token_plan *plan, ferry_u32 first, ferry_u32 token)
{
    const ferry_u32 top_k = call->terms.of.top_k;
    sync_block();
    for (ferry_u32 at = first * top_k + THREAD; at < (token + (token < call->tokens)) * top_k;
         at += THREADS) {
        const struct route route = route_at(call, at);
        if (at >= token * top_k) {
            plan->routes[at - token * top_k] = route;
            continue;
        }
        if (route.expert != NONE)
            increment_shared(&plan->counts[route.expert]);
        if (route.is_new_rank)
            increment_shared(&plan->counts[call->terms.of.experts + route.rank]);
    }
    sync_block();
}

/* Finds the token's row in each message, and writes all of that but the data. */
EP_FN void write_routes(ep_call call, struct token_plan *plan, ferry_u32 token)
{
    const ferry_u32 top_k = call->terms.of.top_k;
    FOR_THREADS (i, top_k * (top_k + 1)) {
        const ferry_u32 k = i / (top_k + 1), word = i % (top_k + 1);
        const struct route route = plan->routes[k], other = plan->routes[word < top_k ? word : k];
        char *row = route.is_new_rank ? plan->messages[route.rank] : NULL;
        if (row) {
            row += call->rows_offset +
                   (ferry_u64)plan->counts[call->terms.of.experts + route.rank] * call->row_bytes;
            ((ferry_u32 *)(row + call->routes_offset))[word] =
                word == top_k ? token
                : other.expert == NONE || other.rank != route.rank
                    ? NONE
                    : (other.expert - other.rank * call->local) << 16 | plan->counts[other.expert];
        }
        if (word == 0)
            plan->rows[k] = row;
    }
    sync_block();
}

EP_FN void write_tables(ep_call call, const struct token_plan *plan)
{
    FOR_THREADS (expert, call->ranks * call->local) {
        char *message = plan->messages[expert / call->local];
        if (message)
            ((ferry_u32 *)(message + sizeof(struct ferry_ep_header)))[expert % call->local] =
                expert < call->terms.of.experts ? plan->counts[expert] : 0;
    }
    FOR_THREADS (rank, call->ranks)
        peer_of(call, rank)->rows_out = plan->counts[call->terms.of.experts + rank];
}

/*
 * A block takes a token at a time. It counts the earlier tokens for itself, so that messages have no gaps and
 * a fixed order, and no block waits for another. The block that comes to the end writes the tables.
 */
EP_FN void send_tokens(ep_call call)
{
    SHARED struct token_plan plan;
    const ferry_u32 groups = call->terms.of.hidden / FERRY_EP_GROUP, first_group = THREAD / GROUP_LANES;
    for (ferry_u32 token = BLOCK, counted = 0; token <= call->tokens; counted = token, token += BLOCKS) {
        ferry_vector vectors[GROUP_VECTORS];
        if (token < call->tokens && first_group < groups) /* in flight during the counting */
            load_group(call, vectors, token, first_group);
        if (token == BLOCK) {
            FOR_THREADS (i, call->terms.of.experts + call->ranks)
                plan.counts[i] = 0;
            FOR_THREADS (rank, call->ranks)
                plan.messages[rank] = next_message(call, rank);
        }
        count_tokens(call, &plan, counted, token);
        if (token == call->tokens) {
            write_tables(call, &plan);
            return;
        }
        write_routes(call, &plan, token);
        for (ferry_u32 group = first_group; group < groups; group += THREADS / GROUP_LANES) {
            if (group != first_group)
                load_group(call, vectors, token, group);
            store_group(call, vectors, plan.rows, group);
        }
    }
}

/* Turns the routes of a row from `source` into rows of the output, or NONE. */
EP_FN void follow_routes(ep_call call, const char *row, ferry_u32 source, bool writes_token,
                         ferry_u32 *places)
{
    const ferry_u32 *routes = (const ferry_u32 *)(row + call->routes_offset);
    FOR_LANES (k, call->terms.of.top_k) {
        const ferry_u32 route = routes[k], token = routes[call->terms.of.top_k];
        const ferry_u32 expert = route >> 16, place = route & 0xffff;
        const int64_t range = expert < call->local ? call->ranges[expert * call->ranks + source] : 0;
        const bool is_valid = place < (ferry_u32)range && token < call->terms.of.max_tokens;
        places[k] = is_valid ? expert * call->expert_rows + (ferry_u32)(range >> 32) + place : NONE;
        if (is_valid && writes_token)
            call->source_tokens[places[k]] = (int32_t)token;
        if (!is_valid && route != NONE)
            fail(call, FERRY_ERR_REMOTE, FERRY_EP_BAD_MESSAGE, source, 0, 0);
    }
    sync_warp();
}

/* A chunk is a whole number of groups. The last one also fills the padding of packed exponents. */
EP_FN void pack_scales(ep_call call, const char *row, struct chunk chunk, const ferry_u32 *places)
{
    const bool is_packed = call->terms.of.format == FERRY_EP_FP8_UE8M0;
    const ferry_u32 groups = call->terms.of.hidden / FERRY_EP_GROUP;
    const ferry_u32 columns = is_packed ? (groups + 3) / 4 : groups;
    const ferry_u32 end = is_packed && chunk.end / 8 == groups ? 4 * columns : chunk.end / 8;
    for (ferry_u32 group = chunk.first / 8 + LANE; group < end; group += LANES) {
        const float scale = group < groups ? ((const float *)(row + call->data_bytes))[group] : 0;
        for (ferry_u32 k = 0; k < call->terms.of.top_k; k++) {
            if (places[k] == NONE)
                continue;
            const ferry_u64 column =
                places[k] / call->expert_rows * columns + (is_packed ? group / 4 : group);
            char *word = call->scales + 4 * (column * call->expert_rows + places[k] % call->expert_rows);
            if (is_packed)
                word[group % 4] = (char)(ferry_bits_of_f32(scale) >> 23);
            else
                *(float *)word = scale;
        }
    }
}

/* A warp reads a chunk of a row once, and writes it to each of the token's experts. */
EP_FN void pack_tokens(ep_call call)
{
    SHARED const char *messages[FERRY_EP_MAX_RANKS];
    SHARED ferry_u32 starts[FERRY_EP_MAX_RANKS + 1], places_of_warps[WARPS][FERRY_EP_MAX_TOP_K];
    ferry_u32 *places = places_of_warps[WARP];
    FOR_THREADS (rank, call->ranks) {
        messages[rank] = peer_of(call, rank)->message;
        starts[rank] = peer_of(call, rank)->rows_in;
    }
    scan(starts, call->ranks);
    FOR_WARPS_OF_GRID (unit, starts[call->ranks] * call->chunks) {
        const struct chunk chunk = chunk_of(call, unit);
        const ferry_u32 source = find(starts, call->ranks, chunk.row);
        const char *row =
            messages[source] + call->rows_offset + (ferry_u64)(chunk.row - starts[source]) * call->row_bytes;
        struct batch batch;
        load_batch(&batch, row, chunk.first + LANE, chunk.end);
        follow_routes(call, row, source, chunk.first == 0, places);
        for (ferry_u32 at = chunk.first + LANE; at < chunk.end; at += BATCH_VECTORS) {
            for (ferry_u32 k = 0; k < call->terms.of.top_k; k++)
                if (places[k] != NONE)
                    store_batch(&batch, call->output + (ferry_u64)places[k] * call->data_bytes, at,
                                chunk.end);
            load_batch(&batch, row, at + BATCH_VECTORS, chunk.end);
        }
        if (call->terms.of.format != FERRY_EP_BF16)
            pack_scales(call, row, chunk, places);
        sync_warp();
    }
}

#endif
