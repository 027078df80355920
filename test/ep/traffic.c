/* Counts what a dispatch and a combine give a NIC, on the mock libibverbs. */
#include <stdio.h>

#include "test/ep/fixture.h"
#include "test/verbs/mock/mock.h"

/* What a call may take for each peer besides its rows: a header with a table, a signal and a flush. */
enum { EXTRA_REQUESTS = 4, EXTRA_DOORBELLS = 3, EXTRA_BYTES = 10 << 10 };

/* A token's routes, and its padding. */
enum { EXTRA_BYTES_OF_A_TOKEN = 128 };

static const ferry_ep_shape shape = {.max_tokens = 128, .hidden = 1024, .experts = 24, .top_k = 8};

struct amounts {
    uint64_t requests, doorbells, bytes;
};

/* The mock counts for the whole process, and the proxy for this rank. */
static struct amounts amounts_of_all_ranks(const struct fixture *fixture)
{
    ferry_counters mine, all[MOST_RANKS];
    struct amounts sum = {0};
    fixture_barrier(fixture);
    CHECK_OK(ferry_counters_query(fixture->comm, &mine));
    const struct verbs_counts counts = verbs_mock_counts();
    CHECK_OK(ferry_allgather(fixture->comm, &mine, all, sizeof(mine)));
    sum.requests = counts.requests;
    sum.doorbells = counts.doorbells;
    for (int rank = 0; rank < fixture->size; rank++)
        sum.bytes += all[rank].completed.bytes;
    return sum;
}

/* Counts the different pairs of a token and a place on another rank. A place is `width` experts. */
static uint64_t count_crossings(const struct layout *layout, int width)
{
    uint64_t crossings = 0;
    for (int rank = 0; rank < layout->ranks; rank++) {
        for (int token = 0; token < shape.max_tokens; token++) {
            uint32_t places = 0;
            for (int k = 0; k < shape.top_k; k++) {
                const int expert = expert_of(layout, rank, token, k);
                places |= expert / layout->local != rank ? 1U << expert / width : 0;
            }
            crossings += (uint64_t)__builtin_popcount(places);
        }
    }
    return crossings;
}

/* The proxy is held while the rank posts, since a thread that it keeps up with gets a doorbell for each put.
 */
static void check_call(struct fixture *fixture, bool is_dispatch)
{
    struct batch *batch = &fixture->batches[0];
    const uint64_t links = (uint64_t)fixture->size * (uint64_t)(fixture->size - 1);
    const uint64_t rows = count_crossings(&batch->layout, is_dispatch ? batch->layout.local : 1);
    const uint64_t hidden = (uint64_t)shape.hidden;
    const uint64_t row_bytes =
        is_dispatch && batch->layout.plan.format == FERRY_EP_FP8 ? hidden + hidden / 32 : 2 * hidden;
    const struct amounts before = amounts_of_all_ranks(fixture);
    ferry_ticket ticket;
    CHECK_OK(ferry_proxy_stop(fixture->comm));
    if (is_dispatch)
        batch_dispatch(batch, &ticket);
    else
        batch_combine(batch, &ticket, 0);
    CHECK_OK(ferry_proxy_start(fixture->comm));
    CHECK_OK(ferry_ep_receive(fixture->ep, ticket, NULL));
    batch_check(batch);
    struct amounts after = amounts_of_all_ranks(fixture);
    /* A put has arrived before its sender learns of that. */
    for (int tries = 0; after.bytes - before.bytes < rows * row_bytes; tries++) {
        CHECK(tries < 10000);
        test_sleep_ms(1);
        after = amounts_of_all_ranks(fixture);
    }
    if (fixture->id == 0)
        printf("# %s of %llu rows: %llu requests, %llu doorbells, %llu bytes\n",
               is_dispatch ? "dispatch" : "combine", (unsigned long long)rows,
               (unsigned long long)(after.requests - before.requests),
               (unsigned long long)(after.doorbells - before.doorbells),
               (unsigned long long)(after.bytes - before.bytes));
    fflush(stdout);
    CHECK(after.requests - before.requests <= rows + links * EXTRA_REQUESTS);
    CHECK(after.doorbells - before.doorbells <= rows / 16 + links * EXTRA_DOORBELLS);
    CHECK(after.bytes - before.bytes <= rows * (row_bytes + EXTRA_BYTES_OF_A_TOKEN) + links * EXTRA_BYTES);
}

TEST_RANKS(a_token_crosses_to_a_rank_once_in_one_request_and_16_share_a_doorbell, 3)
{
    struct fixture fixture;
    CHECK(fixture_open(&fixture, rank, (struct setup){.largest = shape, .has_one_batch = true}));
    CHECK_OK(ferry_observe(fixture.comm, FERRY_OBSERVE_COUNTERS));
    for (uint64_t format = FERRY_EP_BF16; format <= FERRY_EP_FP8; format++) {
        batch_load(&fixture.batches[0], full_plan(shape, format), 0);
        check_call(&fixture, true);
        check_call(&fixture, false);
    }
    fixture_close(&fixture);
}
