/* Ranks on two nodes, which are network namespaces, and peers that stop, exit or cannot be reached. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>

#include "base/text.h"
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
    ferry_ticket ticket;
    CHECK_OK(send_to(end, channel, 0, LARGE));
    CHECK_OK(ferry_flush_begin(&port, &ticket));
    CHECK_STATUS(ferry_ticket_wait_within(&port, ticket, BRIEF_MS * 1000000ULL), FERRY_ERR_TIMEOUT);
    return ticket;
}

/* ---- Two nodes ---- */

/* Rank 1 gets a namespace of its own, with a wire to the case's. */
static void move_to_node(int rank)
{
    if (rank == 1) {
        CHECK(unshare(CLONE_NEWNET) == 0);
        set_number("FIRST_NODE", getppid());
        CHECK(system("ip link add wire1 type veth peer name wire0 netns $FIRST_NODE && ip link set lo up &&"
                     "ip address add 192.0.2.2/24 dev wire1 && ip link set wire1 up") == 0);
    }
    job_sync();
    if (rank == 0)
        CHECK(
            system(
                "ip link set lo up && ip address add 192.0.2.1/24 dev wire0 && ip link set wire0 up &&"
                "for i in $(seq 50); do ip link show wire0 | grep -q 'state UP' && break; sleep .1; done") ==
            0);
    job_sync();
}

static void run_on_two_nodes(int size, void (*body)(int rank))
{
    need_ucx();
    /* UCX lists devices from sysfs, which shows the namespace of whoever mounted it. */
    if (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
        system("mount --make-rprivate / && mount -t sysfs sysfs /sys &&"
               "ip link add trial0 type veth peer name trial1 && ip link delete trial0") != 0)
        test_skip("cannot make and configure network and mount namespaces");
    unsetenv("FERRY_SOCKET_IFNAME");
    job_run_processes(size, body);
}

static struct end join_on_node(int rank)
{
    move_to_node(rank);
    if (rank == 1)
        CHECK(unshare(CLONE_NEWNS) == 0 && system("mount -t sysfs sysfs /sys") == 0);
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
        CHECK(system("ip link set wire0 down") == 0);
        const ferry_ticket ticket = send_in_vain(&end, channel);
        CHECK(system("ip link set wire0 up") == 0);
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
        CHECK(system("ip link set wire0 down") == 0);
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

static void use_a_dead_end(int rank)
{
    const struct end end = join_on_node(rank);
    ferry_channel *channel = NULL;
    if (rank == 0) {
        const ferry_channel_options options = {.transport = "ucx"};
        CHECK(ferry_channel_open(end.comm, 1, &options, &channel) < 0);
        CHECK(strstr(ferry_last_error(), "rank 1") && strstr(ferry_last_error(), "tcp/lo"));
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

static pid_t process_of(int rank, int wanted)
{
    const pid_t mine = getpid();
    pid_t all[JOB_MOST_RANKS];
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[wanted];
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
