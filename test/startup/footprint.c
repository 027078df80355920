/* What the library takes from its host process: CPU time, cores, descriptors, threads and signals. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <sys/socket.h>

#include "test/startup/job.h"

/* Counts the numbered entries of a directory in /proc. `visit` may be NULL. */
static int list(const char *path, void (*visit)(int number))
{
    int count = 0;
    DIR *directory = opendir(path);
    CHECK(directory);
    for (const struct dirent *entry; (entry = readdir(directory));) {
        if (entry->d_name[0] == '.')
            continue;
        count++;
        if (visit)
            visit(atoi(entry->d_name));
    }
    closedir(directory);
    return count;
}

static double idle_percent;

static void idle(int rank)
{
    ferry_comm *comm = job_join(rank);
    job_exercise(comm, rank);
    usleep(300000); /* the proxy spins for 100 ms first */
    if (rank == 0)
        idle_percent = test_idle_cpu_percent(3);
    CHECK_OK(ferry_barrier(comm));
    job_finish(comm, rank);
}

TEST(ten_idle_communicators_use_little_more_cpu_time_than_one)
{
    if (TEST_IS_SANITIZED)
        test_skip("a sanitizer's time would be counted");
    job_run_threads(10, idle);
    printf("# ten idle communicators use %.2f%% of a core\n", idle_percent);
    fflush(stdout);
    CHECK(idle_percent < 6); /* twice the target; each polling for itself would take 17% */
}

static cpu_set_t inherited;

static void confine_to_one_core(void)
{
    CPU_ZERO(&inherited);
    CPU_SET((size_t)sched_getcpu(), &inherited);
    CHECK(sched_setaffinity(0, sizeof(inherited), &inherited) == 0);
}

static void check_mask(int thread)
{
    cpu_set_t mask;
    /* A thread of an earlier communicator may have been listed just before it exited. */
    CHECK(sched_getaffinity(thread, sizeof(mask), &mask) != 0 || CPU_EQUAL(&mask, &inherited));
}

static void check_every_threads_mask(int rank)
{
    ferry_comm *comm = NULL;
    /* Moving to a NUMA node is when a thread could leave the mask. Not every machine shows one. */
    setenv("FERRY_NUMA_NODE", "0", 1);
    if (ferry_comm_create(NULL, &comm) != FERRY_OK)
        unsetenv("FERRY_NUMA_NODE");
    CHECK_OK(ferry_comm_destroy(comm));
    comm = job_join(rank);
    job_exercise(comm, rank);
    CHECK(list("/proc/self/task", check_mask) >= 3);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(every_thread_stays_inside_the_inherited_mask)
{
    confine_to_one_core();
    job_run_processes(2, check_every_threads_mask);
}

static void start_twice_on_one_core(int rank)
{
    for (int round = 0; round < 2; round++) {
        ferry_comm *comm = job_join(rank);
        ferry_rank_info info;
        CHECK_OK(ferry_rank_query(comm, 0, &info));
        CHECK(info.proxy_yields);
        job_finish(comm, rank);
    }
}

TEST(a_job_is_warned_once_that_its_proxies_share_a_core)
{
    confine_to_one_core();
    unsetenv("FERRY_LOG");
    capture_begin(STDERR_FILENO);
    job_run_processes(3, start_twice_on_one_core);
    const char *log = capture_end();
    CHECK_EQUAL(occurrences(log, "no core of its own"), 1);
    CHECK_EQUAL(occurrences(log, "\n"), 1);
}

static struct port port;

static void cycle(int rank)
{
    ferry_comm *comm = NULL;
    ferry_options bad;
    const ferry_id id = job_share_id(rank);
    job_finish(job_join(rank), rank);
    CHECK_OK(ferry_comm_create_id(&id, rank, job_size, NULL, &comm));
    job_exercise(comm, rank);
    job_sync();
    CHECK_OK(ferry_comm_abort(comm));
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_OK(ferry_options_init(&bad));
    CHECK_OK(ferry_options_set(&bad, "FERRY_TRANSPORT", "pigeon"));
    CHECK_STATUS(ferry_comm_create_address(port.address, "sesame", rank, job_size, &bad, &comm),
                 FERRY_ERR_ARGUMENT);
}

TEST(cycles_leak_no_descriptor_and_no_thread)
{
    port = port_reserve(AF_INET);
    job_run_threads(1, cycle); /* a sanitizer or a driver keeps what it sets up on first use */
    const int descriptors = list("/proc/self/fd", NULL);
    const int threads = list("/proc/self/task", NULL);
    for (int round = 0; round < 10; round++)
        job_run_threads(3, cycle);
    CHECK_EQUAL(list("/proc/self/fd", NULL), descriptors);
    /* A thread is listed for a moment after it has been joined. */
    for (int attempt = 0; attempt < 500 && list("/proc/self/task", NULL) > threads; attempt++)
        test_sleep_ms(10);
    CHECK(list("/proc/self/task", NULL) <= threads);
}

TEST(signal_handlers_and_the_callers_mask_are_left_alone)
{
    struct sigaction before[NSIG], after;
    sigset_t mask_before, mask_after;
    ferry_comm *comm = NULL;
    memset(before, 0, sizeof(before));
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    pthread_sigmask(SIG_SETMASK, NULL, &mask_before);
    CHECK_OK(ferry_comm_create(NULL, &comm));
    job_exercise(comm, 0);
    pthread_sigmask(SIG_SETMASK, NULL, &mask_after);
    for (int number = 1; number < NSIG; number++) {
        if (number > SIGSYS && number < SIGRTMIN)
            continue; /* the C library's own */
        CHECK(sigaction(number, NULL, &after) == 0 && after.sa_handler == before[number].sa_handler);
        CHECK_EQUAL(sigismember(&mask_after, number), sigismember(&mask_before, number));
    }
    CHECK_OK(ferry_comm_destroy(comm));
}
