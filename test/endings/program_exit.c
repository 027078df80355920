/* Tests a program that exits with traffic in flight, with no teardown or with one in an exit handler. */
#include <stdlib.h>
#include <unistd.h>

#include "test/endings/scenario.h"

enum { BYTES = 1 << 20, PUTS = 32 };

static ferry_comm *left_open[2];
static unsigned finalisers; /* a bit for each rank */

/* exit() is what a return from main does. Of two threads, only one may call it. */
static void leave_traffic_in_flight(struct rank *rank)
{
    struct step puts[PUTS];
    const struct buffer data = share_data(rank, 2 * BYTES);
    ferry_channel *channel = open_to(rank, rank->peer);
    left_open[rank->id] = rank->comm;
    for (size_t i = 0; i < PUTS; i++)
        puts[i] = (struct step){PUT_SIGNAL, data.ref, data.ref, BYTES,
                                .bytes = suite.is_slow_machine ? BYTES / 16 : BYTES};
    CHECK_OK(ferry_proxy_stop(rank->comm));
    CHECK_OK(take_steps(rank, channel, puts, PUTS));
    survivors_barrier();
    CHECK_OK(ferry_proxy_start(rank->comm));
    survivors_barrier();
    while (!suite.processes && rank->id != 0)
        pause();
    exit(0);
}

static void finalise(void)
{
    for (unsigned id = 0; id < COUNT_OF(left_open); id++)
        if (finalisers >> id & 1)
            CHECK_OK(ferry_comm_destroy(left_open[id]));
}

/* The handler is registered first, so that it runs after those of UCX and CUDA. */
static void exit_with(unsigned ranks_that_finalise)
{
    finalisers = ranks_that_finalise;
    CHECK(atexit(finalise) == 0);
    scenario = (struct scenario){.size = 2, .fault = NO_FAULT, .options = suite_options()};
    scenario_run(leave_traffic_in_flight);
}

TEST(main_may_return_with_nothing_finalised)
{
    exit_with(0);
}

TEST(exit_handlers_may_finalise)
{
    exit_with(3);
}

TEST(an_exit_handler_may_finalise_while_the_peer_does_not)
{
    exit_with(2);
}
