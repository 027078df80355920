/* An iface and its contexts: their start and end, and the dispatch of the messages that they receive. */
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "base/shortage.h"
#include "base/text.h"
#include "transport/net/am/txq.h"

void ferry_am_receive(struct ferry_am_ctx *ctx, const void *header, size_t header_bytes, const void *payload,
                      size_t bytes)
{
    struct ferry_am_header copy;
    bool is_valid = header_bytes == sizeof(copy);
    if (is_valid) {
        memcpy(&copy, header, sizeof(copy));
        const bool is_reply = copy.kind >= FERRY_AM_ACK;
        void *end = ferry_key_find(&ctx->keys, copy.to, is_reply ? FERRY_KEY_TXQ : FERRY_KEY_PASSIVE_EP);
        /* A message may well arrive after its link has ended. */
        is_valid = !end || (is_reply ? ferry_am_txq_receive(end, &copy, payload, bytes)
                                     : ferry_am_passive_ep_receive(end, &copy, payload, bytes));
    }
    if (!is_valid && ctx->refused++ == 0)
        ferry_log(FERRY_LOG_WARN, "%s: refusing messages that are malformed, or have no key to the memory",
                  ctx->iface->traits.name);
}

char *ferry_am_locate(struct ferry_am_ctx *ctx, const struct ferry_am_header *header, size_t bytes)
{
    const bool is_reply = header->kind == FERRY_AM_DATA;
    void *end = ferry_key_find(&ctx->keys, header->to, is_reply ? FERRY_KEY_TXQ : FERRY_KEY_PASSIVE_EP);
    if (!end)
        return NULL;
    return is_reply ? ferry_am_txq_locate(end, header, bytes)
                    : ferry_am_passive_ep_locate(end, header, bytes);
}

/* ---- Contexts ---- */

/* On the progress thread, so that the library's own threads inherit its blocked signals and its NUMA node. */
static int open_ctx(void *argument)
{
    struct ferry_am_ctx *ctx = argument;
    ferry_forks_block();
    const int status = ctx->iface->backend->open(ctx);
    ferry_forks_unblock();
    ctx->thread.ops = status == FERRY_OK ? &ctx->iface->backend->polling : NULL;
    return status;
}

static int close_ctx(void *argument)
{
    struct ferry_am_ctx *ctx = argument;
    ferry_forks_block();
    ctx->iface->backend->close(ctx);
    ferry_forks_unblock();
    for (struct ferry_am_txq *txq; (txq = ctx->draining); free(txq))
        ctx->draining = txq->next;
    for (struct ferry_am_ep *ep; (ep = ctx->eps); ferry_emergency_free(ep))
        ctx->eps = ep->next;
    return FERRY_OK;
}

static void destroy_ctx(struct ferry_am_ctx *ctx)
{
    ferry_progress_end(&ctx->thread, close_ctx, ctx);
    pthread_mutex_destroy(&ctx->eps_lock);
    free(ctx);
}

static int start_ctx(struct ferry_am_iface *iface, enum ferry_am_side side)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct ferry_am_ctx *ctx = aligned_alloc(alignof(struct ferry_am_ctx), iface->backend->ctx_bytes);
    if (!ctx)
        return ferry_fail_memory("a progress thread");
    memset(ctx, 0, iface->backend->ctx_bytes);
    ctx->iface = iface;
    ctx->side = side;
    const int status =
        ferry_progress_start(&ctx->thread, iface->backend->thread_names[side], iface->host.backoff_config);
    if (status != FERRY_OK) {
        free(ctx);
        return status;
    }
    pthread_mutex_init(&ctx->eps_lock, NULL);
    ferry_error_keep(&error, ferry_progress_call(&ctx->thread, open_ctx, ctx));
    if (error.status == FERRY_OK)
        iface->ctxs[side] = ctx;
    else
        destroy_ctx(ctx);
    return ferry_error_raise(&error);
}

/* ---- The iface ---- */

/* Neither library has a call that makes a get visible in a GPU that does not order a NIC's writes. */
int ferry_am_use_gpu(const struct ferry_transport_host *host)
{
    if (host->options->gpu_direct == FERRY_AUTO && !ferry_gpu_rdma_abilities(host->gpu).orders_writes)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this GPU's kernels may see a NIC's writes late");
    return ferry_gpu_adopt_thread(host->gpu);
}

static int pack_conn_info(struct ferry_am_iface *iface)
{
    struct ferry_am_conn_info info = {.traits = iface->traits,
                                      .probe_address = (uintptr_t)&iface->probe_word};
    struct ferry_packed parts[FERRY_AM_PARTS] = {[FERRY_AM_PROBE_KEY] = iface->probe_mr->published};
    int status = FERRY_OK;
    for (int side = 0; side < FERRY_AM_SIDES && iface->ctxs[side]; side++)
        parts[side] = (struct ferry_packed){iface->ctxs[side]->address, iface->ctxs[side]->address_bytes};
    iface->conn_info.bytes = sizeof(info);
    for (int i = 0; i < FERRY_AM_PARTS && status == FERRY_OK; i++)
        if ((info.bytes[i] = parts[i].bytes) > 0)
            status = ferry_blob_append(&iface->conn_info, parts[i].data, parts[i].bytes);
    memcpy(iface->conn_info.data, &info, sizeof(info));
    return status;
}

static int start(struct ferry_am_iface *iface)
{
    const struct ferry_memory probe = {
        .base = (char *)&iface->probe_word, .bytes = sizeof(iface->probe_word), .read_only = true};
    char *description = iface->state.description;
    void *probe_mr = NULL;
    if (iface->host.gpu < 0 || iface->host.options->gpu_direct == FERRY_GPU_DIRECT_NO)
        ferry_error_keep(&iface->not_direct,
                         ferry_fail(FERRY_ERR_UNSUPPORTED, "%s",
                                    iface->host.gpu < 0 ? "this rank has no GPU" : "FERRY_GPU_DIRECT is no"));
    int status = start_ctx(iface, FERRY_AM_HOST);
    if (status == FERRY_OK)
        status = ferry_am_register(iface, &probe, &probe_mr);
    if (status != FERRY_OK)
        return status;
    iface->probe_mr = probe_mr;
    if (iface->backend->thread_names[FERRY_AM_GPU] && iface->not_direct.status == FERRY_OK)
        ferry_error_keep(&iface->not_direct, start_ctx(iface, FERRY_AM_GPU));
    if (iface->gpu_types != 0)
        ferry_append(description, FERRY_REASON_BYTES, ", GPU memory direct");
    else if (iface->host.gpu >= 0)
        ferry_append(description, FERRY_REASON_BYTES, ", GPU memory staged (%s)", iface->not_direct.reason);
    return pack_conn_info(iface);
}

int ferry_am_start(const struct ferry_am_backend *backend, const struct ferry_transport_host *host,
                   const void *argument, void **state)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct ferry_am_iface *iface = calloc(1, sizeof(*iface));
    if (!iface)
        return ferry_fail_memory("a NIC");
    iface->backend = backend;
    iface->argument = argument;
    iface->host = *host;
    ferry_error_keep(&error, start(iface));
    if (error.status == FERRY_OK)
        *state = iface;
    else
        ferry_am_destroy(iface);
    return ferry_error_raise(&error);
}

static int stop_ctx(void *argument)
{
    static const struct ferry_error stopped = {FERRY_ERR_CLOSED, "the transport has stopped"};
    struct ferry_am_ctx *ctx = argument;
    if (ferry_am_is_connectionless(ctx))
        ferry_am_txqs_give_up(ctx);
    else
        ferry_am_eps_abort(ctx, &stopped);
    ferry_progress_drain(&ctx->thread);
    if (ferry_am_is_connectionless(ctx))
        ctx->iface->backend->shut_down(ctx);
    ctx->is_stopped = true;
    ferry_am_txqs_reap(ctx);
    return FERRY_OK;
}

/* The threads stay for the rest of the teardown, with no endpoint that could move anything. */
void ferry_am_stop(void *state)
{
    struct ferry_am_iface *iface = state;
    for (int side = 0; side < FERRY_AM_SIDES && iface->ctxs[side]; side++)
        ferry_progress_call(&iface->ctxs[side]->thread, stop_ctx, iface->ctxs[side]);
}

void ferry_am_destroy(void *state)
{
    struct ferry_am_iface *iface = state;
    if (iface->probe_mr)
        ferry_am_deregister(iface, iface->probe_mr);
    for (int side = 0; side < FERRY_AM_SIDES && iface->ctxs[side]; side++)
        destroy_ctx(iface->ctxs[side]);
    free(iface);
}
