/* Loading a library once in a process. */
#ifndef FERRY_BASE_ONCE_H
#define FERRY_BASE_ONCE_H

#include <stdatomic.h>
#include <stdbool.h>

struct ferry_once {
    atomic_bool is_done;
    bool is_running;
};

/*
 * As pthread_once(), but a step that has failed is tried again by the next caller. Steps run one at a time,
 * and a fork waits for the running one. Every call also reserves the standard descriptors.
 */
int ferry_once_run(struct ferry_once *once, int (*step)(void));

#endif
