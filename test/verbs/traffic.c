/* Tests which requests the data path posts to a NIC, and how it handles the NIC's refusals. */
#include <stdio.h>
#include <sys/mman.h>

#include "test/conformance/pair.h"
#include "test/verbs/mock/mock.h"

enum { WORDS = 1 << 16 };

static uint64_t put_count;
static struct verbs_counts spent;

/* No put continues the one before, so none are coalesced. There is no flush until the end. */
static void scatter(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const ferry_port port = ferry_channel_port(channel);
    const struct buffer data = share_data(rank, WORDS * 8);
    fill(data.base, WORDS * 8, rank->id == 0);
    barrier(rank);
    if (rank->id == 0) {
        const struct verbs_counts before = verbs_mock_counts();
        for (uint64_t i = 0; i < put_count; i++)
            CHECK_OK(ferry_put(&port, data.ref, i * 3 % WORDS * 8, data.ref, i * 3 % WORDS * 8, 8));
        CHECK_OK(ferry_flush(&port));
        spent = verbs_mock_counts();
        spent.requests -= before.requests;
        spent.doorbells -= before.doorbells;
        spent.completions -= before.completions;
        printf("# %lu requests, %lu doorbells, %lu completions\n", spent.requests, spent.doorbells,
               spent.completions);
    }
    barrier(rank);
    CHECK(holds(data.base, WORDS * 8, 1, 0));
}

TEST(a_million_puts_pass_once_through_a_queue_of_4_that_refuses_some)
{
    set("FERRY_IB_QUEUE_DEPTH", "4");
    set("VERBS_FAIL_POSTS", "7");
    put_count = TEST_IS_SANITIZED ? WORDS : 1000000;
    run_pair(scatter);
    CHECK_EQUAL(spent.requests, put_count);
    CHECK(spent.refused_posts > put_count / 10);
}

TEST(under_load_16_puts_take_at_most_one_doorbell_and_one_completion)
{
    set("VERBS_STEPS", "8");
    put_count = 2 * WORDS;
    run_pair(scatter);
    CHECK_EQUAL(spent.requests, put_count);
    CHECK_EQUAL(spent.inlined, put_count);
    CHECK(spent.doorbells <= put_count / 16 && spent.completions <= put_count / 16);
}

/* ---- Adds ---- */

static void add_up(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 8);
    for (int i = 0; i < 100; i++)
        CHECK_OK(DO(channel, ADD, .to = data.ref, .value = 3));
    CHECK_OK(DO(channel, FLUSH));
    barrier(rank);
    CHECK_EQUAL(word_at(data.base), 300);
}

static unsigned long adds_by_nic(const char *setting, const char *first, const char *second)
{
    const unsigned long before = verbs_mock_counts().atomics;
    set("VERBS_DEVICES", "a,b");
    set("FERRY_NIC_ATOMICS", setting);
    set("VERBS_a_ATOMICS", first);
    set("VERBS_b_ATOMICS", second);
    run_pair(add_up);
    return verbs_mock_counts().atomics - before;
}

TEST(a_nic_adds_only_where_the_setting_and_both_nics_allow)
{
    CHECK_EQUAL(adds_by_nic("auto", "glob", "glob"), 200);
    CHECK_EQUAL(adds_by_nic("auto", "glob", "hca"), 100);
    CHECK_EQUAL(adds_by_nic("auto", "glob", "none"), 0);
    CHECK_EQUAL(adds_by_nic("yes", "hca", "hca"), 200);
    CHECK_EQUAL(adds_by_nic("yes", "glob", "none"), 0);
    CHECK_EQUAL(adds_by_nic("no", "glob", "glob"), 0);
}

/* ---- Signals ---- */

enum { MESSAGES = 200, MESSAGE_BYTES = 20000 };

/* The proxy finds them all at once, so each signal has a put in flight ahead of it. */
static void signal_behind_puts(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, (size_t)MESSAGES * MESSAGE_BYTES);
    fill(data.base, (size_t)MESSAGES * MESSAGE_BYTES, rank->id == 0);
    barrier(rank);
    if (rank->id == 0) {
        const struct verbs_counts before = verbs_mock_counts();
        CHECK_OK(ferry_proxy_stop(rank->comm));
        for (uint64_t at = 0; at < (uint64_t)MESSAGES * MESSAGE_BYTES; at += MESSAGE_BYTES)
            CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, at, at, MESSAGE_BYTES));
        CHECK_OK(ferry_proxy_start(rank->comm));
        CHECK_OK(DO(channel, FLUSH));
        spent = verbs_mock_counts();
        spent.atomics -= before.atomics;
        spent.reads -= before.reads;
        spent.fences -= before.fences;
    }
    for (uint64_t at = 0; at < (uint64_t)MESSAGES * MESSAGE_BYTES && rank->id == 1; at += MESSAGE_BYTES) {
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK(holds(data.base + at, MESSAGE_BYTES, 1, at));
    }
    barrier(rank);
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
}

static void expect_signals(bool by_atomics, const char *setting, const char *first, const char *second)
{
    set("VERBS_DEVICES", "a,b");
    set("FERRY_NIC_ATOMICS", setting);
    set("VERBS_a_ATOMICS", first);
    set("VERBS_b_ATOMICS", second);
    run_pair(signal_behind_puts);
    CHECK_EQUAL(spent.atomics, by_atomics ? MESSAGES : 0);
    CHECK_EQUAL(spent.reads, by_atomics ? 0 : MESSAGES);
    CHECK_EQUAL(spent.fences, spent.reads);
}

TEST(a_signal_behind_a_put_takes_no_round_trip_where_both_nics_have_atomics)
{
    expect_signals(true, "auto", "hca", "hca");
    expect_signals(true, "auto", "hca", "glob");
}

TEST(without_atomics_a_signal_behind_a_put_takes_one_round_trip)
{
    expect_signals(false, "auto", "hca", "none");
    expect_signals(false, "auto", "none", "hca");
    expect_signals(false, "no", "hca", "hca");
}

/* ---- Memory ---- */

static void get_from_read_only_memory(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    fill(page, 4096, 5);
    CHECK(mprotect(page, 4096, PROT_READ) == 0);
    const struct buffer constant = share(rank, page, 4096);
    const struct buffer data = share_data(rank, 4096);
    CHECK_OK(DO(channel, GET, data.ref, constant.ref, .bytes = 4096));
    CHECK_OK(DO(channel, FLUSH));
    CHECK(holds(data.base, 4096, 5, 0));
}

TEST(read_only_memory_is_registered_without_write_access)
{
    run_pair(get_from_read_only_memory);
    CHECK_EQUAL(verbs_mock_counts().read_only_regions, 2);
}

static void exchange_too_much_to_lock(struct rank *rank)
{
    enum { HALF = 4 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2 * HALF);
    ferry_region_info peers;
    CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
    CHECK_EQUAL(peers.way, FERRY_WAY_STAGED);
    CHECK_HAS(peers.reason, "nic0 port 1 cannot register 8388608 bytes");
    exchange(rank, channel, data, HALF);
}

TEST(host_memory_that_cannot_be_locked_is_staged)
{
    set("VERBS_LOCKED", "6000000");
    set("FERRY_STAGING_SIZE", "256k");
    run_pair(exchange_too_much_to_lock);
}

static void register_too_much(struct rank *rank)
{
    enum { BYTES = 64 << 20 };
    ferry_region *region = NULL;
    void *memory = calloc(1, BYTES);
    open_to(rank, rank->peer);
    CHECK(ferry_region_register(rank->comm, memory, BYTES, &region) < 0);
    CHECK_HAS(ferry_last_error(), "FERRY_STAGING_SIZE");
    free(memory);
    exchange(rank, open_to(rank, rank->peer), share_data(rank, 2000), 1000);
}

TEST(a_region_that_can_be_neither_locked_nor_staged_leaves_no_trace)
{
    set("VERBS_LOCKED", "8388608");
    run_pair(register_too_much);
}

/* ---- A peer that goes ---- */

static void lose_the_peers_pair(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 4096);
    barrier(rank);
    if (rank->id != 0)
        return;
    verbs_mock_lose_pairs("b");
    for (int i = 0; i < 100; i++)
        DO(channel, PUT, data.ref, data.ref, .bytes = 100);
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_SYSTEM);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_SYSTEM, "transport retry counter exceeded");
    CHECK_HAS(ferry_last_error(), "from a port 1, GID 3 (RoCE v2, 192.0.2.1), to rank 1 at b port 1, GID 3");
}

static void open_again(struct rank *rank)
{
    lose_the_peers_pair(rank);
    barrier(rank);
    if (rank->id == 0) {
        ferry_channel *channel = open_with(rank, 1, (ferry_channel_options){.tag = 1});
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_OK(DO(channel, FLUSH));
    } else {
        CHECK_OK(DO(open_with(rank, 0, (ferry_channel_options){.tag = 1}), WAIT, .value = 1));
    }
}

TEST(after_a_link_has_failed_the_next_channel_gets_a_new_one)
{
    set("VERBS_DEVICES", "a,b");
    set("FERRY_IB_TIMEOUT", "10");
    run_pair(open_again);
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
}

TEST(a_queue_pair_that_goes_away_fails_the_channel_and_nothing_else)
{
    set("VERBS_DEVICES", "a,b");
    set("FERRY_IB_TIMEOUT", "10");
    run_pair(lose_the_peers_pair);
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
}
