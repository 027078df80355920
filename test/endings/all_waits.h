/*
 * A fixture in which the suite's producer blocks on one peer in every kind of wait at once. On a GPU, a call
 * on a stream waits too.
 */
#ifndef FERRY_TEST_ALL_WAITS_H
#define FERRY_TEST_ALL_WAITS_H

#include "harness/stream.h"
#include "test/endings/kernels.h"
#include "test/endings/scenario.h"

struct all_waits {
    struct rank *rank;
    struct wait_every_kind_arguments arguments;
    ferry_channel
        *channels[WAIT_KINDS]; /* whose status says why that wait ended; NULL for the team's barrier */
    ferry_channel *on_stream, *to_team;
    ferry_team *team;
    struct buffer staged;
    struct stream stream;
    struct launch *launch;
};

/* The suite's options, with a short FIFO. */
ferry_options all_waits_options(void);

/* Collective. With `has_other_peer`, the two survivors have a channel between them too. */
struct all_waits all_waits_prepare(struct rank *rank, int peer, bool has_other_peer);

/* Returns once all are waiting and the FIFO is full. A running proxy first takes a whole backlog from the
 * FIFO. */
void all_waits_begin(struct all_waits *waits, bool proxy_runs);

/* Makes no driver call until the last wait has ended, and returns that time. BY_OTHER_PEER must succeed. */
uint64_t all_waits_end(struct all_waits *waits, int status);

/* After an exit or an abort: the channels and the team have that status, and name the victim of an exit. */
void all_waits_check_reasons(const struct all_waits *waits, int status);

#endif
