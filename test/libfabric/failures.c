/* Tests calls and transfers that the provider fails, and messages that it loses. */
#include <errno.h>
#include <stdatomic.h>

#include "test/libfabric/fixture.h"

enum { HALF = 100000 };

static struct {
    const char *call;
    int code;
    unsigned skipped; /* before the first that fails */
    atomic_int times;
} fault;

static int inject_fault(const char *call)
{
    if (fault.times == 0 || strcmp(call, fault.call) != 0)
        return 0;
    if (fault.skipped > 0) {
        fault.skipped--;
        return 0;
    }
    fault.times--;
    return fault.code;
}

/* Every rank calls it. */
static void arm_fault(const struct rank *rank, int times)
{
    barrier(rank);
    if (rank->id == 0) {
        fault.times = times;
        fabric_mock_set_fault_hook(inject_fault);
    }
    barrier(rank);
}

static void run_with(const char *call, int code, void (*body)(struct rank *))
{
    fault.call = call;
    fault.code = -code;
    run_pair(body);
    fabric_mock_set_fault_hook(NULL);
    CHECK_EQUAL(fabric_mock_counts().objects, 0);
}

static void share_what_is_refused(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    ferry_region_info peers;
    just_exchange(rank);
    bool are_staged[2];
    arm_fault(rank, 1);
    const struct buffer data = share_data(rank, 2 * HALF);
    CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
    CHECK_OK(ferry_allgather(rank->comm, &(bool){peers.way == FERRY_WAY_STAGED}, are_staged, sizeof(bool)));
    CHECK(are_staged[0] != are_staged[1]);
    CHECK_HAS(peers.reason, are_staged[rank->id] ? "provider efa-like: cannot register 200000 bytes" : "");
    CHECK_HAS(peers.reason, are_staged[rank->id] ? strerror(EPERM) : "");
    exchange(rank, channel, data, HALF);
}

TEST(memory_that_the_provider_refuses_is_staged_and_its_error_text_is_kept)
{
    run_with("fi_mr_regattr", EPERM, share_what_is_refused);
}

TEST(a_provider_that_registers_nothing_is_named)
{
    fault.call = "fi_mr_regattr";
    fault.code = -EPERM;
    fault.times = 100;
    fabric_mock_set_fault_hook(inject_fault);
    check_refusal("efa-like", FERRY_ERR_SYSTEM, "provider efa-like: cannot register");
    check_refusal("efa-like", FERRY_ERR_SYSTEM, "(see ulimit -l) with nic0: Operation not permitted");
}

static void fail_a_transfer(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2 * HALF);
    const bool is_send = strcmp(fault.call, "fi_sendmsg") == 0;
    exchange(rank, channel, data, HALF);
    arm_fault(rank, 1);
    if (rank->id == 0) {
        CHECK_OK(DO(channel, strcmp(fault.call, "fi_readmsg") == 0 ? GET : PUT, data.ref, data.ref,
                    .to_offset = HALF, .bytes = is_send ? 8 : HALF));
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_SYSTEM);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_SYSTEM,
                    "provider efa-like: a transfer with rank 1");
        CHECK_HAS(ferry_last_error(), strerror(EIO));
        CHECK(strcmp(fault.call, "completion") != 0 || strstr(ferry_last_error(), FABRIC_MOCK_ERROR_TEXT));
    } else {
        CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_REMOTE);
    }
    barrier(rank);
    exchange(rank, open_with(rank, rank->peer, (ferry_channel_options){.tag = 1}), data, HALF);
}

TEST(a_failed_transfer_holds_back_the_signal_and_the_next_open_works)
{
    const char *const calls[] = {"completion", "fi_writemsg", "fi_readmsg", "fi_sendmsg"};
    for (size_t i = 0; i < sizeof(calls) / sizeof(calls[0]); i++)
        run_with(calls[i], EIO, fail_a_transfer);
}

static void lose_a_message(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 8);
    arm_fault(rank, 1);
    if (rank->id == 0) {
        CHECK_OK(DO(channel, ADD, data.ref, .value = 5));
        CHECK_OK(DO(channel, FLUSH));
    }
    barrier(rank);
    CHECK_EQUAL(fault.times, 0);
    CHECK_EQUAL(word_at(data.base), rank->id == 1 ? 5 : 0);
}

/* The first message is the add, and the second its ack. */
STRESS;
TEST(an_add_whose_message_or_ack_is_lost_happens_once)
{
    for (unsigned skipped = 0; skipped < 2; skipped++) {
        fault.skipped = skipped;
        run_with("message", EIO, lose_a_message);
    }
}
