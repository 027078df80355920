/*
 * Tests libferry-nccl.so in a process that forks, has closed its standard descriptors, or has no reader for
 * its log.
 */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "test/nccl/fixture.h"
#include "test/support/forks.h"

#define NCCL_REFUSES(call) NCCL_GIVES(call, ncclInvalidArgument, "forked child")

static void misuse_and_exit(void *comm)
{
    int word = 0;
    ncclResult_t error = ncclSuccess;
    ncclComm_t split = NULL;
    alarm(CHILD_DEADLINE_S);
    NCCL_REFUSES(ncclAllReduce(&word, &word, 1, ncclInt32, ncclSum, comm, NULL));
    NCCL_REFUSES(ncclSend(&word, 1, ncclInt32, 0, comm, NULL));
    NCCL_REFUSES(ncclCommGetAsyncError(comm, &error));
    NCCL_REFUSES(ncclCommSplit(comm, 0, 0, &split, NULL));
    NCCL_REFUSES(ncclCommFinalize(comm));
    NCCL_REFUSES(ncclCommAbort(comm));
    NCCL_REFUSES(ncclCommDestroy(comm));
    if (on_gpu)
        _exit(0); /* CUDA's exit handlers expect the parent's threads */
}

static void fork_in_a_group(struct rank *rank)
{
    int *data = series(rank, FEW, rank->id, 1);
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    CHECK_EQUAL(test_wait(test_fork(misuse_and_exit, rank->comm)), 0);
    NCCL_OK(ncclGroupEnd());
    CHECK(is_series(rank, data, FEW, 1, 2));
    exercise(rank, rank->comm, rank->id, 2);
}

TEST(a_forked_childs_use_of_its_parents_communicator_is_refused)
{
    skip_forks_if_sanitized();
    run_ranks(2, true, fork_in_a_group);
}

static void run_alone(void)
{
    ncclUniqueId id;
    ncclComm_t comm = NULL;
    int words[2] = {7, 0};
    NCCL_OK(ncclGetUniqueId(&id));
    NCCL_OK(ncclCommInitRank(&comm, 1, id, 0));
    NCCL_OK(ncclAllReduce(&words[0], &words[1], 1, ncclInt32, ncclSum, comm, NULL));
    CHECK_EQUAL(words[1], 7);
    NCCL_OK(ncclCommDestroy(comm));
}

static void read_last_error(void)
{
    ncclGetLastError(NULL);
}

static void (*const activities[])(void) = {run_alone, read_last_error, ncclResetDebugInit};

static void do_everything(void)
{
    for (size_t i = 0; i < COUNT_OF(activities); i++)
        activities[i]();
}

TEST(a_forked_child_starts_a_job_whatever_its_parents_threads_were_doing)
{
    skip_forks_if_sanitized();
    if (on_gpu)
        test_skip("CUDA does not survive a fork");
    fork_during_each(activities, COUNT_OF(activities), do_everything);
}

TEST_RANKS(ten_idle_communicators_keep_few_threads_and_use_little_cpu_time, 2, true)
{
    enum { COMMS = 10, SHARED = 2 };
    const int most = COMMS * (on_gpu ? 2 : 1) + SHARED;
    ncclComm_t comms[COMMS] = {rank->comm};
    for (int i = 1; i < COMMS; i++)
        NCCL_OK(ncclCommSplit(rank->comm, 0, rank->id, &comms[i], NULL));
    for (int i = 0; i < COMMS; i++)
        exercise(rank, comms[i], rank->id, 2);
    CHECK(test_await_threads("ferry-", most) <= most);
    CHECK(TEST_IS_SANITIZED || test_idle_cpu_percent(6) < 6);
    test_barrier(rank);
    for (int i = 0; i < COMMS; i++) {
        exercise(rank, comms[i], rank->id, 2);
        NCCL_OK(ncclCommDestroy(comms[i]));
    }
    rank->comm = NULL;
    CHECK_EQUAL(test_await_threads("ferry-", 0), 0);
}

static void print_and_exercise(struct rank *rank)
{
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        CHECK(write(fd, "printed", 7) < 0 && errno == EBADF);
    exercise(rank, rank->comm, rank->id, 2);
}

TEST(closed_standard_descriptors_do_not_go_to_nccl_debug_file_or_a_communicator)
{
    if (on_gpu)
        test_skip("the fixture starts CUDA, which would take the numbers first");
    setenv("NCCL_DEBUG", "INFO", true);
    setenv("NCCL_DEBUG_FILE", "/dev/null", true);
    stderr = fdopen(dup(STDERR_FILENO), "w");
    setbuf(stderr, NULL);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
    run_ranks(2, true, print_and_exercise);
}

static void log_version_and_warning(void)
{
    setenv("NCCL_DEBUG", "WARN", true);
    unsetenv("FERRY_LOG");
    ncclResetDebugInit();
    CHECK_EQUAL(ncclDevCommDestroy(NULL, NULL), ncclInvalidUsage);
}

TEST(a_version_and_a_log_that_nobody_reads_raise_no_sigpipe)
{
    int ends[2];
    CHECK(pipe(ends) == 0 && close(ends[0]) == 0);
    CHECK(dup2(ends[1], STDOUT_FILENO) >= 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    log_version_and_warning();
}

TEST(nccl_debug_file_at_the_file_size_limit_raises_no_sigxfsz)
{
    char path[32];
    FILE *file = tmpfile();
    CHECK(file);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fileno(file));
    setenv("NCCL_DEBUG_FILE", path, true);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, 4}) == 0);
    log_version_and_warning();
    CHECK(fseek(file, 0, SEEK_END) == 0 && ftell(file) == 4);
    fclose(file);
}
