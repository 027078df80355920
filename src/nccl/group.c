#include "nccl/group.h"

#include <stdlib.h>

#include "base/fork.h"
#include "nccl/coll_config.h"

struct group {
    unsigned depth;
    struct ferry_nccl_operation *operations;
    size_t count, capacity;
    struct ferry_nccl_async_job *jobs;
    struct ferry_error error;
};

static _Thread_local struct group own_group;

/* What the group holds is the parent's to launch. */
FERRY_IN_FORKED_CHILD(forget_group)
{
    own_group = (struct group){.depth = 0};
}

static int defer(struct group *group, const struct ferry_nccl_operation *operation)
{
    if (group->count == group->capacity) {
        const size_t capacity = group->capacity > 0 ? 2 * group->capacity : 8;
        struct ferry_nccl_operation *grown = realloc(group->operations, capacity * sizeof(*grown));
        if (!grown)
            return ferry_fail_memory("a group");
        group->operations = grown;
        group->capacity = capacity;
    }
    group->operations[group->count++] = *operation;
    return FERRY_OK;
}

int ferry_nccl_submit(struct ferry_nccl_operation *operation)
{
    struct group *group = &own_group;
    int status = group->depth > 0 ? ferry_nccl_check(operation) : ferry_nccl_record_launches(operation, 1);
    if (status == FERRY_OK)
        status = group->depth > 0 ? defer(group, operation) : ferry_nccl_launch_one(operation);
    if (group->depth == 0 || status != FERRY_OK)
        ferry_nccl_comm_release(operation->comm);
    return status;
}

int ferry_nccl_dispatch(struct ferry_nccl_async_job *job)
{
    struct group *group = &own_group;
    job->is_held = job->drop && group->depth > 0;
    const int status = ferry_nccl_job_start(job);
    if (status != FERRY_OK || group->depth == 0)
        return status == FERRY_OK ? ferry_nccl_job_await(job) : status;
    job->next_in_group = group->jobs;
    group->jobs = job;
    return FERRY_OK;
}

int ferry_nccl_group_record(int status)
{
    if (status != FERRY_OK && own_group.depth > 0)
        ferry_error_keep(&own_group.error, status);
    return status;
}

void ferry_nccl_group_start(void)
{
    own_group.depth++;
}

/* A rank whose call was refused never comes, so the others of its group are not left to wait for it. */
static void release_jobs(const struct group *group, bool is_dropped)
{
    for (struct ferry_nccl_async_job *job = group->jobs; job; job = job->next_in_group) {
        if (job->drop)
            ferry_nccl_job_release(job, is_dropped);
        else if (is_dropped && job->child == job->comm)
            ferry_nccl_comm_cancel(job->child);
    }
}

static int launch(const struct group *group)
{
    const int status = ferry_nccl_record_launches(group->operations, group->count);
    return status == FERRY_OK ? ferry_nccl_launch_all(group->operations, group->count) : status;
}

int ferry_nccl_group_end_or_estimate(float *microseconds)
{
    struct group *group = &own_group;
    bool is_in_progress = false;
    if (group->depth == 0)
        return ferry_fail_usage("this thread has started no group");
    if (--group->depth > 0)
        return FERRY_OK;
    release_jobs(group, group->error.status != FERRY_OK);
    if (group->error.status == FERRY_OK && microseconds)
        *microseconds = ferry_nccl_estimate(group->operations, group->count);
    else if (group->error.status == FERRY_OK && group->count > 0)
        ferry_error_keep(&group->error, launch(group));
    for (size_t i = 0; i < group->count; i++)
        ferry_nccl_comm_release(group->operations[i].comm);
    free(group->operations);
    group->operations = NULL;
    group->count = group->capacity = 0;
    for (struct ferry_nccl_async_job *job; (job = group->jobs);) {
        group->jobs = job->next_in_group;
        const int status = ferry_nccl_job_await(job);
        is_in_progress |= status == FERRY_AGAIN;
        ferry_error_keep(&group->error, status == FERRY_AGAIN ? FERRY_OK : status);
    }
    const int status = ferry_error_raise(&group->error);
    group->error.status = FERRY_OK;
    return status == FERRY_OK && is_in_progress ? FERRY_AGAIN : status;
}

int ferry_nccl_group_end(void)
{
    return ferry_nccl_group_end_or_estimate(NULL);
}

ncclResult_t ncclGroupStart(void)
{
    ferry_nccl_group_start();
    return ncclSuccess;
}
NCCL_TWIN(ncclGroupStart);

ncclResult_t ncclGroupEnd(void)
{
    return RESULT_OF(ferry_nccl_group_end());
}
NCCL_TWIN(ncclGroupEnd);
