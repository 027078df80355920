#include "transport/net/ucx/worker.h"

#include <stdlib.h>
#include <string.h>

/* Not all that UCX puts off makes its descriptor ready, so even a sleeping thread looks now and then. */
#define BUSY_SLEEP_NS (2 * FERRY_MS)
#define IDLE_SLEEP_NS (250 * FERRY_MS)

static bool progress(struct ferry_progress_thread *thread)
{
    struct ferry_ucx_worker *worker = (struct ferry_ucx_worker *)thread;
    const bool moved = ferry_ucp.worker_progress(worker->handle) > 0;
    ferry_ucx_mail_settle(&worker->office.debt, !moved);
    return moved;
}

static uint64_t arm(struct ferry_progress_thread *thread)
{
    const ucs_status_t armed = ferry_ucp.worker_arm(((struct ferry_ucx_worker *)thread)->handle);
    return armed == UCS_ERR_BUSY ? 0 : thread->busy || armed != UCS_OK ? BUSY_SLEEP_NS : IDLE_SLEEP_NS;
}

/* On the thread, so that UCX's own threads inherit its blocked signals and its place. */
static int open_worker(void *argument)
{
    static const struct ferry_progress_ops ops = {progress, arm};
    struct ferry_ucx_worker *worker = argument;
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ferry_ucx_capture_log();
    int status = worker->side == FERRY_UCX_GPU ? ferry_gpu_adopt_thread(worker->host->gpu) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_ucx_context_open(&worker->context, worker->host, worker->side);
    if (status != FERRY_OK)
        return status;
    ucs_status_t made = ferry_ucp.worker_create(worker->context.handle, &params, &worker->handle);
    if (made == UCS_OK)
        made = ferry_ucx_mail_expect(worker->handle, &worker->office);
    if (made == UCS_OK)
        made = ferry_ucp.worker_get_efd(worker->handle, &worker->thread.events);
    if (made == UCS_OK)
        made = ferry_ucp.worker_query(worker->handle, &attributes);
    if (made != UCS_OK)
        return ferry_ucx_fail(made, "cannot make a UCX worker on %s", worker->context.devices);
    worker->thread.ops = &ops;
    worker->address = attributes.address;
    worker->address_bytes = attributes.address_length;
    return FERRY_OK;
}

static int close_worker(void *argument)
{
    struct ferry_ucx_worker *worker = argument;
    if (worker->address)
        ferry_ucp.worker_release_address(worker->handle, worker->address);
    ferry_progress_drain(&worker->thread);
    if (worker->handle)
        ferry_ucp.worker_destroy(worker->handle);
    ferry_ucx_context_close(&worker->context);
    return FERRY_OK;
}

int ferry_ucx_worker_start(const struct ferry_transport_host *host, enum ferry_ucx_side side,
                           struct ferry_ucx_worker **worker)
{
    struct ferry_ucx_worker *made = aligned_alloc(alignof(struct ferry_ucx_worker), sizeof(*made));
    struct ferry_error opening = {FERRY_OK, ""};
    if (!made)
        return ferry_fail_memory("UCX's thread");
    memset(made, 0, sizeof(*made));
    made->host = host;
    made->side = side;
    const int status = ferry_progress_start(
        &made->thread, side == FERRY_UCX_GPU ? "ferry-ucx-gpu" : "ferry-ucx", host->backoff_config);
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    ferry_error_keep(&opening, ferry_progress_call(&made->thread, open_worker, made));
    if (opening.status == FERRY_OK)
        *worker = made;
    else
        ferry_ucx_worker_destroy(made);
    return ferry_error_raise(&opening);
}

void ferry_ucx_worker_destroy(struct ferry_ucx_worker *worker)
{
    ferry_progress_end(&worker->thread, close_worker, worker);
    free(worker);
}
