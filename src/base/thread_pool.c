#include "base/thread_pool.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/descriptor.h"
#include "base/fork.h"
#include "base/status.h"
#include "base/thread.h"

#define TICK_NS (250 * FERRY_MS)
#define FREE_NAME "ferry-monitor"

/* With two free threads, the first task after a pause does not wait for a thread's start. */
enum { MOST_FREE = 2 };

static struct pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct ferry_pool_task *tasks;
    int epoll_fd, stop_fd;
    unsigned users, threads, free_threads;
    bool is_closing, has_warned;
    uint64_t next_tick;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

FERRY_IN_FORKED_CHILD(forget_pool)
{
    pool = (struct pool){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

/* The static functions are called with the lock held, except for run(). */

static void *run(void *unused);

static int keep_a_thread_free(void)
{
    if (pool.free_threads > 0)
        return FERRY_OK;
    const int status = ferry_thread_start(&(pthread_t){0}, FREE_NAME, run, NULL);
    pool.free_threads = status == FERRY_OK;
    pool.threads += pool.free_threads;
    return status;
}

/* One thread gets the next event, and the descriptor is then ignored until it is armed again. */
static bool arm(int operation, struct ferry_pool_task *task)
{
    struct epoll_event event = {EPOLLIN | EPOLLONESHOT, {.ptr = task}};
    return task->fd < 0 || epoll_ctl(pool.epoll_fd, operation, task->fd, &event) == 0;
}

static struct ferry_pool_task **link_to(const struct ferry_pool_task *task)
{
    struct ferry_pool_task **link = &pool.tasks;
    while (*link && *link != task)
        link = &(*link)->next;
    return link;
}

static void run_task(struct ferry_pool_task *task)
{
    const bool is_readable = task->is_readable;
    task->is_running = true;
    task->due_ns = ferry_deadline(TICK_NS / 2);
    pool.free_threads--;
    const bool warns = keep_a_thread_free() != FERRY_OK && !pool.has_warned;
    pool.has_warned = pool.free_threads == 0;
    pthread_mutex_unlock(&pool.lock);
    if (warns)
        ferry_log(FERRY_LOG_WARN, "communicators may delay each other's set-up: %s", ferry_last_error());
    if (is_readable) {
        pthread_setname_np(pthread_self(), task->name);
        ferry_thread_set_cpus(&task->cpus); /* the threads that the task starts inherit them */
    }
    task->run(task->context, is_readable);
    if (is_readable)
        pthread_setname_np(pthread_self(), FREE_NAME);
    pthread_mutex_lock(&pool.lock);
    /* If arming fails, the next tick serves the descriptor. */
    task->is_readable = task->is_readable && !arm(EPOLL_CTL_MOD, task);
    task->is_running = false;
    pool.free_threads++;
    pthread_cond_broadcast(&pool.changed);
}

/* If a task blocks, another thread runs the remaining ones at the next tick. */
static void tick(void)
{
    pool.next_tick = ferry_deadline(TICK_NS);
    const uint64_t began = ferry_now_ns();
    for (struct ferry_pool_task *task = pool.tasks; task;) {
        const bool is_due = !task->is_running && task->due_ns <= began;
        if (is_due)
            run_task(task);
        task = is_due ? pool.tasks : task->next; /* the list may have changed */
    }
}

static void *run(void *unused)
{
    pthread_detach(pthread_self());
    pthread_mutex_lock(&pool.lock);
    while (!pool.is_closing && pool.free_threads <= MOST_FREE) {
        struct epoll_event event;
        const int timeout_ms = ferry_ms_until(pool.next_tick);
        pthread_mutex_unlock(&pool.lock);
        const bool has_event = epoll_wait(pool.epoll_fd, &event, 1, timeout_ms) == 1;
        pthread_mutex_lock(&pool.lock);
        struct ferry_pool_task *task = has_event ? *link_to(event.data.ptr) : NULL;
        if (task)
            task->is_readable = true;
        if (task && !task->is_running)
            run_task(task);
        if (ferry_expired(pool.next_tick))
            tick();
    }
    pool.threads--;
    pool.free_threads--;
    pthread_cond_broadcast(&pool.changed);
    pthread_mutex_unlock(&pool.lock);
    return unused;
}

static int open_pool(void)
{
    pool.epoll_fd = FERRY_NEW_DESCRIPTOR(epoll_create1(EPOLL_CLOEXEC));
    pool.stop_fd = pool.epoll_fd < 0 ? -1 : FERRY_NEW_DESCRIPTOR(eventfd(0, EFD_CLOEXEC));
    if (pool.stop_fd < 0 ||
        epoll_ctl(pool.epoll_fd, EPOLL_CTL_ADD, pool.stop_fd, &(struct epoll_event){.events = EPOLLIN}) != 0)
        return ferry_fail_errno("cannot set up the thread " FREE_NAME);
    return keep_a_thread_free();
}

static void release_pool(void)
{
    if (--pool.users > 0)
        return;
    pool.is_closing = true;
    eventfd_write(pool.stop_fd, 1);
    while (pool.threads > 0)
        pthread_cond_wait(&pool.changed, &pool.lock);
    ferry_close(&pool.epoll_fd);
    ferry_close(&pool.stop_fd);
    pool.is_closing = false;
    pthread_cond_broadcast(&pool.changed);
}

int ferry_pool_add(struct ferry_pool_task *task)
{
    ferry_cpus_near(FERRY_NONE, &task->cpus);
    pthread_mutex_lock(&pool.lock);
    while (pool.is_closing)
        pthread_cond_wait(&pool.changed, &pool.lock);
    int status = pool.users++ == 0 ? open_pool() : FERRY_OK;
    if (status == FERRY_OK && !arm(EPOLL_CTL_ADD, task))
        status = ferry_fail_errno("cannot set up the thread %s", task->name);
    if (status == FERRY_OK) {
        task->next = pool.tasks;
        pool.tasks = task;
    } else {
        release_pool();
    }
    pthread_mutex_unlock(&pool.lock);
    return status;
}

void ferry_pool_remove(struct ferry_pool_task *task)
{
    pthread_mutex_lock(&pool.lock);
    struct ferry_pool_task **link = link_to(task);
    if (*link) {
        *link = task->next;
        while (task->is_running)
            pthread_cond_wait(&pool.changed, &pool.lock);
        if (task->fd >= 0)
            epoll_ctl(pool.epoll_fd, EPOLL_CTL_DEL, task->fd, NULL);
        release_pool();
    }
    pthread_mutex_unlock(&pool.lock);
}

int ferry_pool_may_block(void)
{
    pthread_mutex_lock(&pool.lock);
    const int status = keep_a_thread_free();
    pthread_mutex_unlock(&pool.lock);
    return status;
}
