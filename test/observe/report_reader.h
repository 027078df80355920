/* A second thread that reads hang reports while its rank waits. */
#ifndef FERRY_TEST_WATCH_H
#define FERRY_TEST_WATCH_H

#include <pthread.h>
#include <stdatomic.h>

#include "test/conformance/teams.h"

/* Shared by all ranks, and outside Ferry, so that a rank can be busy elsewhere. */
struct stage {
    atomic_int cues;
    atomic_int processes[4];
    _Atomic uint64_t times[4];
};

extern struct stage *stage;

void run_on_stage(int size, const ferry_options *options, void (*body)(struct rank *));
void await_cue(int cue);

struct watch {
    ferry_comm *comm;
    const char *phrases[8]; /* ends with NULL */
    pthread_t thread;
};

/* Asks until one report has all the phrases. */
void await_report(const struct watch *watch);

/* The same on a thread of its own, which then gives the next cue. */
void watch_start(struct watch *watch);
void watch_finish(struct watch *watch);

#define WATCH(...)                                             \
    struct watch watch = {rank->comm, {__VA_ARGS__, NULL}, 0}; \
    watch_start(&watch)

#endif
