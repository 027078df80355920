/*
 * Tests dropping a stopped peer. libfabric cannot shut one peer out of an endpoint, so a drop needs that
 * peer's help.
 */
#include <signal.h>

#include "test/network/installed.h"
#include "test/startup/added_peer.h"
#include "test/startup/nodes.h"

static void drop_a_stopped_peer_twice(int rank)
{
    nodes_enter(rank);
    const pid_t rank_1 = job_pid_of(rank, 1);
    set_number("FERRY_TIMEOUT_MS", rank == 0 ? 3000 : JOB_TIMEOUT_MS);
    struct side side = side_create(comm_alone(), false);
    side_exchange(&side, add_peer(side.comm, swap_addresses(side.comm, rank)), 1);
    job_sync();
    if (rank == 0) {
        CHECK(kill(rank_1, SIGSTOP) == 0);
        test_sleep_ms(100);
        CHECK_STATUS(ferry_peer_drop(side.comm, side.peer), FERRY_ERR_TIMEOUT);
        CHECK(kill(rank_1, SIGCONT) == 0);
    } else {
        CHECK_STATUS(ferry_recv(side.comm, side.peer, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
    }
    side_drop(&side);
    side_destroy(&side);
}

STRESS;
TEST(the_drop_of_a_stopped_peer_times_out_and_can_be_repeated)
{
    need_libfabric();
    setenv("FERRY_TRANSPORT", "libfabric", 1);
    nodes_run(2, drop_a_stopped_peer_twice);
}
