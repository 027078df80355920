/* Suspends and resumes, which are jobs since they wait for all ranks, and the memory statistics. */
#include <stdlib.h>

#include <ferry/suspend.h>

#include "nccl/group.h"

/* Calls are refused from ncclCommSuspend() on, until its job has failed or a resume has succeeded. */
static int conclude(struct ferry_nccl_async_job *job, int status)
{
    ncclComm_t comm = job->comm;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    pthread_mutex_lock(&ferry_nccl_lock);
    comm->is_suspended = ferry_comm_check_resumed(comm->ferry) != FERRY_OK;
    comm->may_retry = status != FERRY_OK && !job->is_awaited && !comm->has_failed;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return ferry_error_raise(&error);
}

/*
 * Ferry refuses while a window is half deregistered. After the barrier even a late rank has begun its
 * deregistrations, so those that all ranks have made end promptly.
 */
static int run(struct ferry_nccl_async_job *job, int (*call)(ferry_comm *comm))
{
    ferry_nccl_comm_await_callers(job->comm);
    if (!job->comm->ferry)
        return ferry_fail(FERRY_ERR_ARGUMENT, "another thread has ended the communicator");
    const int status = ferry_barrier(job->comm->ferry);
    if (status != FERRY_OK)
        return conclude(job, status);
    ferry_nccl_await_unordered_jobs(job->comm, ferry_deadline(FERRY_NCCL_PEER_WAIT_NS));
    return conclude(job, call(job->comm->ferry));
}

static int suspend(struct ferry_nccl_async_job *job)
{
    return run(job, ferry_comm_suspend);
}

static int resume(struct ferry_nccl_async_job *job)
{
    return run(job, ferry_comm_resume);
}

static int drop(struct ferry_nccl_async_job *job)
{
    return conclude(job, FERRY_OK);
}

/* The failure of an earlier try is no longer the communicator's asynchronous error. */
static int begin(ncclComm_t comm, bool suspends)
{
    int status = FERRY_OK;
    pthread_mutex_lock(&ferry_nccl_lock);
    if (comm->is_suspended == suspends) {
        status = ferry_fail_usage("the communicator is %s", suspends ? "suspended already" : "not suspended");
    } else {
        comm->is_suspended = true;
        comm->has_failed = comm->has_failed && !comm->may_retry;
        comm->may_retry = false;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

/* The job waits for the communicator's callers, so this one lets go of it before it waits for the job. */
static int dispatch(ncclComm_t comm, bool suspends)
{
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY | FERRY_NCCL_EVEN_SUSPENDED);
    if (status != FERRY_OK)
        return status;
    struct ferry_nccl_async_job *job = malloc(sizeof(*job));
    status = job ? begin(comm, suspends) : ferry_fail_memory("suspending or resuming a communicator");
    ferry_nccl_comm_release(comm);
    if (status != FERRY_OK || !job) {
        free(job);
        return status;
    }
    *job = (struct ferry_nccl_async_job){suspends ? suspend : resume, comm, .is_awaited = comm->is_blocking,
                                         .drop = drop};
    status = ferry_nccl_dispatch(job);
    /* The job may never have started. */
    if (suspends && status != FERRY_OK && status != FERRY_AGAIN)
        comm->is_suspended = false;
    return status;
}

/* As in NCCL, other flags are ignored, and without NCCL_SUSPEND_MEM there is nothing to do. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    if (flags & NCCL_SUSPEND_MEM)
        return GROUPED_RESULT_OF(dispatch(comm, true));
    const int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY | FERRY_NCCL_EVEN_SUSPENDED);
    if (status == FERRY_OK)
        ferry_nccl_comm_release(comm);
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm)
{
    return GROUPED_RESULT_OF(dispatch(comm, false));
}
NCCL_TWIN(ncclCommResume);

static int read_stat(ferry_comm *ferry, ncclCommMemStat_t stat, uint64_t *value)
{
    ferry_comm_memory memory;
    if ((unsigned)stat > ncclStatGpuMemTotal)
        return ferry_fail(FERRY_ERR_ARGUMENT, "stat is %d, which is no ncclCommMemStat_t", (int)stat);
    const int status = ferry_comm_memory_query(ferry, &memory);
    if (status != FERRY_OK)
        return status;
    const uint64_t values[] = {[ncclStatGpuMemSuspend] = memory.suspendable_bytes,
                               [ncclStatGpuMemSuspended] = memory.is_suspended != 0,
                               [ncclStatGpuMemPersist] = memory.persistent_bytes,
                               [ncclStatGpuMemTotal] = memory.suspendable_bytes + memory.persistent_bytes};
    *value = values[stat];
    return FERRY_OK;
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value)
{
    int status = value ? ferry_nccl_comm_hold(comm, FERRY_NCCL_CONNECTED) : ferry_fail_null("value");
    if (status != FERRY_OK)
        return RESULT_OF(status);
    status = read_stat(comm->ferry, stat, value);
    ferry_nccl_comm_release(comm);
    return RESULT_OF(status);
}
NCCL_TWIN(ncclCommMemStats);
