/*
 * Transfers over tcp, or a real UCX or libfabric: between two nodes, which are network namespaces, and with
 * peers that stop, exit or cannot be reached.
 */
#include <dirent.h>
#include <signal.h>

#include "base/text.h"
#include "test/network/fixture.h"
#include "test/network/installed.h"

/* ---- Two nodes ---- */

static void run_on_two_nodes(int size, void (*body)(int rank))
{
    need_network();
    setenv("FERRY_TRANSPORT", network_choice(), 1);
    nodes_run(size, body);
}

static void mix_transports(int rank)
{
    const struct rank_state self = join_on_node(rank);
    for (int peer = 0; peer < job_size; peer++) {
        if (peer == rank)
            continue;
        const bool is_far = rank == 1 || peer == 1;
        const ferry_channel_options options = {.transport = is_far ? network_choice() : "auto"};
        ferry_channel *channel = NULL;
        CHECK_OK(ferry_channel_open(self.comm, peer, &options, &channel));
        CHECK(strcmp(ferry_channel_transport(channel), is_far ? network() : "shm") == 0);
        exchange(&self, channel, peer);
    }
    leave(&self);
}

TEST(a_job_uses_the_network_between_nodes_and_shm_within_one)
{
    run_on_two_nodes(3, mix_transports);
}

static void take_link_down_briefly(int rank)
{
    const struct rank_state self = join_on_node(rank);
    ferry_channel *channel = open_to(&self, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    exchange(&self, channel, 1 - rank);
    job_sync();
    if (rank == 0) {
        nodes_set_link("wire0", false);
        const ferry_ticket ticket = start_stalled_put(&self, channel);
        nodes_set_link("wire0", true);
        CHECK_OK(ferry_ticket_wait(&port, ticket));
    } else {
        CHECK_OK(ferry_wait(&port, 1));
        CHECK_EQUAL(self.memory[2 * LARGE - 1], 1);
    }
    leave(&self);
}

TEST(a_put_survives_a_link_that_is_down_briefly)
{
    run_on_two_nodes(2, take_link_down_briefly);
}

static void take_link_down_for_good(int rank)
{
    const struct rank_state self = join_on_node(rank);
    ferry_channel *channel = open_to(&self, 1 - rank);
    exchange(&self, channel, 1 - rank);
    job_sync();
    if (rank == 0) {
        nodes_set_link("wire0", false);
        start_stalled_put(&self, channel);
    }
    job_sync();
    const uint64_t began_ms = test_now_ms();
    ferry_comm_abort(self.comm);
    ferry_comm_destroy(self.comm);
    CHECK(test_now_ms() - began_ms < JOB_TIMEOUT_MS / 4);
    free(self.memory);
}

STRESS;
TEST(a_link_that_is_down_does_not_hang_abort_and_destroy)
{
    run_on_two_nodes(2, take_link_down_for_good);
}

static void open_while_link_is_down(int rank)
{
    const struct rank_state self = join_with_data_link(rank);
    const ferry_channel_options second = {.tag = 1, .connection = 1};
    ferry_channel *channels[] = {open_to(&self, 1 - rank), NULL};
    job_sync();
    if (rank == 0)
        nodes_set_link("data0", false);
    /* It shares a connection that is known to work, except that libfabric tests each link. */
    job_sync();
    const bool has_opened = ferry_channel_open(self.comm, 1 - rank, &second, &channels[1]) == FERRY_OK;
    CHECK(has_opened != is_over_libfabric());
    job_sync();
    if (rank == 0)
        nodes_set_link("data0", true);
    for (int i = 0; i <= has_opened; i++)
        exchange(&self, channels[i], 1 - rank);
    leave(&self);
}

TEST(an_open_while_the_link_is_down_does_no_harm_to_other_channels)
{
    run_on_two_nodes(2, open_while_link_is_down);
}

static bool peer_aborts;

static void leave_during_an_open(int rank)
{
    const struct rank_state self = join_with_data_link(rank);
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_transport_status(self.comm, network()));
    job_sync();
    /* So the first transfer gets neither an answer nor an error. */
    if (rank == 1)
        CHECK(system("ip route add blackhole 198.51.100.1") == 0);
    job_sync();
    const uint64_t began_ms = test_now_ms();
    if (rank == 0) {
        const ferry_channel_options options = {.transport = network()};
        CHECK_STATUS(ferry_channel_open(self.comm, 1, &options, &channel), FERRY_ERR_PEER_GONE);
        CHECK(test_now_ms() - began_ms < BRIEF_MS + 3000);
    } else {
        test_sleep_ms(BRIEF_MS);
        if (!peer_aborts)
            _exit(0);
        CHECK_OK(ferry_comm_abort(self.comm));
    }
    if (peer_aborts)
        job_sync();
    CHECK_OK(ferry_comm_destroy(self.comm));
    free(self.memory);
}

STRESS;
TEST(an_open_that_waits_for_the_network_ends_when_the_peer_exits_or_aborts)
{
    run_on_two_nodes(2, leave_during_an_open);
    peer_aborts = true;
    run_on_two_nodes(2, leave_during_an_open);
}

/* The kernel goes on sending what a process has left in a socket. */
static void exit_while_link_is_down(int rank)
{
    const struct rank_state self = join_with_data_link(rank);
    ferry_channel *channel = open_to(&self, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    exchange(&self, channel, 1 - rank);
    job_sync();
    if (rank == 0) {
        nodes_set_link("data0", false);
        CHECK_OK(send_to(&self, channel, 2 * SMALL, SMALL));
        test_sleep_ms(BRIEF_MS);
        _exit(0);
    }
    CHECK_STATUS(ferry_wait(&port, 1), FERRY_ERR_PEER_GONE);
    CHECK_OK(ferry_channel_close(channel));
    if (is_over_libfabric()) /* libfabric cannot close one peer's socket */
        CHECK_OK(ferry_region_release(self.region));
    set_number("FIRST_NODE", getppid());
    CHECK(system("nsenter --net=/proc/$FIRST_NODE/ns/net ip link set data0 up") == 0);
    test_sleep_ms(2000);
    CHECK_EQUAL(self.memory[LARGE + 2 * SMALL], 0);
    ferry_comm_destroy(self.comm);
    free(self.memory);
}

STRESS;
TEST(data_in_flight_from_a_dead_peer_does_not_arrive_after_a_close)
{
    run_on_two_nodes(2, exit_while_link_is_down);
}

static void divide_a_list(int rank)
{
    char text[400];
    nodes_enter(rank);
    setenv("FERRY_NIC", rank == 1 ? "wire1" : "wire0,lo", 1);
    ferry_comm *comm = job_join(rank);
    CHECK_OK(ferry_transport_describe(comm, network(), text, sizeof(text)));
    CHECK(strstr(text, (const char *[]){" on wire0", " on wire1", " on lo"}[rank]));
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(the_ranks_of_a_node_divide_a_list_of_nics)
{
    run_on_two_nodes(3, divide_a_list);
}

static void open_over_unreachable_device(int rank)
{
    const struct rank_state self = join_on_node(rank);
    ferry_channel *channel = NULL;
    if (rank == 0) {
        const ferry_channel_options options = {.transport = network()};
        CHECK(ferry_channel_open(self.comm, 1, &options, &channel) < 0);
        CHECK(strstr(ferry_last_error(), "rank 1") && strstr(ferry_last_error(), "over lo"));
    }
    leave(&self);
}

TEST(a_device_that_does_not_reach_the_peer_is_named)
{
    setenv("FERRY_NIC", "lo", 1);
    run_on_two_nodes(2, open_over_unreachable_device);
}

/* ---- Loopback ---- */

static void run_over_loopback(int size, void (*body)(int rank))
{
    need_network();
    setenv("FERRY_TRANSPORT", network(), 1);
    job_run_processes(size, body);
}

static void pass_a_stopped_peer(int rank)
{
    const struct rank_state self = join(rank);
    ferry_channel *channel = open_to(&self, rank == 0 ? 1 : 0);
    ferry_channel *held = rank == 0 ? open_to(&self, 2) : NULL;
    const pid_t stopped = job_pid_of(rank, 2);
    ferry_ticket ticket = {0};
    if (rank == 0) {
        CHECK(kill(stopped, SIGSTOP) == 0);
        test_sleep_ms(BRIEF_MS);
        ticket = start_stalled_put(&self, held);
    }
    for (int i = 0; i < 100 && rank != 2; i++)
        exchange(&self, channel, 1 - rank);
    if (rank == 0) {
        const ferry_port port = ferry_channel_port(held);
        CHECK(kill(stopped, SIGCONT) == 0);
        CHECK_OK(ferry_ticket_wait(&port, ticket));
    }
    leave(&self);
}

TEST(a_stopped_peer_delays_no_other)
{
    run_over_loopback(3, pass_a_stopped_peer);
}

static void exit_during_puts(int rank)
{
    const struct rank_state self = join(rank);
    ferry_channel *channel = open_to(&self, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    int status = FERRY_OK;
    exchange(&self, channel, 1 - rank);
    job_sync();
    for (int round = 0; status == FERRY_OK; round++) {
        status = send_to(&self, channel, 0, LARGE);
        if (rank == 1 && round == 2 && status == FERRY_OK) {
            test_sleep_ms(5);
            _exit(0);
        }
        status = status == FERRY_OK ? ferry_flush(&port) : status;
    }
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_PEER_GONE, "rank 1");
    CHECK_OK(ferry_region_release(self.region));
    memset(self.memory + LARGE, 0, LARGE);
    test_sleep_ms(BRIEF_MS);
    CHECK(!memchr(self.memory + LARGE, 2, LARGE));
    CHECK_OK(ferry_comm_destroy(self.comm));
    free(self.memory);
}

TEST(a_peer_that_exits_fails_the_puts_and_writes_no_more)
{
    run_over_loopback(2, exit_during_puts);
}

/* Of the transport's thread and of its library's own, in clock ticks. */
static uint64_t ticks_used(void)
{
    uint64_t ticks = 0;
    DIR *threads = opendir("/proc/self/task");
    CHECK(threads);
    for (const struct dirent *thread; (thread = readdir(threads));) {
        char path[300], line[1024];
        snprintf(path, sizeof(path), "/proc/self/task/%s/stat", thread->d_name);
        if (!ferry_read_line(path, line, sizeof(line)) ||
            !(strstr(line, "(ferry-tcp") || strstr(line, "(ferry-ucx") || strstr(line, "(async") ||
              strstr(line, "(ferry-libfabric")))
            continue;
        char *field = strrchr(line, ')');
        for (int i = 0; i < 12; i++)
            field = strchr(field + 1, ' ');
        ticks += strtoull(field, &field, 10);
        ticks += strtoull(field, NULL, 10);
    }
    closedir(threads);
    return ticks;
}

static void fall_idle(int rank)
{
    const struct rank_state self = join(rank);
    ferry_channel *channel = open_to(&self, 1 - rank);
    exchange(&self, channel, 1 - rank);
    test_sleep_ms(BRIEF_MS);
    const uint64_t before = ticks_used();
    test_sleep_ms(2000);
    CHECK(ticks_used() - before <= 3);
    exchange(&self, channel, 1 - rank);
    leave(&self);
}

STRESS;
TEST(an_idle_link_costs_nearly_nothing)
{
    run_over_loopback(2, fall_idle);
}
