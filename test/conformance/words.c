/* Tests atomic adds and sets of a peer's words, and waits for a local word. */
#include "test/conformance/memory_kinds.h"

TEST_RANKS(adds_from_every_rank_to_one_word_all_count, 3)
{
    const uint64_t amount = ((uint64_t)1 << 63) + ((uint64_t)1 << 31) + 1;
    ferry_channel *channel = open_to(rank, 0);
    FOR_EACH_KIND (kind) {
        const struct buffer data = share(rank, allocate(rank, kind, 24), 24);
        const struct workload_plan plan = {2, 40, 3, 11,
                                           .step = {.op = ADD, data.ref, .to_offset = 8, .value = amount}};
        struct workload workload = workload_start(rank, 0, &channel, 1, plan);
        const uint64_t adds = workload_finish(&workload, FERRY_OK);
        CHECK_EQUAL(adds, workload_workers(plan) * plan.times);
        CHECK_OK(DO(channel, FLUSH));
        barrier(rank);
        CHECK_EQUAL(word_at(data.base + 8), rank->id == 0 ? 3 * adds * amount : 0);
        CHECK(holds(data.base, 8, 0, 0) && holds(data.base + 16, 8, 0, 0));
        CHECK_OK(ferry_region_release(data.region));
        deallocate(rank, kind, data.base, 24);
    }
}

static uint64_t pattern_word(uint64_t seed, uint64_t offset)
{
    uint64_t word = 0;
    for (uint64_t i = 0; i < 8; i++)
        word |= (uint64_t)pattern_byte(seed, offset + i) << 8 * i;
    return word;
}

enum { PUTS = 7, PUT_BYTES = 1 << 20 };

static void put_then_signal_word(const struct rank *rank, ferry_channel *channel, ferry_ref data,
                                 ferry_ref word, enum step_op op)
{
    struct step steps[PUTS + 2] = {[PUTS] = {.op = op, word, .value = 42}, {.op = FLUSH}};
    for (uint64_t i = 0; i < PUTS; i++) /* from the end, so that they cannot be coalesced */
        steps[PUTS - 1 - i] = (struct step){.op = PUT, data, data, i * PUT_BYTES, i * PUT_BYTES, PUT_BYTES};
    CHECK_OK(take_steps(rank, channel, steps, PUTS + 2));
}

/* Reads each put's last word the moment that the wait returns. */
static void wait_then_read_ends(const struct rank *rank, ferry_channel *channel, const unsigned char *data,
                                const void *word, uint64_t seed)
{
    struct step steps[PUTS + 1] = {{.op = WORD_WAIT, .word = word, .value = 1}};
    for (uint64_t i = 1; i <= PUTS; i++)
        steps[i] = (struct step){.op = LOAD, .word = data + i * PUT_BYTES - 8};
    CHECK_OK(take_steps(rank, channel, steps, PUTS + 1));
    CHECK_EQUAL(steps[0].value, 42);
    for (uint64_t i = 1; i <= PUTS; i++)
        CHECK_EQUAL(steps[i].value, pattern_word(seed, i * PUT_BYTES - 8));
}

static void signal_a_word_after_puts(const struct rank *rank, enum step_op op)
{
    const size_t bytes = (size_t)PUTS * PUT_BYTES;
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_with_workers(rank, bytes);
    CHECK_OK(DO(channel, FLUSH));
    FOR_EACH_KIND (kind) {
        const uint64_t seed = 1 + (uint64_t)kind;
        if (suite.gpu_posts ? kind == MEMORY_PAGEABLE : !is_on_host(kind))
            continue;
        const struct buffer word = share(rank, allocate(rank, kind, 8), 8);
        fill(data.base, bytes, rank->id == 0 ? seed : 0);
        barrier(rank);
        if (rank->id == 0)
            put_then_signal_word(rank, channel, data.ref, word.ref, op);
        else
            wait_then_read_ends(rank, channel, data.base, word.base, seed);
        barrier(rank);
        CHECK_OK(ferry_region_release(word.region));
        deallocate(rank, kind, word.base, 8);
    }
}

TEST_RANKS(a_signalled_word_is_ordered_after_the_puts_before_it, 2)
{
    signal_a_word_after_puts(rank, SIGNAL_WORD);
}

TEST_RANKS(a_set_word_is_ordered_after_the_puts_before_it, 2)
{
    signal_a_word_after_puts(rank, SIGNAL_SET);
}

TEST_RANKS(sets_of_a_word_take_effect_in_order, 2)
{
    enum { SETS = 200 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_with_workers(rank, 8);
    struct step steps[SETS + 1] = {[SETS] = {.op = FLUSH}};
    for (uint64_t i = 0; i < SETS; i++)
        steps[i] = rank->id == 0 ? (struct step){.op = SIGNAL_SET, data.ref, .value = (i + 1) << 32 | i}
                                 : (struct step){.op = WORD_WAIT, .word = data.base, .value = (i + 1) << 32};
    CHECK_OK(take_steps(rank, channel, steps, SETS + 1));
    for (uint64_t i = 0; i < SETS && rank->id == 1; i++) {
        CHECK_EQUAL((uint32_t)steps[i].value + 1, steps[i].value >> 32);
        CHECK(i == 0 || steps[i].value >= steps[i - 1].value);
    }
    barrier(rank);
    CHECK_EQUAL(word_at(data.base), rank->id == 1 ? (uint64_t)SETS << 32 | (SETS - 1) : 0);
}

TEST_RANKS(a_wait_for_a_word_ends_as_other_waits_do, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_with_workers(rank, 16);
    uint64_t seen = 0;
    if (rank->id == 0) {
        CHECK_OK(DO(channel, SIGNAL_WORD, data.ref, .value = UINT64_MAX - 1));
        barrier(rank);
        CHECK_OK(DO(channel, SIGNAL_WORD, data.ref, .value = 5));
        CHECK_OK(ferry_channel_close(channel));
        return;
    }
    CHECK_STATUS(DO(channel, WORD_WAIT, .word = data.base + 4), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(DO(channel, WORD_WAIT, .word = NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(DO(channel, WORD_WAIT, .word = data.base, .value = 1, .timeout_ms = 20), FERRY_ERR_TIMEOUT);
    barrier(rank);
    CHECK_STATUS(
        DO_GET(channel, &seen, WORD_WAIT, .word = data.base, .value = 4, .timeout_ms = FERRY_FOREVER),
        FERRY_ERR_CLOSED);
    CHECK_EQUAL(seen, 3);
    CHECK_OK(DO(channel, WORD_WAIT, .word = data.base, .value = 3));
}
