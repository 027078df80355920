/* Helpers for the cases that fork while other threads are inside a library. */
#ifndef FERRY_TEST_FORKS_H
#define FERRY_TEST_FORKS_H

#include <stddef.h>

/* For alarm() in a child, which ends it if it has inherited a lock that nobody will release. */
enum { CHILD_DEADLINE_S = 30 };

void skip_forks_if_sanitized(void);

/*
 * Repeats each activity in turn on another thread, and meanwhile forks children that run `child`. Each child
 * must exit with 0 within CHILD_DEADLINE_S.
 */
void fork_during_each(void (*const activities[])(void), size_t count, void (*child)(void));

#endif
