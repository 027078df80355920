/* Any network that UCX drives, plain Ethernet too. Here are its start, its end, and the tables. */
#include <stdio.h>
#include <stdlib.h>

#include "base/fork.h"
#include "base/text.h"
#include "transport/net/ucx/ep.h"
#include "transport/net/ucx/link.h"

static atomic_int instances;
static bool is_inherited;

/* UCX would go on using the parent's thread for events, and add the child's sockets to the parent's epoll
 * set. */
FERRY_IN_FORKED_CHILD(disown_ucx)
{
    is_inherited = instances > 0;
}

static int start_gpu_worker(struct ferry_ucx *ucx)
{
    if (ucx->host.gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this rank has no GPU");
    if (ucx->host.options->gpu_direct == FERRY_GPU_DIRECT_NO)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "FERRY_GPU_DIRECT is no");
    /* The older protocols take the target of an emulated put for host memory, and crash. */
    if (!ferry_ucx_is_at_least(16))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX can move it only from 1.16 on");
    /* There it is no RMA: the target awaits a copy of each segment, and aborts if the poster dies. */
    if (ucx->workers[FERRY_UCX_HOST]->context.has_only_tcp && ucx->host.options->gpu_direct == FERRY_AUTO)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "over TCP, UCX would only emulate it");
    /* UCX has no call that makes a get show in such a GPU. */
    if (!ferry_gpu_rdma_abilities(ucx->host.gpu).orders_writes && ucx->host.options->gpu_direct == FERRY_AUTO)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this GPU's kernels may see a NIC's writes late");
    return ferry_ucx_worker_start(&ucx->host, FERRY_UCX_GPU, &ucx->workers[FERRY_UCX_GPU]);
}

static void ucx_destroy(void *state)
{
    struct ferry_ucx *ucx = state;
    if (ucx->beacon_key)
        ferry_ucx_deregister(ucx->beacon_key);
    for (int side = 0; side < FERRY_UCX_SIDES; side++)
        if (ucx->workers[side])
            ferry_ucx_worker_destroy(ucx->workers[side]);
    free(ucx);
    instances--;
}

static int ucx_start(const struct ferry_transport_host *host, void **state)
{
    if (is_inherited)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "UCX does not work in a process that was forked while its parent was using it");
    int status = ferry_ucx_load();
    if (status != FERRY_OK)
        return status;
    struct ferry_ucx *ucx = calloc(1, sizeof(*ucx));
    if (!ucx)
        return ferry_fail_memory("ucx");
    instances++;
    ucx->host = *host;
    const struct ferry_memory beacon = {.base = (char *)&ucx->beacon, .bytes = sizeof(ucx->beacon)};
    status = ferry_ucx_worker_start(&ucx->host, FERRY_UCX_HOST, &ucx->workers[FERRY_UCX_HOST]);
    if (status == FERRY_OK)
        status = ferry_ucx_register(ucx->workers[FERRY_UCX_HOST], &beacon, &ucx->beacon_key);
    if (status != FERRY_OK) {
        ucx_destroy(ucx);
        return status;
    }
    ferry_error_keep(&ucx->not_direct, start_gpu_worker(ucx));
    *state = ucx;
    return FERRY_OK;
}

static int halt(void *argument)
{
    struct ferry_ucx_worker *worker = argument;
    static const struct ferry_error stopped = {FERRY_ERR_CLOSED, "the transport has stopped"};
    ferry_ucx_wire_cut_all(worker, &stopped);
    ferry_progress_drain(&worker->thread);
    return FERRY_OK;
}

/* The threads stay for the rest of the end, with no endpoint to move anything. */
static void ucx_stop(void *state)
{
    struct ferry_ucx *ucx = state;
    for (int side = 0; side < FERRY_UCX_SIDES; side++)
        if (ucx->workers[side])
            ferry_progress_call(&ucx->workers[side]->thread, halt, ucx->workers[side]);
}

static void ucx_describe(void *state, char *text, size_t capacity)
{
    const struct ferry_ucx *ucx = state;
    snprintf(text, capacity, "UCX %u.%u.%u on %s", ferry_ucp.major, ferry_ucp.minor, ferry_ucp.patch,
             ucx->workers[FERRY_UCX_HOST]->context.devices);
    if (ucx->workers[FERRY_UCX_GPU])
        ferry_append(text, capacity, ", GPU memory direct");
    else if (ucx->host.gpu >= 0)
        ferry_append(text, capacity, ", GPU memory staged (%s)", ucx->not_direct.reason);
}

static int check_gpu_memory(const struct ferry_ucx *ucx, uint32_t type)
{
    if (!ucx->workers[FERRY_UCX_GPU])
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX does not get GPU memory: %s", ucx->not_direct.reason);
    /* UCX treats a pool's memory as managed, and older releases do not know VMM memory. */
    if (type != FERRY_TYPE_PLAIN && !(type == FERRY_TYPE_VMM && ferry_ucx_is_at_least(18)))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX %u.%u does not get %s", ferry_ucp.major,
                          ferry_ucp.minor, ferry_type_name(type));
    return FERRY_OK;
}

static int ucx_register(void *state, const struct ferry_memory *memory, void **key)
{
    const struct ferry_ucx *ucx = state;
    const bool is_on_gpu = ferry_type_is_on_gpu(memory->type);
    struct ferry_ucx_own_key *made = NULL;
    int status = is_on_gpu ? check_gpu_memory(ucx, memory->type) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_ucx_register(ucx->workers[is_on_gpu ? FERRY_UCX_GPU : FERRY_UCX_HOST], memory, &made);
    if (status == FERRY_OK)
        *key = made;
    return status;
}

static void ucx_deregister(void *state, void *key)
{
    (void)state;
    ferry_ucx_deregister(key);
}

static int ucx_publish(void *state, void *key, struct ferry_blob *blob)
{
    (void)state;
    return ferry_ucx_publish(key, blob);
}

static const struct ferry_network network = {
    .describe = ucx_describe,
    .greet = ferry_ucx_greet,
    .accept = ferry_ucx_accept,
    .establish = ferry_ucx_establish,
    .dismiss = ferry_ucx_dismiss,
    .abort_link = ferry_ucx_abort_link,
    .register_memory = ucx_register,
    .deregister_memory = ucx_deregister,
    .publish = ucx_publish,
    .attach = ferry_ucx_attach,
    .detach = ferry_ucx_detach,
    .destroy = ucx_destroy,
};

const struct ferry_transport ferry_ucx_transport = {
    .name = "ucx",
    .capabilities = FERRY_CAP_GPU_MEMORY,
    .start = ucx_start,
    .stop = ucx_stop,
    .reaches = ferry_transport_any_node,
    .connect = ferry_ucx_connect,
    .disconnect = ferry_ucx_disconnect,
    .network = &network,
    .submit = ferry_ucx_submit,
    .progress = ferry_ucx_progress,
};
