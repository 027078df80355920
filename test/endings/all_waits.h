/* The suite's producer, waiting for one peer in every way at once. On a GPU a call on a stream waits too. */
#ifndef FERRY_TEST_ALL_WAITS_H
#define FERRY_TEST_ALL_WAITS_H

#include "harness/stream.h"
#include "test/endings/kernels.h"
#include "test/endings/scenario.h"

struct all_waits {
    struct rank *rank;
    struct wait_every_way_arguments arguments;
    ferry_channel *channels[WAYS]; /* whose status says why that way ended; NULL for the team's barrier */
    ferry_channel *on_stream, *to_team;
    ferry_team *team;
    struct buffer far;
    struct stream stream;
    struct launch *launch;
};

/* The suite's, with a short FIFO. */
ferry_options all_waits_options(void);

/* Collective. With a bystander, the two survivors have a channel between them too. */
struct all_waits all_waits_prepare(struct rank *rank, int peer, bool has_bystander);

/* Returns once all are waiting and the FIFO is full. A proxy that runs takes a whole backlog first. */
void all_waits_begin(struct all_waits *waits, bool proxy_runs);

/* Makes no driver call until the last way has ended, and returns that time. The bystander must succeed. */
uint64_t all_waits_end(struct all_waits *waits, int status);

/* After an exit or an abort: the channels and the team have that status, and name the victim of an exit. */
void all_waits_check_reasons(const struct all_waits *waits, int status);

#endif
