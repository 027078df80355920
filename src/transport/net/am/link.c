/* Links: the handshake, the peer's keys, and the proxy's side of the data path. */
#include <stdlib.h>
#include <string.h>

#include "transport/mapped/watchdog.h"
#include "transport/net/am/txq.h"

struct am_link {
    struct ferry_link link;
    struct ferry_am_iface *iface;
    int peer;
    struct ferry_am_txq *txqs[FERRY_AM_PATHS]; /* NULL where a context is missing */
    struct ferry_am_ctx *watched;              /* the one that calls CUDA, or NULL */
    struct ferry_watchdog watchdog;
    struct ferry_am_rkey *probe_rkey;
    unsigned char conn_info[];
};

/* ---- The handshake ---- */

static void write_conn_info(const struct ferry_am_iface *iface, struct ferry_token key, unsigned char *to)
{
    memcpy(to, iface->conn_info.data, iface->conn_info.bytes);
    memcpy(to + offsetof(struct ferry_am_conn_info, key), &key, sizeof(key));
}

static int read_conn_info(const struct ferry_am_iface *iface, const struct ferry_blob *blob, int peer,
                          struct ferry_am_conn_info *info, struct ferry_packed parts[FERRY_AM_PARTS])
{
    const struct ferry_am_traits *own = &iface->traits;
    uint64_t at = sizeof(*info);
    bool fits = blob->bytes <= FERRY_BLOB_BYTES;
    memcpy(info, blob->data, sizeof(*info));
    info->traits.name[sizeof(info->traits.name) - 1] = '\0';
    for (int i = 0; i < FERRY_AM_PARTS; i++) {
        fits = fits && at <= blob->bytes && info->bytes[i] <= blob->bytes - at;
        parts[i] = (struct ferry_packed){fits ? blob->data + at : NULL, info->bytes[i]};
        at += info->bytes[i];
    }
    if (!fits || info->bytes[FERRY_AM_HOST] == 0 || info->traits.max_payload < iface->backend->packed_bytes ||
        (ferry_am_is_connectionless(iface->ctxs[FERRY_AM_HOST]) && !info->traits.has_rma))
        return ferry_fail(FERRY_ERR_REMOTE, "%s: rank %d has sent a malformed address", own->name, peer);
    if (strcmp(info->traits.name, own->name) != 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank %d has %s and its peer %s; %s", peer,
                          info->traits.name, own->name, iface->backend->mismatch_advice);
    if (info->traits.address_format != own->address_format)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "%s: rank %d has another kind of address than %s; set FERRY_NIC", own->name, peer,
                          iface->ctxs[FERRY_AM_HOST]->nic);
    return FERRY_OK;
}

static void disconnect(struct ferry_link *link)
{
    struct am_link *own = (struct am_link *)link;
    for (int path = 0; path < FERRY_AM_PATHS; path++)
        if (own->txqs[path])
            ferry_am_txq_destroy(own->txqs[path]);
    if (own->probe_rkey)
        ferry_am_rkey_destroy(own->probe_rkey);
    free(own);
}

int ferry_am_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                     struct ferry_link **link)
{
    struct ferry_am_iface *iface = state;
    int status = FERRY_OK;
    if (iface->stays_on_node && !ferry_token_equal(here->node, there->node))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s does not reach another node", iface->traits.name);
    struct am_link *made = calloc(1, sizeof(*made) + iface->conn_info.bytes);
    if (!made)
        return ferry_fail_memory("a connection");
    made->iface = iface;
    made->peer = there->rank;
    made->link.longest_in_run = iface->backend->is_ordered ? FERRY_SMALL_PUT : 0;
    for (enum ferry_am_path path = 0; path < FERRY_AM_PATHS && status == FERRY_OK; path++) {
        struct ferry_am_ctx *ctx = iface->ctxs[ferry_am_poster_side(path)];
        if (path != FERRY_AM_HOST_TO_HOST && !ctx)
            break;
        made->watched = ctx->calls_cuda ? ctx : made->watched;
        status = ferry_am_txq_create(ctx, made->peer, &made->txqs[path]);
    }
    if (status != FERRY_OK) {
        disconnect(&made->link);
        return status;
    }
    if (made->watched)
        made->watchdog = ferry_watchdog_for(
            &iface->host, "Unset FERRY_GPU_DIRECT, so that a waiting kernel can make the copy");
    write_conn_info(iface, made->txqs[FERRY_AM_HOST_TO_HOST]->entry.key, made->conn_info);
    made->link.conn_info = (struct ferry_packed){made->conn_info, iface->conn_info.bytes};
    *link = &made->link;
    return FERRY_OK;
}

static int accept_link(void *state, int peer, const struct ferry_blob *request, struct ferry_blob *reply,
                       void **passive_ep)
{
    struct ferry_am_iface *iface = state;
    struct ferry_packed parts[FERRY_AM_PARTS];
    struct ferry_am_conn_info info;
    struct ferry_token key;
    reply->bytes = iface->conn_info.bytes;
    int status = read_conn_info(iface, request, peer, &info, parts);
    if (status == FERRY_OK)
        status = ferry_am_passive_ep_create(iface, peer, parts, info.key, &key, reply, passive_ep);
    if (status != FERRY_OK)
        return status;
    write_conn_info(iface, key, reply->data);
    memcpy(&info, reply->data, sizeof(info));
    info.has_failed = ferry_am_passive_ep_has_failed(*passive_ep);
    info.bytes[FERRY_AM_OFFER] = reply->bytes - iface->conn_info.bytes;
    memcpy(reply->data, &info, sizeof(info));
    return FERRY_OK;
}

struct offer {
    struct ferry_am_ep *ep;
    struct ferry_packed packed;
};

static int take_offer(void *argument)
{
    const struct offer *offer = argument;
    return offer->ep->failure.status == FERRY_OK
               ? offer->ep->ctx->iface->backend->connect(offer->ep, offer->packed)
               : ferry_error_raise(&offer->ep->failure);
}

static int bind_txq(struct am_link *link, enum ferry_am_path path, const struct ferry_am_conn_info *peers,
                    struct ferry_packed address)
{
    struct ferry_am_txq *txq = link->txqs[path];
    const struct ferry_am_traits *own = &link->iface->traits;
    const bool has_messages = path == FERRY_AM_HOST_TO_HOST;
    const bool has_rma = !has_messages || (own->has_rma && peers->traits.has_rma);
    struct ferry_am_ep *ep = NULL;
    if (address.bytes == 0) {
        ferry_am_txq_destroy(txq);
        link->txqs[path] = NULL;
        return FERRY_OK;
    }
    const int status = ferry_am_ep_hold(txq->ctx, link->peer, address, &ep);
    txq->params = (struct ferry_am_txq_params){
        .passive_ep_key = peers->key,
        .max_payload = (uint32_t)MIN(own->max_payload, peers->traits.max_payload),
        .has_rma = has_rma,
        .packs = has_messages && (!has_rma || link->iface->backend->packs_beside_rma),
        .wakes_target = peers->traits.needs_wakeup,
        .loops_back = address.bytes == txq->ctx->address_bytes &&
                      memcmp(address.data, txq->ctx->address, address.bytes) == 0};
    txq->ep = ep;
    return status;
}

/*
 * A peer whose endpoint has failed is still probed, since UCX pairs the two sides' endpoints by their
 * numbers, and can crash if its wire-up is cut short. But UCX does not always notice the failure.
 */
#define FUTILE_PROBE_NS FERRY_SECOND

/* Only the first txq is probed: the others use the same NIC, and their thread may be in the driver. */
static int establish(struct ferry_link *link, const struct ferry_blob *reply,
                     const struct ferry_wait_limit *limit)
{
    struct am_link *own = (struct am_link *)link;
    struct ferry_am_txq *txq = own->txqs[FERRY_AM_HOST_TO_HOST];
    struct ferry_packed parts[FERRY_AM_PARTS];
    struct ferry_am_conn_info info;
    int status = read_conn_info(own->iface, reply, own->peer, &info, parts);
    if (status == FERRY_OK)
        status = bind_txq(own, FERRY_AM_HOST_TO_HOST, &info, parts[FERRY_AM_HOST]);
    for (enum ferry_am_path path = FERRY_AM_GPU_TO_HOST;
         path < FERRY_AM_PATHS && own->txqs[path] && status == FERRY_OK; path++)
        status = bind_txq(own, path, &info, parts[ferry_am_target_side(path)]);
    if (status == FERRY_OK)
        status = ferry_am_rkey_create(own->iface, parts[FERRY_AM_PROBE_KEY], &own->probe_rkey);
    if (status == FERRY_OK && own->iface->backend->connect)
        status = ferry_progress_call(&txq->ctx->thread, take_offer,
                                     &(struct offer){txq->ep, parts[FERRY_AM_OFFER]});
    /* A probe that fails takes a connected endpoint with it, which other links may be using. */
    if (status != FERRY_OK || (!ferry_am_is_connectionless(txq->ctx) && atomic_load(&txq->ep->is_probed)))
        return status;
    struct ferry_wait_limit own_limit = *limit;
    if (info.has_failed)
        own_limit.deadline = MIN(limit->deadline, ferry_deadline(FUTILE_PROBE_NS));
    status = ferry_submit_queue_probe(&txq->queue, own->probe_rkey, info.probe_address, &own_limit);
    if (status == FERRY_ERR_TIMEOUT && info.has_failed)
        return ferry_fail(FERRY_ERR_SYSTEM,
                          "%s: the endpoint of rank %d over %s has failed; its log has the cause",
                          own->iface->traits.name, own->peer, txq->ctx->nic);
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status,
                          "%s: rank %d does not answer over %s; check routes and firewalls, or set FERRY_NIC",
                          own->iface->traits.name, own->peer, txq->ctx->nic);
    if (status == FERRY_OK)
        atomic_store(&txq->ep->is_probed, true);
    return status;
}

/* The link in the other direction may have taken the endpoint with it. */
static bool has_failed(const struct ferry_link *link)
{
    const struct ferry_am_ep *ep = ((const struct am_link *)link)->txqs[FERRY_AM_HOST_TO_HOST]->ep;
    return ep && atomic_load(&ep->has_failed);
}

static void abort_link(struct ferry_link *link)
{
    struct am_link *own = (struct am_link *)link;
    for (int path = 0; path < FERRY_AM_PATHS && own->txqs[path] && own->txqs[path]->ep; path++) {
        atomic_compare_exchange_strong(&own->txqs[path]->ep->lost_ns, &(uint64_t){0}, ferry_now_ns());
        ferry_submit_queue_abort(&own->txqs[path]->queue);
    }
}

/* ---- The peer's memory ---- */

static int attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory)
{
    const struct am_link *own = (struct am_link *)link;
    struct ferry_am_rkey *rkey = NULL;
    const int status =
        ferry_am_rkey_create(own->iface, (struct ferry_packed){blob->data, blob->bytes}, &rkey);
    if (status != FERRY_OK)
        return status;
    if (rkey->header.side == FERRY_AM_GPU && !own->txqs[FERRY_AM_GPU_TO_GPU]) {
        ferry_am_rkey_destroy(rkey);
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s cannot reach GPU memory from here: %s",
                          own->iface->traits.name, own->iface->not_direct.reason);
    }
    memory->key = rkey;
    memory->lacks_atomics = rkey->header.is_on_gpu || !rkey->header.takes_adds || !own->iface->does_adds;
    return FERRY_OK;
}

const struct ferry_network ferry_am_network = {
    .accept = accept_link,
    .establish = establish,
    .abort_link = abort_link,
    .has_failed = has_failed,
    .disconnect = disconnect,
    .dismiss = ferry_am_passive_ep_destroy,
    .register_memory = ferry_am_register,
    .deregister_memory = ferry_am_deregister,
    .attach = attach,
    .detach = ferry_am_rkey_destroy,
    .destroy = ferry_am_destroy,
};

/* ---- The data path ---- */

/* An op goes to the context that has the peer's memory, and from the GPU's if that has either side. */
int ferry_am_submit(struct ferry_link *link, struct ferry_op *op)
{
    const struct am_link *own = (struct am_link *)link;
    if (op->bytes == 0)
        return FERRY_OK;
    const struct ferry_am_rkey *theirs = (op->kind == FERRY_OP_GET ? op->from : op->to)->key;
    const struct ferry_am_mr *ours = ferry_op_own_key(op, own->iface->host.iface);
    struct ferry_am_txq *txq =
        own->txqs[theirs->header.side == FERRY_AM_GPU                    ? FERRY_AM_GPU_TO_GPU
                  : ours && ours->ctx != own->iface->ctxs[FERRY_AM_HOST] ? FERRY_AM_GPU_TO_HOST
                                                                         : FERRY_AM_HOST_TO_HOST];
    struct ferry_net_desc *desc = ferry_submit_queue_add(&txq->queue, op);
    if (!desc)
        return FERRY_AGAIN;
    desc->is_on_gpu = ours && ours->is_on_gpu;
    desc->local_handle = ours && ours->ctx == txq->ctx ? ours->local_handle : NULL;
    return FERRY_IN_FLIGHT;
}

/* A run's pieces are packed in order. Only on a link to itself could one read what the last has yet to write.
 */
bool ferry_am_takes_run(const struct ferry_link *link, const struct ferry_op *leader, bool is_signalled)
{
    const struct ferry_am_txq *txq = ((const struct am_link *)link)->txqs[FERRY_AM_HOST_TO_HOST];
    return leader->kind == FERRY_OP_PUT && !(is_signalled && txq->params.loops_back);
}

bool ferry_am_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct am_link *own = (struct am_link *)link;
    bool needs_driver = false;
    for (int path = 0; path < FERRY_AM_PATHS && own->txqs[path]; path++)
        if (ferry_submit_queue_progress(&own->txqs[path]->queue, completed, &link->failure))
            needs_driver |= own->txqs[path]->ctx == own->watched;
    if (own->watched)
        ferry_watchdog_watch(&own->watchdog, needs_driver ? &own->watched->thread : NULL, &link->stall);
    return completed->first != NULL;
}
