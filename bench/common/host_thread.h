/* A polling host thread that takes the proxy's place in the baselines. */
#ifndef FERRY_BENCH_COMMON_HOST_THREAD_H
#define FERRY_BENCH_COMMON_HOST_THREAD_H

#include <stdatomic.h>

#include "base/thread.h"
#include "bench/common/bench.h"

struct host_thread {
    pthread_t thread;
    atomic_bool stops;
};

static inline void host_thread_start(const struct bench *bench, struct host_thread *host,
                                     void *(*run)(void *), void *argument)
{
    atomic_store(&host->stops, false);
    bench_must(bench, ferry_thread_start(&host->thread, "bench-host", run, argument), "starting a thread");
}

static inline void host_thread_stop(struct host_thread *host)
{
    atomic_store(&host->stops, true);
    pthread_join(host->thread, NULL);
}

/* Spins for longer than a round trip takes, and only then yields its core. */
static inline void host_thread_relax(uint64_t polls)
{
    ferry_host_relax(polls < 1024 ? 0 : 1024);
}

#endif
