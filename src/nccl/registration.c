/* Registering buffers. A window is a shared region, and a symmetric one is a team too. */

#include <stdlib.h>
#include <string.h>

#include "nccl/group.h"

/* ---- The communicator's list. Allocators register and deregister from any thread. ---- */

/* On success the caller holds the communicator. */
static int add_buffer(ncclComm_t comm, void *buff, size_t size, bool is_window,
                      struct ferry_nccl_buffer **added)
{
    static uintptr_t last_handle; /* under the lock */
    if (!buff || size == 0)
        return buff ? ferry_fail(FERRY_ERR_ARGUMENT, "size is 0") : ferry_fail_null("buff");
    const int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY);
    if (status != FERRY_OK)
        return status;
    const size_t parts = is_window ? (size_t)comm->size : 0;
    struct ferry_nccl_buffer *buffer = calloc(1, sizeof(*buffer) + parts * sizeof(*buffer->parts));
    if (!buffer) {
        ferry_nccl_comm_release(comm);
        return ferry_fail_memory("a registration");
    }
    buffer->base = buff;
    buffer->is_pending = is_window;
    pthread_mutex_lock(&ferry_nccl_lock);
    buffer->handle = (ncclWindow_t)(last_handle += sizeof(max_align_t));
    buffer->next = comm->buffers;
    *added = comm->buffers = buffer;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return FERRY_OK;
}

static int check_buffer(const struct ferry_nccl_buffer *buffer, int status_if_unknown)
{
    if (!buffer || buffer->is_deregistered)
        return ferry_fail(status_if_unknown,
                          "the handle is not from this communicator, or was deregistered before");
    return buffer->is_pending ? ferry_fail_usage("the window's registration has not finished") : FERRY_OK;
}

/* Invalidates the handle, and hands over a window unless the communicator's end will destroy that. */
static int remove_buffer(ncclComm_t comm, ncclWindow_t handle, struct ferry_nccl_buffer **window)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    struct ferry_nccl_buffer **link = ferry_nccl_comm_find_buffer(comm, handle);
    struct ferry_nccl_buffer *buffer = *link;
    const bool is_being_ended = comm->state == FERRY_NCCL_FINALIZED || comm->state == FERRY_NCCL_GONE;
    const int status = check_buffer(buffer, FERRY_ERR_UNSUPPORTED);
    if (status == FERRY_OK && buffer->region && is_being_ended) {
        buffer->is_deregistered = true;
    } else if (status == FERRY_OK) {
        *link = buffer->next;
        if (buffer->region)
            *window = buffer;
        else
            free(buffer);
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

int ferry_nccl_window_take(ncclComm_t comm, ncclWindow_t handle, struct ferry_nccl_buffer **window)
{
    if (!handle)
        return ferry_fail_null("the window");
    pthread_mutex_lock(&ferry_nccl_lock);
    *window = *ferry_nccl_comm_find_buffer(comm, handle);
    int status = check_buffer(*window, FERRY_ERR_ARGUMENT);
    if (status == FERRY_OK && !(*window)->region)
        status = ferry_fail(FERRY_ERR_ARGUMENT, "the handle is no window, or its registration has failed");
    if (status == FERRY_OK)
        (*window)->users++;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

static bool contains(const struct ferry_nccl_buffer *window, int rank, const void *data, size_t bytes)
{
    const uintptr_t offset = (uintptr_t)data - (uintptr_t)window->base;
    return window->region && offset < window->parts[rank].bytes &&
           bytes <= window->parts[rank].bytes - offset;
}

bool ferry_nccl_window_around(ncclComm_t comm, const void *data, size_t bytes, ferry_ref *ref,
                              uint64_t *offset)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const struct ferry_nccl_buffer *window = comm->buffers;
    while (window && !contains(window, comm->rank, data, bytes))
        window = window->next;
    if (window) {
        *ref = ferry_region_ref(window->region);
        *offset = (uintptr_t)data - (uintptr_t)window->base;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    return window != NULL;
}

/* ---- Registering ---- */

/* It is only a hint, from one rank, and Ferry's collectives take any memory as it is. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle)
{
    struct ferry_nccl_buffer *buffer = NULL;
    if (!handle)
        return RESULT_OF(ferry_fail_null("handle"));
    const int status = add_buffer(comm, buff, size, false, &buffer);
    *handle = buffer ? buffer->handle : NULL;
    if (status == FERRY_OK)
        ferry_nccl_comm_release(comm);
    return RESULT_OF(status);
}
NCCL_TWIN(ncclCommRegister);

struct window_job {
    struct ferry_nccl_async_job job;
    struct ferry_nccl_buffer *window;
    size_t size;
    bool is_symmetric;
    bool frees_window; /* which is in no list any more */
};

/* A team takes buffers of one size. */
static bool is_symmetric(const struct ferry_nccl_buffer *window, int size)
{
    for (int rank = 0; rank < size; rank++)
        if (!window->parts[rank].is_symmetric || window->parts[rank].bytes != window->parts[0].bytes)
            return false;
    return true;
}

/* Each step fails on all ranks or on none. */
static int make_window(struct ferry_nccl_async_job *job)
{
    const struct window_job *plan = (const struct window_job *)job;
    struct ferry_nccl_buffer *window = plan->window;
    ncclComm_t comm = job->comm;
    struct ferry_error error = {FERRY_OK, ""};
    struct ferry_nccl_window_part own;
    ferry_region *region = NULL;
    ferry_team *team = NULL;
    memset(&own, 0, sizeof(own)); /* the padding is sent too */
    own.bytes = plan->size;
    own.is_symmetric = plan->is_symmetric;
    ferry_error_keep(&error, ferry_allgather(comm->ferry, &own, window->parts, sizeof(own)));
    if (error.status == FERRY_OK)
        ferry_error_keep(&error, ferry_region_share(comm->ferry, window->base, plan->size, &region));
    if (error.status == FERRY_OK && is_symmetric(window, comm->size))
        ferry_error_keep(&error, ferry_coll_register(comm->coll, window->base, plan->size, &team));
    if (error.status != FERRY_OK)
        ferry_region_release(region);
    pthread_mutex_lock(&ferry_nccl_lock);
    window->region = error.status == FERRY_OK ? region : NULL;
    window->team = team;
    window->is_pending = false;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return ferry_error_raise(&error);
}

/* The handle stays, as one that is no window. */
static int drop_window(struct ferry_nccl_async_job *job)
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

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int flags)
{
    if (!win)
        return GROUPED_RESULT_OF(ferry_fail_null("win"));
    *win = NULL;
    struct ferry_nccl_buffer *window = NULL;
    int status = add_buffer(comm, buff, size, true, &window);
    if (status != FERRY_OK)
        return GROUPED_RESULT_OF(status);
    *win = window->handle;
    status = dispatch_copy(
        (struct window_job){{make_window, comm, .is_awaited = comm->is_blocking, .drop = drop_window},
                            window,
                            size,
                            .is_symmetric = flags & NCCL_WIN_COLL_SYMMETRIC});
    if (status != FERRY_OK && status != FERRY_AGAIN)
        *win = NULL;
    ferry_nccl_comm_release(comm);
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclCommWindowRegister);

/* ---- Deregistering ---- */

static void log_failure(int status)
{
    if (status != FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "while deregistering a window: %s", ferry_last_error());
}

/* A team or a region that is left after a failure is freed with the communicator. */
static int end_window(struct ferry_nccl_async_job *job)
{
    const struct window_job *plan = (const struct window_job *)job;
    struct ferry_nccl_buffer *window = plan->window;
    ferry_nccl_job_limit_wait(job);
    while (window->users > 0)
        ferry_sleep(200 * FERRY_US);
    for (int rank = 0; rank < job->comm->size; rank++)
        if (window->parts[rank].mapped)
            log_failure(ferry_region_unmap(window->region, rank));
    log_failure(ferry_team_destroy(window->team));
    log_failure(ferry_region_release(window->region));
    if (plan->frees_window)
        free(window);
    return FERRY_OK;
}

static int start_ending(ncclComm_t comm, struct ferry_nccl_buffer *window, bool is_deregistered)
{
    return dispatch_copy(
        (struct window_job){{end_window, comm, .is_awaited = is_deregistered, .is_unordered = true},
                            window,
                            .frees_window = is_deregistered});
}

static struct ferry_nccl_buffer *take_any_window(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    struct ferry_nccl_buffer *window = comm->buffers;
    while (window && (!window->region || window->is_ending))
        window = window->next;
    if (window)
        window->is_ending = true;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return window;
}

void ferry_nccl_end_windows(ncclComm_t comm)
{
    for (struct ferry_nccl_buffer *window; (window = take_any_window(comm));)
        if (start_ending(comm, window, false) != FERRY_AGAIN)
            ferry_comm_abort(comm->ferry);
}

static int deregister(ncclComm_t comm, ncclWindow_t handle)
{
    struct ferry_nccl_buffer *window = NULL;
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_STARTED);
    if (status != FERRY_OK)
        return status;
    status = handle ? remove_buffer(comm, handle, &window) : FERRY_OK;
    if (window && window->team)
        ferry_team_retire(window->team);
    if (window)
        status = start_ending(comm, window, true);
    /* The job itself never fails, so it has not started. */
    if (window && status != FERRY_OK) {
        pthread_mutex_lock(&ferry_nccl_lock);
        window->is_deregistered = true;
        window->next = comm->buffers;
        comm->buffers = window;
        pthread_mutex_unlock(&ferry_nccl_lock);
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
