/* Monotonic time. A deadline is a time on this clock, in nanoseconds. */
#ifndef FERRY_BASE_CLOCK_H
#define FERRY_BASE_CLOCK_H

#include <pthread.h>
#include <time.h>

#include <ferry/detail/platform.h>

#define FERRY_US ((uint64_t)1000)
#define FERRY_MS (1000 * FERRY_US)
#define FERRY_SECOND (1000 * FERRY_MS)

/* Reads any clock, such as CLOCK_THREAD_CPUTIME_ID. */
uint64_t ferry_clock_ns(clockid_t clock);

/* Saturates, so that FERRY_FOREVER stays so. */
uint64_t ferry_time_add(uint64_t time_ns, uint64_t span_ns);
uint64_t ferry_deadline(uint64_t timeout_ns);
bool ferry_expired(uint64_t deadline);

/* After an abort, clean-up gets this long. A wait with a later deadline began before the abort, and ends. */
#define FERRY_AFTER_ABORT_NS (2 * FERRY_SECOND)
bool ferry_predates_abort(uint64_t deadline);

/* For poll(): rounded up, and at most a minute. */
int ferry_ms_until(uint64_t deadline);

/* A signal may cut it short. */
void ferry_sleep(uint64_t span_ns);

/* Pauses between polls as ferry_host_relax() does, but runs no callback, so the caller may hold locks. */
void ferry_back_off(uint64_t spins);

/*
 * From now on this thread sleeps where its yields prove slow, if the node has a core for each rank. That is
 * only for a rank's few threads: where thousands wait, their wake-ups would starve the proxy.
 */
void ferry_back_off_allow_sleeps(int ranks_on_node);

void ferry_cond_init(pthread_cond_t *cond);

/* Returns false once the deadline has passed. */
bool ferry_cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline);

/* The same, but it may return early, after it has run this thread's interrupt callback without the mutex. */
void ferry_cond_wait_interruptibly(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline);

static inline void ferry_cpu_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
