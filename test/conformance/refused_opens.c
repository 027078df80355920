/* Tests an open that the peer refuses while it has a signal in flight. */
#include <string.h>
#include <sys/resource.h>

#include "test/conformance/ranks.h"

static rlim_t limit_descriptors(rlim_t count)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){count, limit.rlim_max}) == 0);
    return limit.rlim_cur;
}

static void refuse_with_a_signal_under_way(struct rank *rank, struct buffer data)
{
    ferry_channel *channel = open_with(rank, 0, (ferry_channel_options){.tag = 1});
    reorder_set_mode(reorder_newest_link(), REORDER_WITHHOLD);
    CHECK_OK(DO(channel, INLINE_SIGNAL, .to = data.ref, .bytes = 8, .value = 1));
    CHECK_OK(ferry_proxy_stop(rank->comm)); /* so it has taken the trigger */
    CHECK_OK(ferry_proxy_start(rank->comm));
    const rlim_t usual = limit_descriptors(0);
    barrier(rank);
    CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_CLOSED);
    limit_descriptors(usual);
    test_sleep_ms(200); /* for rank 0 to go on, if it does not wait */
    reorder_set_mode(reorder_newest_link(), REORDER_RANDOM);
    CHECK_OK(ferry_channel_close(channel));
    barrier(rank);
}

static void be_refused_and_open_others(struct rank *rank)
{
    enum { OTHERS = 3 };
    ferry_channel *others[OTHERS];
    barrier(rank);
    CHECK_FAILS(ferry_channel_open(rank->comm, 1, &(ferry_channel_options){.tag = 1}, &others[0]),
                FERRY_ERR_SYSTEM, "cannot export a buffer");
    for (int i = 0; i < OTHERS; i++)
        others[i] = open_to(rank, 0);
    barrier(rank);
    for (int i = 0; i < OTHERS; i++) {
        CHECK_STATUS(DO(others[i], POLL, .value = 1), FERRY_AGAIN);
        CHECK_OK(DO(others[i], SIGNAL));
        CHECK_OK(DO(others[i], WAIT, .value = 1));
        CHECK_OK(DO(others[i], FLUSH));
    }
}

static void refuse_an_open(struct rank *rank)
{
    /* The first channel makes the connection, which takes descriptors too. */
    open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 8);
    if (rank->id == 1)
        refuse_with_a_signal_under_way(rank, data);
    else
        be_refused_and_open_others(rank);
    ferry_channel *next = open_with(rank, rank->peer, (ferry_channel_options){.tag = 1});
    CHECK_OK(DO(next, SIGNAL));
    CHECK_OK(DO(next, WAIT, .value = 1));
}

TEST(a_signal_on_its_way_to_a_refused_open_reaches_no_other_channel)
{
    if (strcmp(suite.transport, "reorder") != 0 || !suite.processes || suite.has_gpu ||
        suite.has_foreign_data)
        test_skip("it takes CPU processes whose puts the reorder transport withholds");
    run_ranks(2, NULL, refuse_an_open);
}
