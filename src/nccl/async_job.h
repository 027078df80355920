/*
 * Set-up and teardown wait for other ranks, so each is an async job with a thread of its own. One thread can
 * then start or end several ranks, and a caller need not wait. A communicator's jobs run in the order of
 * their calls.
 */
#ifndef FERRY_NCCL_JOB_H
#define FERRY_NCCL_JOB_H

#include "base/clock.h"
#include "nccl/comm.h"

/* The longest that a caller waits for a teardown. */
#define FERRY_NCCL_PEER_WAIT_NS (3 * FERRY_SECOND)

/* The first member of a block from malloc(), which holds the job's arguments too. */
struct ferry_nccl_async_job {
    int (*run)(struct ferry_nccl_async_job *job);
    ncclComm_t comm;
    ncclComm_t child;   /* that the job starts, or NULL; may be `comm` */
    ncclComm_t *handle; /* the caller's handle of the child */
    bool is_awaited;    /* or else ncclCommGetAsyncError() tells */
    bool is_unordered;  /* it runs beside the communicator's other jobs */
    bool spares_comm;   /* its failure is only the child's */
    bool is_final;      /* it ends Ferry's communicator */

    /* If this is set, the job waits for the end of its group, and runs this if the group is dropped. */
    int (*drop)(struct ferry_nccl_async_job *job);

    /* Under the lock. */
    bool is_held, is_dropped;
    uint64_t deadline;     /* of the caller's wait; 0 for none yet */
    uint64_t patience_end; /* while it waits for a peer, when nobody waits for it any more; else 0 */
    bool is_frozen;        /* the process is exiting, so it never returns from that wait */
    bool awaits_unordered;
    uint64_t hash;
    bool is_done, is_abandoned;
    struct ferry_error error;
    struct ferry_nccl_async_job *next, *next_in_group;
};

/* Takes over the job and its child, even on failure. ferry_nccl_job_await() must follow a success. */
int ferry_nccl_job_start(struct ferry_nccl_async_job *job);

/* Lets a job that is held for its group go on. */
void ferry_nccl_job_release(struct ferry_nccl_async_job *job, bool drops);

/* FERRY_AGAIN if the job is not to be awaited. After a failure the child is gone. */
int ferry_nccl_job_await(struct ferry_nccl_async_job *job);

/* Reports a failure before the job's end, to its caller and to ncclCommGetAsyncError(). */
void ferry_nccl_job_report(struct ferry_nccl_async_job *job, int status);

/* Runs a step that may wait for the caller's next action, so the caller's wait for it is limited. */
int ferry_nccl_job_run_bounded(struct ferry_nccl_async_job *job, int (*step)(ferry_coll *coll));

/*
 * The rest of the job needs the other ranks, and the caller need not see its end. The caller still waits
 * while the job makes progress, in case the program resets its GPU next. It waits only a moment for a peer
 * that is still busy, and not at all for a rank that it may have to end itself. Call it on the job's own
 * thread.
 */
void ferry_nccl_job_limit_wait(struct ferry_nccl_async_job *job);

void ferry_nccl_await_unordered_jobs(ncclComm_t comm, uint64_t deadline);

/* The same for a final job, whose caller then waits no longer than it would for those jobs. */
void ferry_nccl_job_await_windows(struct ferry_nccl_async_job *job);

#endif
