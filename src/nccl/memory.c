/* Allocating and registering buffers. A window is a team, whose ranks work in each other's memory. */

#include <stdlib.h>

#include "nccl/group.h"
#include "nccl/settings.h"

ncclResult_t ncclMemAlloc(void **pointer, size_t size)
{
    struct ferry_nccl_settings settings;
    if (!pointer)
        return RESULT_OF(ferry_fail_null("ptr"));
    *pointer = NULL;
    int status = ferry_nccl_read_settings(NULL, &settings);
    if (status != FERRY_OK || size == 0)
        return RESULT_OF(status);
    const int gpu = (int)settings.options.gpu;
    status = ferry_alloc_on(gpu, gpu >= 0 ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, size, pointer);
    return RESULT_OF(status == FERRY_ERR_MEMORY && gpu >= 0 ? FERRY_ERR_CUDA : status);
}
NCCL_TWIN(ncclMemAlloc);

ncclResult_t ncclMemFree(void *pointer)
{
    if (ferry_free(pointer) != FERRY_OK)
        return RESULT_OF(
            ferry_fail(FERRY_ERR_ARGUMENT, "%p is not from ncclMemAlloc, or was freed before", pointer));
    return ncclSuccess;
}
NCCL_TWIN(ncclMemFree);

/* ---- The communicator's list. Allocators register and deregister from any thread. ---- */

/* On success the caller holds the communicator. */
static int add_buffer(ncclComm_t comm, const void *buff, size_t size, struct ferry_nccl_buffer **added)
{
    static uintptr_t last_handle; /* under the lock */
    if (!buff || size == 0)
        return buff ? ferry_fail(FERRY_ERR_ARGUMENT, "size is 0") : ferry_fail_null("buff");
    struct ferry_nccl_buffer *buffer = calloc(1, sizeof(*buffer));
    const int status =
        buffer ? ferry_nccl_comm_hold(comm, FERRY_NCCL_READY) : ferry_fail_memory("a registration");
    if (status != FERRY_OK) {
        free(buffer);
        return status;
    }
    pthread_mutex_lock(&ferry_nccl_lock);
    buffer->handle = (ncclWindow_t)(last_handle += sizeof(max_align_t));
    buffer->next = comm->buffers;
    *added = comm->buffers = buffer;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return FERRY_OK;
}

/* Invalidates the handle, and returns its team unless the communicator's end will destroy that. */
static int remove_buffer(ncclComm_t comm, ncclWindow_t handle, ferry_team **team)
{
    int status = FERRY_OK;
    pthread_mutex_lock(&ferry_nccl_lock);
    struct ferry_nccl_buffer **link = &comm->buffers;
    while (*link && (*link)->handle != handle)
        link = &(*link)->next;
    struct ferry_nccl_buffer *buffer = *link;
    if (!buffer || buffer->is_deregistered) {
        status = ferry_fail_usage("the handle is not from this communicator, or was deregistered before");
    } else if (buffer->is_pending) {
        status = ferry_fail_usage("the window's registration has not finished");
    } else if (buffer->team && !(comm->state & (FERRY_NCCL_READY | FERRY_NCCL_REVOKED))) {
        buffer->is_deregistered = true;
    } else {
        *link = buffer->next;
        *team = buffer->team;
        free(buffer);
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

/* ---- Registering ---- */

/* It is only a hint, from one rank, and Ferry's collectives take any memory as it is. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle)
{
    struct ferry_nccl_buffer *buffer = NULL;
    if (!handle)
        return RESULT_OF(ferry_fail_null("handle"));
    const int status = add_buffer(comm, buff, size, &buffer);
    *handle = buffer ? buffer->handle : NULL;
    if (status == FERRY_OK)
        ferry_nccl_comm_release(comm);
    return RESULT_OF(status);
}
NCCL_TWIN(ncclCommRegister);

struct window_job {
    struct ferry_nccl_async_job job;
    struct ferry_nccl_buffer *window;
    void *buff;
    size_t size;
    ferry_team *team;
};

static int make_team(struct ferry_nccl_async_job *job)
{
    struct window_job *plan = (struct window_job *)job;
    const int status = ferry_coll_register(job->comm->coll, plan->buff, plan->size, &plan->team);
    pthread_mutex_lock(&ferry_nccl_lock);
    plan->window->team = plan->team;
    plan->window->is_pending = false;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

/* The handle stays, as one without a team. */
static int drop_team(struct ferry_nccl_async_job *job)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    ((struct window_job *)job)->window->is_pending = false;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return FERRY_OK;
}

static int dispatch_copy(struct window_job plan)
{
    struct window_job *job = malloc(sizeof(*job));
    if (!job)
        return ferry_fail_memory("a window");
    *job = plan;
    return ferry_nccl_dispatch(&job->job);
}

/* Without the flag the ranks' sizes may differ, so there is no team. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int flags)
{
    if (!win)
        return GROUPED_RESULT_OF(ferry_fail_null("win"));
    *win = NULL;
    struct ferry_nccl_buffer *window = NULL;
    int status = add_buffer(comm, buff, size, &window);
    if (status != FERRY_OK)
        return GROUPED_RESULT_OF(status);
    *win = window->handle;
    if (flags & NCCL_WIN_COLL_SYMMETRIC) {
        window->is_pending = true;
        status = dispatch_copy((struct window_job){
            {make_team, comm, .is_awaited = comm->is_blocking, .drop = drop_team}, window, buff, size, NULL});
    }
    if (status != FERRY_OK && status != FERRY_AGAIN)
        *win = NULL;
    ferry_nccl_comm_release(comm);
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclCommWindowRegister);

/* ---- Deregistering ---- */

/* A team that is left after a failure is freed with the communicator. */
static int end_team(struct ferry_nccl_async_job *job)
{
    ferry_nccl_job_limit_wait(job);
    if (ferry_team_destroy(((struct window_job *)job)->team) != FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "while deregistering a window: %s", ferry_last_error());
    return FERRY_OK;
}

static ferry_team *take_any_team(ncclComm_t comm)
{
    ferry_team *team = NULL;
    pthread_mutex_lock(&ferry_nccl_lock);
    for (struct ferry_nccl_buffer *buffer = comm->buffers; buffer && !team; buffer = buffer->next) {
        team = buffer->team;
        buffer->team = NULL;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    return team;
}

void ferry_nccl_end_windows(ncclComm_t comm)
{
    for (ferry_team *team; (team = take_any_team(comm));)
        if (dispatch_copy((struct window_job){{end_team, comm, .is_unordered = true}, .team = team}) !=
            FERRY_AGAIN)
            ferry_comm_abort(comm->ferry);
}

static int deregister(ncclComm_t comm, ncclWindow_t handle)
{
    ferry_team *team = NULL;
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_STARTED);
    if (status != FERRY_OK)
        return status;
    status = handle ? remove_buffer(comm, handle, &team) : FERRY_OK;
    if (team) {
        ferry_team_retire(team);
        status = dispatch_copy(
            (struct window_job){{end_team, comm, .is_awaited = true, .is_unordered = true}, .team = team});
    }
    ferry_nccl_comm_release(comm);
    return status;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    return RESULT_OF(deregister(comm, handle));
}
NCCL_TWIN(ncclCommDeregister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win)
{
    return GROUPED_RESULT_OF(deregister(comm, win));
}
NCCL_TWIN(ncclCommWindowDeregister);
