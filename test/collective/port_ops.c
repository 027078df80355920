/* Tests ferry_coll_run_port_ops() on a coll with the default options. test/nccl has the cases with its flags.
 */
#include "test/collective/fixture.h"

enum { BYTES = 3000 };

TEST_RANKS(port_operations_run_as_a_call_of_the_coll, 2)
{
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 1});
    const enum ferry_side side = suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    const int peer = 1 - rank->id;
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    ferry_channel *channel = NULL;
    ferry_region *region = NULL;
    fill(data, BYTES, 1 + (uint64_t)rank->id);
    CHECK_OK(ferry_region_share(fixture.comm, data, 2 * BYTES, &region));
    CHECK_OK(ferry_channel_open(fixture.comm, peer,
                                (&(ferry_channel_options){.poster = side, .waiter = side}), &channel));
    const ferry_ref ref = ferry_region_ref(region);
    const ferry_port_op ops[] = {{channel, peer, .to = ref, .from = ref, .to_offset = BYTES, .bytes = BYTES},
                                 {.channel = channel, .peer = peer},
                                 {channel, peer, .signals = 2}};
    CHECK_FAILS(ferry_coll_run_port_ops(NULL, ops, 3, NULL), FERRY_ERR_ARGUMENT, "coll is NULL");
    CHECK_FAILS(ferry_coll_run_port_ops(fixture.coll, NULL, 1, NULL), FERRY_ERR_ARGUMENT, "ops is NULL");
    CHECK_FAILS(ferry_coll_run_port_ops(fixture.coll, &(ferry_port_op){0}, 1, NULL), FERRY_ERR_ARGUMENT,
                "the channel of operation 0");
    CHECK_FAILS(
        ferry_coll_run_port_ops(fixture.coll, (&(ferry_port_op){.channel = channel, .peer = 2}), 1, NULL),
        FERRY_ERR_ARGUMENT, "the peer of operation 0 is 2");
    CHECK_OK(fixture_result(&fixture, ferry_coll_run_port_ops(fixture.coll, ops, 3, fixture.stream.handle)));
    CHECK(holds(data + BYTES, BYTES, 1 + (uint64_t)peer, 0));

    CHECK_EQUAL(ferry_coll_island(fixture.coll, peer), peer);
    CHECK_FAILS(ferry_coll_island(fixture.coll, 2), FERRY_ERR_ARGUMENT, "rank is 2");
    barrier(rank);
    CHECK_OK(ferry_channel_close(channel));
    CHECK_OK(ferry_region_release(region));
    fixture_close(&fixture);
}
