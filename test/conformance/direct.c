/*
 * Tests what is particular to the direct path: when a post takes it, and how the proxy takes it away. Where a
 * set-up has no such path, the same calls must have the same effects.
 */
#include "test/conformance/ranks.h"

enum { SHORT = 256, LONG = 64 << 10 };

/* Sources lie in the first half, which has this rank's pattern. */
static struct buffer share_halves(const struct rank *rank)
{
    const struct buffer data = share_with_workers(rank, 2 * (size_t)LONG);
    fill(data.base, LONG, 1 + (uint64_t)rank->id);
    barrier(rank);
    return data;
}

static int put_and_flush(const struct rank *rank, ferry_channel *channel, ferry_ref ref, uint64_t bytes)
{
    struct step steps[] = {{.op = PUT, ref, ref, LONG, 0, bytes}, {.op = FLUSH}};
    return take_steps(rank, channel, steps, 2);
}

static ferry_channel_counters counters_of(ferry_channel *channel)
{
    ferry_channel_counters counters;
    CHECK_OK(ferry_channel_counters_query(channel, &counters));
    return counters;
}

/* Returns how much of a short put went direct. */
static uint64_t put_short(const struct rank *rank, ferry_channel *channel, ferry_ref ref)
{
    const uint64_t before = counters_of(channel).direct.bytes;
    CHECK_OK(put_and_flush(rank, channel, ref, SHORT));
    return counters_of(channel).direct.bytes - before;
}

static void put_direct(const struct rank *rank, ferry_channel *channel, ferry_ref ref)
{
    check_direct(channel, put_short(rank, channel, ref), SHORT);
}

static uint64_t triggers_of(const struct rank *rank)
{
    ferry_counters counters;
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    return counters.triggers;
}

TEST_RANKS(short_work_to_a_mapped_peer_takes_no_trigger_and_is_counted, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_halves(rank);
    const ferry_ref ref = data.ref;
    struct step steps[] = {{.op = PUT, ref, ref, LONG, 0, SHORT},
                           {.op = PUT_SIGNAL, ref, ref, LONG + SHORT, SHORT, SHORT},
                           {.op = GET, ref, ref, LONG + 2 * SHORT, 2 * (uint64_t)SHORT, SHORT},
                           {.op = INLINE, ref, .to_offset = 2 * LONG - 8, .bytes = 8, .value = 1},
                           {.op = INLINE_SIGNAL, ref, .to_offset = 2 * LONG - 16, .bytes = 8, .value = 2},
                           {.op = ADD, ref, .to_offset = 2 * LONG - 24, .value = 3},
                           {.op = SIGNAL_WORD, ref, .to_offset = 2 * LONG - 32, .value = 4},
                           {.op = SIGNAL_SET, ref, .to_offset = 2 * LONG - 40, .value = 5},
                           {.op = SIGNAL},
                           {.op = FLUSH},
                           {.op = WAIT, .value = 3}};
    CHECK_OK(take_steps(rank, channel, steps, COUNT_OF(steps)));
    CHECK(holds(data.base + LONG, 3 * (size_t)SHORT, 1 + (uint64_t)rank->peer, 0));
    for (size_t i = 1; i <= 5; i++)
        CHECK_EQUAL(word_at(data.base + 2 * (size_t)LONG - 8 * i), i);
    const ferry_channel_counters counters = counters_of(channel);
    CHECK_EQUAL(counters.completed.bytes, 3 * SHORT + 40);
    CHECK_EQUAL(counters.completed.signals, 3);
    CHECK_EQUAL(counters.completed.tickets, 1);
    check_direct(channel, counters.direct.bytes, counters.completed.bytes);
    check_direct(channel, counters.direct.signals, 3);
    CHECK(!expects_direct() || triggers_of(rank) == 0);
}

static void stay_with_the_proxy(struct rank *rank)
{
    CHECK_EQUAL(put_short(rank, open_to(rank, 0), share_halves(rank).ref), 0);
}

TEST(a_setting_keeps_every_channel_with_the_proxy)
{
    ferry_options options = suite_options();
    CHECK_FAILS(ferry_options_set(&options, "FERRY_PATH", "direct"), FERRY_ERR_ARGUMENT, "proxy");
    CHECK_OK(ferry_options_set(&options, "FERRY_PATH", "proxy"));
    run_ranks(1, &options, stay_with_the_proxy);
}

TEST_RANKS(an_option_keeps_one_channel_with_the_proxy, 1)
{
    const ferry_ref ref = share_halves(rank).ref;
    ferry_channel *channel = NULL;
    CHECK_FAILS(ferry_channel_open(rank->comm, 0, &(ferry_channel_options){.path = 2}, &channel),
                FERRY_ERR_ARGUMENT, "path is 2");
    CHECK_EQUAL(put_short(rank, open_with(rank, 0, (ferry_channel_options){.path = FERRY_PATH_PROXY}), ref),
                0);
    put_direct(rank, open_to(rank, 0), ref);
}

static int answer_later(void *context, ferry_channel *channel, const ferry_payload *payload,
                        ferry_ticket ticket)
{
    (void)context, (void)channel, (void)payload, (void)ticket;
    return FERRY_AGAIN;
}

TEST_RANKS(short_work_stays_behind_what_the_proxy_has_and_then_goes_direct_again, 1)
{
    ferry_channel *channel = open_to(rank, 0);
    ferry_channel *other = open_with(rank, 0, (ferry_channel_options){.path = FERRY_PATH_PROXY});
    const struct buffer data = share_halves(rank);
    ferry_handler handler;
    uint64_t ticket = 0;
    CHECK_OK(ferry_handler_add(rank->comm, answer_later, NULL, &handler));
    put_direct(rank, channel, data.ref);
    CHECK_OK(put_and_flush(rank, channel, data.ref, LONG));
    put_direct(rank, channel, data.ref);

    CHECK_OK(DO_GET(channel, &ticket, CALL, .handler = handler));
    CHECK_OK(DO(channel, INLINE_SIGNAL, data.ref, .bytes = 8, .value = 7));
    CHECK_OK(DO(other, FLUSH));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    CHECK(holds(data.base, 8, 1, 0));
    CHECK_OK(ferry_ticket_complete(channel, (ferry_ticket){ticket}, FERRY_OK));
    CHECK_OK(DO(channel, FLUSH));
    CHECK_EQUAL(word_at(data.base), 7);
    put_direct(rank, channel, data.ref);
}

/* More often than a generation's stamp has values. */
TEST_RANKS(nothing_goes_direct_while_the_proxy_is_stopped, 1)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_halves(rank);
    for (uint64_t round = 1; round <= (expects_direct() ? 260 : 3); round++) {
        put_direct(rank, channel, data.ref);
        CHECK_OK(ferry_proxy_stop(rank->comm));
        CHECK_OK(DO(channel, INLINE_SIGNAL, data.ref, .to_offset = LONG + SHORT, .bytes = 8, .value = round));
        CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
        CHECK_EQUAL(word_at(data.base + LONG + SHORT), round - 1);
        CHECK_OK(ferry_proxy_start(rank->comm));
        CHECK_OK(DO(channel, FLUSH));
        CHECK_OK(DO(channel, POLL, .value = 1));
    }
}

TEST_RANKS(a_bad_post_after_direct_ones_moves_nothing_and_fails_its_channel, 2)
{
    const struct buffer data = share_halves(rank);
    const ferry_ref ref = data.ref;
    const uint64_t end = 2 * (uint64_t)LONG;
    const struct {
        struct step step;
        const char *reason;
    } cases[] = {
        {{.op = PUT, ref, ref, end - 16, 0, 17}, "runs past its destination"},
        {{.op = PUT, ref, ref, end - 32, end - 16, 17}, "runs past its source"},
        {{.op = PUT, ref, ref, UINT64_MAX - 15, 0, 32}, "runs past its destination"},
        {{.op = PUT, ref, ref, end - 32, 0, ((uint64_t)1 << 32) + 16}, "runs past"},
        {{.op = GET, ref, ref, end - 16, 0, 17}, "runs past its destination"},
        {{.op = PUT, {ref.id + 256}, ref, end - 16, 0, 16}, "never existed"},
        {{.op = PUT, ref, {ref.id + (1U << 24)}, end - 16, 0, 16}, "never existed"},
        {{.op = PUT, {0}, ref, end - 16, 0, 16}, "never existed"},
        {{.op = INLINE, ref, .to_offset = end - 7, .bytes = 8, .value = 1}, "runs past its destination"},
        {{.op = INLINE, ref, .to_offset = end - 16, .bytes = 9, .value = 1}, "at most 8 bytes"},
        {{.op = ADD, ref, .to_offset = end - 12, .value = 1}, "is not aligned"},
        {{.op = SIGNAL_SET, ref, .to_offset = end - 12, .value = 1}, "a set's word"},
        {{.op = SIGNAL_SET, ref, .to_offset = end, .value = 1}, "a set of 8 bytes"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ferry_channel *channel = open_to(rank, rank->peer);
        struct step steps[] = {{.op = GET, ref, ref, LONG, 0, SHORT},
                               cases[i].step,
                               {.op = PUT_SIGNAL, ref, ref, end - 16, 0, 16},
                               {.op = FLUSH}};
        if (rank->id == 1) {
            CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_REMOTE);
            continue;
        }
        put_direct(rank, channel, ref);
        CHECK_STATUS(take_steps(rank, channel, steps, COUNT_OF(steps)), FERRY_ERR_TRIGGER);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, cases[i].reason);
    }
    barrier(rank);
    CHECK(holds(data.base + LONG + SHORT, LONG - SHORT, 0, 0));
}

TEST_RANKS(a_reference_that_went_direct_is_refused_once_the_peer_has_released_its_region, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    ferry_channel *other = open_to(rank, rank->peer);
    const struct buffer data = share_halves(rank);
    const struct buffer kept = share_halves(rank);
    put_direct(rank, channel, data.ref);
    barrier(rank);
    if (rank->id == 1) {
        CHECK_OK(ferry_region_release(data.region));
        fill(data.base + LONG, SHORT, 0);
    }
    barrier(rank);
    if (rank->id == 0) {
        CHECK_STATUS(put_and_flush(rank, channel, data.ref, SHORT), FERRY_ERR_TRIGGER);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, "released");
    }
    put_direct(rank, other, kept.ref);
    barrier(rank);
    CHECK(rank->id == 0 || holds(data.base + LONG, SHORT, 0, 0));
}

/* The directory has a slot for each value of an id's low byte. */
TEST_RANKS(regions_that_share_a_slot_in_the_directory_each_get_their_own_puts, 1)
{
    enum { REGIONS = 300 };
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_halves(rank);
    ferry_region *regions[REGIONS];
    struct step steps[2 * REGIONS];
    for (size_t i = 0; i < REGIONS; i++) {
        CHECK_OK(ferry_region_share(rank->comm, data.base + LONG + 8 * i, 8, &regions[i]));
        steps[2 * i] = (struct step){.op = PUT, ferry_region_ref(regions[i]), data.ref, 0, 8 * i, 8};
        steps[2 * i + 1] = (struct step){.op = FLUSH};
    }
    CHECK_OK(take_steps(rank, channel, steps, COUNT_OF(steps)));
    CHECK(holds(data.base + LONG, 8 * (size_t)REGIONS, 1, 0));

    const uint64_t before = counters_of(channel).direct.bytes;
    CHECK_OK(ferry_region_release(regions[REGIONS - 1 - 256]));
    CHECK_OK(take_steps(rank, channel, &steps[2 * REGIONS - 2], 2));
    check_direct(channel, counters_of(channel).direct.bytes - before, 8);
}

struct forwarding {
    ferry_channel *channel;
    ferry_ref ref;
};

static int put_on_another_channel(void *context, ferry_channel *channel, const ferry_payload *payload,
                                  ferry_ticket ticket)
{
    const struct forwarding *forwarding = context;
    (void)channel, (void)payload, (void)ticket;
    return ferry_handler_put(forwarding->channel, forwarding->ref, LONG, forwarding->ref, 0, LONG);
}

TEST_RANKS(a_signal_follows_what_another_channels_handler_has_put, 1)
{
    ferry_channel *calling = open_to(rank, 0);
    const struct buffer data = share_halves(rank);
    struct forwarding forwarding = {open_to(rank, 0), data.ref};
    ferry_handler handler;
    uint64_t ticket = 0;
    CHECK_OK(ferry_handler_add(rank->comm, put_on_another_channel, &forwarding, &handler));
    put_direct(rank, forwarding.channel, data.ref);
    CHECK_OK(DO_GET(calling, &ticket, CALL, .handler = handler));
    CHECK_OK(DO(calling, TICKET_WAIT, .value = ticket));
    CHECK_OK(DO(forwarding.channel, SIGNAL));
    CHECK_OK(DO(forwarding.channel, WAIT, .value = 1));
    CHECK(holds(data.base + LONG, LONG, 1, 0));
    CHECK_EQUAL(counters_of(forwarding.channel).direct.signals, 0);
    put_direct(rank, calling, data.ref);
}

TEST_RANKS(a_flush_fails_after_an_abort_though_nothing_is_outstanding, 1)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_halves(rank);
    put_direct(rank, channel, data.ref);
    fill(data.base + LONG, SHORT, 0);
    ferry_comm_abort(rank->comm);
    test_sleep_ms(1);
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_ABORTED);
    CHECK_STATUS(put_and_flush(rank, channel, data.ref, SHORT), FERRY_ERR_ABORTED);
    CHECK(holds(data.base + LONG, SHORT, 0, 0));
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}
