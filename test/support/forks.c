/* Implements forks.h. */
#include "test/support/forks.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "test/support/check.h"

enum { FORKS_PER_ACTIVITY = 20 };

struct loop {
    void (*activity)(void);
    void (*child)(void);
    atomic_bool stops;
};

void skip_forks_if_sanitized(void)
{
    if (TEST_IS_SANITIZED)
        test_skip("the sanitizers' own locks do not survive a fork among threads");
}

static void *repeat_activity(void *argument)
{
    struct loop *loop = argument;
    while (!loop->stops)
        loop->activity();
    return NULL;
}

static void run_child(void *argument)
{
    const struct loop *loop = argument;
    alarm(CHILD_DEADLINE_S);
    loop->child();
}

void fork_during_each(void (*const activities[])(void), size_t count, void (*child)(void))
{
    test_skip_if_emulated("QEMU 7.2 aborts if the forked child of a process with threads starts one");
    for (size_t i = 0; i < count; i++) {
        struct loop loop = {activities[i], child, false};
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, repeat_activity, &loop) == 0);
        for (int forks = 0; forks < FORKS_PER_ACTIVITY; forks++) {
            usleep(200);
            CHECK_EQUAL(test_wait(test_fork(run_child, &loop)), 0);
        }
        loop.stops = true;
        pthread_join(thread, NULL);
    }
}
