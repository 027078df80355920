/* GPUs within a node or an NVLink fabric. Data goes by the copy thread, a bare signal by a CPU store. */
#include <stdlib.h>
#include <string.h>

#include "device/driver_use.h"
#include "transport/mapped/copy_thread.h"

struct ipc_state {
    struct ferry_copy_thread *copy_thread;
    int gpu;
};

struct ipc_link {
    struct ferry_link link;
    struct ferry_copy_policy policy;
    struct ipc_state state;
    char apart[64]; /* the copy thread reads what is above, and the proxy writes what is below */
    struct ferry_op_queue in_flight;
    bool was_refused; /* its last op */
    uint64_t stalls_seen;
};

static int ipc_start(const struct ferry_transport_host *host, void **state)
{
    if (host->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this rank has no GPU");
    struct ipc_state *ipc = malloc(sizeof(*ipc));
    if (!ipc)
        return ferry_fail_memory("cuda_ipc");
    ipc->gpu = host->gpu;
    int status = ferry_copy_thread_start(host, &ipc->copy_thread);
    if (status == FERRY_OK)
        *state = ipc;
    else
        free(ipc);
    return status;
}

static void ipc_stop(void *state)
{
    struct ipc_state *ipc = state;
    ferry_copy_thread_stop(ipc->copy_thread);
    free(ipc);
}

static int ipc_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                       struct ferry_link **link)
{
    struct ipc_link *ipc = calloc(1, sizeof(*ipc));
    if (!ipc)
        return ferry_fail_memory("a connection");
    ipc->state = *(struct ipc_state *)state;
    ipc->policy =
        ferry_copy_thread_policy(ipc->state.copy_thread, strcmp(here->gpu_uuid, there->gpu_uuid) == 0);
    ipc->link.copies_by_kernel = ipc->policy.kernel_use != FERRY_KERNEL_FOR_NOTHING;
    ipc->link.longest_in_run = ipc->link.copies_by_kernel ? FERRY_LIST_SLICE : 0;
    ipc->link.reaches_only_gpu = !ferry_token_equal(here->node, there->node);
    /* What joins two nodes is NVLink, which has them. */
    ipc->link.lacks_atomics = !ipc->policy.same_gpu && !ipc->link.reaches_only_gpu &&
                              !ferry_gpu_has_peer_atomics(ipc->state.gpu, there->gpu_uuid);
    ipc->link.multicast_sources = ferry_copy_thread_multicast_sources(ipc->state.copy_thread);
    *link = &ipc->link;
    return FERRY_OK;
}

static int ipc_attach(struct ferry_link *link, const struct ferry_mem_handle *mem_handle,
                      const struct ferry_segment_source *segment_source, struct ferry_memory *memory)
{
    if (link->reaches_only_gpu && mem_handle->bytes > 0 && mem_handle->buffer.type != FERRY_TYPE_VMM)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "another node can map only VMM memory with a fabric handle, such as ferry_alloc's");
    return ferry_memory_attach(mem_handle, segment_source, ((struct ipc_link *)link)->state.gpu, memory);
}

/* A run has one place in the queue, so it must not take a driver call for each piece. */
static bool ipc_takes_run(const struct ferry_link *link, const struct ferry_op *first, bool is_signalled)
{
    (void)is_signalled;
    return ferry_goes_by_kernel(((const struct ipc_link *)link)->policy, ferry_end_of(first->to),
                                ferry_end_of(first->from));
}

static int ipc_submit(struct ferry_link *link, struct ferry_op *op)
{
    struct ipc_link *ipc = (struct ipc_link *)link;
    ipc->was_refused = !ferry_copy_thread_add(ipc->state.copy_thread, link, ipc->policy, op);
    if (ipc->was_refused)
        return FERRY_AGAIN;
    ferry_op_queue_push(&ipc->in_flight, op);
    return FERRY_IN_FLIGHT;
}

static bool ipc_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct ipc_link *ipc = (struct ipc_link *)link;
    ferry_copy_thread_kick(ipc->state.copy_thread);
    while (ipc->in_flight.first &&
           ferry_copy_thread_has_finished(ipc->state.copy_thread, ipc->in_flight.first))
        ferry_op_queue_push(completed, ferry_op_queue_pop(&ipc->in_flight));
    if (!completed->first && (ipc->in_flight.first || ipc->was_refused))
        ferry_copy_thread_watch(ipc->state.copy_thread, &ipc->stalls_seen, &link->stall);
    return completed->first != NULL;
}

const struct ferry_transport ferry_cuda_ipc_transport = {
    .name = "cuda_ipc",
    .capabilities = FERRY_CAP_ORDERED | FERRY_CAP_GPU_MEMORY | FERRY_CAP_MAPS | FERRY_CAP_STRIDES |
                    FERRY_CAP_NVLINK_FABRIC,
    .start = ipc_start,
    .stop = ipc_stop,
    .connect = ipc_connect,
    .attach = ipc_attach,
    .takes_run = ipc_takes_run,
    .submit = ipc_submit,
    .progress = ipc_progress,
};

FERRY_USES_DRIVER(ferry_cuda_ipc_transport, FERRY_DRIVER_FOR_ALL_MEMORY)
