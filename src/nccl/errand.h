/*
 * Set-up and teardown wait for other ranks, so each runs on a thread of its own. That lets one thread start
 * or end several ranks, and a caller not wait at all. A communicator's errands run in the order of their
 * calls.
 */
#ifndef FERRY_NCCL_ERRAND_H
#define FERRY_NCCL_ERRAND_H

#include "base/clock.h"
#include "nccl/comm.h"

/* How long a caller waits for the other processes to let go of something too. */
#define FERRY_NCCL_PATIENCE_NS (3 * FERRY_SECOND)

/* The start of a block from malloc(), which holds the arguments too. */
struct ferry_nccl_errand {
    int (*run)(struct ferry_nccl_errand *errand);
    ncclComm_t comm;
    ncclComm_t child;   /* that it starts, or NULL; may be `comm` */
    ncclComm_t *answer; /* where the caller has that */
    bool is_awaited;    /* or else ncclCommGetAsyncError() tells */
    bool is_aside;      /* it keeps no order with the others */
    bool is_final;      /* it ends Ferry's communicator */

    /* With this it waits for the end of its group, and runs this instead if the group is dropped. */
    int (*drop)(struct ferry_nccl_errand *errand);

    /* Under the lock. */
    bool is_held, is_dropped;
    uint64_t deadline; /* of the caller's wait; 0 for none yet */
    uint64_t family;
    bool is_done, is_abandoned;
    struct ferry_error error;
    struct ferry_nccl_errand *next, *next_in_group;
};

/* Takes the errand and its child, even if it fails. ferry_nccl_errand_await() must follow a success. */
int ferry_nccl_errand_start(struct ferry_nccl_errand *errand);

/* For one that is held. */
void ferry_nccl_errand_release(struct ferry_nccl_errand *errand, bool drops);

/* FERRY_AGAIN if it is not to be awaited. After a failure the child is gone. */
int ferry_nccl_errand_await(struct ferry_nccl_errand *errand);

/* Makes a failure known before the errand's end, to its caller and to ncclCommGetAsyncError(). */
void ferry_nccl_errand_report(struct ferry_nccl_errand *errand, int status);

/* Around a step that may wait for something which the caller has yet to do, so its wait has a limit. */
int ferry_nccl_errand_bound(struct ferry_nccl_errand *errand, int (*step)(ferry_coll *coll));

/*
 * What is left needs the other ranks, and the caller need not see its end. It waits a while, so that a
 * program which goes on to reset its GPU finds nothing left; but not for a rank that it may have to end
 * itself.
 */
void ferry_nccl_errand_let_go(struct ferry_nccl_errand *errand);

void ferry_nccl_errand_await_asides(ncclComm_t comm);

#endif
