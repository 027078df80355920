#include "transport/net/am/txq.h"

#include <stdlib.h>
#include <string.h>

#include "base/rounding.h"

/*
 * Ops should fail only once the back end has let go of their memory, but must not hang if it never does. It
 * returns a closed endpoint's requests soon. A connectionless one cannot, and gets less time after an exit.
 */
#define GRACE_AFTER_CLOSE_NS FERRY_SECOND
#define GRACE_AFTER_EXIT_NS (250 * FERRY_MS)
#define GRACE_NS (10 * FERRY_SECOND)

/* A transfer to a rank that has just exited may fail this long before the control socket reports the exit. */
#define EXIT_NOTICE_NS (100 * FERRY_MS)

static struct ferry_am_batch *batch_with(struct ferry_am_txq *txq, uint64_t serial)
{
    return &txq->batches[serial % FERRY_AM_WINDOW];
}

static bool is_awaited(struct ferry_am_txq *txq, uint64_t serial)
{
    return serial > txq->done && serial <= txq->sent && ferry_am_txq_works(txq);
}

char *ferry_am_txq_locate(struct ferry_am_txq *txq, const struct ferry_am_header *header, size_t bytes)
{
    const struct ferry_am_piece *get =
        is_awaited(txq, header->serial)
            ? ferry_am_batch_find_get(batch_with(txq, header->serial), header, bytes)
            : NULL;
    return get ? get->local : NULL;
}

bool ferry_am_txq_receive(struct ferry_am_txq *txq, const struct ferry_am_header *header, const void *payload,
                          size_t bytes)
{
    if (!txq->ep || header->kind > FERRY_AM_STOP || (bytes > 0 && header->kind != FERRY_AM_DATA))
        return false;
    if (header->kind != FERRY_AM_STOP)
        return !is_awaited(txq, header->serial) ||
               ferry_am_batch_receive(batch_with(txq, header->serial), header, payload, bytes);
    ferry_error_keep(&txq->failure, ferry_fail(FERRY_ERR_PEER_GONE, "%s: rank %d has ended the link over %s",
                                               txq->ctx->iface->traits.name, txq->rank, txq->ctx->nic));
    txq->has_sent_fin = false; /* an earlier one may have been lost */
    ferry_progress_activate(&txq->ctx->thread, &txq->queue.callback);
    return true;
}

/* ---- After a failure ---- */

/* Returns false if it should be tried again. A peer that has hung up may still live, so it gets one try. */
static bool send_fin(struct ferry_am_txq *txq)
{
    struct ferry_am_ep *ep = txq->ep;
    txq->has_sent_fin =
        txq->has_sent_fin || !ep || !ferry_am_is_connectionless(txq->ctx) ||
        ferry_am_ep_notify(
            ep, &(struct ferry_am_header){.to = txq->params.passive_ep_key, .kind = FERRY_AM_FIN}, NULL, 0) ||
        atomic_load(&ep->lost_ns) != 0;
    return txq->has_sent_fin;
}

/* Closes a connected endpoint. Returns whether the back end has had its time to return the requests. */
static bool cancel_requests(struct ferry_am_txq *txq, bool has_exited)
{
    if (txq->failed_ns == 0)
        txq->failed_ns = ferry_now_ns();
    if (ferry_am_is_connectionless(txq->ctx))
        return txq->ctx->is_stopped ||
               ferry_expired(txq->failed_ns + (has_exited ? GRACE_AFTER_EXIT_NS : GRACE_NS));
    ferry_am_ep_abort(txq->ep, ferry_error_raise(&txq->failure));
    return ferry_expired(txq->failed_ns + GRACE_AFTER_CLOSE_NS);
}

/* Returns whether there is more to do. */
static bool fail_ops(struct ferry_am_txq *txq, uint64_t published, bool has_exited)
{
    const bool is_late = cancel_requests(txq, has_exited);
    const bool is_unexplained = txq->failure.status == FERRY_ERR_SYSTEM && !txq->has_reported;
    if (is_unexplained && has_exited)
        txq->failure.status = FERRY_ERR_PEER_GONE;
    else if (is_unexplained && !ferry_expired(txq->failed_ns + EXIT_NOTICE_NS))
        return true;
    if (txq->requests > 0 && !is_late)
        return true;
    txq->has_reported = true;
    ferry_submit_queue_end(&txq->queue, published, false);
    return txq->requests == 0 && !send_fin(txq) && !is_late;
}

/* ---- The data path ---- */

/* A batch of a txq that has failed never counts: UCX lets the flushes of a failing endpoint succeed. */
static bool retire(struct ferry_am_txq *txq)
{
    const uint64_t before = txq->done;
    bool is_oldest = true;
    for (uint64_t serial = before + 1; serial <= txq->sent && ferry_am_txq_works(txq); serial++) {
        is_oldest &= ferry_am_batch_progress(batch_with(txq, serial));
        txq->done += is_oldest && ferry_am_txq_works(txq);
    }
    if (txq->done != before)
        ferry_submit_queue_end(&txq->queue, batch_with(txq, txq->done)->descs, true);
    return txq->done != before;
}

static bool serve(struct ferry_progress_cb *callback, bool *moved)
{
    struct ferry_am_txq *txq = FERRY_CONTAINER_OF(callback, struct ferry_am_txq, queue.callback);
    const uint64_t published = ferry_submit_queue_published(&txq->queue);
    const bool has_exited = atomic_load(&txq->queue.aborted);
    if (!txq->ep)
        return false;
    *moved |= retire(txq);
    if (has_exited && ferry_am_txq_works(txq))
        ferry_error_keep(&txq->failure, ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has exited", txq->rank));
    if (!ferry_am_txq_works(txq))
        return fail_ops(txq, published, has_exited);
    if (txq->queue.taken != published && txq->sent - txq->done < FERRY_AM_WINDOW && txq->ep->is_open &&
        ferry_am_batch_fill(batch_with(txq, txq->sent + 1), txq->sent + 1, published)) {
        ferry_am_batch_progress(batch_with(txq, ++txq->sent));
        *moved = true;
    }
    return txq->queue.taken != published || txq->done != txq->sent;
}

/* ---- Teardown ---- */

void ferry_am_txqs_reap(struct ferry_am_ctx *ctx)
{
    for (struct ferry_am_txq *txq, **place = &ctx->draining; (txq = *place);) {
        if (txq->requests > 0 && !(ctx->is_stopped && ferry_am_is_connectionless(ctx))) {
            place = &txq->next;
            continue;
        }
        *place = txq->next;
        if (txq->scratch_mr.handle)
            ctx->iface->backend->deregister_memory(&txq->scratch_mr);
        if (txq->ep)
            ferry_am_ep_release(txq->ep);
        free(txq);
    }
}

static void give_up(struct ferry_am_txq *txq)
{
    ferry_error_keep(&txq->failure,
                     ferry_fail(FERRY_ERR_CLOSED, "the link to rank %d was given up", txq->rank));
    if (txq->requests == 0)
        send_fin(txq);
}

void ferry_am_txqs_give_up(struct ferry_am_ctx *ctx)
{
    for (struct ferry_am_txq *txq = ctx->txqs; txq; txq = txq->next)
        give_up(txq);
}

/* The memory of the ops may be deregistered next, so it waits for requests that can be cancelled. */
static void end(struct ferry_deferred_call *call)
{
    struct ferry_am_txq *txq = FERRY_CONTAINER_OF(call, struct ferry_am_txq, ending);
    struct ferry_am_ctx *ctx = txq->ctx;
    give_up(txq);
    ferry_key_remove(&ctx->keys, &txq->entry);
    ferry_progress_remove(&ctx->thread, &txq->queue.callback);
    if (!ferry_am_is_connectionless(ctx) && txq->has_posted && txq->done != txq->sent)
        while (!cancel_requests(txq, false) && txq->requests > 0)
            ctx->thread.ops->progress(&ctx->thread);
    if (txq->place)
        *txq->place = txq->next;
    if (txq->next)
        txq->next->place = txq->place;
    txq->next = ctx->draining;
    ctx->draining = txq;
    ferry_am_txqs_reap(ctx);
}

void ferry_am_txq_destroy(struct ferry_am_txq *txq)
{
    ferry_progress_defer(&txq->ctx->thread, &txq->ending, end);
}

/* ---- Set-up ---- */

static int begin(void *argument)
{
    struct ferry_am_txq *txq = argument;
    struct ferry_am_ctx *ctx = txq->ctx;
    const struct ferry_am_backend *backend = ctx->iface->backend;
    int status = ferry_token_random(&txq->entry.key);
    if (status == FERRY_OK && backend->register_memory)
        status = backend->register_memory(&txq->scratch_mr, NULL);
    if (status != FERRY_OK)
        return status;
    ferry_key_insert(&ctx->keys, &txq->entry);
    txq->next = ctx->txqs;
    txq->place = &ctx->txqs;
    if (txq->next)
        txq->next->place = &txq->next;
    ctx->txqs = txq;
    return FERRY_OK;
}

static void discard(void *txq, bool has_begun)
{
    if (has_begun)
        end(&((struct ferry_am_txq *)txq)->ending);
    else
        free(txq);
}

int ferry_am_txq_create(struct ferry_am_ctx *ctx, int rank, struct ferry_am_txq **txq)
{
    const size_t stride = ferry_round_up(sizeof(struct ferry_am_scratch) + ctx->iface->backend->packed_bytes,
                                         alignof(struct ferry_am_txq));
    struct ferry_am_txq *made =
        aligned_alloc(alignof(struct ferry_am_txq), sizeof(*made) + FERRY_AM_WINDOW * stride);
    if (!made)
        return ferry_fail_memory("a connection");
    char *scratch = (char *)(made + 1);
    memset(made, 0, offsetof(struct ferry_am_txq, queue));
    ferry_submit_queue_init(&made->queue, &ctx->thread, &made->failure, serve);
    made->entry.kind = FERRY_KEY_TXQ;
    made->ctx = made->scratch_mr.ctx = ctx;
    made->rank = rank;
    made->scratch_mr.memory = (struct ferry_key_memory){.base = scratch, .bytes = FERRY_AM_WINDOW * stride};
    for (size_t i = 0; i < FERRY_AM_WINDOW; i++) {
        made->batches[i].txq = made;
        made->batches[i].scratch = (struct ferry_am_scratch *)(scratch + i * stride);
    }
    const int status = ctx->side == FERRY_AM_GPU
                           ? FERRY_OK
                           : ferry_progress_try(&ctx->thread, &ctx->iface->host, begin, discard, made);
    if (status == FERRY_OK)
        *txq = made;
    return status;
}
