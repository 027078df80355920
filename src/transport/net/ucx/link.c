#include "transport/net/ucx/link.h"

#include <stdlib.h>
#include <string.h>

#include "transport/mapped/watchdog.h"
#include "transport/net/ucx/txq.h"

/* An op goes to the worker that has the peer's memory, and from the GPU's if either side is GPU memory. */
enum route { HOST_TO_HOST, GPU_TO_HOST, GPU_TO_GPU, ROUTES };

static const struct {
    enum ferry_ucx_side poster, target;
} ends[ROUTES] = {
    {FERRY_UCX_HOST, FERRY_UCX_HOST}, {FERRY_UCX_GPU, FERRY_UCX_HOST}, {FERRY_UCX_GPU, FERRY_UCX_GPU}};

struct ucx_link {
    struct ferry_link link;
    struct ferry_ucx *ucx;
    int peer;
    struct ferry_submit_queue *lanes[ROUTES]; /* NULL where a worker is missing */
    struct ferry_ucx_peer_key *beacon_key;
    struct ferry_watchdog watchdog;
};

struct passive_ep {
    struct ferry_ucx_wire *wires[ROUTES];
};

/* ---- The handshake ---- */

/* A greeting and an answer are both this, and then each worker's address and the beacon's key. */
enum { BEACON_KEY = FERRY_UCX_SIDES, PARTS };

struct card {
    uint32_t major, minor;
    uint32_t has_only_tcp, segment_bytes;
    uint64_t beacon;
    uint64_t bytes[PARTS];
};

static int append(struct ferry_blob *blob, const void *part, size_t bytes)
{
    if (bytes > FERRY_BLOB_BYTES - blob->bytes)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "UCX's address is too long; name fewer devices with FERRY_NIC");
    memcpy(blob->data + blob->bytes, part, bytes);
    blob->bytes += bytes;
    return FERRY_OK;
}

static int write_card(const struct ferry_ucx *ucx, struct ferry_blob *blob)
{
    const struct ferry_ucx_context *context = &ucx->workers[FERRY_UCX_HOST]->context;
    struct card card = {ferry_ucp.major,        ferry_ucp.minor,         context->has_only_tcp,
                        context->segment_bytes, (uintptr_t)&ucx->beacon, {0}};
    struct ferry_blob key;
    int status = ferry_ucx_publish(ucx->beacon_key, &key);
    blob->bytes = sizeof(card);
    for (int side = 0; side < FERRY_UCX_SIDES && ucx->workers[side] && status == FERRY_OK; side++) {
        card.bytes[side] = ucx->workers[side]->address_bytes;
        status = append(blob, ucx->workers[side]->address, card.bytes[side]);
    }
    if (status != FERRY_OK)
        return status;
    card.bytes[BEACON_KEY] = key.bytes;
    memcpy(blob->data, &card, sizeof(card));
    return append(blob, key.data, key.bytes);
}

static int read_card(const struct ferry_blob *blob, int peer, struct card *card,
                     const unsigned char *parts[PARTS])
{
    uint64_t at = sizeof(*card);
    bool fits = blob->bytes <= FERRY_BLOB_BYTES;
    memcpy(card, blob->data, sizeof(*card));
    for (int i = 0; i < PARTS; i++) {
        fits = fits && at <= blob->bytes && card->bytes[i] <= blob->bytes - at;
        parts[i] = fits ? blob->data + at : blob->data;
        at += card->bytes[i];
    }
    if (!fits || card->bytes[FERRY_UCX_HOST] == 0 || card->segment_bytes <= FERRY_UCX_PARCEL_BYTES)
        return ferry_fail(FERRY_ERR_REMOTE, "rank %d has sent no UCX address", peer);
    /* UCX's messages for emulated transfers differ between releases, and it aborts on what it cannot read. */
    if (card->major != ferry_ucp.major || card->minor != ferry_ucp.minor)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "rank %d has UCX %u.%u and its peer %u.%u; they need the same", peer, card->major,
                          card->minor, ferry_ucp.major, ferry_ucp.minor);
    return FERRY_OK;
}

int ferry_ucx_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                      struct ferry_link **link)
{
    struct ucx_link *made = calloc(1, sizeof(*made));
    (void)here;
    if (!made)
        return ferry_fail_memory("a connection");
    made->ucx = state;
    made->peer = there->rank;
    if (made->ucx->workers[FERRY_UCX_GPU])
        made->watchdog = ferry_watchdog_for(&made->ucx->host);
    *link = &made->link;
    return FERRY_OK;
}

void ferry_ucx_disconnect(struct ferry_link *link)
{
    struct ucx_link *own = (struct ucx_link *)link;
    for (int route = 0; route < ROUTES; route++)
        if (own->lanes[route])
            ferry_ucx_lane_destroy(own->lanes[route]);
    if (own->beacon_key)
        ferry_ucx_detach(link, own->beacon_key);
    free(own);
}

int ferry_ucx_greet(struct ferry_link *link, struct ferry_blob *greeting)
{
    return write_card(((struct ucx_link *)link)->ucx, greeting);
}

int ferry_ucx_accept(void *state, int peer, const struct ferry_blob *greeting, struct ferry_blob *answer,
                     void **passive_ep)
{
    const struct ferry_ucx *ucx = state;
    const unsigned char *parts[PARTS];
    struct card card;
    struct passive_ep *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    int status = read_card(greeting, peer, &card, parts);
    for (int route = 0; route < ROUTES && status == FERRY_OK; route++) {
        struct ferry_ucx_worker *worker = ucx->workers[ends[route].target];
        const enum ferry_ucx_side far = ends[route].poster;
        if (worker && card.bytes[far] > 0)
            status = ferry_ucx_wire_hold(worker, peer, parts[far], card.bytes[far], &made->wires[route]);
    }
    if (status == FERRY_OK)
        status = write_card(ucx, answer);
    if (status == FERRY_OK)
        *passive_ep = made;
    else
        ferry_ucx_dismiss(state, made, false);
    return status;
}

static int shut_out(void *argument)
{
    struct ferry_ucx_wire *wire = argument;
    ferry_ucx_wire_cut(wire, ferry_fail(FERRY_ERR_SYSTEM, "the connection to rank %d over %s has broken",
                                        wire->peer, wire->worker->context.devices));
    return FERRY_OK;
}

void ferry_ucx_dismiss(void *state, void *passive_ep, bool by_force)
{
    struct passive_ep *own = passive_ep;
    (void)state;
    for (int route = 0; route < ROUTES; route++) {
        struct ferry_ucx_wire *wire = own->wires[route];
        if (wire && by_force)
            ferry_progress_call(&wire->worker->thread, shut_out, wire);
        if (wire)
            ferry_ucx_wire_release(wire);
    }
    free(own);
}

/* 0 if there is more than TCP between the two. */
static uint32_t letter_bytes(const struct ferry_ucx_context *own, const struct card *card)
{
    const uint32_t segment =
        own->segment_bytes < card->segment_bytes ? own->segment_bytes : card->segment_bytes;
    return own->has_only_tcp || card->has_only_tcp ? segment - FERRY_UCX_ENVELOPE_BYTES : 0;
}

static int open_lane(struct ucx_link *link, enum route route, const struct card *card, const void *address)
{
    struct ferry_ucx_worker *worker = link->ucx->workers[ends[route].poster];
    const size_t bytes = card->bytes[ends[route].target];
    struct ferry_ucx_wire *wire = NULL;
    if (!worker || bytes == 0)
        return FERRY_OK;
    const int status = ferry_ucx_wire_hold(worker, link->peer, address, bytes, &wire);
    if (status != FERRY_OK)
        return status;
    return ferry_ucx_lane_create(wire, route == HOST_TO_HOST ? letter_bytes(&worker->context, card) : 0,
                                 &link->lanes[route]);
}

/* Only the host's lane is proved: the others use the same devices, and their thread may be in the driver. */
int ferry_ucx_establish(struct ferry_link *link, const struct ferry_blob *answer,
                        const struct ferry_wait_limit *limit)
{
    struct ucx_link *own = (struct ucx_link *)link;
    const unsigned char *parts[PARTS];
    struct card card;
    struct ferry_blob key;
    int status = read_card(answer, own->peer, &card, parts);
    for (enum route route = 0; route < ROUTES && status == FERRY_OK; route++)
        status = open_lane(own, route, &card, parts[ends[route].target]);
    if (status != FERRY_OK)
        return status;
    key.bytes = card.bytes[BEACON_KEY];
    memcpy(key.data, parts[BEACON_KEY], key.bytes);
    status = ferry_ucx_peer_key_create(&key, &own->beacon_key);
    if (status != FERRY_OK)
        return status;

    return ferry_ucx_lane_prove(own->lanes[HOST_TO_HOST], own->beacon_key, card.beacon, limit);
}

void ferry_ucx_abort_link(struct ferry_link *link)
{
    struct ucx_link *own = (struct ucx_link *)link;
    for (int route = 0; route < ROUTES; route++)
        if (own->lanes[route])
            ferry_submit_queue_abort_link(own->lanes[route]);
}

/* ---- The peer's memory ---- */

int ferry_ucx_attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory)
{
    const struct ucx_link *own = (struct ucx_link *)link;
    struct ferry_ucx_peer_key *key = NULL;
    const int status = ferry_ucx_peer_key_create(blob, &key);
    if (status != FERRY_OK)
        return status;
    if (key->side == FERRY_UCX_GPU && !own->lanes[GPU_TO_GPU]) {
        ferry_ucx_detach(link, key);
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX cannot reach GPU memory from here: %s",
                          own->ucx->not_direct.reason);
    }
    memory->key = key;
    memory->lacks_atomics = !key->takes_adds || !ferry_ucx_does_adds(own->ucx->workers[FERRY_UCX_HOST]);
    return FERRY_OK;
}

void ferry_ucx_detach(struct ferry_link *link, void *key)
{
    ferry_ucx_peer_key_destroy(key, ((struct ucx_link *)link)->ucx->workers);
}

/* ---- The data path ---- */

int ferry_ucx_submit(struct ferry_link *link, struct ferry_op *op)
{
    const struct ucx_link *own = (struct ucx_link *)link;
    const bool gets = op->kind == FERRY_OP_GET;
    if (op->bytes == 0)
        return FERRY_OK;
    const struct ferry_ucx_peer_key *theirs = (gets ? op->from : op->to)->key;
    const struct ferry_ucx_own_key *ours = ferry_op_own_key(op, own->ucx->host.iface);
    const enum route route = theirs->side == FERRY_UCX_GPU                 ? GPU_TO_GPU
                             : ours && ours->worker->side == FERRY_UCX_GPU ? GPU_TO_HOST
                                                                           : HOST_TO_HOST;
    struct ferry_net_desc *job = ferry_submit_queue_add(own->lanes[route], op);
    if (!job)
        return FERRY_AGAIN;
    job->is_on_gpu = ours && ours->worker->side == FERRY_UCX_GPU;
    job->local_handle = ours && ours->worker->side == ends[route].poster ? ours->handle : NULL;
    return FERRY_IN_FLIGHT;
}

bool ferry_ucx_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct ucx_link *own = (struct ucx_link *)link;
    bool needs_gpu_thread = false;
    for (int route = 0; route < ROUTES && own->lanes[route]; route++)
        if (ferry_submit_queue_progress(own->lanes[route], completed, &link->failure))
            needs_gpu_thread |= route != HOST_TO_HOST;
    if (own->lanes[GPU_TO_HOST])
        ferry_watchdog_watch(&own->watchdog,
                             needs_gpu_thread ? &own->ucx->workers[FERRY_UCX_GPU]->thread : NULL,
                             &link->stall);
    return completed->first != NULL;
}
