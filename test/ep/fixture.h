/*
 * The fixture of the ep tests: an ep on a communicator of its own, so that one set of processes, which is
 * slow to start on a GPU, can try many sizes and settings.
 */
#ifndef FERRY_TEST_EP_FIXTURE_H
#define FERRY_TEST_EP_FIXTURE_H

#include "harness/stream.h"
#include "test/conformance/ranks.h"
#include "test/ep/reference.h"

enum { MOST_RANKS = 8, BATCHES = 2 };

/* A field that is 0 keeps the default. */
struct setup {
    int ranks;       /* the first so many; the others get no communicator */
    int island_size; /* within which ranks map each other, even if the suite's transport is a network */
    ferry_ep_shape largest; /* by default small_shape */
    bool has_one_batch;
    ferry_ep_options options;
};

/* Its experts are spread unevenly over 2 to 8 ranks. */
extern const ferry_ep_shape small_shape;

/* The arrays of one dispatch and its combine, in one piece of the ep's side's memory. */
struct batch {
    struct fixture *fixture;
    struct layout layout;
    rank_set absent; /* from its dispatch */
    ferry_ep_dispatch_args dispatch;
    ferry_ep_combine_args combine;
    unsigned char *memory;
    unsigned char *expected, *seen; /* images on the host */
};

struct fixture {
    struct setup setup;
    ferry_comm *comm;
    int id, size;
    ferry_ep *ep;
    size_t scratch_bytes, capacity; /* the second is that of a batch */
    struct stream stream;
    struct batch batches[BATCHES];
};

/* ---- Collective ---- */

/* Returns false on the ranks that take no part. */
bool fixture_open(struct fixture *fixture, const struct rank *rank, struct setup setup);
void fixture_close(struct fixture *fixture);

/* A communicator for that set-up, or NULL if `key`, which orders its ranks, is FERRY_NONE. */
ferry_comm *make_comm(ferry_comm *parent, const struct setup *setup, int key);

/* These two leave the communicator to the caller, and the second works after ranks have gone. */
void fixture_open_on(struct fixture *fixture, ferry_comm *comm, struct setup setup);
void fixture_leave(struct fixture *fixture);

/* Ends the ep, failed or not, and makes another. */
void fixture_renew(struct fixture *fixture);

void fixture_barrier(const struct fixture *fixture);

/* A whole dispatch and combine on the first batch, in which this rank misses the `absent`, and their check.
 */
void step(struct fixture *fixture, struct plan plan, rank_set absent);

/* ---- Not collective ---- */

/* All but the shape follows from the seed. */
struct plan random_plan(ferry_ep_shape shape, uint64_t seed);

/* Every rank sends all the tokens that it may. */
struct plan full_plan(ferry_ep_shape shape, uint64_t seed);

/* Memory for the ep's side. On a GPU, allocating and freeing may wait for the kernels of the process. */
void *side_alloc(size_t bytes);
void side_free(void *memory, size_t bytes);

/* Waits for a call that returned `status`, and returns its final status. */
int result_of(const struct fixture *fixture, int status);

/* Writes the inputs, and waits for the stream. */
void batch_load(struct batch *batch, struct plan plan, rank_set absent);

/* Queues a copy of an array from `expected`, where it must not change until the stream has finished. */
void batch_upload(const struct batch *batch, enum array array);

/* These make the call, or with a ticket its sending half, and add its effect to `expected`. */
void batch_dispatch(struct batch *batch, ferry_ticket *ticket);
void batch_combine(struct batch *batch, ferry_ticket *ticket, rank_set absent);

/* Waits for the stream, and compares every byte with `expected`. Guard bytes and inputs are among them. */
void batch_check(struct batch *batch);

/* The same after a dispatch that failed as it ran, which defines only the counts. */
void batch_check_failed_dispatch(struct batch *batch);

/* The same after a combine. The tokens from `first_spoilt` on must be NaN, and the others NaN or right. */
void batch_check_failed_combine(struct batch *batch, int first_spoilt);

/* It uses the first batch, which must have been loaded. */
void check_masks(struct fixture *fixture, rank_set masked);

/* ferry_last_error() has these words, which no further digit follows. */
__attribute__((format(printf, 1, 2))) void check_error_has(const char *format, ...);

#endif
