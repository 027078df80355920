/* A second thread that reads hang reports while its rank is blocked. */
#ifndef FERRY_TEST_REPORT_READER_H
#define FERRY_TEST_REPORT_READER_H

#include <pthread.h>
#include <stdatomic.h>

#include "test/conformance/teams.h"

/* Shared by all ranks, and outside Ferry, so that a rank can be busy elsewhere. */
struct shared_state {
    atomic_int step_count;
    atomic_int processes[4];
    _Atomic uint64_t times[4];
};

extern struct shared_state *shared;

void run_with_shared_state(int size, const ferry_options *options, void (*body)(struct rank *));
void await_step(int step);

struct report_reader {
    ferry_comm *comm;
    const char *phrases[8]; /* ends with NULL */
    pthread_t thread;
};

/* Polls until one report has all the phrases. */
void await_report(const struct report_reader *reader);

/* The same on a thread of its own, which then increments `step_count`. */
void reader_start(struct report_reader *reader);
void reader_finish(struct report_reader *reader);

#define EXPECT_REPORT(...)                                              \
    struct report_reader reader = {rank->comm, {__VA_ARGS__, NULL}, 0}; \
    reader_start(&reader)

#endif
