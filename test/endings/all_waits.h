/* The suite's producer, waiting for one peer in every way at once. On a GPU a call on a stream waits too. */
#ifndef FERRY_TEST_VIGIL_H
#define FERRY_TEST_VIGIL_H

#include "harness/stream.h"
#include "test/endings/kernels.h"
#include "test/endings/scenario.h"

struct vigil {
    struct rank *rank;
    struct wait_every_way_arguments arguments;
    ferry_channel *channels[WAYS]; /* whose status says why that way ended; NULL for the team's barrier */
    ferry_channel *on_stream, *to_team;
    ferry_team *team;
    struct buffer far;
    struct stream stream;
    struct job *job;
};

/* The suite's, with a short FIFO. */
ferry_options vigil_options(void);

/* Collective. With a bystander, the two survivors have a channel between them too. */
struct vigil vigil_prepare(struct rank *rank, int peer, bool has_bystander);

/* Returns once all are waiting and the FIFO is full. A proxy that runs takes a whole backlog first. */
void vigil_begin(struct vigil *vigil, bool proxy_runs);

/* Makes no driver call until the last way has ended, and returns that time. The bystander must succeed. */
uint64_t vigil_end(struct vigil *vigil, int status);

/* After an exit or an abort: the channels and the team have that status, and name the victim of an exit. */
void vigil_check_reasons(const struct vigil *vigil, int status);

#endif
