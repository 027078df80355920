/* What happens when an added peer is dropped, drops this rank, aborts or is killed. */
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>

#include "test/startup/added_peer.h"

static bool peer_exits;

static void outlive_an_added_peer(int rank)
{
    const ferry_id id = job_share_id(rank);
    ferry_address_blob mine, all[3];
    ferry_channel *channel = NULL;
    ferry_comm *comm = NULL;
    CHECK_OK(rank == 2 ? ferry_comm_create(NULL, &comm) : ferry_comm_create_id(&id, rank, 2, NULL, &comm));
    struct side side = side_create(comm, true);
    mine = address_of(comm);
    job_allgather(&rank, &mine, all, sizeof(mine));
    if (rank < 2)
        CHECK_OK(ferry_channel_open(comm, 1 - rank, NULL, &channel));
    if (rank != 1)
        side_exchange(&side, add_peer(comm, all[2 - rank]), 5);
    job_sync();
    if (rank == 2 && peer_exits)
        _exit(0);
    if (rank == 2)
        CHECK_OK(ferry_comm_abort(comm));
    if (rank == 0) {
        CHECK_STATUS(ferry_wait(&side.port, 1), FERRY_ERR_PEER_GONE);
        CHECK_STATUS(ferry_recv(comm, side.peer, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
    }
    if (rank < 2) {
        const ferry_port port = ferry_channel_port(channel);
        CHECK_OK(ferry_barrier(comm));
        CHECK_OK(ferry_signal(&port));
        CHECK_OK(ferry_wait(&port, 1));
    }
    if (rank != 1)
        side_drop(&side);
    if (rank < 2)
        CHECK_OK(ferry_barrier(comm));
    side_destroy(&side);
}

TEST(an_abort_disturbs_no_collective_and_no_other_channel)
{
    job_run_processes(3, outlive_an_added_peer);
}

TEST(an_exit_disturbs_no_collective_and_no_other_channel)
{
    peer_exits = true;
    job_run_processes(3, outlive_an_added_peer);
}

static void drop_during_puts(int rank)
{
    struct side side = side_create(comm_alone(), rank == 0);
    const ferry_address_blob other = swap_addresses(side.comm, rank);
    for (unsigned char round = 1; round <= 10; round++) {
        side_exchange(&side, add_peer(side.comm, other), round);
        job_sync();
        if (rank == round % 2) {
            /* What was posted before the drop arrives, with no flush. */
            side_put(&side, 200);
            test_sleep_ms(round / 4U);
            side_drop(&side);
            memset(side.memory, 0, SIDE_BYTES);
            job_sync();
            for (int i = 0; i < SIDE_BYTES; i++)
                CHECK_EQUAL(side.memory[i], 0);
        } else {
            while (ferry_channel_status(side.channel) == FERRY_OK)
                ferry_put(&side.port, ferry_region_ref(side.theirs), SIDE_BYTES / 2,
                          ferry_region_ref(side.own), 0, SIDE_BYTES / 2);
            CHECK_STATUS(ferry_flush(&side.port), FERRY_ERR_PEER_GONE);
            side_check(&side, 200);
            job_sync();
            side_drop(&side);
        }
    }
    side_destroy(&side);
}

TEST(no_write_arrives_after_a_drop)
{
    job_run_processes(2, drop_during_puts);
}

static void hold_a_view(int rank)
{
    ferry_view view;
    set_number("FERRY_TIMEOUT_MS", 1000);
    struct side side = side_create(comm_alone(), false);
    side_exchange(&side, add_peer(side.comm, swap_addresses(side.comm, rank)), 1);
    if (rank == 1)
        CHECK_OK(ferry_region_map(side.theirs, side.peer, FERRY_SIDE_HOST, &view));
    job_sync();
    if (rank == 0) {
        CHECK_FAILS(ferry_peer_drop(side.comm, side.peer), FERRY_ERR_TIMEOUT, "views");
        CHECK_STATUS(ferry_send(side.comm, side.peer, 0, NULL, 0), FERRY_ERR_ARGUMENT);
    }
    job_sync();
    if (rank == 1) {
        CHECK_OK(ferry_region_unmap(side.theirs, side.peer));
        CHECK_STATUS(ferry_region_map(side.theirs, side.peer, FERRY_SIDE_HOST, &view), FERRY_ERR_CLOSED);
    }
    side_drop(&side);
    side_destroy(&side);
}

TEST(a_drop_waits_for_the_peers_views_and_can_be_called_again)
{
    job_run_processes(2, hold_a_view);
}

static void abort_with_a_view(int rank)
{
    ferry_view view;
    struct side side = side_create(comm_alone(), false);
    side_exchange(&side, add_peer(side.comm, swap_addresses(side.comm, rank)), 1);
    job_sync();
    if (rank == 1) {
        CHECK_OK(ferry_region_map(side.theirs, side.peer, FERRY_SIDE_HOST, &view));
        CHECK_OK(ferry_comm_abort(side.comm));
    }
    job_sync();
    if (rank == 0)
        CHECK_FAILS(ferry_peer_drop(side.comm, side.peer), FERRY_ERR_PEER_GONE, "has aborted");
    job_sync();
    if (rank == 1)
        CHECK_OK(ferry_region_unmap(side.theirs, side.peer));
    job_sync();
    side_drop(&side);
    side_destroy(&side);
}

TEST(a_drop_does_not_wait_long_for_the_views_of_a_peer_that_has_aborted)
{
    job_run_processes(2, abort_with_a_view);
}

static void *open_until_dropped(void *comm)
{
    ferry_channel *channel = NULL;
    const int status = ferry_channel_open(comm, 1, NULL, &channel);
    CHECK(status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_ARGUMENT);
    return NULL;
}

static void *receive_until_dropped(void *comm)
{
    const int status = ferry_recv(comm, 1, 0, NULL, 0, NULL);
    CHECK(status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_ARGUMENT);
    return NULL;
}

TEST(a_drop_ends_the_waits_for_a_peer_that_never_added)
{
    ferry_comm *comm = comm_alone(), *other = comm_alone();
    pthread_t threads[2];
    add_peer(comm, address_of(other));
    CHECK_EQUAL(pthread_create(&threads[0], NULL, open_until_dropped, comm), 0);
    CHECK_EQUAL(pthread_create(&threads[1], NULL, receive_until_dropped, comm), 0);
    test_sleep_ms(300);
    CHECK_OK(ferry_peer_drop(comm, 1));
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_OK(ferry_comm_destroy(other));
}

TEST(a_peer_learns_of_a_drop_that_came_before_any_traffic)
{
    ferry_comm *comm = comm_alone(), *other = comm_alone();
    add_peer(other, address_of(comm));
    CHECK_OK(ferry_peer_drop(comm, add_peer(comm, address_of(other))));
    CHECK_FAILS(ferry_send(other, 1, 0, NULL, 0), FERRY_ERR_PEER_GONE, "dropped");
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_OK(ferry_comm_destroy(other));
}

/* ---- A server and many clients, one after another ---- */

enum { CYCLES = TEST_IS_SANITIZED ? 30 : 1000, WARM_UP = 12, EXTRA_CHANNELS = 8 };

static int sockets[2]; /* the server's end, and the clients' */

static ferry_address_blob swap_over(int fd, ferry_comm *comm)
{
    ferry_address_blob blob = address_of(comm);
    CHECK(send(fd, &blob, sizeof(blob), 0) == sizeof(blob));
    CHECK(recv(fd, &blob, sizeof(blob), MSG_WAITALL) == sizeof(blob));
    return blob;
}

/* Some are matched and some are not. */
static void open_more(const struct side *side, uint32_t first_tag)
{
    ferry_channel *channel = NULL;
    for (uint32_t tag = first_tag; tag < first_tag + EXTRA_CHANNELS; tag++)
        CHECK_OK(ferry_channel_open(side->comm, side->peer, &(ferry_channel_options){.tag = tag}, &channel));
    CHECK_OK(ferry_memory_channel_open(side->comm, side->peer, NULL, NULL, &channel));
}

static void be_client(void *argument)
{
    const int cycle = *(int *)argument;
    struct side side = side_create(comm_alone(), cycle % 2);
    side_exchange(&side, add_peer(side.comm, swap_over(sockets[1], side.comm)), (unsigned char)cycle);
    open_more(&side, 1);
    CHECK_OK(ferry_recv(side.comm, side.peer, 0, NULL, 0, NULL));
    side_put(&side, 0);
    if (cycle % 3 == 0)
        raise(SIGKILL);
    if (cycle % 3 == 1)
        side_drop(&side);
    side_destroy(&side);
}

static void start_clients(void *unused)
{
    (void)unused;
    for (int cycle = 0; cycle < WARM_UP + CYCLES; cycle++)
        CHECK_EQUAL(test_wait(test_fork(be_client, &cycle)), cycle % 3 == 0 ? -SIGKILL : 0);
}

static void serve_client(struct side *side, int cycle)
{
    side_exchange(side, add_peer(side->comm, swap_over(sockets[0], side->comm)), (unsigned char)cycle);
    CHECK_EQUAL(side->peer, 1);
    open_more(side, 1 + EXTRA_CHANNELS / 2);
    CHECK_OK(ferry_send(side->comm, side->peer, 0, NULL, 0));
    CHECK_STATUS(ferry_recv(side->comm, side->peer, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
    if (cycle % 2)
        CHECK_OK(ferry_channel_close(side->channel));
    side_drop(side);
}

struct resources {
    int descriptors, shared_mappings;
    size_t heap_bytes;
};

static struct resources count_resources(void)
{
    const size_t heap_bytes = mallinfo2().uordblks + mallinfo2().hblkhd;
    return (struct resources){test_count_descriptors(), test_count_shared_mappings(), heap_bytes};
}

TEST(peers_that_leave_or_are_killed_leave_nothing_behind)
{
    struct resources before = {0, 0, 0};
    set_number("FERRY_SPIN_US", 0);
    set_number("FERRY_SLEEP_US", 100);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    const pid_t starter = test_fork(start_clients, NULL);
    struct side side = side_create(comm_alone(), true);
    for (int cycle = 0; cycle < WARM_UP + CYCLES; cycle++) {
        if (cycle == WARM_UP)
            before = count_resources();
        serve_client(&side, cycle);
    }
    const struct resources after = count_resources();
    CHECK_EQUAL(after.descriptors, before.descriptors);
    CHECK_EQUAL(after.shared_mappings, before.shared_mappings);
    /* The allocator's caches fill up, by less than its smallest block for each cycle. */
    CHECK(after.heap_bytes < before.heap_bytes + 30000);
    CHECK_EQUAL(test_wait(starter), 0);
    side_destroy(&side);
}
