/*
 * The UCX back end: its workers, its registered memory and its tables. On an RDMA network, ops go by RMA.
 * Over TCP they go as messages, because UCX's emulation of RMA aborts the target if the poster dies
 * meanwhile, and spends two system calls on each small put.
 */
#include <stdio.h>

#include "base/fork.h"
#include "transport/net/nics.h"
#include "transport/net/ucx/worker.h"

/* A message fits in one TCP segment with this much to spare, so UCX need not reassemble it. */
enum { HEADER_ROOM = 1 << 10 };

/* Not all of UCX's pending work makes its descriptor ready, so even a sleeping thread polls now and then. */
#define BUSY_SLEEP_NS (2 * FERRY_MS)
#define IDLE_SLEEP_NS (250 * FERRY_MS)

static atomic_int workers;
static bool is_inherited;

/* UCX would go on using the parent's event thread, and add the child's sockets to the parent's epoll set. */
FERRY_IN_FORKED_CHILD(disown_ucx)
{
    is_inherited = workers > 0;
}

/* ---- Workers ---- */

static bool progress(struct ferry_progress_thread *thread)
{
    return ferry_ucp.worker_progress(((struct ferry_ucx_worker *)thread)->handle) > 0;
}

static uint64_t arm(struct ferry_progress_thread *thread)
{
    const ucs_status_t armed = ferry_ucp.worker_arm(((struct ferry_ucx_worker *)thread)->handle);
    return armed == UCS_ERR_BUSY ? 0 : thread->busy || armed != UCS_OK ? BUSY_SLEEP_NS : IDLE_SLEEP_NS;
}

static ucs_status_t receive(void *ctx, const void *header, size_t header_bytes, void *payload, size_t bytes,
                            const ucp_am_recv_param_t *details)
{
    const bool is_eager = !(details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    ferry_am_receive(ctx, header, is_eager ? header_bytes : 0, payload, bytes);
    return UCS_OK;
}

static int prepare_gpu_thread(const struct ferry_am_iface *iface)
{
    /* The older protocols take the target of an emulated put for host memory, and crash. */
    if (!ferry_ucx_is_at_least(16))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX can move it only from 1.16 on");
    /* No waiting kernel can take over such a copy. Over TCP, the target also aborts if the poster dies. */
    if (iface->host.options->gpu_direct == FERRY_AUTO)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX may copy it through the CUDA driver, which can stall");
    return ferry_am_use_gpu(&iface->host);
}

static void describe(struct ferry_am_iface *iface, const struct ferry_ucx_context *context)
{
    iface->traits = (struct ferry_am_traits){.max_payload = context->segment_bytes - HEADER_ROOM,
                                             .has_rma = !context->has_only_tcp};
    /* UCX's own messages differ between releases, and it aborts on what it cannot read. */
    snprintf(iface->traits.name, sizeof(iface->traits.name), "UCX %u.%u", ferry_ucp.major, ferry_ucp.minor);
    snprintf(iface->state.description, sizeof(iface->state.description), "%s.%u on %s", iface->traits.name,
             ferry_ucp.patch, context->devices);
    /* UCX's new protocols have no atomics in the error mode PEER. */
    iface->does_adds =
        iface->host.options->nic_atomics == 1 && (context->has_only_tcp || !ferry_ucx_is_at_least(16));
}

static int open_worker(struct ferry_am_ctx *ctx)
{
    struct ferry_ucx_worker *worker = (struct ferry_ucx_worker *)ctx;
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SINGLE};
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = FERRY_UCX_AM_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = receive,
        .arg = ctx};
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    workers++;
    ferry_ucx_capture_log();
    int status = ctx->side == FERRY_AM_GPU ? prepare_gpu_thread(ctx->iface) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_ucx_context_open(&worker->context, &ctx->iface->host, ctx->side);
    if (status != FERRY_OK)
        return status;
    ucs_status_t made = ferry_ucp.worker_create(worker->context.handle, &params, &worker->handle);
    if (made == UCS_OK)
        made = ferry_ucp.worker_set_am_recv_handler(worker->handle, &handler);
    if (made == UCS_OK)
        made = ferry_ucp.worker_get_efd(worker->handle, &ctx->thread.events);
    if (made == UCS_OK)
        made = ferry_ucp.worker_query(worker->handle, &attributes);
    if (made != UCS_OK)
        return ferry_ucx_fail(made, "cannot make a UCX worker on %s", worker->context.devices);
    ctx->nic = worker->context.devices;
    ctx->address = worker->address = attributes.address;
    ctx->address_bytes = attributes.address_length;
    ctx->max_rma_bytes = UINT64_MAX;
    ctx->max_rma_segments = 1;
    ctx->calls_cuda = ctx->side == FERRY_AM_GPU;
    if (ctx->side == FERRY_AM_HOST)
        describe(ctx->iface, &worker->context);
    else /* UCX treats a pool's memory as managed, and older releases do not know VMM memory. */
        ctx->iface->gpu_types =
            1U << FERRY_TYPE_PLAIN | (ferry_ucx_is_at_least(18) ? 1U << FERRY_TYPE_VMM : 0);
    return FERRY_OK;
}

static void close_worker(struct ferry_am_ctx *ctx)
{
    struct ferry_ucx_worker *worker = (struct ferry_ucx_worker *)ctx;
    if (worker->address)
        ferry_ucp.worker_release_address(worker->handle, worker->address);
    ferry_progress_drain(&ctx->thread);
    if (worker->handle)
        ferry_ucp.worker_destroy(worker->handle);
    if (worker->context.handle)
        ferry_ucp.cleanup(worker->context.handle);
    workers--;
}

/* ---- Memory ---- */

static int register_memory(struct ferry_am_mr *mr, struct ferry_blob *rkey)
{
    ucp_context_h context = ((struct ferry_ucx_worker *)mr->ctx)->context.handle;
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE |
                      (mr->memory.read_only ? UCP_MEM_MAP_PARAM_FIELD_PROT : 0),
        .address = mr->memory.base,
        .length = mr->memory.bytes,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ,
        .memory_type = mr->is_on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
    ucp_mem_h handle = NULL;
    void *packed = NULL;
    size_t bytes = 0;
    if (!rkey)
        return FERRY_OK;
    ucs_status_t made = ferry_ucp.mem_map(context, &params, &handle);
    if (made != UCS_OK)
        return ferry_ucx_fail(made, "UCX cannot register %zu bytes with %s (see ulimit -l)", params.length,
                              mr->ctx->nic);
    mr->handle = mr->local_handle = handle;
    made = ferry_ucp.rkey_pack(context, handle, &packed, &bytes);
    if (made != UCS_OK)
        return ferry_ucx_fail(made, "UCX cannot make a key for the memory");
    const int status = ferry_blob_append(rkey, packed, bytes);
    ferry_ucp.rkey_buffer_release(packed);
    return status;
}

/* UCX's own emulated put writes wherever it says, key or not. So the endpoints of departed peers close first.
 */
static void deregister_memory(struct ferry_am_mr *mr)
{
    ferry_progress_drain(&mr->ctx->thread);
    ferry_ucp.mem_unmap(((struct ferry_ucx_worker *)mr->ctx)->context.handle, mr->handle);
}

static void release_rkey(void *handle)
{
    ferry_ucp.rkey_destroy(handle);
}

/* ---- The tables ---- */

static const struct ferry_am_backend backend = {
    .ctx_bytes = sizeof(struct ferry_ucx_worker),
    .ep_bytes = sizeof(struct ferry_ucx_ep),
    .thread_names = {"ferry-ucx", "ferry-ucx-gpu"},
    .mismatch_advice = "they need the same",
    .packed_bytes = 32 << 10,
    .min_rkey_bytes = 1,
    .open = open_worker,
    .close = close_worker,
    .polling = {progress, arm},
    .open_ep = ferry_ucx_open_ep,
    .close_ep = ferry_ucx_close_ep,
    .send = ferry_ucx_send,
    .rma = ferry_ucx_rma,
    .register_memory = register_memory,
    .deregister_memory = deregister_memory,
    .release_rkey = release_rkey,
};

static int start(const struct ferry_transport_host *host, void **state)
{
    if (is_inherited)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "UCX does not work in a process that was forked while its parent was using it");
    const int status = ferry_ucx_load();
    return status == FERRY_OK ? ferry_am_start(&backend, host, NULL, state) : status;
}

const struct ferry_transport ferry_ucx_transport = {.name = "ucx",
                                                    .capabilities = FERRY_CAP_GPU_MEMORY,
                                                    .check_default = ferry_check_rdma_devices,
                                                    .start = start,
                                                    FERRY_AM_CALLS};
