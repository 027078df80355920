/*
 * Random work on several channels, against a plain model. Each channel has a slice of every rank's region,
 * cut into lanes. Between two signals or flushes a lane is used once, since nothing is ordered there; across
 * one, anything may follow anything. Every rank draws all the work, and posts that of its own channels.
 */
#include <stdlib.h>
#include <string.h>

#include "test/conformance/ranks.h"

enum {
    CHANNELS = 4,
    LANES = 8,
    LANE_BYTES = 40 << 10,
    REGION_BYTES = CHANNELS * LANES * LANE_BYTES,
    ROUNDS = 4,
    STEPS = 150,
    MOST_PIECES = 5,
    LIST_BYTES = sizeof(ferry_piece) * MOST_PIECES * STEPS * ROUNDS * CHANNELS,
};

struct world {
    unsigned seed;
    int ranks;
    unsigned char *memory[2]; /* the model */
    ferry_ref data;
    struct buffer list;
    uint64_t pieces;
    unsigned used[CHANNELS][2]; /* a bit for each lane of each rank */
    uint64_t signals[CHANNELS];
};

/* Where one step reads or writes: a lane of a rank. */
struct lane {
    unsigned char *memory;
    uint64_t start;
};

static uint64_t below(struct world *world, uint64_t limit)
{
    return (uint64_t)rand_r(&world->seed) % limit;
}

/* Up to `most`: mostly small, and a multiple of `grain`. */
static uint64_t some(struct world *world, uint64_t most, uint64_t grain)
{
    return (below(world, most + 1) >> 3 * below(world, 4)) / grain * grain;
}

static struct lane take_lane(struct world *world, int channel, int rank)
{
    uint64_t lane = below(world, LANES);
    while (world->used[channel][rank] >> lane & 1)
        lane = (lane + 1) % LANES;
    world->used[channel][rank] |= 1U << lane;
    return (struct lane){world->memory[rank], ((uint64_t)channel * LANES + lane) * LANE_BYTES};
}

static void draw_strided(struct world *world, struct lane to, struct lane from, uint64_t grain,
                         struct step *step)
{
    const uint64_t blocks = 1 + below(world, 9);
    const uint64_t most = LANE_BYTES / (2 * blocks + 1);
    step->bytes = some(world, most, grain);
    step->to_offset = to.start + some(world, most, grain);
    step->from_offset = from.start + some(world, most, grain);
    step->strides.blocks = step->verb == PUT_STRIDED || step->verb == GET_STRIDED ? blocks : 1;
    step->strides.to_stride = step->bytes + some(world, most, grain);
    step->strides.from_stride = below(world, 2) ? step->bytes : some(world, most, grain);
    for (uint64_t i = 0; i < step->strides.blocks; i++)
        memcpy(to.memory + step->to_offset + i * step->strides.to_stride,
               from.memory + step->from_offset + i * step->strides.from_stride, step->bytes);
}

static void draw_list(struct world *world, struct lane to, struct lane from, uint64_t grain,
                      struct step *step)
{
    const uint64_t most = LANE_BYTES / MOST_PIECES / 2;
    step->list = world->list.ref;
    step->from_offset = world->pieces * sizeof(ferry_piece);
    step->bytes = below(world, MOST_PIECES + 1);
    for (uint64_t i = 0; i < step->bytes; i++) {
        ferry_piece *piece = (ferry_piece *)world->list.base + world->pieces++;
        piece->to_offset = to.start + 2 * i * most + some(world, most, grain);
        piece->from_offset = from.start + some(world, LANE_BYTES - most, grain);
        piece->bytes = some(world, most, grain);
        memcpy(to.memory + piece->to_offset, from.memory + piece->from_offset, piece->bytes);
    }
}

static void draw_value(struct world *world, struct lane to, uint64_t grain, struct step *step)
{
    const bool adds = step->verb == ADD || step->verb == SIGNAL_WORD;
    uint64_t word = 0;
    step->value = below(world, RAND_MAX) * 0x9e3779b97f4a7c15;
    step->bytes = adds || below(world, 2) ? 8 : below(world, 9);
    step->to_offset = to.start + some(world, 256, adds ? 8 : grain);
    if (adds)
        memcpy(&word, to.memory + step->to_offset, sizeof(word));
    word += step->value;
    memcpy(to.memory + step->to_offset, &word, step->bytes);
}

static struct step draw_step(struct world *world, int channel)
{
    static const enum verb verbs[] = {PUT,         PUT,         PUT_SIGNAL, GET,        PUT_STRIDED,
                                      GET_STRIDED, PUT_LIST,    GET_LIST,   INLINE,     INLINE_SIGNAL,
                                      ADD,         SIGNAL_WORD, SIGNAL,     FLUSH_BEGIN};
    const int poster = channel % world->ranks;
    const int peer = (poster + 1) % world->ranks;
    unsigned *used = world->used[channel];
    struct step step = {verbs[below(world, sizeof(verbs) / sizeof(verbs[0]))], world->data, world->data,
                        .bytes = 0};
    const uint64_t grain = (uint64_t)1 << 2 * below(world, 3);
    if (__builtin_popcount(used[poster]) > LANES - 2 || __builtin_popcount(used[peer]) > LANES - 2)
        step.verb = FLUSH_BEGIN;

    const enum verb verb = step.verb;
    const bool gets = verb == GET || verb == GET_STRIDED || verb == GET_LIST;
    if (verb == SIGNAL_WORD)
        used[0] = used[1] = 0;
    if (verb == INLINE || verb == INLINE_SIGNAL || verb == ADD || verb == SIGNAL_WORD) {
        draw_value(world, take_lane(world, channel, peer), grain, &step);
    } else if (verb != SIGNAL && verb != FLUSH_BEGIN) {
        const struct lane to = take_lane(world, channel, gets ? poster : peer);
        const struct lane from = take_lane(world, channel, gets ? peer : poster);
        (verb == PUT_LIST || verb == GET_LIST ? draw_list : draw_strided)(world, to, from, grain, &step);
    }
    const bool signals = verb == SIGNAL || verb == PUT_SIGNAL || verb == INLINE_SIGNAL;
    world->signals[channel] += signals;
    if (signals || verb == FLUSH_BEGIN)
        used[0] = used[1] = 0;
    return step;
}

static uint32_t connections = 2;

static void work_at_random(struct rank *rank)
{
    const struct buffer data = share_data(rank, REGION_BYTES);
    struct world world = {.seed = 20260, .ranks = rank->size, .data = data.ref};
    ferry_channel *channels[CHANNELS];
    struct step steps[STEPS];
    world.list = share(rank, alloc_host(rank, LIST_BYTES), LIST_BYTES);
    for (int i = 0; i < CHANNELS; i++)
        channels[i] =
            open_with(rank, rank->peer, (ferry_channel_options){.connection = (uint32_t)i % connections});
    for (int owner = 0; owner < rank->size; owner++) {
        world.memory[owner] = harness_alloc(REGION_BYTES, 1);
        for (size_t i = 0; i < REGION_BYTES; i++)
            world.memory[owner][i] = (unsigned char)below(&world, 256);
    }
    harness_copy(suite.has_gpu, data.base, world.memory[rank->id], REGION_BYTES);

    for (int round = 0; round < ROUNDS; round++) {
        barrier(rank);
        for (int channel = 0; channel < CHANNELS; channel++) {
            for (int i = 0; i < STEPS; i++)
                steps[i] = draw_step(&world, channel);
            if (channel % rank->size == rank->id)
                CHECK_OK(take_steps(rank, channels[channel], steps, STEPS));
        }
        for (int channel = rank->id; channel < CHANNELS; channel += rank->size)
            CHECK_OK(DO(channels[channel], FLUSH));
        barrier(rank);
        CHECK_EQUAL(first_difference(data.base, world.memory[rank->id], REGION_BYTES), REGION_BYTES);
    }
    for (int channel = rank->peer; channel < CHANNELS; channel += rank->size) {
        CHECK_OK(DO(channels[channel], POLL, .value = world.signals[channel]));
        CHECK_STATUS(DO(channels[channel], POLL, .value = 1), FERRY_AGAIN);
    }
    free(world.memory[0]);
    free(world.memory[1]);
}

TEST(random_work_between_two_ranks_matches_a_model)
{
    run_ranks(2, NULL, work_at_random);
}

TEST(random_work_on_oneself_matches_a_model)
{
    run_ranks(1, NULL, work_at_random);
}

TEST(random_work_on_several_proxy_threads_and_nics_matches_a_model)
{
    ferry_options options = suite_options();
    options.proxy_threads = options.nic_count = 2;
    connections = CHANNELS;
    run_ranks(2, &options, work_at_random);
}
