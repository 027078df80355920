/* Tests what happens to the communicator during an ep's call: a suspend, a hang report and an abort. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/observe.h>
#include <ferry/suspend.h>

#include "test/ep/fixture.h"

TEST_RANKS(a_call_in_halves_outlasts_a_suspend, 3)
{
    struct fixture fixture;
    struct batch *batch = &fixture.batches[0];
    ferry_ticket ticket;
    CHECK(fixture_open(&fixture, rank, (struct setup){.island_size = 2}));
    batch_load(batch, full_plan(small_shape, 1), 0);
    batch_dispatch(batch, &ticket);
    CHECK_OK(ferry_comm_suspend(fixture.comm));
    CHECK_FAILS(ferry_ep_receive(fixture.ep, ticket, fixture.stream.handle), FERRY_ERR_ARGUMENT, "suspended");
    CHECK_OK(ferry_comm_resume(fixture.comm));
    CHECK_OK(ferry_ep_receive(fixture.ep, ticket, fixture.stream.handle));
    batch_combine(batch, NULL, 0);
    batch_check(batch);
    fixture_close(&fixture);
}

static void *abort_once_the_wait_is_reported(void *comm)
{
    for (bool is_reported = false; !is_reported; test_sleep_ms(20)) {
        char *text = NULL;
        CHECK_OK(ferry_hang_report(comm, &text));
        is_reported = strstr(text, "look at rank 1") != NULL;
        free(text);
    }
    CHECK_OK(ferry_comm_abort(comm));
    return NULL;
}

/* Rank 1 makes no call. Masking is for other ranks' failures, and must not hide this rank's abort. */
TEST_RANKS(a_hang_report_names_a_silent_rank_and_an_abort_ends_the_call, 2)
{
    struct fixture fixture;
    struct batch *batch = &fixture.batches[0];
    pthread_t thread;
    CHECK(fixture_open(&fixture, rank, (struct setup){.options.masks_failures = true}));
    batch_load(batch, full_plan(small_shape, 1), 0);
    barrier(rank);
    if (fixture.id == 0) {
        CHECK(pthread_create(&thread, NULL, abort_once_the_wait_is_reported, fixture.comm) == 0);
        CHECK_STATUS(
            result_of(&fixture, ferry_ep_dispatch(fixture.ep, &batch->dispatch, fixture.stream.handle)),
            FERRY_ERR_ABORTED);
        CHECK(pthread_join(thread, NULL) == 0);
        batch_check_failed_dispatch(batch);
    }
    barrier(rank);
    fixture_leave(&fixture);
    ferry_comm_destroy(fixture.comm);
    barrier(rank);
}
