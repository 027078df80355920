#include "base/once.h"

#include <time.h>

#include "base/descriptor.h"
#include "base/fork.h"
#include "base/status.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_in_step, holds_for_fork;

/* A library that is half loaded is of no use to the child. A step may fork too: cuInit() does. */
static void await_step(void)
{
    const struct timespec deadline = {.tv_sec = time(NULL) + FERRY_FORK_WAIT_S};
    holds_for_fork = !is_in_step && pthread_mutex_timedlock(&lock, &deadline) == 0;
}

static void resume_steps(void)
{
    if (holds_for_fork)
        pthread_mutex_unlock(&lock);
}

static void resume_in_child(void)
{
    if (!holds_for_fork && !is_in_step)
        pthread_mutex_init(&lock, NULL);
    resume_steps();
}

/* It waits before the other handlers take their locks. */
__attribute__((constructor(FERRY_AT_FORK_PRIORITY + 2))) static void at_fork(void)
{
    pthread_atfork(await_step, resume_steps, resume_in_child);
}

static int run(struct ferry_once *once, int (*step)(void))
{
    if (once->is_running)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "this process was forked while its parent was loading the library");
    once->is_running = is_in_step = true;
    const int status = step();
    once->is_done = status == FERRY_OK;
    once->is_running = is_in_step = false;
    return status;
}

int ferry_once_run(struct ferry_once *once, int (*step)(void))
{
    ferry_descriptors_reserve_standard();
    if (once->is_done)
        return FERRY_OK;
    pthread_mutex_lock(&lock);
    const int status = once->is_done ? FERRY_OK : run(once, step);
    pthread_mutex_unlock(&lock);
    return status;
}
