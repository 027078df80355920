/*
 * Tests random work on several channels against a reference model. Each channel has a slice of every rank's
 * region, cut into areas. Between two signals or flushes an area is used once, because those operations are
 * unordered. Across a signal or flush, any operation may follow any other. Every rank generates all the work,
 * and posts that of its own channels.
 */
#include <stdlib.h>
#include <string.h>

#include "test/conformance/ranks.h"

enum {
    CHANNELS = 4,
    AREAS = 8,
    AREA_BYTES = 40 << 10,
    REGION_BYTES = CHANNELS * AREAS * AREA_BYTES,
    ROUNDS = 4,
    STEPS = 150,
    MOST_PIECES = 5,
    LIST_BYTES = sizeof(ferry_piece) * MOST_PIECES * STEPS * ROUNDS * CHANNELS,
};

/* Which posts a run makes. With short ones alone, all go direct where they can. */
static enum { ANY_POSTS, SHORT_POSTS } posts;

enum { SHORT_BYTES = 512 };

struct model {
    unsigned seed;
    int ranks;
    unsigned char *memory[2]; /* what each rank's region should hold */
    ferry_ref data;
    struct buffer list;
    uint64_t pieces;
    unsigned used[CHANNELS][2]; /* a bit for each area of each rank */
    uint64_t signals[CHANNELS];
};

/* Where one step reads or writes: an area of a rank. */
struct area {
    unsigned char *memory;
    uint64_t start;
};

static uint64_t random_below(struct model *model, uint64_t limit)
{
    return (uint64_t)rand_r(&model->seed) % limit;
}

/* Up to `most`: mostly small, and a multiple of `grain`. */
static uint64_t random_size(struct model *model, uint64_t most, uint64_t grain)
{
    return (random_below(model, most + 1) >> 3 * random_below(model, 4)) / grain * grain;
}

static struct area take_area(struct model *model, int channel, int rank)
{
    uint64_t area = random_below(model, AREAS);
    while (model->used[channel][rank] >> area & 1)
        area = (area + 1) % AREAS;
    model->used[channel][rank] |= 1U << area;
    return (struct area){model->memory[rank], ((uint64_t)channel * AREAS + area) * AREA_BYTES};
}

static void generate_strided(struct model *model, struct area to, struct area from, uint64_t grain,
                             struct step *step)
{
    const uint64_t blocks = 1 + random_below(model, 9);
    const uint64_t most = AREA_BYTES / (2 * blocks + 1);
    step->bytes = random_size(model, posts == SHORT_POSTS ? SHORT_BYTES : most, grain);
    step->to_offset = to.start + random_size(model, most, grain);
    step->from_offset = from.start + random_size(model, most, grain);
    step->strides.blocks = step->op == PUT_STRIDED || step->op == GET_STRIDED ? blocks : 1;
    step->strides.to_stride = step->bytes + random_size(model, most, grain);
    step->strides.from_stride = random_below(model, 2) ? step->bytes : random_size(model, most, grain);
    for (uint64_t i = 0; i < step->strides.blocks; i++)
        memcpy(to.memory + step->to_offset + i * step->strides.to_stride,
               from.memory + step->from_offset + i * step->strides.from_stride, step->bytes);
}

static void generate_list(struct model *model, struct area to, struct area from, uint64_t grain,
                          struct step *step)
{
    const uint64_t most = AREA_BYTES / MOST_PIECES / 2;
    step->list = model->list.ref;
    step->from_offset = model->pieces * sizeof(ferry_piece);
    step->bytes = random_below(model, MOST_PIECES + 1);
    for (uint64_t i = 0; i < step->bytes; i++) {
        ferry_piece *piece = (ferry_piece *)model->list.base + model->pieces++;
        piece->to_offset = to.start + 2 * i * most + random_size(model, most, grain);
        piece->from_offset = from.start + random_size(model, AREA_BYTES - most, grain);
        piece->bytes = random_size(model, most, grain);
        memcpy(to.memory + piece->to_offset, from.memory + piece->from_offset, piece->bytes);
    }
}

static void generate_value(struct model *model, struct area to, uint64_t grain, struct step *step)
{
    const bool adds = step->op == ADD || step->op == SIGNAL_WORD;
    const bool is_word = adds || step->op == SIGNAL_SET;
    uint64_t word = 0;
    step->value = random_below(model, RAND_MAX) * 0x9e3779b97f4a7c15;
    step->bytes = is_word || random_below(model, 2) ? 8 : random_below(model, 9);
    step->to_offset = to.start + random_size(model, 256, is_word ? 8 : grain);
    if (adds)
        memcpy(&word, to.memory + step->to_offset, sizeof(word));
    word += step->value;
    memcpy(to.memory + step->to_offset, &word, step->bytes);
}

static struct step generate_step(struct model *model, int channel)
{
    /* The last four never go direct. */
    static const enum step_op ops[] = {
        PUT,        PUT,    PUT_SIGNAL,  GET,   INLINE,      INLINE_SIGNAL, ADD,      SIGNAL_WORD,
        SIGNAL_SET, SIGNAL, FLUSH_BEGIN, FLUSH, PUT_STRIDED, GET_STRIDED,   PUT_LIST, GET_LIST};
    const uint64_t choices = COUNT_OF(ops) - (posts == SHORT_POSTS ? 4 : 0);
    const int poster = channel % model->ranks;
    const int peer = (poster + 1) % model->ranks;
    unsigned *used = model->used[channel];
    struct step step = {ops[random_below(model, choices)], model->data, model->data, .bytes = 0};
    const uint64_t grain = (uint64_t)1 << 2 * random_below(model, 3);
    if (__builtin_popcount(used[poster]) > AREAS - 2 || __builtin_popcount(used[peer]) > AREAS - 2)
        step.op = FLUSH_BEGIN;

    const enum step_op op = step.op;
    const bool gets = op == GET || op == GET_STRIDED || op == GET_LIST;
    const bool flushes = op == FLUSH_BEGIN || op == FLUSH;
    if (op == SIGNAL_WORD)
        used[0] = used[1] = 0;
    if (op == INLINE || op == INLINE_SIGNAL || op == ADD || op == SIGNAL_WORD || op == SIGNAL_SET) {
        generate_value(model, take_area(model, channel, peer), grain, &step);
    } else if (op != SIGNAL && !flushes) {
        const struct area to = take_area(model, channel, gets ? poster : peer);
        const struct area from = take_area(model, channel, gets ? peer : poster);
        (op == PUT_LIST || op == GET_LIST ? generate_list : generate_strided)(model, to, from, grain, &step);
    }
    const bool signals = op == SIGNAL || op == PUT_SIGNAL || op == INLINE_SIGNAL;
    model->signals[channel] += signals;
    if (signals || flushes)
        used[0] = used[1] = 0;
    return step;
}

static uint32_t connections = 2;
static enum ferry_path path = FERRY_PATH_AUTO;

/* So that each case covers the paths that its name says. */
static void check_paths(ferry_channel *channel)
{
    ferry_channel_counters counters;
    CHECK_OK(ferry_channel_counters_query(channel, &counters));
    if (path == FERRY_PATH_PROXY)
        CHECK_EQUAL(counters.direct.bytes, 0);
    else if (expects_direct() && posts == SHORT_POSTS)
        CHECK_EQUAL(counters.direct.bytes, counters.completed.bytes);
    else if (expects_direct())
        CHECK(counters.direct.bytes > 0 && counters.direct.bytes < counters.completed.bytes);
}

static void work_at_random(struct rank *rank)
{
    const struct buffer data = share_data(rank, REGION_BYTES);
    struct model model = {.seed = 20260, .ranks = rank->size, .data = data.ref};
    ferry_channel *channels[CHANNELS];
    struct step steps[STEPS];
    model.list = share(rank, alloc_host(rank, LIST_BYTES), LIST_BYTES);
    for (int i = 0; i < CHANNELS; i++)
        channels[i] = open_with(
            rank, rank->peer, (ferry_channel_options){.connection = (uint32_t)i % connections, .path = path});
    for (int owner = 0; owner < rank->size; owner++) {
        model.memory[owner] = harness_alloc(REGION_BYTES, 1);
        for (size_t i = 0; i < REGION_BYTES; i++)
            model.memory[owner][i] = (unsigned char)random_below(&model, 256);
    }
    harness_copy(suite.has_gpu, data.base, model.memory[rank->id], REGION_BYTES);

    for (int round = 0; round < ROUNDS; round++) {
        barrier(rank);
        for (int channel = 0; channel < CHANNELS; channel++) {
            for (int i = 0; i < STEPS; i++)
                steps[i] = generate_step(&model, channel);
            if (channel % rank->size == rank->id)
                CHECK_OK(take_steps(rank, channels[channel], steps, STEPS));
        }
        for (int channel = rank->id; channel < CHANNELS; channel += rank->size)
            CHECK_OK(DO(channels[channel], FLUSH));
        barrier(rank);
        CHECK_EQUAL(first_difference(data.base, model.memory[rank->id], REGION_BYTES), REGION_BYTES);
    }
    for (int channel = rank->peer; channel < CHANNELS; channel += rank->size) {
        CHECK_OK(DO(channels[channel], POLL, .value = model.signals[channel]));
        CHECK_STATUS(DO(channels[channel], POLL, .value = 1), FERRY_AGAIN);
    }
    for (int channel = rank->id; channel < CHANNELS; channel += rank->size)
        check_paths(channels[channel]);
    free(model.memory[0]);
    free(model.memory[1]);
}

TEST(random_work_between_two_ranks_matches_a_model)
{
    run_ranks(2, NULL, work_at_random);
}

TEST(random_short_work_on_the_direct_path_matches_a_model)
{
    posts = SHORT_POSTS;
    run_ranks(2, NULL, work_at_random);
}

TEST(random_work_through_the_proxy_alone_matches_a_model)
{
    path = FERRY_PATH_PROXY;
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
