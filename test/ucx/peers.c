/* Ranks on two nodes, which are network namespaces, and peers that stop, exit or cannot be reached. */
#include <dirent.h>
#include <signal.h>

#include "base/text.h"
#include "test/startup/nodes.h"
#include "test/ucx/installed.h"

enum { SMALL = 4096, LARGE = 32 << 20, BRIEF_MS = 300 };

struct end {
    int rank;
    ferry_comm *comm;
    unsigned char *memory; /* a source, and then a destination, of LARGE bytes each */
    ferry_region *region;
};

static struct end join(int rank)
{
    struct end end = {.rank = rank, .comm = job_join(rank), .memory = calloc(2, LARGE)};
    CHECK(end.memory);
    memset(end.memory, 1 + rank, LARGE);
    CHECK_OK(ferry_region_share(end.comm, end.memory, 2 * LARGE, &end.region));
    return end;
}

static void leave(const struct end *end)
{
    CHECK_OK(ferry_barrier(end->comm));
    CHECK_OK(ferry_comm_destroy(end->comm));
    free(end->memory);
}

static ferry_channel *open_to(const struct end *end, int peer)
{
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_channel_open(end->comm, peer, NULL, &channel));
    return channel;
}

static int send_to(const struct end *end, ferry_channel *channel, uint64_t offset, uint64_t bytes)
{
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(end->region);
    return ferry_put_signal(&port, ref, LARGE + offset, ref, 0, bytes);
}

static void exchange(const struct end *end, ferry_channel *channel, int peer)
{
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(send_to(end, channel, (uint64_t)end->rank * SMALL, SMALL));
    CHECK_OK(ferry_wait(&port, 1));
    CHECK_EQUAL(end->memory[LARGE + (peer + 1) * SMALL - 1], 1 + peer);
    CHECK_OK(ferry_flush(&port));
}

/* Starts a put that cannot land for now. */
static ferry_ticket send_in_vain(const struct end *end, ferry_channel *channel)
{
    const ferry_port port = ferry_channel_port(channel);
    ferry_ticket ticket = {0};
    CHECK_OK(send_to(end, channel, 0, LARGE));
    CHECK_OK(ferry_flush_begin(&port, &ticket));
    CHECK_STATUS(ferry_ticket_wait_within(&port, ticket, BRIEF_MS * 1000000ULL), FERRY_ERR_TIMEOUT);
    return ticket;
}

static pid_t process_of(int rank, int wanted)
{
    const pid_t mine = getpid();
    pid_t all[JOB_MOST_RANKS];
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[wanted];
}

/* ---- Two nodes ---- */

static void run_on_two_nodes(int size, void (*body)(int rank))
{
    need_ucx();
    nodes_run(size, body);
}

static struct end join_on_node(int rank)
{
    nodes_enter(rank);
    return join(rank);
}

static void mix_transports(int rank)
{
    const struct end end = join_on_node(rank);
    for (int peer = 0; peer < job_size; peer++) {
        if (peer == rank)
            continue;
        ferry_channel *channel = open_to(&end, peer);
        CHECK(strcmp(ferry_channel_transport(channel), rank == 1 || peer == 1 ? "ucx" : "shm") == 0);
        exchange(&end, channel, peer);
    }
    leave(&end);
}

TEST(a_job_uses_ucx_between_nodes_and_shm_within_one)
{
    run_on_two_nodes(3, mix_transports);
}

static void cut_and_mend(int rank)
{
    const struct end end = join_on_node(rank);
    ferry_channel *channel = open_to(&end, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    exchange(&end, channel, 1 - rank);
    job_sync();
    if (rank == 0) {
        nodes_set_link("wire0", false);
        const ferry_ticket ticket = send_in_vain(&end, channel);
        nodes_set_link("wire0", true);
        CHECK_OK(ferry_ticket_wait(&port, ticket));
    } else {
        CHECK_OK(ferry_wait(&port, 1));
        CHECK_EQUAL(end.memory[2 * LARGE - 1], 1);
    }
    leave(&end);
}

TEST(a_put_outlasts_a_brief_cut)
{
    run_on_two_nodes(2, cut_and_mend);
}

static void cut_for_good(int rank)
{
    const struct end end = join_on_node(rank);
    ferry_channel *channel = open_to(&end, 1 - rank);
    exchange(&end, channel, 1 - rank);
    job_sync();
    if (rank == 0) {
        nodes_set_link("wire0", false);
        send_in_vain(&end, channel);
    }
    job_sync();
    const uint64_t began_ms = test_now_ms();
    ferry_comm_abort(end.comm);
    ferry_comm_destroy(end.comm);
    CHECK(test_now_ms() - began_ms < JOB_TIMEOUT_MS / 4);
    free(end.memory);
}

TEST(a_cut_link_does_not_hang_the_end)
{
    run_on_two_nodes(2, cut_for_good);
}

static struct end join_with_data_wire(int rank)
{
    nodes_enter(rank);
    nodes_add_data_wire(rank);
    return join(rank);
}

static void open_during_a_cut(int rank)
{
    const struct end end = join_with_data_wire(rank);
    const ferry_channel_options second = {.tag = 1, .connection = 1};
    ferry_channel *channels[] = {open_to(&end, 1 - rank), NULL};
    job_sync();
    if (rank == 0)
        nodes_set_link("data0", false);
    CHECK_OK(ferry_channel_open(end.comm, 1 - rank, &second, &channels[1]));
    if (rank == 0)
        nodes_set_link("data0", true);
    for (int i = 0; i < 2; i++)
        exchange(&end, channels[i], 1 - rank);
    leave(&end);
}

TEST(an_open_during_a_cut_does_no_harm_to_other_channels)
{
    run_on_two_nodes(2, open_during_a_cut);
}

/* The kernel goes on sending what a process has left in a socket. */
static void exit_during_a_cut(int rank)
{
    const struct end end = join_with_data_wire(rank);
    ferry_channel *channel = open_to(&end, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    exchange(&end, channel, 1 - rank);
    job_sync();
    if (rank == 0) {
        nodes_set_link("data0", false);
        CHECK_OK(send_to(&end, channel, 2 * SMALL, SMALL));
        test_sleep_ms(BRIEF_MS);
        _exit(0);
    }
    CHECK_STATUS(ferry_wait(&port, 1), FERRY_ERR_PEER_GONE);
    CHECK_OK(ferry_channel_close(channel));
    set_number("FIRST_NODE", getppid());
    CHECK(system("nsenter --net=/proc/$FIRST_NODE/ns/net ip link set data0 up") == 0);
    test_sleep_ms(2000);
    CHECK_EQUAL(end.memory[LARGE + 2 * SMALL], 0);
    ferry_comm_destroy(end.comm);
    free(end.memory);
}

TEST(what_a_dead_peer_has_left_on_the_wire_does_not_land_after_a_close)
{
    run_on_two_nodes(2, exit_during_a_cut);
}

/*
 * Rank 1 wakes to a call from rank 0, which has died since, and so its first write fails. UCX aborts the
 * process if that is the handshake which it has queued for a first message. Rank 2 holds back both calls, and
 * then lets only that one through.
 */
static void exit_while_connecting(int rank)
{
    const struct end end = join_with_data_wire(rank);
    const pid_t sleeper = process_of(rank, 1);
    ferry_channel *channel = NULL;
    if (rank < 2)
        CHECK_OK(ferry_transport_status(end.comm, "ucx"));
    job_sync();
    if (rank == 2)
        CHECK(system("ip neighbour replace 198.51.100.2 dev data0 lladdr 02:00:00:00:00:01") == 0);
    job_sync();
    if (rank == 1) {
        if (ferry_channel_open(end.comm, 0, NULL, &channel) == FERRY_OK)
            CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_PEER_GONE, "rank 0");
        CHECK(strstr(ferry_last_error(), "rank 0"));
    } else if (rank == 2) {
        test_sleep_ms(BRIEF_MS);
        CHECK(kill(sleeper, SIGSTOP) == 0);
        set_number("SLEEPER", sleeper);
        CHECK(system("nsenter --net=/proc/$SLEEPER/ns/net ip rule add dport $UCX_TCP_PORT_RANGE blackhole &&"
                     "ip neighbour delete 198.51.100.2 dev data0") == 0);
        test_sleep_ms(1000 + BRIEF_MS);
        CHECK(kill(sleeper, SIGCONT) == 0);
    } else {
        test_sleep_ms(1000 + BRIEF_MS); /* TCP has called again after a second */
        _exit(0);
    }
    ferry_comm_abort(end.comm);
    ferry_comm_destroy(end.comm);
    free(end.memory);
}

TEST(a_peer_that_exits_while_the_link_is_being_made_takes_nobody_with_it)
{
    setenv("UCX_TCP_PORT_RANGE", "20000", 1);
    run_on_two_nodes(3, exit_while_connecting);
}

static void share_out_a_list(int rank)
{
    char text[400];
    nodes_enter(rank);
    setenv("FERRY_NIC", rank == 1 ? "wire1" : "wire0,lo", 1);
    ferry_comm *comm = job_join(rank);
    CHECK_OK(ferry_transport_describe(comm, "ucx", text, sizeof(text)));
    CHECK(strstr(text, (const char *[]){" on wire0", " on wire1", " on lo"}[rank]));
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(the_ranks_of_a_node_share_out_a_list_of_nics)
{
    run_on_two_nodes(3, share_out_a_list);
}

static void use_a_dead_end(int rank)
{
    const struct end end = join_on_node(rank);
    ferry_channel *channel = NULL;
    if (rank == 0) {
        const ferry_channel_options options = {.transport = "ucx"};
        CHECK(ferry_channel_open(end.comm, 1, &options, &channel) < 0);
        CHECK(strstr(ferry_last_error(), "rank 1") && strstr(ferry_last_error(), "over lo"));
    }
    leave(&end);
}

TEST(a_device_that_does_not_reach_the_peer_is_named)
{
    setenv("FERRY_NIC", "lo", 1);
    run_on_two_nodes(2, use_a_dead_end);
}

/* ---- Loopback ---- */

static void run_over_loopback(int size, void (*body)(int rank))
{
    need_ucx();
    setenv("FERRY_TRANSPORT", "ucx", 1);
    job_run_processes(size, body);
}

static void pass_a_stopped_peer(int rank)
{
    const struct end end = join(rank);
    ferry_channel *channel = open_to(&end, rank == 0 ? 1 : 0);
    ferry_channel *held = rank == 0 ? open_to(&end, 2) : NULL;
    const pid_t stopped = process_of(rank, 2);
    ferry_ticket ticket = {0};
    if (rank == 0) {
        CHECK(kill(stopped, SIGSTOP) == 0);
        test_sleep_ms(BRIEF_MS);
        ticket = send_in_vain(&end, held);
    }
    for (int i = 0; i < 100 && rank != 2; i++)
        exchange(&end, channel, 1 - rank);
    if (rank == 0) {
        const ferry_port port = ferry_channel_port(held);
        CHECK(kill(stopped, SIGCONT) == 0);
        CHECK_OK(ferry_ticket_wait(&port, ticket));
    }
    leave(&end);
}

TEST(a_stopped_peer_delays_no_other)
{
    run_over_loopback(3, pass_a_stopped_peer);
}

static void exit_in_full_flow(int rank)
{
    const struct end end = join(rank);
    ferry_channel *channel = open_to(&end, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    int status = FERRY_OK;
    exchange(&end, channel, 1 - rank);
    job_sync();
    for (int round = 0; status == FERRY_OK; round++) {
        status = send_to(&end, channel, 0, LARGE);
        if (rank == 1 && round == 2 && status == FERRY_OK) {
            test_sleep_ms(5);
            _exit(0);
        }
        status = status == FERRY_OK ? ferry_flush(&port) : status;
    }
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_PEER_GONE, "rank 1");
    CHECK_OK(ferry_region_release(end.region));
    memset(end.memory + LARGE, 0, LARGE);
    test_sleep_ms(BRIEF_MS);
    CHECK(!memchr(end.memory + LARGE, 2, LARGE));
    CHECK_OK(ferry_comm_destroy(end.comm));
    free(end.memory);
}

TEST(a_peer_that_exits_fails_the_puts_and_writes_no_more)
{
    run_over_loopback(2, exit_in_full_flow);
}

static void go_round(int rank)
{
    job_finish(job_join(rank), rank);
}

TEST(an_orderly_end_draws_no_word_from_ucx)
{
    need_ucx();
    setenv("FERRY_LOG", "warn", 1);
    setenv("FERRY_TRANSPORT", "ucx", 1);
    capture_begin(STDERR_FILENO);
    CHECK(dup2(STDERR_FILENO, STDOUT_FILENO) >= 0);
    for (int i = 0; i < 5; i++)
        job_run_processes(4, go_round);
    const char *said = strstr(capture_end(), "UCX");
    if (said)
        test_fail(__FILE__, __LINE__, "%.300s", said);
}

/* Of the transport's thread and of UCX's own, in clock ticks. */
static uint64_t ticks_used(void)
{
    uint64_t ticks = 0;
    DIR *threads = opendir("/proc/self/task");
    CHECK(threads);
    for (const struct dirent *thread; (thread = readdir(threads));) {
        char path[300], line[1024];
        snprintf(path, sizeof(path), "/proc/self/task/%s/stat", thread->d_name);
        if (!ferry_read_line(path, line, sizeof(line)) ||
            !(strstr(line, "(ferry-ucx") || strstr(line, "(async")))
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
    const struct end end = join(rank);
    ferry_channel *channel = open_to(&end, 1 - rank);
    exchange(&end, channel, 1 - rank);
    test_sleep_ms(BRIEF_MS);
    const uint64_t before = ticks_used();
    test_sleep_ms(2000);
    CHECK(ticks_used() - before <= 3);
    exchange(&end, channel, 1 - rank);
    leave(&end);
}

TEST(an_idle_link_costs_nearly_nothing)
{
    run_over_loopback(2, fall_idle);
}
