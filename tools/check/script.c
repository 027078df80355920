/* Builds the steps that a pair runs, and verifies its memory afterwards. */
#include "tools/check/script.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/launch.h"

enum { GAP = 64, WORD = sizeof(uint64_t) };

static const struct plan {
    const char *name;
    enum action action;
    unsigned bytes, blocks, skew; /* the skew takes it out of alignment */
} plans[] = {
    {"a small put", DO_PUT, 61, 1, 3},
    {"a put with a signal", DO_PUT_SIGNAL, 300001, 1, 1},
    {"an inline put", DO_INLINE, 8, 1, 0},
    {"an inline put with a signal", DO_INLINE_SIGNAL, 3, 1, 5},
    {"a small get", DO_GET, 61, 1, 3},
    {"a large get", DO_GET, 2 << 20, 1, 0},
    {"a small strided put", DO_PUT_STRIDED, 21, 7, 1},
    {"a large strided put", DO_PUT_STRIDED, 32 << 10, MOST_BLOCKS, 0},
    {"a small strided get", DO_GET_STRIDED, 21, 7, 1},
    {"a large strided get", DO_GET_STRIDED, 32 << 10, MOST_BLOCKS, 0},
    {"a list of small puts", DO_PUT_LIST, 21, 7, 1},
    {"a list of large puts", DO_PUT_LIST, 32 << 10, MOST_BLOCKS, 0},
    {"a list of small gets", DO_GET_LIST, 21, 7, 1},
    {"a list of large gets", DO_GET_LIST, 32 << 10, MOST_BLOCKS, 0},
    {"an add", DO_ADD, WORD, 1, 0},
    {"a signalled word behind a small put", DO_SIGNAL_WORD, 64, 1, 0},
    {"a signalled word behind a large put", DO_SIGNAL_WORD, 512 << 10, 1, 0},
    {"a large put", DO_TIMED_PUTS, TIMED_BYTES, 1, 0},
    /* Those on the memory channel come last. */
    {"a small put on a memory channel", DO_STORE, 61, 1, 3},
    {"a large put on a memory channel", DO_STORE, 128 << 10, 1, 0},
    {"a small get on a memory channel", DO_LOAD, 61, 1, 3},
    {"a large get on a memory channel", DO_LOAD, 128 << 10, 1, 0},
};

enum { PLANS = sizeof(plans) / sizeof(plans[0]) };
static_assert((int)PLANS <= (int)MOST_STEPS, "a script must hold every step");

const char *script_step_name(unsigned step)
{
    return plans[step].name;
}

/* No byte is 0, and as a counter the word lies ahead of 0. */
static uint64_t source_word(uint64_t seed, uint64_t index)
{
    uint64_t mixed = (index + 1) * 0x9e3779b97f4a7c15 + seed * 0xd1b54a32d192ed03;
    mixed = (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9;
    return (mixed ^ mixed >> 29) >> 2 | 0x0101010101010101;
}

static void read_source(uint64_t seed, uint64_t offset, void *to, uint64_t bytes)
{
    for (uint64_t done = 0; done < bytes;) {
        const uint64_t word = source_word(seed, (offset + done) / WORD);
        const uint64_t within = (offset + done) % WORD;
        const uint64_t part = WORD - within < bytes - done ? WORD - within : bytes - done;
        if (part == WORD) /* the usual case, which needs no call */
            memcpy((char *)to + done, &word, WORD);
        else
            memcpy((char *)to + done, (const char *)&word + within, part);
        done += part;
    }
}

void script_fill(unsigned char *bytes, uint64_t seed)
{
    read_source(seed, 0, bytes, SOURCE_BYTES);
    memset(bytes + SOURCE_BYTES, 0, REGION_BYTES - SOURCE_BYTES);
}

static struct step make_step(const struct plan *plan, uint64_t to, uint64_t from, struct seeds seeds)
{
    struct step step = {.action = plan->action,
                        .to = to + plan->skew,
                        .from = from + 2 * plan->skew,
                        .bytes = plan->bytes,
                        .strides = {plan->blocks, plan->bytes + 16, plan->bytes + 48}};
    /* Backwards, so that a list is not just a stride. */
    for (unsigned block = 0; block < plan->blocks; block++)
        step.pieces[plan->blocks - 1 - block] =
            (ferry_piece){step.to + block * step.strides.to_stride,
                          step.from + block * step.strides.from_stride, step.bytes};
    const uint64_t tail = step.bytes < WORD ? step.bytes : WORD;
    read_source(seeds.own, step.from + step.bytes - tail, &step.own_word, tail);
    read_source(seeds.peers, step.from + step.bytes - tail, &step.peers_word, tail);
    const uint64_t last = step.bytes - 1 - (step.action == DO_SIGNAL_WORD ? WORD : 0);
    step.probe = step.pieces[0].to_offset + last;
    read_source(seeds.peers, step.pieces[0].from_offset + last, &step.probe_value, 1);
    return step;
}

void script_write(struct script *script, struct seeds seeds, bool with_memory_channel)
{
    uint64_t to = SOURCE_BYTES + GAP;
    *script = (struct script){.status = FERRY_AGAIN};
    for (unsigned i = 0; i < PLANS && (with_memory_channel || plans[i].action < DO_STORE); i++) {
        const struct step step = make_step(&plans[i], to, (uint64_t)i * GAP, seeds);
        script->steps[script->count++] = step;
        to = (step.pieces[0].to_offset + step.bytes) / GAP * GAP + 2 * GAP;
        assert(to <= REGION_BYTES);
    }
}

static void describe_difference(const struct script *script, const unsigned char *bytes,
                                const unsigned char *wanted, char *fault, size_t capacity)
{
    uint64_t at = 0;
    while (bytes[at] == wanted[at])
        at++;
    unsigned after = script->count;
    while (after > 0 && script->steps[after - 1].to > at)
        after--;
    snprintf(fault, capacity, "%s: wrong data: byte %" PRIu64 " is 0x%02x, not 0x%02x",
             after > 0 ? script_step_name(after - 1) : "memory that nothing was to write to",
             after > 0 ? at - script->steps[after - 1].to : at, bytes[at], wanted[at]);
}

bool script_verify(const struct script *script, struct seeds seeds, const unsigned char *bytes, char *fault,
                   size_t capacity)
{
    unsigned char *wanted = harness_alloc(1, REGION_BYTES);
    read_source(seeds.own, 0, wanted, SOURCE_BYTES);
    for (const struct step *step = script->steps; step < script->steps + script->count; step++)
        for (const ferry_piece *piece = step->pieces; piece < step->pieces + step->strides.blocks; piece++)
            read_source(seeds.peers, piece->from_offset, wanted + piece->to_offset, piece->bytes);
    bool is_right = memcmp(bytes, wanted, REGION_BYTES) == 0;
    if (!is_right)
        describe_difference(script, bytes, wanted, fault, capacity);
    free(wanted);
    for (unsigned i = 0; i < script->count && is_right; i++) {
        is_right = !script->steps[i].probe_was_wrong;
        if (!is_right)
            snprintf(fault, capacity, "%s: the data came after its signal or flush", script_step_name(i));
    }
    return is_right;
}
