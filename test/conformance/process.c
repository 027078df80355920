/* Tests that a transport, and any library behind it, leaves the application's process undisturbed. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include "test/conformance/pair.h"
#include "test/support/forks.h"

/* Neither half is in whole pages. */
enum { HALF = (64 << 10) + 321, MOST_DESCRIPTORS = 2048 };

/* ---- Forks ---- */

/* The sanitizers' and CUDA's exit handlers expect the parent's threads. */
static void exit_as_child(void)
{
    if (TEST_IS_SANITIZED || suite.has_gpu)
        _exit(0);
}

static void wait_for_go_flag(void *go_flag)
{
    while (!atomic_load((atomic_bool *)go_flag))
        usleep(1000);
    exit_as_child();
}

static void run_programs(void)
{
    pid_t child = 0;
    CHECK_EQUAL(posix_spawn(&child, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", "exit 3", NULL}, environ),
                0);
    CHECK_EQUAL(test_wait(child), 3);
    CHECK_EQUAL(system("exit 0"), 0); /* NOLINT(cert-env33-c): it is what is tested */
}

static void post_halves(struct rank *rank, ferry_channel *channel, const struct buffer both[2], uint64_t seed)
{
    for (int i = 0; i < 2; i++) {
        fill(both[i].base, HALF, seed + (uint64_t)rank->id);
        CHECK_OK(DO(channel, PUT_SIGNAL, both[i].ref, both[i].ref, .to_offset = HALF, .bytes = HALF));
    }
}

static void check_halves(struct rank *rank, ferry_channel *channel, const struct buffer both[2],
                         uint64_t seed)
{
    CHECK_OK(DO(channel, WAIT, .value = 2));
    CHECK_OK(DO(channel, FLUSH));
    for (int i = 0; i < 2; i++)
        CHECK(holds(both[i].base + HALF, HALF, seed + (uint64_t)rank->peer, 0));
}

TEST_RANKS(a_fork_during_traffic_leaves_the_data_whole, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer both[] = {share_data(rank, 2 * HALF), share(rank, harness_alloc(2, HALF), 2 * HALF)};
    atomic_bool *go_flag = test_shared_memory(1);
    for (uint64_t seed = 10; seed <= 30; seed += 10) {
        *go_flag = false;
        barrier(rank);
        post_halves(rank, channel, both, seed);
        const pid_t child = test_fork(wait_for_go_flag, go_flag);
        run_programs();
        check_halves(rank, channel, both, seed);
        /* While the child lives, these stores could move the heap's pages away from under a NIC. */
        for (int i = 0; i < 2; i++)
            fill(both[i].base, 2 * HALF, 0);
        barrier(rank);
        post_halves(rank, channel, both, seed + 5);
        *go_flag = true;
        CHECK_EQUAL(test_wait(child), 0);
        check_halves(rank, channel, both, seed + 5);
    }
    barrier(rank);
    CHECK_OK(ferry_region_release(both[1].region));
    free(both[1].base);
}

static void exchange_halves(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    exchange(rank, channel, share_data(rank, 2 * HALF), HALF);
}

static void *be_two_ranks(void *unused)
{
    (void)unused;
    run_ranks(2, NULL, exchange_halves);
    return NULL;
}

/* CUDA and UCX cannot start in the child of a process that uses them. */
static void start_own_job(void *unused)
{
    ferry_options options = suite_options();
    ferry_comm *comm = NULL;
    pthread_t thread;
    int count = 0;
    (void)unused;
    if (suite.has_gpu) {
        CHECK_FAILS(ferry_gpu_count(&count), FERRY_ERR_CUDA, "forked");
    } else if (strcmp(suite.transport, "ucx") == 0) {
        CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
        CHECK_OK(ferry_comm_create(&options, &comm));
        CHECK_FAILS(ferry_transport_status(comm, "ucx"), FERRY_ERR_UNSUPPORTED, "forked");
        CHECK_OK(ferry_comm_destroy(comm));
    } else {
        CHECK(pthread_create(&thread, NULL, be_two_ranks, NULL) == 0 && pthread_join(thread, NULL) == 0);
    }
    exit_as_child();
}

static void fork_a_job(struct rank *rank)
{
    const struct buffer data = share_data(rank, 2 * HALF);
    ferry_channel *channel = rank->id < 2 ? open_to(rank, 1 - rank->id) : NULL;
    if (rank->id == 0) {
        CHECK_OK(DO(channel, PUT, data.ref, data.ref, .to_offset = HALF, .bytes = HALF));
        CHECK_EQUAL(test_wait(test_fork(start_own_job, NULL)), 0);
        CHECK_OK(DO(channel, SIGNAL));
    }
    barrier(rank);
    if (rank->id == 1)
        CHECK_OK(DO(channel, WAIT, .value = 1));
    /* Rank 2 comes only now, so it finds out if the child's exit has closed the parent's listener. */
    if (rank->id != 1) {
        channel = open_to(rank, 2 - rank->id);
        fill(data.base, HALF, 1 + (uint64_t)rank->id);
    }
    barrier(rank);
    if (rank->id != 1) {
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, .to_offset = HALF, .bytes = HALF));
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK_OK(DO(channel, FLUSH));
        CHECK(holds(data.base + HALF, HALF, 3 - (uint64_t)rank->id, 0));
    }
}

TEST(a_forked_childs_own_job_and_exit_leave_the_parents_alone)
{
    skip_forks_if_sanitized();
    test_skip_if_emulated("QEMU 7.2 aborts if the forked child of a process with threads starts one");
    if (suite.is_network && !suite.processes)
        test_skip("ranks that are threads may be inside a network's library at the fork");
    run_ranks(3, NULL, fork_a_job);
}

/* ---- Descriptors ---- */

static void close_standard_descriptors(void)
{
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
}

static void check_still_closed(void)
{
    char byte = 'x';
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        CHECK(write(fd, &byte, 1) < 0 && errno == EBADF);
        CHECK(read(fd, &byte, 1) < 0 && errno == EBADF);
    }
}

static void exchange_without_standard_descriptors(struct rank *rank)
{
    check_still_closed();
    barrier(rank);
    /* Once more, so that the lowest numbers are free for what Ferry's threads accept and receive. */
    if (suite.processes || rank->id == 0)
        close_standard_descriptors();
    barrier(rank);
    exchange_halves(rank);
    check_still_closed();
}

TEST(closed_standard_descriptors_stay_closed_to_the_program)
{
    stderr = fdopen(dup(STDERR_FILENO), "w");
    setbuf(stderr, NULL);
    close_standard_descriptors();
    run_ranks(2, NULL, exchange_without_standard_descriptors);
}

static bool survives_exec[MOST_DESCRIPTORS];

static bool is_kept_over_exec(int fd)
{
    const int flags = fcntl(fd, F_GETFD);
    return flags >= 0 && !(flags & FD_CLOEXEC);
}

static void look_for_leaks(struct rank *rank)
{
    exchange_halves(rank);
    barrier(rank);
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        char link[32];
        char target[200] = "";
        snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
        if (survives_exec[fd] || !is_kept_over_exec(fd) || readlink(link, target, sizeof(target) - 1) < 0)
            continue;
        if (!suite.has_gpu || strstr(target, "memfd:ferry")) /* the others may be CUDA's */
            test_fail(__FILE__, __LINE__, "descriptor %d, %s, is not closed on exec", fd, target);
    }
}

TEST(no_descriptor_leaks_over_exec)
{
    if (strcmp(suite.transport, "ucx") == 0 ||
        (strcmp(suite.transport, "libfabric") == 0 && getenv("FI_PROVIDER")))
        test_skip("the library opens descriptors of its own, without O_CLOEXEC");
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        survives_exec[fd] = is_kept_over_exec(fd);
    run_ranks(2, NULL, look_for_leaks);
}

/* ---- The caller's thread ---- */

struct thread_state {
    cpu_set_t cpus;
    sigset_t signals;
    int memory_policy;
    uint64_t environment;
};

static struct thread_state state_now(void)
{
    struct thread_state state;
    memset(&state, 0, sizeof(state));
    CHECK(sched_getaffinity(0, sizeof(state.cpus), &state.cpus) == 0);
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &state.signals) == 0);
    syscall(SYS_get_mempolicy, &state.memory_policy, NULL, 0L, NULL, 0L);
    for (char **entry = environ; *entry; entry++)
        state.environment += (uintptr_t)*entry;
    return state;
}

static atomic_int ticks;

static void tick(int number)
{
    (void)number;
    ticks++;
}

static void set_timer(long us)
{
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, us}, {0, us}}, NULL) == 0);
}

static void mask_timer(int how)
{
    sigset_t timer;
    sigemptyset(&timer);
    sigaddset(&timer, SIGALRM);
    CHECK(pthread_sigmask(how, &timer, NULL) == 0);
}

static void exchange_under_timer(struct rank *rank)
{
    mask_timer(SIG_UNBLOCK);
    set_timer(suite.is_slow_machine || suite.has_gpu ? 20000 : 500);
    exchange_halves(rank);
    while (ticks == 0)
        usleep(1000);
    /* Now only a thread that is not the application's could take a tick. */
    mask_timer(SIG_BLOCK);
    barrier(rank);
    const int before = ticks;
    test_sleep_ms(20);
    CHECK(suite.has_gpu || ticks == before); /* CUDA's threads are the application's */
}

static void *run_and_compare_state(void *unused)
{
    (void)unused;
    const struct thread_state before = state_now();
    run_ranks(2, NULL, exchange_under_timer);
    const struct thread_state after = state_now();
    CHECK(CPU_EQUAL(&before.cpus, &after.cpus));
    CHECK_EQUAL(after.memory_policy, before.memory_policy);
    CHECK(suite.has_gpu || after.environment == before.environment);
    for (int number = 1; number < NSIG; number++)
        CHECK_EQUAL(sigismember(&after.signals, number), sigismember(&before.signals, number));
    return NULL;
}

/* The timer's handler has no SA_RESTART, and select() could take none of the new descriptors. */
TEST(a_small_stack_a_fast_timer_and_high_descriptors_change_nothing)
{
    struct rlimit files;
    pthread_attr_t attributes;
    pthread_t thread;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
    while (files.rlim_cur >= MOST_DESCRIPTORS && open("/", O_PATH) < FD_SETSIZE)
        continue;
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL) == 0);
    mask_timer(SIG_BLOCK);
    /* CUDA and the sanitizers have their own demands on the stack. */
    if (TEST_IS_SANITIZED || suite.has_gpu) {
        run_and_compare_state(NULL);
        return;
    }
    CHECK(pthread_attr_init(&attributes) == 0 && pthread_attr_setstacksize(&attributes, 128 << 10) == 0);
    CHECK(pthread_create(&thread, &attributes, run_and_compare_state, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
}
