/*
 * Tests bursts: many copies queued while the proxy is stopped, which it may coalesce and submit as long
 * lists.
 */
#include <stdlib.h>
#include <string.h>

#include "test/conformance/ranks.h"

enum { MOST_COPIES = 1400, SLOTS = 4096, WIDEST = 1024, SCATTER = 1237 };

struct burst {
    enum step_op op;
    uint64_t bytes, spacing;  /* of the slots; a copy starts at a random offset in its slot */
    unsigned overlaps_one_in; /* or 0 */
    size_t bad;               /* the copy that runs past the end, or 0 */
    bool is_adjacent;
    bool is_mixed; /* with strided puts, values and adds */
};

static size_t copies(void)
{
    return suite.is_slow_machine ? 300 : MOST_COPIES;
}

static void vary(struct step *step, unsigned *seed)
{
    static const enum step_op ops[] = {PUT, PUT_STRIDED, INLINE, ADD};
    step->op = ops[rand_r(seed) % 4];
    step->value = (uint64_t)rand_r(seed) * 0x9e3779b97f4a7c15;
    step->strides = (ferry_strides){3, 24, 16};
    if (step->op != PUT)
        step->bytes = step->op == ADD ? 8 : 1 + (uint64_t)rand_r(seed) % 8;
}

static void apply(const struct step *step, unsigned char *to, const unsigned char *from)
{
    uint64_t word = 0;
    if (step->op == ADD)
        memcpy(&word, to, sizeof(word));
    word += step->value;
    if (step->op == ADD || step->op == INLINE)
        from = (const unsigned char *)&word;
    for (uint64_t i = 0; i < (step->op == PUT_STRIDED ? step->strides.blocks : 1); i++)
        memcpy(to + i * step->strides.to_stride, from + i * step->strides.from_stride, step->bytes);
}

/*
 * Each copy has a source and a destination of its own, unless it overlaps an earlier copy (RAW, WAW or WAR).
 */
static void generate_burst(struct burst burst, ferry_ref data, unsigned *seed, struct step *steps)
{
    for (uint64_t i = 0; i < copies(); i++) {
        const uint64_t skew = (uint64_t)rand_r(seed) % (burst.spacing - burst.bytes + 1);
        const struct step *earlier = &steps[i > 0 ? (uint64_t)rand_r(seed) % i : 0];
        const bool overlaps =
            i > 0 && burst.overlaps_one_in && (unsigned)rand_r(seed) % burst.overlaps_one_in == 0;
        const uint64_t to = i * (burst.is_adjacent ? 1 : SCATTER) % (SLOTS / 2) * burst.spacing;
        steps[i] = (struct step){
            burst.op, data, data, to + skew, to + SLOTS / 2 * burst.spacing, .bytes = burst.bytes};
        if (burst.is_mixed)
            vary(&steps[i], seed);
        if (overlaps && i % 3 == 0)
            steps[i].from_offset = earlier->to_offset;
        else if (overlaps)
            steps[i].to_offset = i % 3 == 1 ? earlier->to_offset : earlier->from_offset;
    }
    if (burst.bad)
        steps[burst.bad].from_offset = (uint64_t)SLOTS * WIDEST - burst.bytes + 1;
}

/*
 * Rank 0 posts. Every rank knows all ranks' initial data, and computes what its own memory should then hold.
 */
static void check_burst(struct rank *rank, struct buffer data, struct burst burst, unsigned seed)
{
    const size_t bytes = SLOTS * burst.spacing;
    const int peer = rank->size - 1;
    ferry_channel *channel = open_to(rank, rank->peer);
    struct step *steps = harness_alloc(copies(), sizeof(*steps));
    unsigned char *model = harness_alloc((size_t)rank->size, bytes);
    for (size_t i = 0; i < (size_t)rank->size * bytes / sizeof(uint64_t); i++)
        ((uint64_t *)model)[i] = (i + seed) * 0x9e3779b97f4a7c15;
    harness_copy(suite.has_gpu, data.base, model + (size_t)rank->id * bytes, bytes);
    generate_burst(burst, data.ref, &seed, steps);
    const size_t delivered = burst.bad ? burst.bad : copies();
    unsigned char *to = model + (burst.op == GET ? 0 : (size_t)peer * bytes);
    const unsigned char *from = model + (burst.op == GET ? (size_t)peer * bytes : 0);
    for (size_t i = 0; i < delivered; i++)
        apply(&steps[i], to + steps[i].to_offset, from + steps[i].from_offset);

    barrier(rank);
    if (rank->id == 0) {
        CHECK_OK(ferry_proxy_stop(rank->comm));
        CHECK_OK(take_steps(rank, channel, steps, copies()));
        CHECK_OK(ferry_proxy_start(rank->comm));
        CHECK_STATUS(DO(channel, FLUSH), burst.bad ? FERRY_ERR_TRIGGER : FERRY_OK);
    }
    barrier(rank);
    CHECK_EQUAL(first_difference(data.base, model + (size_t)rank->id * bytes, bytes), bytes);
    if (rank->id == peer) {
        CHECK_OK(DO(channel, POLL, .value = burst.op == PUT_SIGNAL ? delivered : 0));
        CHECK(DO(channel, POLL, .value = 1) != FERRY_OK);
    }
    barrier(rank);
    ferry_channel_close(channel);
    free(model);
    free(steps);
}

TEST_RANKS(a_burst_is_delivered_whole_or_up_to_its_bad_copy, 2)
{
    static const enum step_op ops[] = {PUT, GET, PUT_SIGNAL};
    const struct buffer data = share_data(rank, (size_t)SLOTS * WIDEST);
    for (unsigned i = 0; i < 3; i++) {
        check_burst(rank, data, (struct burst){ops[i], 77, .spacing = 100}, i);
        check_burst(rank, data, (struct burst){ops[i], 64, 64, .is_adjacent = true}, 20 + i);
        check_burst(rank, data, (struct burst){ops[i], 64, 64, .bad = copies() - 30}, 10 + i);
    }
    check_burst(rank, data, (struct burst){PUT, 64, 64, .is_mixed = true}, 30);
}

TEST_RANKS(a_burst_with_signals_keeps_the_order_of_overlapping_puts, 1)
{
    static const struct burst bursts[] = {{PUT_SIGNAL, 8, 8, .overlaps_one_in = 5},
                                          {PUT_SIGNAL, 64, 64, .overlaps_one_in = 60},
                                          {PUT_SIGNAL, 77, 100, .overlaps_one_in = 300},
                                          {PUT_SIGNAL, 448, 512, .overlaps_one_in = 100},
                                          {PUT_SIGNAL, WIDEST, WIDEST, .overlaps_one_in = 300}};
    const struct buffer data = share_data(rank, (size_t)SLOTS * WIDEST);
    for (unsigned i = 0; i < sizeof(bursts) / sizeof(bursts[0]); i++)
        check_burst(rank, data, bursts[i], i);
}
