/*
 * A forked child has none of the parent's other threads, and all their locks and lists. So each file with
 * process-wide state says here what the child does with it. The handlers are installed as the library loads,
 * since a first use could itself race with a fork.
 */
#ifndef FERRY_BASE_FORK_H
#define FERRY_BASE_FORK_H

#include <pthread.h>

/* As pthread_atfork(). `prepare` may take only locks under which no other is taken. */
#define FERRY_AT_FORK(prepare, parent, child)                                              \
    __attribute__((constructor(FERRY_AT_FORK_PRIORITY))) static void at_fork_##child(void) \
    {                                                                                      \
        pthread_atfork(prepare, parent, child);                                            \
    }

/* A constructor with a higher number has its `prepare` called earlier. */
#define FERRY_AT_FORK_PRIORITY 200

/* Followed by the body, which runs in the child before fork() returns, and must not allocate. */
#define FERRY_IN_FORKED_CHILD(name) \
    static void name(void);         \
    FERRY_AT_FORK(NULL, NULL, name) \
    static void name(void)

/* The longest wait of a fork. What it waits for may be waiting for it: before glibc 2.36, pthread_atfork()
 * does. */
enum { FERRY_FORK_WAIT_S = 10 };

/*
 * Another thread's fork waits for the section between these calls. A network library loads plug-ins and
 * holds its own locks as it starts and stops. A child that inherits that state crashes or hangs.
 */
void ferry_forks_block(void);
void ferry_forks_unblock(void);

#endif
