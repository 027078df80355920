/* Adding peers from outside the communicator with ferry_peer_add(), and communicating with them. */
#include <signal.h>

#include "test/startup/added_peer.h"
#include "test/startup/nodes.h"

enum { MAX_PEERS = 4096 };

static void connect_sides(struct side *a, struct side *b, unsigned char fill)
{
    const int of_a = add_peer(a->comm, address_of(b->comm));
    side_send_region(b, add_peer(b->comm, address_of(a->comm)));
    side_send_region(a, of_a);
    side_connect(a);
    side_connect(b);
    side_put(a, fill);
    side_put(b, fill + 1);
    side_check(b, fill);
    side_check(a, fill + 1);
}

static void check_table(const struct side *side)
{
    ferry_port_table table;
    CHECK_OK(ferry_port_table_create(side->comm, &side->channel, 1, FERRY_SIDE_HOST, &table));
    CHECK_EQUAL(ferry_port_count(&table, 0), 0);
    CHECK_EQUAL(ferry_port_count(&table, side->peer), 1);
    CHECK_EQUAL(ferry_port_count(&table, side->peer + 1), 0);
    CHECK_EQUAL(ferry_port_find(&table, side->peer, 0)->channel, side->port.channel);
    CHECK_OK(ferry_port_table_destroy(side->comm, table));
}

static void use_memory_channel(const struct side *side, unsigned char fill)
{
    ferry_channel *channel = NULL;
    ferry_view view;
    CHECK_OK(ferry_region_map(side->theirs, side->peer, FERRY_SIDE_HOST, &view));
    CHECK(view.bytes == SIDE_BYTES && *(unsigned char *)view.base == fill);
    CHECK_FAILS(ferry_peer_drop(side->comm, side->peer), FERRY_ERR_ARGUMENT, "ferry_region_unmap()");
    CHECK_OK(ferry_region_unmap(side->theirs, side->peer));
    CHECK_OK(ferry_memory_channel_open(side->comm, side->peer, side->theirs, NULL, &channel));
    const ferry_memory_port port = ferry_memory_channel_port(channel);
    ((unsigned char *)port.peer.base)[1] = 99;
    CHECK_OK(ferry_memory_signal(&port));
    CHECK_OK(ferry_memory_wait(&port, 1));
    CHECK_EQUAL(side->memory[1], 99);
}

/* Ranks 0 to 2 are one communicator, whose last rank adds the job's last rank as a peer. */
static void three_and_one(int rank)
{
    const ferry_id id = job_share_id(rank);
    ferry_address_blob mine = {{0}}, all[4];
    ferry_region *shared = NULL;
    ferry_comm *comm = NULL;
    if (rank == 3)
        setenv("FERRY_COUNTER_START", "18446744073709551615", 1);
    CHECK_OK(rank == 3 ? ferry_comm_create(NULL, &comm) : ferry_comm_create_id(&id, rank, 3, NULL, &comm));
    struct side side = side_create(comm, false);
    if (rank >= 2)
        mine = address_of(comm);
    job_allgather(&rank, &mine, all, sizeof(mine));
    if (rank >= 2) {
        ferry_rank_info info;
        side_exchange(&side, add_peer(comm, all[5 - rank]), 7);
        CHECK_EQUAL(side.peer, ferry_comm_size(comm));
        CHECK_OK(ferry_rank_query(comm, side.peer, &info));
        CHECK(info.node == 0 && info.host[0] && info.gpu == FERRY_NONE && strcmp(info.nic, "lo") == 0);
        check_table(&side);
        use_memory_channel(&side, 7);
    }
    CHECK_OK(ferry_region_share(comm, side.memory, SIDE_BYTES, &shared));
    if (rank >= 2) {
        ferry_region_info info;
        CHECK_OK(ferry_region_query(shared, side.channel, NULL, &info));
        CHECK(info.way == FERRY_WAY_NONE && strstr(info.reason, "no memory"));
    }
    job_sync();
    if (rank >= 2)
        side_drop(&side);
    CHECK_OK(ferry_barrier(comm));
    side_destroy(&side);
}

TEST(communicators_of_other_sizes_and_counters_use_every_kind_of_channel)
{
    job_run_processes(4, three_and_one);
}

TEST(two_communicators_in_one_thread_add_and_drop_each_other_repeatedly)
{
    struct side a = side_create(comm_alone(), false), b = side_create(comm_alone(), true);
    for (unsigned char round = 0; round < 20; round++) {
        connect_sides(&a, &b, round);
        CHECK(a.peer == 1 && b.peer == 1);
        side_drop(&a);
        CHECK_STATUS(ferry_wait(&b.port, 1), FERRY_ERR_PEER_GONE);
        CHECK_FAILS(ferry_channel_status(b.channel), FERRY_ERR_PEER_GONE, "dropped");
        side_drop(&b);
    }
    side_destroy(&a);
    side_destroy(&b);
}

static void add_late(int rank)
{
    struct side side = side_create(comm_alone(), true);
    const ferry_address_blob other = swap_addresses(side.comm, rank);
    /* The quick one also adds again while the slow one has yet to drop it. */
    for (int round = 0; round < 4; round++) {
        const bool is_slow = rank == round / 2;
        test_sleep_ms(is_slow ? 100 : 0);
        side_exchange(&side, add_peer(side.comm, other), (unsigned char)(round + 1));
        job_sync();
        test_sleep_ms(is_slow ? 100 : 0);
        side_drop(&side);
    }
    side_destroy(&side);
}

TEST(work_waits_for_the_other_side_to_add)
{
    job_run_processes(2, add_late);
}

STRESS;
TEST(an_open_that_came_too_early_for_the_other_side_can_be_made_again)
{
    ferry_channel *own = NULL, *peers = NULL;
    setenv("FERRY_TIMEOUT_MS", "2000", 1);
    ferry_comm *early = comm_alone(), *late = comm_alone();
    const int of_early = add_peer(early, address_of(late));
    CHECK_FAILS(ferry_channel_open(early, of_early, NULL, &own), FERRY_ERR_TIMEOUT, "had not added");
    const int of_late = add_peer(late, address_of(early));
    CHECK_OK(ferry_channel_open(early, of_early, NULL, &own));
    CHECK_OK(ferry_channel_open(late, of_late, NULL, &peers));
    const ferry_port ports[2] = {ferry_channel_port(own), ferry_channel_port(peers)};
    for (int from = 0; from < 2; from++) {
        CHECK_OK(ferry_signal(&ports[from]));
        CHECK_OK(ferry_wait(&ports[1 - from], 1));
    }
    CHECK_OK(ferry_comm_destroy(early));
    CHECK_OK(ferry_comm_destroy(late));
}

TEST(holding_a_blob_is_not_enough_without_being_added)
{
    ferry_channel *channel = NULL;
    set_number("FERRY_TIMEOUT_MS", 300);
    ferry_comm *server = comm_alone(), *client = comm_alone(), *not_added = comm_alone();
    add_peer(server, address_of(client));
    const int peer = add_peer(not_added, address_of(server));
    CHECK_FAILS(ferry_send(not_added, peer, 0, NULL, 0), FERRY_ERR_TIMEOUT, "had not added this rank");
    CHECK_FAILS(ferry_channel_open(not_added, peer, NULL, &channel), FERRY_ERR_TIMEOUT, "had not added");
    CHECK_OK(ferry_peer_drop(not_added, peer));
    CHECK_OK(ferry_comm_destroy(server));
    CHECK_OK(ferry_comm_destroy(client));
    CHECK_OK(ferry_comm_destroy(not_added));
}

TEST(only_an_added_peers_regions_import)
{
    struct side a = side_create(comm_alone(), false), b = side_create(comm_alone(), false);
    struct side c = side_create(comm_alone(), false);
    ferry_region *region = NULL;
    ferry_region_blob blob;
    connect_sides(&a, &b, 1);
    CHECK_OK(ferry_region_export(c.own, &blob));
    CHECK_FAILS(ferry_region_import(a.comm, &blob, &region), FERRY_ERR_ARGUMENT, "another communicator");
    CHECK_FAILS(ferry_region_export(a.theirs, &blob), FERRY_ERR_ARGUMENT, "only that peer");
    CHECK_OK(ferry_peer_drop(a.comm, a.peer));
    CHECK_OK(ferry_region_export(b.own, &blob));
    CHECK_FAILS(ferry_region_import(a.comm, &blob, &region), FERRY_ERR_ARGUMENT, "another communicator");

    /* The next peer has the same number, and a region with the same id. */
    const ferry_ref stale = ferry_region_ref(a.theirs);
    connect_sides(&a, &c, 3);
    CHECK_EQUAL(a.peer, 1);
    CHECK_OK(ferry_put_inline(&a.port, stale, 0, 0, 8));
    CHECK_STATUS(ferry_flush(&a.port), FERRY_ERR_TRIGGER);
    CHECK_EQUAL(c.memory[0], 4);
    side_destroy(&a);
    side_destroy(&b);
    side_destroy(&c);
}

static void add_bad_blobs(int rank)
{
    ferry_comm *comm = job_join(rank), *other = comm_alone();
    const ferry_address_blob members = swap_addresses(comm, rank), own = address_of(comm);
    ferry_address_blob blob = address_of(other);
    int peer = 0;
    CHECK_FAILS(ferry_peer_add(comm, &own, &peer), FERRY_ERR_ARGUMENT, "this rank's own");
    CHECK_FAILS(ferry_peer_add(comm, &members, &peer), FERRY_ERR_ARGUMENT, "of this communicator");
    CHECK_FAILS(ferry_peer_add(comm, &(ferry_address_blob){{0}}, &peer), FERRY_ERR_ARGUMENT, "damaged");
    for (size_t i = 0; i < sizeof(blob.bytes); i++) {
        const bool is_version = i / 4 == 1;
        blob.bytes[i] ^= 1;
        CHECK_FAILS(ferry_peer_add(comm, &blob, &peer), is_version ? FERRY_ERR_DENIED : FERRY_ERR_ARGUMENT,
                    is_version ? "protocol version" : "damaged");
        blob.bytes[i] ^= 1;
    }
    CHECK_FAILS(ferry_peer_add(NULL, &blob, &peer), FERRY_ERR_ARGUMENT, "comm is NULL");
    CHECK_FAILS(ferry_peer_add(comm, NULL, &peer), FERRY_ERR_ARGUMENT, "blob is NULL");
    CHECK_FAILS(ferry_peer_add(comm, &blob, NULL), FERRY_ERR_ARGUMENT, "peer is NULL");
    CHECK_FAILS(ferry_address_export(comm, NULL), FERRY_ERR_ARGUMENT, "blob is NULL");
    CHECK_EQUAL(add_peer(comm, blob), 2);
    CHECK_FAILS(ferry_peer_add(comm, &blob, &peer), FERRY_ERR_ARGUMENT, "already, as peer 2");
    CHECK_FAILS(ferry_peer_drop(comm, 1), FERRY_ERR_ARGUMENT, "a rank of the communicator");
    CHECK_FAILS(ferry_peer_drop(comm, -1), FERRY_ERR_ARGUMENT, "no added peer");
    CHECK_OK(ferry_peer_drop(comm, 2));
    CHECK_FAILS(ferry_peer_drop(comm, 2), FERRY_ERR_ARGUMENT, "no added peer");
    CHECK_FAILS(ferry_send(comm, 2, 0, NULL, 0), FERRY_ERR_ARGUMENT, "no rank 2");
    CHECK_OK(ferry_comm_destroy(other));
    job_finish(comm, rank);
}

TEST(bad_blobs_and_numbers_are_refused)
{
    job_run_processes(2, add_bad_blobs);
}

STRESS;
TEST(the_limit_is_reached_and_a_drop_makes_room)
{
    if (TEST_IS_SANITIZED)
        test_skip("it takes thousands of communicators");
    ferry_address_blob blob;
    int peer = 0;
    set_number("FERRY_FIFO_SIZE", 64);
    ferry_comm *comm = comm_alone();
    for (int i = 0; i <= MAX_PEERS; i++) {
        ferry_comm *other = comm_alone();
        blob = address_of(other);
        CHECK_OK(ferry_comm_destroy(other));
        if (i < MAX_PEERS)
            CHECK_EQUAL(add_peer(comm, blob), 1 + i);
    }
    CHECK_FAILS(ferry_peer_add(comm, &blob, &peer), FERRY_ERR_LIMIT, "4096");
    CHECK_OK(ferry_peer_drop(comm, 100));
    CHECK_EQUAL(add_peer(comm, blob), 100);
    CHECK_STATUS(ferry_send(comm, 100, 0, NULL, 0), FERRY_ERR_PEER_GONE);
    CHECK_OK(ferry_comm_destroy(comm));
}

static void connect_across_nodes(int rank)
{
    ferry_rank_info info;
    int got = -1;
    nodes_enter(rank);
    struct side side = side_create(comm_alone(), true);
    const ferry_address_blob other = swap_addresses(side.comm, rank);
    for (unsigned char round = 1; round <= 3; round++) {
        side.peer = add_peer(side.comm, other);
        CHECK_OK(ferry_rank_query(side.comm, side.peer, &info));
        CHECK(info.node == FERRY_NONE && strcmp(info.nic, rank ? "wire0" : "wire1") == 0);
        CHECK_OK(ferry_send(side.comm, side.peer, 0, &rank, sizeof(rank)));
        CHECK_OK(ferry_recv(side.comm, side.peer, 0, &got, sizeof(got), NULL));
        CHECK_EQUAL(got, 1 - rank);
        side_exchange(&side, side.peer, round);
        job_sync();
        if (rank == 1)
            CHECK_STATUS(ferry_recv(side.comm, side.peer, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
        side_drop(&side);
    }
    side_destroy(&side);
}

TEST(a_peer_may_be_on_another_node)
{
    nodes_run(2, connect_across_nodes);
}

static void drop_a_stopped_peer(int rank)
{
    nodes_enter(rank);
    const pid_t rank_1 = job_pid_of(rank, 1);
    set_number("FERRY_TIMEOUT_MS", rank == 0 ? 3000 : JOB_TIMEOUT_MS);
    struct side side = side_create(comm_alone(), false);
    side.peer = add_peer(side.comm, swap_addresses(side.comm, rank));
    CHECK_OK(ferry_send(side.comm, side.peer, 0, NULL, 0));
    CHECK_OK(ferry_recv(side.comm, side.peer, 0, NULL, 0, NULL));
    side_exchange(&side, side.peer, 1);
    /* This shows ThreadSanitizer that the progress thread's next write comes after the exchange's reads. */
    CHECK_OK(ferry_signal(&side.port));
    CHECK_OK(ferry_flush(&side.port));
    job_sync();
    if (rank == 0) {
        CHECK(kill(rank_1, SIGSTOP) == 0);
        test_sleep_ms(100);
        side_put(&side, 2);
        side_drop(&side);
        memset(side.memory, 0, SIDE_BYTES);
        CHECK(kill(rank_1, SIGCONT) == 0);
    }
    job_sync();
    if (rank == 1) {
        ferry_put(&side.port, ferry_region_ref(side.theirs), 0, ferry_region_ref(side.own), 0, 8);
        CHECK_STATUS(ferry_recv(side.comm, side.peer, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
        side_drop(&side);
    }
    job_sync();
    CHECK(rank == 1 || side.memory[0] == 0);
    side_destroy(&side);
}

STRESS;
TEST(a_dropped_peer_on_another_node_cannot_write_even_if_it_never_answered)
{
    nodes_run(2, drop_a_stopped_peer);
}
