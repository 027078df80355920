/*
 * The threads that all communicators of a process share. Two of them wait, under the name ferry-monitor. When
 * the last free one takes a task it starts another, so a task may block without holding up the others.
 * The pool has no thread and no descriptor while it has no task.
 */
#ifndef FERRY_BASE_THREAD_POOL_H
#define FERRY_BASE_THREAD_POOL_H

#include "base/placement.h"

struct ferry_pool_task {
    /* Called four times a second and whenever `fd` is readable, by one thread at a time. */
    void (*run)(void *context, bool is_readable);
    void *context;
    int fd;           /* or -1 */
    const char *name; /* of the thread while it serves `fd` */

    /* The pool's own. */
    struct ferry_cpus cpus; /* of the thread that added the task */
    uint64_t due_ns;
    bool is_running, is_readable;
    struct ferry_pool_task *next;
};

int ferry_pool_add(struct ferry_pool_task *task);

/* Waits until the task is not running. Does nothing if the task is not in the pool. */
void ferry_pool_remove(struct ferry_pool_task *task);

/* Fails if the pool lacks a free thread and cannot start one. The calling task should then return soon. */
int ferry_pool_may_block(void);

#endif
