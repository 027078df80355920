/* Allocates and fills the arrays of ferry-bench moe, and checks their results on the host. */
#include "bench/moe/layer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/detail/number.h>

#include "bench/common/buffers.h"

enum { GROUP = 128, LARGEST_E4M3 = 0x7e, ARRAYS = 11 };
enum purpose { FOR_ROUTE, FOR_TOKEN, FOR_RESULT };

static uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15U;
    value = (value ^ value >> 29) * 0xd6e8feb86659fd93U;
    return value ^ value >> 32;
}

/* A token is named by its number among those of all ranks. */
static uint64_t seed_of(const struct layer *layer, enum purpose purpose, int token, int expert)
{
    return mix(mix(mix(layer->round * 4 + purpose + 1) + (uint64_t)token) + (uint64_t)expert);
}

/*
 * An element is an e4m3 number times its group's scale, which is a power of two. Each group has the largest
 * e4m3 number, so a dispatch in fp8 must arrive at just these numbers and scales.
 */
static uint8_t token_e4m3(uint64_t seed, int i)
{
    const uint64_t bits = mix(seed + (uint64_t)i);
    return (uint8_t)((i % GROUP == (int)(seed % GROUP) ? LARGEST_E4M3 : bits % LARGEST_E4M3 + 1) |
                     (bits >> 32 & 0x80));
}

static float token_scale(uint64_t seed, int group)
{
    return (float)(1U << mix(~seed + (uint64_t)group) % 12) / 4096;
}

static uint16_t to_bf16(float value)
{
    return (uint16_t)ferry_narrow(FERRY_BF16, ferry_bits_of_f32(value));
}

static uint16_t token_bf16(uint64_t seed, int i)
{
    return to_bf16(ferry_f32_of(ferry_widen(FERRY_E4M3, token_e4m3(seed, i))) * token_scale(seed, i / GROUP));
}

/* Results and weights are so short that their sum is exact in f32. */
static float result_value(uint64_t seed, int i)
{
    return (float)((int)(mix(seed + (uint64_t)i) % 255) - 127);
}

static float weight_of(int token, int k)
{
    return (float)((token + k) % 31 + 1) / 32;
}

static int memory_of(const struct bench *bench)
{
    return bench->on_gpu ? MEMORY_PLAIN : MEMORY_PAGEABLE;
}

static void move(const struct layer *layer, const void *to, const void *from, size_t bytes)
{
    if (bytes > 0)
        harness_copy(layer->bench->on_gpu, (void *)to, from, bytes);
}

static void *download(const struct layer *layer, const void *array, size_t offset, size_t bytes)
{
    void *image = harness_alloc(bytes + 1, 1);
    move(layer, image, (const char *)array + offset, bytes);
    return image;
}

uint64_t layer_result_bytes(const struct layer *layer)
{
    return (uint64_t)layer->shape.hidden * sizeof(uint16_t);
}

uint64_t layer_token_bytes(const struct layer *layer)
{
    const uint64_t hidden = (uint64_t)layer->shape.hidden;
    return layer->bench->flags.fp8 ? hidden + hidden / GROUP * sizeof(float) : layer_result_bytes(layer);
}

struct array {
    void *pointer; /* to the layer's pointer */
    size_t bytes;
};

static void list_arrays(struct layer *layer, struct array arrays[ARRAYS])
{
    const size_t local = (size_t)layer->local, rows = local * (size_t)layer->rows;
    const size_t tokens = (size_t)layer->shape.max_tokens, choices = tokens * (size_t)layer->shape.top_k;
    const size_t row = layer_result_bytes(layer);
    const struct array all[ARRAYS] = {
        {&layer->dispatch.input, tokens * row},
        {&layer->dispatch.indices, choices * sizeof(int32_t)},
        {&layer->dispatch.output, rows * row},
        {&layer->dispatch.scales, rows * (size_t)(layer->shape.hidden / GROUP) * sizeof(float)},
        {&layer->dispatch.counts, local * sizeof(int32_t)},
        {&layer->dispatch.source_tokens, rows * sizeof(int32_t)},
        {&layer->dispatch.ranges, local * (size_t)layer->bench->size * sizeof(int64_t)},
        {&layer->combine.input, rows * row},
        {&layer->combine.weights, choices * sizeof(float)},
        {&layer->combine.output, tokens * row},
        {&layer->copy_target, rows * row}};
    memcpy(arrays, all, sizeof(all));
}

struct layer layer_create(const struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    const ferry_ep_shape shape = {(int)flags->tokens, (int)flags->hidden, (int)flags->experts,
                                  (int)flags->top_k};
    struct layer layer = {
        .bench = bench,
        .shape = shape,
        .local = (shape.experts + bench->size - 1) / bench->size,
        .rows = bench->size * shape.max_tokens,
        .dispatch = {shape, shape.max_tokens, FERRY_I32, .format = flags->fp8 ? FERRY_EP_FP8 : FERRY_EP_BF16},
        .combine = {shape, shape.max_tokens, .index_type = FERRY_I32}};
    struct array arrays[ARRAYS];
    uint64_t bytes = 0;
    list_arrays(&layer, arrays);
    for (int i = 0; i < ARRAYS; i++)
        bytes += arrays[i].bytes;
    if (bytes > buffer_room(bench, bench->on_gpu))
        bench_fail(bench, "there is no room for %" PRIu64 " bytes of arrays on every rank", bytes);
    for (int i = 0; i < ARRAYS; i++) {
        void *memory = buffer_alloc(bench, memory_of(bench), arrays[i].bytes);
        memcpy(arrays[i].pointer, &memory, sizeof(memory));
    }
    layer.combine.indices = layer.dispatch.indices;
    layer.combine.source_tokens = layer.dispatch.source_tokens;
    layer.combine.ranges = layer.dispatch.ranges;
    layer.routes = harness_alloc((size_t)layer.rows * (size_t)shape.top_k, sizeof(int32_t));
    return layer;
}

void layer_destroy(struct layer *layer)
{
    struct array arrays[ARRAYS];
    list_arrays(layer, arrays);
    for (int i = 0; i < ARRAYS; i++) {
        void *memory = NULL;
        memcpy(&memory, arrays[i].pointer, sizeof(memory));
        buffer_free(memory_of(layer->bench), memory, arrays[i].bytes);
    }
    free(layer->routes);
}

static int32_t *route_of(const struct layer *layer, int token)
{
    return layer->routes + (size_t)token * (size_t)layer->shape.top_k;
}

/* Whether one of the first `count` indices names one of the `width` experts from `first` on. */
static bool names_any(const int32_t *route, int count, int first, int width)
{
    for (int k = 0; k < count; k++)
        if (route[k] >= first && route[k] < first + width)
            return true;
    return false;
}

/* Every set of different experts is equally likely. */
static void draw_routes(struct layer *layer)
{
    for (int token = 0; token < layer->rows; token++) {
        int32_t *route = route_of(layer, token);
        for (int k = 0, draw = 0; k < layer->shape.top_k; draw++) {
            route[k] = (int32_t)(seed_of(layer, FOR_ROUTE, token, draw) % (uint64_t)layer->shape.experts);
            k += !names_any(route, k, route[k], 1);
        }
    }
}

/* Lists the tokens of one of this rank's experts in the order of its rows, and returns how many there are. */
static int tokens_of_expert(const struct layer *layer, int local, int *tokens)
{
    int count = 0;
    for (int token = 0; token < layer->rows; token++)
        if (names_any(route_of(layer, token), layer->shape.top_k, layer->bench->rank * layer->local + local,
                      1))
            tokens[count++] = token;
    return count;
}

static void fill_tokens(struct layer *layer)
{
    const ferry_ep_shape shape = layer->shape;
    const int rank = layer->bench->rank, first = rank * shape.max_tokens;
    const size_t choices = (size_t)shape.max_tokens * (size_t)shape.top_k;
    uint16_t *input = harness_alloc((size_t)shape.max_tokens, layer_result_bytes(layer)), *next = input;
    float *weights = harness_alloc(choices, sizeof(*weights));
    layer->crossing_tokens = 0;
    for (int token = first; token < first + shape.max_tokens; token++) {
        const uint64_t seed = seed_of(layer, FOR_TOKEN, token, 0);
        for (int i = 0; i < shape.hidden; i++)
            *next++ = token_bf16(seed, i);
        for (int k = 0; k < shape.top_k; k++)
            weights[(token - first) * shape.top_k + k] = weight_of(token, k);
        for (int peer = 0; peer < layer->bench->size; peer++)
            layer->crossing_tokens += peer != rank && names_any(route_of(layer, token), shape.top_k,
                                                                peer * layer->local, layer->local);
    }
    move(layer, layer->dispatch.input, input, (size_t)shape.max_tokens * layer_result_bytes(layer));
    move(layer, layer->dispatch.indices, route_of(layer, first), choices * sizeof(int32_t));
    move(layer, layer->combine.weights, weights, choices * sizeof(*weights));
    free(input);
    free(weights);
}

static void fill_results(struct layer *layer)
{
    const int rank = layer->bench->rank;
    const size_t row_bytes = layer_result_bytes(layer);
    int *tokens = harness_alloc((size_t)layer->rows, sizeof(*tokens));
    uint16_t *results = harness_alloc((size_t)layer->rows, row_bytes);
    layer->packed_rows = layer->crossing_rows = 0;
    for (int local = 0; local < layer->local; local++) {
        const int count = tokens_of_expert(layer, local, tokens);
        uint16_t *next = results;
        for (int row = 0; row < count; row++) {
            const uint64_t seed = seed_of(layer, FOR_RESULT, tokens[row], rank * layer->local + local);
            for (int i = 0; i < layer->shape.hidden; i++)
                *next++ = to_bf16(result_value(seed, i));
            layer->crossing_rows += tokens[row] / layer->shape.max_tokens != rank;
        }
        layer->packed_rows += (uint64_t)count;
        move(layer, (const char *)layer->combine.input + (size_t)local * (size_t)layer->rows * row_bytes,
             results, (size_t)count * row_bytes);
    }
    free(tokens);
    free(results);
}

void layer_fill(struct layer *layer, unsigned round)
{
    layer->round = round;
    draw_routes(layer);
    fill_tokens(layer);
    fill_results(layer);
}

static uint64_t wrong_in_layout(const struct layer *layer, size_t local, const int *tokens, int count)
{
    const ferry_ep_dispatch_args *args = &layer->dispatch;
    const size_t ranks = (size_t)layer->bench->size, rows = (size_t)layer->rows;
    int32_t *got = download(layer, args->counts, local * sizeof(*got), sizeof(*got));
    int64_t *ranges = download(layer, args->ranges, local * ranks * sizeof(*ranges), ranks * sizeof(*ranges));
    int32_t *sources =
        download(layer, args->source_tokens, local * rows * sizeof(*sources), rows * sizeof(*sources));
    uint64_t wrong = *got != count;
    for (int rank = 0, row = 0; rank < layer->bench->size; rank++) {
        const int first = row;
        for (; row < count && tokens[row] / layer->shape.max_tokens == rank; row++)
            wrong += sources[row] != tokens[row] % layer->shape.max_tokens;
        wrong += ranges[rank] != ((int64_t)first << 32 | (row - first));
    }
    free(got);
    free(ranges);
    free(sources);
    return wrong;
}

static uint64_t wrong_in_rows(const struct layer *layer, size_t local, const int *tokens, int count)
{
    const bool is_fp8 = layer->bench->flags.fp8;
    const size_t hidden = (size_t)layer->shape.hidden, rows = (size_t)layer->rows;
    const size_t row_bytes = is_fp8 ? hidden : layer_result_bytes(layer);
    const size_t scale_bytes = is_fp8 ? hidden / GROUP * rows * sizeof(float) : 0;
    void *got = download(layer, layer->dispatch.output, local * rows * row_bytes, (size_t)count * row_bytes);
    float *scales = download(layer, layer->dispatch.scales, local * scale_bytes, scale_bytes);
    uint64_t wrong = 0;
    for (size_t row = 0; row < (size_t)count; row++) {
        const uint64_t seed = seed_of(layer, FOR_TOKEN, tokens[row], 0);
        bool differs = false;
        for (size_t i = 0; i < hidden; i++)
            differs |= is_fp8 ? ((const uint8_t *)got)[row * hidden + i] != token_e4m3(seed, (int)i)
                              : ((const uint16_t *)got)[row * hidden + i] != token_bf16(seed, (int)i);
        for (size_t group = 0; is_fp8 && group < hidden / GROUP; group++)
            differs |= scales[group * rows + row] != token_scale(seed, (int)group);
        wrong += differs;
    }
    free(got);
    free(scales);
    return wrong;
}

static uint64_t wrong_in_sums(const struct layer *layer)
{
    const ferry_ep_shape shape = layer->shape;
    const int first = layer->bench->rank * shape.max_tokens;
    uint16_t *got =
        download(layer, layer->combine.output, 0, (size_t)shape.max_tokens * layer_result_bytes(layer));
    const uint16_t *next = got;
    float *sums = harness_alloc((size_t)shape.hidden, sizeof(*sums));
    uint64_t wrong = 0;
    for (int token = first; token < first + shape.max_tokens; token++) {
        bool differs = false;
        memset(sums, 0, (size_t)shape.hidden * sizeof(*sums));
        for (int k = 0; k < shape.top_k; k++) {
            const uint64_t seed = seed_of(layer, FOR_RESULT, token, route_of(layer, token)[k]);
            for (int i = 0; i < shape.hidden; i++)
                sums[i] += weight_of(token, k) * result_value(seed, i);
        }
        for (int i = 0; i < shape.hidden; i++)
            differs |= *next++ != to_bf16(sums[i]);
        wrong += differs;
    }
    free(got);
    free(sums);
    return wrong;
}

uint64_t layer_count_wrong(const struct layer *layer)
{
    int *tokens = harness_alloc((size_t)layer->rows, sizeof(*tokens));
    uint64_t wrong = wrong_in_sums(layer);
    for (int local = 0; local < layer->local; local++) {
        const int count = tokens_of_expert(layer, local, tokens);
        wrong += wrong_in_layout(layer, (size_t)local, tokens, count);
        wrong += wrong_in_rows(layer, (size_t)local, tokens, count);
    }
    free(tokens);
    return wrong;
}
