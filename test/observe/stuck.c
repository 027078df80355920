/* Tests the hang report for a stuck driver, on the mock driver. */
#include "test/mock/mock.h"
#include "test/observe/report_reader.h"

static void (*hold)(bool);

static void get_stuck(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2000);
    EXPECT_REPORT(rank->id == 0 ? "hang report of rank 0" : "look at rank 0",
                  hold == mock_hold_calls
                      ? "its proxy is stuck in the driver, which has not returned from a call for "
                      : "its proxy is stuck in the driver, which has not run a copy for ",
                  "carried 1000 bytes, 1 signal; completed nothing");
    if (rank->id == 0) {
        hold(true);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, 1000, 0, 1000));
        await_step(2);
        hold(false);
    } else {
        CHECK_OK(DO(channel, WAIT, .value = 1));
    }
    reader_finish(&reader);
}

TEST(a_report_names_a_call_that_the_driver_blocks)
{
    hold = mock_hold_calls;
    run_with_shared_state(2, NULL, get_stuck);
}

TEST(a_report_names_a_copy_that_the_driver_does_not_run)
{
    hold = mock_hold_streams;
    run_with_shared_state(2, NULL, get_stuck);
}
