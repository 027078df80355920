/* Ferry's own threads: how they start, and how they back off when they find no work. */
#ifndef FERRY_BASE_THREAD_H
#define FERRY_BASE_THREAD_H

#include <stdatomic.h>

#include "base/clock.h"

/* The thread gets no signals but those of its own faults: the others belong to the application. */
int ferry_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Makes ferry_thread_may_block() fail on this thread. A proxy thread calls it, since it runs handlers. */
void ferry_thread_forbid_blocking(void);
int ferry_thread_may_block(void);

/*
 * A teardown notes when it starts and stops waiting for a peer, which may take as long as the peer's program
 * likes. It calls no driver in between. The thread's observer, if it has one, is told of both, and may block.
 */
void ferry_thread_observe_peer_waits(void (*observer)(void *context, bool is_waiting), void *context);
void ferry_thread_note_peer_wait(bool is_waiting);

struct ferry_backoff_config {
    uint64_t spin_ns;  /* how long to keep polling after the last work */
    uint64_t sleep_ns; /* between polls after that; 0 to go by what a sleep costs */
    int numa_node;     /* or negative */
    bool yields;       /* there are too few cores to keep one */
};

struct ferry_backoff {
    const struct ferry_backoff_config *config;
    uint64_t polls; /* in a row that found nothing */
    uint64_t since_ns;
    uint64_t yielded_ns;
    long switches;         /* involuntary ones, at the last count */
    unsigned eager_yields; /* left to make, because another thread was seen to want this core */
    bool must_sleep;
    unsigned sleeps;                        /* in a row */
    uint64_t used_ns;                       /* the thread's CPU time, at the last reading */
    uint64_t timed_sleeps, timed_sleeps_ns; /* a running sample of what sleeps cost */
};

enum ferry_idle_step { FERRY_IDLE_SPIN, FERRY_IDLE_YIELD, FERRY_IDLE_SLEEP };

static inline void ferry_backoff_reset(struct ferry_backoff *backoff)
{
    backoff->polls = 0;
    backoff->must_sleep = false;
    backoff->sleeps = 0;
}

/* Call it after a poll that found nothing. It spins by itself; yielding and sleeping are the caller's. */
enum ferry_idle_step ferry_backoff_step(struct ferry_backoff *backoff);

/* Call it once for each sleep. */
uint64_t ferry_backoff_sleep_ns(struct ferry_backoff *backoff);

#endif
