/* Dispatch and combine, one element at a time. */
#include "test/ep/reference.h"

#include <math.h>
#include <string.h>

enum { GROUP = 128, GUARD_BYTES = 256, LARGEST_E4M3 = 0x7e, SHARED_ELEMENTS = 16 };
enum purpose { FOR_LOAD, FOR_ROUTE, FOR_GAP, FOR_DROP, FOR_TOKEN, FOR_RESULT, FOR_WEIGHT };

const char *const array_names[ARRAYS] = {"the dispatch's input",
                                         "the dispatch's indices",
                                         "the dispatch's output",
                                         "scales",
                                         "counts",
                                         "source_tokens",
                                         "ranges",
                                         "total_counts",
                                         "the combine's input",
                                         "the combine's indices",
                                         "weights",
                                         "the combine's output",
                                         "wait_ns",
                                         "masks"};

/* ---- Numbers ---- */

static float float_of(uint16_t bf16)
{
    const uint32_t bits = (uint32_t)bf16 << 16;
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

/* For finite values. */
static uint16_t nearest_bf16(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    const uint32_t kept = bits >> 16, rest = bits & 0xffff;
    return (uint16_t)(kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2 == 1)));
}

static float e4m3_magnitude(unsigned pattern)
{
    return (float)(pattern < 8 ? pattern : (8 + pattern % 8) << (pattern / 8 - 1)) / 512;
}

static uint8_t nearest_e4m3(float value)
{
    const float magnitude = fabsf(value);
    unsigned below = 0, above = LARGEST_E4M3;
    while (above - below > 1) {
        const unsigned middle = (below + above) / 2;
        *(e4m3_magnitude(middle) <= magnitude ? &below : &above) = middle;
    }
    const float halfway = (e4m3_magnitude(below) + e4m3_magnitude(above)) / 2;
    const bool rounds_down = magnitude < halfway || (magnitude == halfway && below % 2 == 0);
    return (uint8_t)((rounds_down ? below : above) | (signbit(value) ? 0x80 : 0));
}

/* The least exponent whose power of two is not below the value. */
static int exponent_above(float value)
{
    int exponent;
    return frexpf(value, &exponent) == 0.5F ? exponent - 1 : exponent;
}

/* ---- Inputs ---- */

uint64_t hash(uint64_t seed, uint64_t value)
{
    uint64_t bits = (seed ^ seed >> 29) * 0xbf58476d1ce4e5b9U + value + 1;
    bits = (bits ^ bits >> 32) * 0x94d049bb133111ebU;
    bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15U;
    return bits ^ bits >> 32;
}

static uint64_t draw(const struct layout *layout, enum purpose purpose, int rank, int token, int item)
{
    const uint64_t of_rank = hash(hash(layout->plan.seed, purpose), (uint64_t)rank);
    return hash(hash(of_rank, (uint64_t)token), (uint64_t)item);
}

static int tokens_of(const struct layout *layout, int rank)
{
    const struct plan *plan = &layout->plan;
    if (plan->load == LOAD_NONE || (plan->load == LOAD_NONE_ON_RANK_0 && rank == 0))
        return 0;
    if (plan->load == LOAD_RANDOM)
        return (int)(draw(layout, FOR_LOAD, rank, 0, 0) % (uint64_t)(plan->shape.max_tokens + 1));
    return plan->shape.max_tokens;
}

int expert_of(const struct layout *layout, int rank, int token, int k)
{
    const struct plan *plan = &layout->plan;
    const bool is_gap =
        draw(layout, FOR_GAP, rank, token, k) % 3 == 0 || draw(layout, FOR_GAP, rank, token, -1) % 8 == 0;
    if (plan->routing == ROUTE_NOWHERE || (plan->routing == ROUTE_WITH_GAPS && is_gap))
        return -1;
    if (plan->routing == ROUTE_ONE_EXPERT)
        return plan->shape.experts - 1;
    if (plan->routing == ROUTE_ONE_RANK)
        return (token + k) % layout->local;
    return (int)(draw(layout, FOR_ROUTE, rank, token, k) % (uint64_t)plan->shape.experts);
}

static int combined_expert_of(const struct layout *layout, int token, int k)
{
    const bool is_dropped =
        layout->plan.combines_fewer && draw(layout, FOR_DROP, layout->rank, token, k) % 3 == 0;
    return is_dropped ? -1 : expert_of(layout, layout->rank, token, k);
}

/* With any sign and fraction, and one of `count` exponents from `least` on. */
static uint16_t bf16_from(uint64_t bits, unsigned least, unsigned count)
{
    return (uint16_t)((bits & 0x807f) | (least + (bits >> 16) % count) << 7);
}

/* A dispatch in bf16 must carry any bits. For fp8, the groups cover each way in which a scale comes about. */
static void make_group(const struct layout *layout, int rank, int token, int group, uint16_t *elements)
{
    const uint64_t seed = draw(layout, FOR_TOKEN, rank, token, group);
    for (uint64_t i = 0; i < GROUP; i++) {
        const uint64_t bits = hash(seed, i);
        if (layout->plan.format == FERRY_EP_BF16)
            elements[i] = (uint16_t)bits;
        else if (seed % 8 == 0)
            elements[i] = 0;
        else if (seed % 8 == 1)
            elements[i] = bf16_from(bits, 100, 13); /* all below 1e-4 */
        else if (seed % 8 == 2)
            elements[i] = bf16_from(bits, 240, 15); /* up to the largest */
        else if (seed % 8 == 3) /* the scale is a power of two, so some are halfway between two e4m3 */
            elements[i] = i == seed / 8 % GROUP ? nearest_bf16(-3.5F) : bf16_from(bits, 108, 20);
        else
            elements[i] = bf16_from(bits, 110 + seed / 8 % 16, 20);
    }
}

/*
 * All experts return the same first elements, and some tokens have two large weights that cancel. What is
 * left of such a sum shows its order, and whether its products were rounded.
 */
static void make_results(const struct layout *layout, int rank, int token, int expert, int group,
                         uint16_t *elements)
{
    const uint64_t own = hash(draw(layout, FOR_RESULT, rank, token, expert), (uint64_t)group);
    const uint64_t shared = hash(draw(layout, FOR_RESULT, rank, token, -1), (uint64_t)group);
    for (uint64_t i = 0; i < GROUP; i++)
        elements[i] = bf16_from(hash(i < SHARED_ELEMENTS ? shared : own, i), 124, 6);
}

static float weight_of(const struct layout *layout, int token, int k)
{
    const uint64_t bits = draw(layout, FOR_WEIGHT, layout->rank, token, k);
    if (token % 3 == 1 && (k == 0 || k == 2))
        return k == 0 ? 1234567.125F : -1234567.125F;
    return (float)(bits % (1 << 24)) / (1 << 23) - 0.5F;
}

/* ---- Images ---- */

static size_t scale_bytes_of_a_row(const struct plan *plan)
{
    const size_t groups = (size_t)plan->shape.hidden / GROUP;
    if (plan->format == FERRY_EP_BF16)
        return 0;
    return plan->format == FERRY_EP_FP8_UE8M0 ? (groups + 3) / 4 * 4 : groups * sizeof(float);
}

struct layout layout_of(struct plan plan, int rank, int ranks)
{
    struct layout layout = {.plan = plan,
                            .rank = rank,
                            .ranks = ranks,
                            .local = (plan.shape.experts + ranks - 1) / ranks,
                            .rows = ranks * plan.shape.max_tokens,
                            .index_type = plan.has_wide_indices == (rank % 2 == 0) ? FERRY_I64 : FERRY_I32};
    layout.tokens = tokens_of(&layout, rank);
    const size_t tokens = (size_t)layout.tokens, hidden = (size_t)plan.shape.hidden,
                 local = (size_t)layout.local;
    const size_t rows = local * (size_t)layout.rows, choices = tokens * (size_t)plan.shape.top_k;
    const size_t index = layout.index_type == FERRY_I64 ? 8 : 4;
    const struct {
        size_t bytes, alignment;
    } arrays[ARRAYS] = {[TOKENS] = {tokens * hidden * 2, 16},
                        [INDICES] = {choices * index, index},
                        [PACKED] = {rows * hidden * (plan.format == FERRY_EP_BF16 ? 2 : 1), 16},
                        [SCALES] = {rows * scale_bytes_of_a_row(&plan), 4},
                        [COUNTS] = {local * 4, 4},
                        [SOURCES] = {rows * 4, 4},
                        [RANGES] = {local * (size_t)ranks * 8, 8},
                        [TOTALS] = {local * 4, 4},
                        [RESULTS] = {rows * hidden * 2, 16},
                        [COMBINE_INDICES] = {choices * index, index},
                        [WEIGHTS] = {choices * 4, 4},
                        [SUMS] = {tokens * hidden * 2, 16},
                        [WAITS] = {(size_t)ranks * 8, 8},
                        [MASKS] = {(size_t)ranks * 4, 4}};
    layout.total = GUARD_BYTES;
    for (enum array array = TOKENS; array < ARRAYS; array++) {
        layout.offset[array] = layout.total + arrays[array].alignment;
        layout.bytes[array] = arrays[array].bytes;
        layout.total += (arrays[array].bytes / GUARD_BYTES + 3) * GUARD_BYTES;
    }
    return layout;
}

#define ARRAY(type, array) ((type *)(void *)(image + layout->offset[array]))

void write_index(const struct layout *layout, unsigned char *image, enum array array, int at, int64_t index)
{
    if (layout->index_type == FERRY_I64)
        ARRAY(int64_t, array)[at] = index;
    else
        ARRAY(int32_t, array)[at] = (int32_t)index;
}

/* A token as it lies in one of this rank's experts. */
struct row {
    int local, number, source, token;
};

static size_t place_of(const struct layout *layout, struct row row)
{
    return (size_t)row.local * (size_t)layout->rows + (size_t)row.number;
}

static bool goes_to(const struct layout *layout, struct row row)
{
    for (int k = 0; k < layout->plan.shape.top_k; k++)
        if (expert_of(layout, row.source, row.token, k) == layout->rank * layout->local + row.local)
            return true;
    return false;
}

/* Visits the rows that one source gives one expert, and returns the number of the next. */
static int for_each_row(const struct layout *layout, unsigned char *image, struct row row, rank_set absent,
                        void (*visit)(const struct layout *, unsigned char *, struct row))
{
    const int tokens = absent >> row.source & 1 ? 0 : tokens_of(layout, row.source);
    for (; row.token < tokens; row.token++) {
        if (goes_to(layout, row)) {
            visit(layout, image, row);
            row.number++;
        }
    }
    return row.number;
}

static void write_result(const struct layout *layout, unsigned char *image, struct row row)
{
    const int hidden = layout->plan.shape.hidden;
    uint16_t *next = ARRAY(uint16_t, RESULTS) + place_of(layout, row) * (size_t)hidden;
    for (int group = 0; group < hidden / GROUP; group++, next += GROUP)
        make_results(layout, row.source, row.token, layout->rank * layout->local + row.local, group, next);
}

void write_inputs(const struct layout *layout, unsigned char *image, rank_set absent)
{
    const ferry_ep_shape shape = layout->plan.shape;
    uint16_t *next = ARRAY(uint16_t, TOKENS);
    memset(image, GUARD, layout->total);
    memset(ARRAY(int64_t, WAITS), 0, layout->bytes[WAITS]);
    for (int token = 0; token < layout->tokens; token++) {
        for (int group = 0; group < shape.hidden / GROUP; group++, next += GROUP)
            make_group(layout, layout->rank, token, group, next);
        for (int k = 0, at = token * shape.top_k; k < shape.top_k; k++, at++) {
            write_index(layout, image, INDICES, at, expert_of(layout, layout->rank, token, k));
            write_index(layout, image, COMBINE_INDICES, at, combined_expert_of(layout, token, k));
            ARRAY(float, WEIGHTS)[at] = weight_of(layout, token, k);
        }
    }
    for (int local = 0; local < layout->local; local++) {
        ARRAY(int32_t, TOTALS)[local] = FIRST_TOTAL;
        for (int source = 0, number = 0; source < layout->ranks; source++)
            number =
                for_each_row(layout, image, (struct row){local, number, source, 0}, absent, write_result);
    }
}

static void quantise(const struct layout *layout, unsigned char *image, struct row row, size_t group)
{
    const enum ferry_ep_format format = layout->plan.format;
    const size_t groups = (size_t)layout->plan.shape.hidden / GROUP, rows = (size_t)layout->rows;
    unsigned char *scales =
        ARRAY(uint8_t, SCALES) + (size_t)row.local * rows * scale_bytes_of_a_row(&layout->plan);
    uint8_t *packed = ARRAY(uint8_t, PACKED) + (place_of(layout, row) * groups + group) * GROUP;
    uint16_t elements[GROUP];
    float largest = 1e-4F;
    make_group(layout, row.source, row.token, (int)group, elements);
    for (int i = 0; i < GROUP; i++)
        largest = fmaxf(largest, fabsf(float_of(elements[i])));
    const int exponent = exponent_above(largest * (1.0F / 448));
    const float scale = format == FERRY_EP_FP8 ? largest * (1.0F / 448) : ldexpf(1, exponent);
    const float factor = format == FERRY_EP_FP8 ? 448 / largest : ldexpf(1, -exponent);
    for (int i = 0; i < GROUP; i++)
        packed[i] = nearest_e4m3(float_of(elements[i]) * factor);
    if (format != FERRY_EP_FP8_UE8M0) {
        memcpy(scales + (group * rows + (size_t)row.number) * sizeof(scale), &scale, sizeof(scale));
        return;
    }
    unsigned char *four = scales + (group / 4 * rows + (size_t)row.number) * 4;
    memset(four + group % 4, 0, 4 - group % 4);
    four[group % 4] = (unsigned char)(exponent + 127);
}

static void deliver(const struct layout *layout, unsigned char *image, struct row row)
{
    const size_t groups = (size_t)layout->plan.shape.hidden / GROUP, place = place_of(layout, row);
    ARRAY(int32_t, SOURCES)[place] = row.token;
    for (size_t group = 0; group < groups; group++) {
        if (layout->plan.format == FERRY_EP_BF16)
            make_group(layout, row.source, row.token, (int)group,
                       ARRAY(uint16_t, PACKED) + (place * groups + group) * GROUP);
        else
            quantise(layout, image, row, group);
    }
}

void apply_dispatch(const struct layout *layout, unsigned char *image, rank_set absent)
{
    int64_t *range = ARRAY(int64_t, RANGES);
    for (int local = 0; local < layout->local; local++) {
        int count = 0;
        for (int source = 0; source < layout->ranks; source++) {
            const int first = count;
            count = for_each_row(layout, image, (struct row){local, first, source, 0}, absent, deliver);
            *range++ = (int64_t)first << 32 | (count - first);
        }
        ARRAY(int32_t, COUNTS)[local] = count;
        ARRAY(int32_t, TOTALS)[local] += layout->plan.keeps_statistics ? count : 0;
    }
}

static void sum_group(const struct layout *layout, int token, int group, rank_set absent, uint16_t *output)
{
    float sums[GROUP] = {0};
    uint16_t results[GROUP];
    for (int k = 0; k < layout->plan.shape.top_k; k++) {
        const int expert = combined_expert_of(layout, token, k);
        const float weight = weight_of(layout, token, k);
        if (expert < 0 || absent >> expert / layout->local & 1)
            continue;
        make_results(layout, layout->rank, token, expert, group, results);
        for (int i = 0; i < GROUP; i++) {
            const volatile float unfused = float_of(results[i]) * weight;
            sums[i] += unfused;
        }
    }
    for (int i = 0; i < GROUP; i++)
        output[i] = nearest_bf16(sums[i]);
}

void apply_combine(const struct layout *layout, unsigned char *image, rank_set absent)
{
    uint16_t *next = ARRAY(uint16_t, SUMS);
    for (int token = 0; token < layout->tokens; token++)
        for (int group = 0; group < layout->plan.shape.hidden / GROUP; group++, next += GROUP)
            sum_group(layout, token, group, absent, next);
}
