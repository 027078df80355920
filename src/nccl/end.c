/* Ending a communicator. Ferry's teardown waits for other ranks and NCCL's does not, so it is a job. */
#include <stdlib.h>

#include "nccl/group.h"

static void log_failure(int status)
{
    if (status != FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "while ending an NCCL communicator: %s", ferry_last_error());
}

/* The wait for replays may cover the whole GPU, where a kernel may be waiting for the caller's next call. */
static int await_calls(struct ferry_nccl_async_job *job)
{
    if (!job->comm->coll)
        return FERRY_OK;
    const int status = ferry_coll_wait(job->comm->coll);
    return status == FERRY_OK ? ferry_nccl_job_run_bounded(job, ferry_coll_wait_replays) : status;
}

static void end_calls(struct ferry_nccl_async_job *job)
{
    ferry_nccl_comm_await_callers(job->comm);
    ferry_nccl_job_report(job, await_calls(job));
}

/* Calls that this rank's own abort has ended do not count as failed. */
static int status_of_calls(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const bool is_aborted = comm->is_aborted;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return comm->coll && !is_aborted ? ferry_coll_status(comm->coll) : FERRY_OK;
}

static void tear_down(struct ferry_nccl_async_job *job)
{
    ncclComm_t comm = job->comm;
    ferry_nccl_job_limit_wait(job);
    ferry_nccl_drop_grow_id(comm);
    ferry_nccl_monitor_stop(comm);
    ferry_nccl_end_windows(comm);
    ferry_nccl_job_await_windows(job);
    int status = ferry_coll_destroy(comm->coll);
    log_failure(status);
    if (status == FERRY_ERR_TIMEOUT) {
        ferry_comm_abort(comm->ferry);
        log_failure(ferry_coll_destroy(comm->coll));
    }
    pthread_mutex_lock(&ferry_nccl_lock);
    ferry_comm *ferry = comm->ferry;
    comm->ferry = NULL;
    comm->coll = NULL;
    pthread_mutex_unlock(&ferry_nccl_lock);
    log_failure(ferry_comm_destroy(ferry));
}

static int finalize(struct ferry_nccl_async_job *job)
{
    end_calls(job);
    ferry_nccl_job_report(job, status_of_calls(job->comm));
    tear_down(job);
    return FERRY_OK;
}

/* Programs destroy a communicator because it has failed, so that failure is only logged here. */
static int destroy(struct ferry_nccl_async_job *job)
{
    end_calls(job);
    if (status_of_calls(job->comm) != FERRY_OK)
        ferry_log(FERRY_LOG_WARN, "destroying an NCCL communicator on which a call has failed: %s",
                  ferry_last_error());
    tear_down(job);
    pthread_mutex_lock(&ferry_nccl_lock);
    ferry_nccl_comm_retire(job->comm);
    pthread_mutex_unlock(&ferry_nccl_lock);
    return FERRY_OK;
}

static int dispatch_copy(struct ferry_nccl_async_job plan)
{
    struct ferry_nccl_async_job *job = malloc(sizeof(*job));
    if (!job)
        return ferry_fail_memory("ending a communicator");
    *job = plan;
    return ferry_nccl_dispatch(job);
}

/* Of two threads that end it at once, one is refused. `before` gets the state that it had. */
static int change_state(ncclComm_t comm, unsigned from, unsigned to, unsigned *before)
{
    int status = ferry_nccl_comm_hold(comm, from);
    if (status != FERRY_OK)
        return status;
    pthread_mutex_lock(&ferry_nccl_lock);
    *before = comm->state;
    if (*before & from)
        comm->state = to;
    else
        status = ferry_fail(FERRY_ERR_ARGUMENT, "another thread is ending the communicator");
    pthread_mutex_unlock(&ferry_nccl_lock);
    ferry_nccl_comm_release(comm);
    return status;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    unsigned before = 0;
    if (!comm)
        return ncclSuccess;
    int status =
        change_state(comm, FERRY_NCCL_READY | FERRY_NCCL_EVEN_SUSPENDED, FERRY_NCCL_FINALIZED, &before);
    if (status == FERRY_OK)
        status = dispatch_copy(
            (struct ferry_nccl_async_job){finalize, comm, .is_awaited = comm->is_blocking, .is_final = true});
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclCommFinalize);

static int end(ncclComm_t comm, bool aborts)
{
    struct ferry_nccl_async_job plan = {destroy, comm, .is_awaited = true, .is_final = true};
    unsigned before = 0;
    if (!comm)
        return FERRY_OK;
    const int status = change_state(comm, FERRY_NCCL_ANY_STATE, FERRY_NCCL_GONE, &before);
    if (status != FERRY_OK)
        return status;
    /* Its kernels may be queued behind others that wait for ever, so that wait has a limit too. */
    if (aborts || before == FERRY_NCCL_STARTING) {
        plan.deadline = ferry_deadline(FERRY_NCCL_PEER_WAIT_NS);
        ferry_nccl_comm_cancel(comm);
    } else if (before == FERRY_NCCL_FINALIZED && comm->jobs > 0) {
        plan.deadline = ferry_deadline(0);
    }
    return dispatch_copy(plan);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    return GROUPED_RESULT_OF(end(comm, false));
}
NCCL_TWIN(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    return GROUPED_RESULT_OF(end(comm, true));
}
NCCL_TWIN(ncclCommAbort);

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (!comm)
        return ncclSuccess;
    int status =
        flags == 0 ? ferry_nccl_comm_hold(comm, FERRY_NCCL_READY | FERRY_NCCL_EVEN_SUSPENDED)
                   : ferry_fail(FERRY_ERR_ARGUMENT, "revokeFlags is %d; allowed: NCCL_REVOKE_DEFAULT", flags);
    if (status != FERRY_OK)
        return GROUPED_RESULT_OF(status);
    ferry_nccl_comm_revoke(comm);
    status = dispatch_copy((struct ferry_nccl_async_job){await_calls, comm, .is_awaited = comm->is_blocking});
    ferry_nccl_comm_release(comm);
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclCommRevoke);
