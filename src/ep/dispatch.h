/* The two kernels that move a dispatch's tokens: into messages, and from those to their experts' rows. */
#ifndef FERRY_EP_DISPATCH_H
#define FERRY_EP_DISPATCH_H

#include <math.h>
#include <string.h>

#include "block.h"

/* This many lanes share the 16 vectors of a group of elements. */
#define GROUP_LANES (LANES > 1 ? 8U : 1U)
#define GROUP_VECTORS (16 / GROUP_LANES)

/* The indices that a block routes at a time, and a thread's share of them. */
enum { TILE = 2 * FERRY_EP_THREADS, TILE_SHARE = LANES > 1 ? 2 : TILE };

/* Loads a lane's vectors of a group, if there is such a token and group. */
EP_FN void load_group(ep_call call, ferry_vector *vectors, ferry_u32 token, ferry_u32 group)
{
    const ferry_u32 groups = call->terms.of.hidden / FERRY_EP_GROUP;
    const ferry_u64 first = ((ferry_u64)token * groups + group) * 16 + THREAD % GROUP_LANES;
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < GROUP_VECTORS; i++)
        if (token < call->tokens && group < groups)
            vectors[i] = ((const ferry_vector *)call->input)[first + i * GROUP_LANES];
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

/* Where one index sends its token. A rank or an expert that an earlier index has named is not new. */
struct __attribute__((aligned(8))) route {
    uint16_t rank, expert;
    bool is_new_rank, is_new_expert;
};

/* What a block knows while it sends tokens. */
struct token_plan {
    char *messages[FERRY_EP_MAX_RANKS];
    ferry_u32 counts[MOST_COUNTS]; /* of the earlier tokens: for each expert, and then for each rank */
    ferry_u32 experts[TILE];
    struct route routes[TILE];
    char *rows[FERRY_EP_MAX_TOP_K];
};

/* Finds the routes of the tokens from `first` on and before `end`. The first tile also starts the plan. */
EP_FN void route_tile(ep_call call, struct token_plan *plan, ferry_u32 first, ferry_u32 end)
{
    const ferry_u32 top_k = call->terms.of.top_k, size = (end - first) * top_k;
    ferry_u64 indices[TILE_SHARE];
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < TILE_SHARE; i++)
        indices[i] = i * THREADS + THREAD < size ? index_at(call, first * top_k + i * THREADS + THREAD)
                                                 : ~(ferry_u64)0;
    FOR_RANKS (rank)
        if (first == 0)
            plan->messages[rank] = next_message(call, rank);
    FOR_THREADS (i, first == 0 ? call->terms.of.experts + call->ranks : 0)
        plan->counts[i] = 0;
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < TILE_SHARE; i++)
        plan->experts[i * THREADS + THREAD] =
            expert_of(call, indices[i], first + (i * THREADS + THREAD) / top_k);
    sync_block();
    FOR_THREADS (at, size) {
        const ferry_u32 expert = plan->experts[at], rank = expert / call->local;
        struct route route = {(uint16_t)rank, (uint16_t)expert, expert != NONE, expert != NONE};
        for (ferry_u32 i = at - at % top_k; i < at; i++) {
            route.is_new_rank &= plan->experts[i] - rank * call->local >= call->local;
            route.is_new_expert &= plan->experts[i] != expert;
        }
        plan->routes[at] = route;
    }
    sync_block();
}

/* Adds the tile's tokens from `first` on and before `end` to the counts. */
EP_FN void count_tokens(ep_call call, struct token_plan *plan, ferry_u32 first, ferry_u32 end)
{
    FOR_THREADS (i, (end - first) * call->terms.of.top_k) {
        const struct route route = plan->routes[first * call->terms.of.top_k + i];
        if (route.is_new_expert)
            increment_shared(&plan->counts[route.expert]);
        if (route.is_new_rank)
            increment_shared(&plan->counts[call->terms.of.experts + route.rank]);
    }
    sync_block();
}

/* Finds the token's row in each message, and writes all of that but the data. */
EP_FN void write_routes(ep_call call, struct token_plan *plan, const struct route *routes, ferry_u32 token)
{
    const ferry_u32 top_k = call->terms.of.top_k;
    for (ferry_u32 k = WARP; k < top_k; k += WARPS) {
        const ferry_u32 rank = routes[k].rank;
        char *row = routes[k].is_new_rank ? plan->messages[rank] : NULL;
        if (row)
            row +=
                call->rows_offset + (ferry_u64)plan->counts[call->terms.of.experts + rank] * call->row_bytes;
        FOR_LANES (i, row ? top_k + 1 : 0)
            ((ferry_u32 *)(row + call->routes_offset))[i] =
                i == top_k ? token
                : routes[i].is_new_expert && routes[i].rank == rank
                    ? (routes[i].expert - rank * call->local) << 16 | plan->counts[routes[i].expert]
                    : NONE;
        if (LANE == 0)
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
 * a fixed order, and no block waits for another. The block whose turn is after the last writes the tables.
 */
EP_FN void send_tokens(ep_call call)
{
    SHARED struct token_plan plan;
    const ferry_u32 groups = call->terms.of.hidden / FERRY_EP_GROUP, first_group = THREAD / GROUP_LANES;
    const ferry_u32 top_k = call->terms.of.top_k, tokens = call->tokens;
    ferry_vector next[GROUP_VECTORS] = {{{0}}}; /* in flight during the routing and the stores */
    ferry_u32 token = BLOCK;
    load_group(call, next, token, first_group);
    for (ferry_u32 tile = 0; tile <= tokens && token <= tokens; tile += TILE / top_k) {
        const ferry_u32 end = tile + TILE / top_k < tokens ? tile + TILE / top_k : tokens;
        ferry_u32 counted = 0;
        route_tile(call, &plan, tile, end);
        for (; token < end; counted = token - tile, token += BLOCKS) {
            count_tokens(call, &plan, counted, token - tile);
            write_routes(call, &plan, &plan.routes[(token - tile) * top_k], token);
            for (ferry_u32 group = first_group; group < groups; group += THREADS / GROUP_LANES) {
                ferry_vector vectors[GROUP_VECTORS];
                const bool is_last = group + THREADS / GROUP_LANES >= groups;
                memcpy(vectors, next, sizeof(next));
                load_group(call, next, is_last ? token + BLOCKS : token,
                           is_last ? first_group : group + THREADS / GROUP_LANES);
                store_group(call, vectors, plan.rows, group);
            }
        }
        if (token <= tokens)
            count_tokens(call, &plan, counted, end - tile);
    }
    if (token == tokens)
        write_tables(call, &plan);
}

/* A row of the output. Its expert is NONE if there is no such row. */
struct __attribute__((aligned(8))) place {
    ferry_u32 expert, row;
};

/* What a block knows while it packs tokens. */
struct pack_plan {
    const char *messages[FERRY_EP_MAX_RANKS];
    ferry_u32 starts[FERRY_EP_MAX_RANKS + MOST_COUNTS]; /* of each source, then of each expert's sources */
    struct place places[MOST_WARPS][FERRY_EP_MAX_TOP_K];
};

/* Numbers the rows that have arrived, and those of the output. A call that has failed has none. */
EP_FN void lay_out_rows(ep_call call, struct pack_plan *plan)
{
    const ferry_u32 ranks = call->ranks, pairs = call->local * ranks;
    ferry_u32 *starts = plan->starts + ranks;
    bool is_bad = has_failed(call);
    FOR_THREADS (pair, pairs) {
        const char *message = peer_of(call, pair % ranks)->message;
        const ferry_u32 rows = peer_of(call, pair % ranks)->rows_in;
        starts[pair] =
            message ? ((const ferry_u32 *)(message + sizeof(struct ferry_ep_header)))[pair / ranks] : 0;
        if (pair < ranks)
            plan->messages[pair] = message, plan->starts[pair] = message ? rows : 0;
        if (starts[pair] > call->terms.of.max_tokens) {
            fail(call, FERRY_ERR_REMOTE, FERRY_EP_BAD_MESSAGE, pair % ranks, 0, 0);
            is_bad = true;
        }
    }
    is_bad = any_in_block(is_bad);
    FOR_THREADS (i, is_bad ? ranks + pairs : 0)
        plan->starts[i] = 0;
    scan(plan->starts, ranks + pairs);
    FOR_THREADS (pair, BLOCK == BLOCKS - 1 ? pairs : 0) {
        const ferry_u32 first = starts[pair - pair % ranks];
        call->ranges[pair] = (int64_t)(starts[pair] - first) << 32 | (starts[pair + 1] - starts[pair]);
        if (pair % ranks < ranks - 1)
            continue;
        call->counts[pair / ranks] = (int32_t)(starts[pair + 1] - first);
        if (call->total_counts)
            ((ferry_u32 *)call->total_counts)[pair / ranks] += starts[pair + 1] - first;
    }
}

/* Turns the routes of a row from `source` into the warp's places. */
EP_FN void follow_routes(ep_call call, struct pack_plan *plan, const char *row, ferry_u32 source,
                         bool is_first)
{
    const ferry_u32 *routes = (const ferry_u32 *)(row + call->routes_offset);
    FOR_LANES (k, call->terms.of.top_k) {
        const ferry_u32 route = routes[k], token = routes[call->terms.of.top_k], expert = route >> 16;
        const ferry_u32 *starts = &plan->starts[(expert < call->local ? expert + 1 : 0) * call->ranks];
        const ferry_u32 at = starts[source] + (route & 0xffff);
        const bool is_valid =
            expert < call->local && at < starts[source + 1] && token < call->terms.of.max_tokens;
        const struct place place = {is_valid ? expert : NONE, at - starts[0]};
        plan->places[WARP][k] = place;
        if (is_valid && is_first)
            call->source_tokens[expert * call->expert_rows + place.row] = (int32_t)token;
        if (!is_valid && route != NONE)
            fail(call, FERRY_ERR_REMOTE, FERRY_EP_BAD_MESSAGE, source, 0, 0);
    }
    sync_warp();
}

/* A chunk is a whole number of groups. The last one also fills the padding of packed exponents. */
EP_FN void pack_scales(ep_call call, const char *row, struct chunk chunk, const struct place *places)
{
    const bool is_packed = call->terms.of.format == FERRY_EP_FP8_UE8M0;
    const ferry_u32 groups = call->terms.of.hidden / FERRY_EP_GROUP;
    const ferry_u32 columns = is_packed ? (groups + 3) / 4 : groups;
    const ferry_u32 end = is_packed && chunk.end / 8 == groups ? 4 * columns : chunk.end / 8;
    for (ferry_u32 group = chunk.first / 8 + LANE; group < end; group += LANES) {
        const float scale = group < groups ? ((const float *)(row + call->data_bytes))[group] : 0;
        for (ferry_u32 k = 0; k < call->terms.of.top_k; k++) {
            if (places[k].expert == NONE)
                continue;
            const ferry_u64 column = places[k].expert * columns + (is_packed ? group / 4 : group);
            char *word = call->scales + 4 * (column * call->expert_rows + places[k].row);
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
    SHARED struct pack_plan plan;
    const struct place *places = plan.places[WARP];
    lay_out_rows(call, &plan);
    FOR_WARPS_OF_GRID (unit, plan.starts[call->ranks] * call->chunks) {
        const struct chunk chunk = chunk_of(call, unit);
        const ferry_u32 source = find(plan.starts, call->ranks, chunk.row);
        const char *row = plan.messages[source] + call->rows_offset +
                          (ferry_u64)(chunk.row - plan.starts[source]) * call->row_bytes;
        struct batch batch;
        load_batch(&batch, row, chunk.first + LANE, chunk.end);
        follow_routes(call, &plan, row, source, chunk.first == 0);
        if (call->terms.of.format != FERRY_EP_BF16)
            pack_scales(call, row, chunk, places);
        for (ferry_u32 at = chunk.first + LANE; at < chunk.end; at += BATCH_VECTORS) {
            for (ferry_u32 k = 0; k < call->terms.of.top_k; k++) {
                const ferry_u64 to = places[k].expert * call->expert_rows + places[k].row;
                if (places[k].expert != NONE)
                    store_batch(&batch, call->output + to * call->data_bytes, at, chunk.end, true);
            }
            load_batch(&batch, row, at + BATCH_VECTORS, chunk.end);
        }
        sync_warp();
    }
}

#endif
