/* Tests the ordering guarantees of signals and flushes. */
#include <stdlib.h>
#include <string.h>

#include "test/conformance/ranks.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

TEST_RANKS(a_signal_is_ordered_after_the_puts_before_it, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    CHECK(strcmp(ferry_channel_transport(channel), suite.transport) == 0);
    stream_and_check(rank, channel, rank->rounds, 1, 0);
    stream_and_check(rank, channel, rank->rounds, 1001, 0);
}

TEST_RANKS(a_large_put_is_whole_when_the_wait_returns, 2)
{
    stream_and_check(rank, open_to(rank, rank->peer), 3, 4 * MIB + 3, 0);
}

TEST_RANKS(bare_signals_never_run_ahead_of_slow_puts, 2)
{
    stream_and_check(rank, open_to(rank, rank->peer), 20, 600 * KIB, 3);
}

TEST_RANKS(a_count_implies_its_puts_when_they_complete_in_reverse, 2)
{
    enum { MESSAGES = 6, BYTES = 64 };
    ferry_channel *channel = open_with(rank, rank->peer, (ferry_channel_options){.transport = "reorder"});
    struct reorder_link *link = reorder_newest_link();
    const struct buffer data = share(rank, alloc_host(rank, KIB), KIB);
    if (rank->id == 0) {
        fill(data.base, KIB, 1);
        reorder_set_mode(link, REORDER_WITHHOLD);
        for (uint64_t i = 0; i < MESSAGES; i++)
            CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, i * BYTES, i * BYTES, BYTES));
        CHECK_OK(ferry_proxy_stop(rank->comm));
        reorder_set_mode(link, REORDER_REVERSE);
        CHECK_OK(ferry_proxy_start(rank->comm));
        CHECK_OK(DO(channel, FLUSH));
        /* So the proxy did not get it right merely by sending one put at a time. */
        CHECK_EQUAL(reorder_out_of_order_count(link), MESSAGES - 1);
    }
    for (uint64_t i = 1; i <= MESSAGES && rank->id == 1; i++) {
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK(holds(data.base, i * BYTES, 1, 0));
    }
}

TEST_RANKS(the_source_may_change_once_a_flush_returns, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2 * MIB);
    for (uint64_t seed = 1; seed <= 3; seed++) {
        if (rank->id == 0) {
            struct step steps[] = {{.op = PUT, data.ref, data.ref, .bytes = 2 * MIB}, {.op = FLUSH}};
            fill(data.base, 2 * MIB, seed);
            CHECK_OK(take_steps(rank, channel, steps, 2));
            fill(data.base, 2 * MIB, 0);
        }
        barrier(rank);
        CHECK(holds(data.base, 2 * MIB, rank->id == 1 ? seed : 0, 0));
        barrier(rank);
    }
}

TEST_RANKS(puts_to_one_place_keep_their_order_across_signals, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct workload_plan plan = {2, 48, 4, .times = 40, .to_stride = 8};
    const struct buffer data = share_data(rank, 8 * workload_workers(plan));
    struct workload_plan writers = plan;
    writers.step = (struct step){.op = INLINE_SIGNAL, .to = data.ref, .bytes = 8};
    struct workload workload = workload_start(rank, rank->peer, &channel, 1, writers);
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), workload.workers * plan.times);
    CHECK_OK(DO(channel, WAIT, .value = workload.workers * plan.times));
    for (uint64_t id = 0; id < workload.workers; id++)
        CHECK_EQUAL(word_at(data.base + 8 * id), plan.times);
}

TEST_RANKS(a_put_to_oneself_reads_what_an_earlier_one_wrote, 1)
{
    enum { HOPS = 20, BYTES = 100 };
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 4 * KIB);
    struct step steps[HOPS + 1] = {[HOPS] = {.op = WAIT, .value = HOPS}};
    for (uint64_t i = 0; i < HOPS; i++)
        steps[i] = (struct step){.op = PUT_SIGNAL, data.ref, data.ref, (i + 1) * BYTES, i * BYTES, BYTES};
    fill(data.base, BYTES, 5);
    CHECK_OK(take_steps(rank, channel, steps, HOPS + 1));
    CHECK(holds(data.base + (size_t)HOPS * BYTES, BYTES, 5, 0));
}

TEST_RANKS(an_inline_put_writes_its_bytes_and_no_others, 2)
{
    enum { SLOT = 32, CASES = 9 * 8 };
    const uint64_t value = 0xf1e2d3c4b5a69788;
    ferry_channel *channel = open_to(rank, rank->peer);
    unsigned char wanted[CASES * SLOT] = {0};
    unsigned char got[sizeof(wanted)];
    const struct buffer data = share_data(rank, sizeof(wanted));
    struct step steps[CASES + 1] = {[CASES] = {.op = SIGNAL}};
    for (uint64_t i = 0; i < CASES; i++) {
        steps[i] = (struct step){
            .op = INLINE, .to = data.ref, .to_offset = i * SLOT + i % 8, .bytes = i / 8, .value = value};
        memcpy(wanted + steps[i].to_offset, &value, steps[i].bytes);
    }
    CHECK_OK(take_steps(rank, channel, steps, CASES + 1));
    CHECK_OK(DO(channel, WAIT, .value = 1));
    harness_copy(suite.has_gpu, got, data.base, sizeof(got));
    CHECK(memcmp(got, wanted, sizeof(got)) == 0);
}

TEST_RANKS(a_flush_can_be_begun_and_then_tested_or_waited_for, 1)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 8);
    uint64_t ticket = 0;
    CHECK_OK(ferry_proxy_stop(rank->comm));
    CHECK_OK(DO(channel, INLINE, .to = data.ref, .bytes = 8, .value = 77));
    CHECK_OK(DO_GET(channel, &ticket, FLUSH_BEGIN));
    CHECK_STATUS(DO(channel, TICKET_TEST, .value = ticket), FERRY_AGAIN);
    CHECK_STATUS(DO(channel, TICKET_WAIT, .value = ticket, .timeout_ms = 20), FERRY_ERR_TIMEOUT);
    CHECK_EQUAL(word_at(data.base), 0);
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_OK(DO(channel, TICKET_WAIT, .value = ticket));
    CHECK_EQUAL(word_at(data.base), 77);
    CHECK_OK(DO(channel, FLUSH));
    CHECK_OK(DO(channel, TICKET_TEST, .value = ticket));

    struct workload workload =
        workload_start(rank, 0, &channel, 1, (struct workload_plan){8, 100, 8, 20, .step.op = FLUSH});
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), workload.workers * 20);
}

TEST_RANKS(a_batch_coalesces_adjacent_puts_and_sums_signals, 1)
{
    enum { PUTS = 100, SIGNALS = 100, BYTES = 10, HALF = PUTS * BYTES };
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, (size_t)2 * HALF);
    struct step steps[PUTS + SIGNALS];
    ferry_counters counters;
    for (uint64_t i = 0; i < PUTS + SIGNALS; i++)
        steps[i] = (struct step){
            .op = i < PUTS ? PUT : SIGNAL, data.ref, data.ref, HALF + i * BYTES, i * BYTES, BYTES};
    fill(data.base, HALF, 3);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    CHECK_OK(take_steps(rank, channel, steps, PUTS + SIGNALS));
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_OK(DO(channel, WAIT, .value = SIGNALS));
    CHECK(holds(data.base + HALF, HALF, 3, 0));
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    CHECK_EQUAL(counters.triggers, PUTS + SIGNALS);
    CHECK_EQUAL(counters.transport_ops, 2);
}

enum { MODEL_BYTES = 16 << 10, MODEL_STEPS = 1500 };

/* A random put, unless it would overlap one since the last signal or flush: that order is unspecified. */
static struct step random_step(unsigned *seed, ferry_ref to, ferry_ref from, unsigned char *model,
                               bool *touched)
{
    static const enum step_op ops[] = {PUT, PUT, PUT, PUT_SIGNAL, INLINE, INLINE_SIGNAL, SIGNAL, FLUSH_BEGIN};
    struct step step = {
        .op = ops[rand_r(seed) % 8], to, from, .value = (uint64_t)rand_r(seed) * 0x9e3779b97f4a7c15};
    const bool is_inline = step.op == INLINE || step.op == INLINE_SIGNAL;
    step.bytes =
        step.op == SIGNAL || step.op == FLUSH_BEGIN ? 0 : (uint64_t)rand_r(seed) % (is_inline ? 9 : 2000);
    step.to_offset = (uint64_t)rand_r(seed) % (MODEL_BYTES - step.bytes + 1);
    step.from_offset = (uint64_t)rand_r(seed) % (MODEL_BYTES - step.bytes + 1);
    if (memchr(touched + step.to_offset, true, step.bytes))
        step = (struct step){.op = SIGNAL};
    for (uint64_t i = 0; i < step.bytes; i++) {
        model[step.to_offset + i] =
            (unsigned char)(is_inline ? step.value >> 8 * i : pattern_byte(9, step.from_offset + i));
        touched[step.to_offset + i] = true;
    }
    if (step.op != PUT && step.op != INLINE)
        memset(touched, false, MODEL_BYTES);
    return step;
}

TEST_RANKS(random_steps_match_a_plain_model, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer from = share_data(rank, MODEL_BYTES);
    const struct buffer to = share_data(rank, MODEL_BYTES);
    struct step *steps = harness_alloc(MODEL_STEPS, sizeof(*steps));
    unsigned char model[MODEL_BYTES] = {0};
    unsigned char got[MODEL_BYTES];
    unsigned seed = 2024; /* the same on both ranks, so each knows what it is sent */
    fill(from.base, MODEL_BYTES, 9);
    for (size_t count = 2; count <= MODEL_STEPS; count += count / 2) {
        bool touched[MODEL_BYTES] = {false};
        uint64_t signals = 0;
        for (size_t i = 0; i < count; i++) {
            steps[i] = i + 1 < count ? random_step(&seed, to.ref, from.ref, model, touched)
                                     : (struct step){.op = SIGNAL};
            signals += steps[i].op == SIGNAL || steps[i].op == PUT_SIGNAL || steps[i].op == INLINE_SIGNAL;
        }
        CHECK_OK(take_steps(rank, channel, steps, count));
        CHECK_OK(DO(channel, WAIT, .value = signals));
        harness_copy(suite.has_gpu, got, to.base, MODEL_BYTES);
        CHECK(memcmp(got, model, MODEL_BYTES) == 0);
        CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
        barrier(rank);
    }
    free(steps);
}
