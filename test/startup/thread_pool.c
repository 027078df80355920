/* The threads that communicators share, when a task blocks and when no thread can be started. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/thread_pool.h"
#include "test/startup/job.h"

static atomic_bool refuses_threads;

__typeof__(pthread_create) __real_pthread_create, __wrap_pthread_create;

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument)
{
    return refuses_threads ? EAGAIN : __real_pthread_create(thread, attributes, run, argument);
}

static void work_without_new_threads(int rank)
{
    ferry_comm *comm = job_join(rank);
    CHECK_EQUAL(test_await_threads("ferry-", job_size + 2), job_size + 2);
    job_sync();
    refuses_threads = true;
    job_sync();
    job_finish(comm, rank);
}

TEST(idle_communicators_resume_with_a_warning_if_no_thread_can_be_started)
{
    unsetenv("FERRY_LOG");
    capture_begin(STDERR_FILENO);
    job_run_threads(5, work_without_new_threads);
    CHECK(strstr(capture_end(), "may delay each other's set-up: cannot start the thread ferry-monitor"));
    CHECK_EQUAL(test_await_threads("ferry-", 0), 0);
}

static atomic_bool may_return;

/* As a hang report does while it waits for a stopped peer. */
static void count_and_block(void *runs, bool is_readable)
{
    CHECK(!is_readable);
    ++*(atomic_int *)runs;
    while (!may_return)
        test_sleep_ms(10);
}

static void count(void *runs, bool is_readable)
{
    CHECK(!is_readable);
    ++*(atomic_int *)runs;
}

TEST(tasks_that_block_do_not_stop_another_tasks_ticks)
{
    enum { TASKS = 4 };
    struct ferry_pool_task tasks[TASKS];
    atomic_int runs[TASKS] = {0};
    /* The first to be added is the last to run. */
    for (int i = 0; i < TASKS; i++) {
        tasks[i] =
            (struct ferry_pool_task){.run = i > 0 ? count_and_block : count, .context = &runs[i], .fd = -1};
        CHECK_OK(ferry_pool_add(&tasks[i]));
    }
    for (int attempt = 0; attempt < 2000 && runs[0] < 3; attempt++)
        test_sleep_ms(10);
    CHECK(runs[0] >= 3);
    for (int i = 1; i < TASKS; i++)
        CHECK_EQUAL(runs[i], 1);
    may_return = true;
    for (int i = 0; i < TASKS; i++)
        ferry_pool_remove(&tasks[i]);
    CHECK_EQUAL(test_await_threads("ferry-", 0), 0);
}
