/* Tests a network in which each NIC reaches only its namesakes, on the mock libibverbs. */
#include "test/collective/sweeps.h"
#include "test/conformance/pair.h"

static void sweep_on_two_islands(struct rank *rank)
{
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 2});
    sweep_briefly(&fixture, 251);
    run_and_check(&fixture, (struct test_call){.kind = FERRY_ALLTOALL, .type = FERRY_I32, .count = 30011});
    sweep_transfers(&fixture);
    fixture_close(&fixture);
}

/* The ranks take the NICs in turn. So the first members of the islands differ in NIC, and the second do too.
 */
TEST(calls_across_islands_work_where_a_nic_reaches_only_its_own_rail)
{
    if (strcmp(suite.transport, "verbs") != 0 || suite.processes)
        test_skip("only the mock libibverbs has such a network");
    set("VERBS_DEVICES", "a,b,c");
    set("VERBS_b_NETWORK", "1");
    set("VERBS_c_NETWORK", "2");
    run_ranks(4, NULL, sweep_on_two_islands);
}
