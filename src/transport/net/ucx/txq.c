#include "transport/net/ucx/txq.h"

#include <stdlib.h>

#include "transport/net/ucx/am.h"

enum { BATCHES = 8, BATCH_PIECES = FERRY_UCX_OUTBOX_LETTERS - 1 /* and a parcel */ };

/* Longer ops are cut, so that lanes take turns and none queues much ahead of another's signal. */
enum { BATCH_BYTES = 1 << 20 };

/* UCX gives its requests back soon after an endpoint is closed. One that it has lost must not hang the op. */
#define GRACE_NS FERRY_SECOND

/* A put's request only says that its source has been read. The flush at the end says that all have landed. */
struct batch {
    void *requests[BATCH_PIECES + 1];
    unsigned count;
    uint64_t jobs; /* that have landed with it, since the start */
    struct ferry_net_desc
        probe; /* reads back the last byte that it wrote to a GPU; no key if there is none */
    struct ferry_ucx_outbox outbox; /* the replies to its letters take the place of the flush */
    struct ferry_parcel parcel;
    char packed[FERRY_UCX_PARCEL_BYTES];
};

struct ferry_ucx_lane {
    struct ferry_submit_queue submit_queue; /* first, so that it leads back here */
    struct ferry_ucx_wire *wire;
    struct ferry_ucx_worker *worker;
    uint32_t letter_bytes;
    struct ferry_token first_key; /* of its batches' outboxes, which count up */
    uint64_t sent_batches, done_batches, grace;
    struct ferry_deferred_call ending;
    struct batch batches[BATCHES];
};

static struct ferry_ucx_peer_key *key_of(const struct ferry_net_desc *job)
{
    return job->key;
}

/* ---- The worker's thread ---- */

static void fail(struct ferry_ucx_lane *lane, ucs_status_t status)
{
    struct ferry_ucx_wire *wire = lane->wire;
    ferry_ucx_wire_cut(wire, ferry_ucx_fail(status, "a transfer with rank %d over %s has failed", wire->peer,
                                            lane->worker->context.devices));
}

static ucs_status_ptr_t start_piece(struct ferry_ucx_lane *lane, struct ferry_net_desc *job, uint64_t first,
                                    uint64_t bytes)
{
    ucp_ep_h endpoint = lane->wire->endpoint;
    ucp_rkey_h *key = &key_of(job)->unpacked[lane->worker->side].handle;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                                  (job->local_handle ? UCP_OP_ATTR_FIELD_MEMH : 0),
                                  .memory_type = job->is_on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
                                  .memh = job->local_handle};
    const ucs_status_t status = *key ? UCS_OK : ferry_ucp.ep_rkey_unpack(endpoint, key_of(job)->packed, key);
    if (status != UCS_OK)
        return UCS_STATUS_PTR(status);
    if (job->kind == FERRY_OP_GET)
        return ferry_ucp.get_nbx(endpoint, job->local + first, bytes, job->remote + first, *key, &params);
    if (job->kind != FERRY_OP_ADD)
        return ferry_ucp.put_nbx(endpoint, job->local + first, bytes, job->remote + first, *key, &params);
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    params.datatype = ucp_dt_make_contig(sizeof(uint64_t));
    return ferry_ucp.atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, job->local, 1, job->remote, *key, &params);
}

/* Returns whether the wire still works. */
static bool keep(struct ferry_ucx_lane *lane, struct batch *batch, ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_ERR(request))
        fail(lane, UCS_PTR_STATUS(request));
    else if (request)
        batch->requests[batch->count++] = request;
    return lane->wire->failure.status == FERRY_OK;
}

static bool mail(struct ferry_ucx_lane *lane, struct batch *batch, struct ferry_ucx_letter letter,
                 char *local)
{
    return keep(lane, batch, ferry_ucx_mail_send(&batch->outbox, letter, local, lane->wire->endpoint));
}

/* Returns false if the batch has to end before this piece. */
static bool mail_piece(struct ferry_ucx_lane *lane, struct batch *batch, const struct ferry_net_desc *job,
                       uint64_t bytes)
{
    const uint64_t remote = job->remote + lane->submit_queue.taken_bytes;
    char *local = job->local + lane->submit_queue.taken_bytes;
    const bool gets = job->kind == FERRY_OP_GET;
    if (!gets && bytes <= FERRY_SMALL_PUT)
        return ferry_parcel_add(&batch->parcel, key_of(job)->grant, remote, local, bytes,
                                job->kind == FERRY_OP_ADD);
    return mail(lane, batch,
                (struct ferry_ucx_letter){.kind = gets ? FERRY_UCX_GET : FERRY_UCX_PUT,
                                          .bytes = (uint32_t)bytes,
                                          .remote = remote,
                                          .key = key_of(job)->grant},
                local);
}

static void send_batch(struct ferry_ucx_lane *lane, uint64_t published)
{
    static const ucp_request_param_t plain = {.op_attr_mask = 0};
    struct batch *batch = &lane->batches[lane->sent_batches++ % BATCHES];
    const bool mails = lane->letter_bytes > 0;
    const uint64_t longest = mails ? lane->letter_bytes : BATCH_BYTES;
    bool writes = false;
    uint64_t total = 0;
    batch->count = 0;
    batch->parcel = (struct ferry_parcel){.data = batch->packed, .capacity = sizeof(batch->packed)};
    ferry_ucx_outbox_open(
        &lane->worker->office, &batch->outbox,
        (struct ferry_token){{lane->first_key.word[0] + lane->sent_batches, lane->first_key.word[1]}});
    batch->probe.key = NULL;
    for (int i = 0; i < BATCH_PIECES && total < BATCH_BYTES && lane->submit_queue.taken != published; i++) {
        struct ferry_net_desc *job = ferry_submit_queue_next(&lane->submit_queue);
        const uint64_t left = job->bytes - lane->submit_queue.taken_bytes;
        const uint64_t bytes = left < longest ? left : longest;
        if (!(mails ? mail_piece(lane, batch, job, bytes)
                    : keep(lane, batch, start_piece(lane, job, lane->submit_queue.taken_bytes, bytes))))
            break;
        writes |= job->kind != FERRY_OP_GET;
        if (job->kind != FERRY_OP_GET && key_of(job)->side == FERRY_UCX_GPU)
            batch->probe =
                (struct ferry_net_desc){.kind = FERRY_OP_GET,
                                        .local = (char *)&batch->probe.value,
                                        .key = job->key,
                                        .remote = job->remote + lane->submit_queue.taken_bytes + bytes - 1};
        total += bytes;
        ferry_submit_queue_take(&lane->submit_queue, bytes);
    }
    batch->jobs = lane->submit_queue.taken;
    if (lane->wire->failure.status != FERRY_OK)
        return;
    if (batch->parcel.bytes > 0)
        mail(lane, batch, (struct ferry_ucx_letter){.kind = FERRY_UCX_PARCEL, .bytes = batch->parcel.bytes},
             batch->parcel.data);
    else if (writes && !mails)
        keep(lane, batch, ferry_ucp.ep_flush_nbx(lane->wire->endpoint, &plain));
}

/* Frees the requests that have ended, or all. Returns whether none is left. */
static bool settle(struct ferry_ucx_lane *lane, struct batch *batch, bool all)
{
    for (; batch->count > 0; batch->count--) {
        void *request = batch->requests[batch->count - 1];
        const ucs_status_t status = ferry_ucp.request_check_status(request);
        if (status == UCS_INPROGRESS && !all)
            return false;
        ferry_ucp.request_free(request);
        if (UCS_STATUS_IS_ERR(status) && lane->wire->failure.status == FERRY_OK)
            fail(lane, status);
    }
    if (batch->outbox.is_refused && lane->wire->failure.status == FERRY_OK)
        ferry_ucx_wire_cut(
            lane->wire, ferry_fail(FERRY_ERR_REMOTE,
                                   "rank %d has refused a transfer over %s: the key does not fit its memory",
                                   lane->wire->peer, lane->worker->context.devices));
    return batch->outbox.awaited == 0 || !lane->wire->endpoint;
}

/* A write to a GPU may be acknowledged before it shows, but no read passes it. Returns whether one began. */
static bool probe_gpu(struct ferry_ucx_lane *lane, struct batch *batch)
{
    if (!batch->probe.key || lane->wire->failure.status != FERRY_OK)
        return false;
    keep(lane, batch, start_piece(lane, &batch->probe, 0, 1));
    batch->probe.key = NULL;
    return true;
}

static bool retire(struct ferry_ucx_lane *lane, bool all)
{
    const uint64_t before = lane->done_batches;
    for (; lane->done_batches != lane->sent_batches; lane->done_batches++) {
        struct batch *batch = &lane->batches[lane->done_batches % BATCHES];
        if (!settle(lane, batch, all) || probe_gpu(lane, batch))
            break;
        ferry_directory_unlist(&lane->worker->office.directory, &batch->outbox.addressee);
        /* As an endpoint fails, UCX lets its flushes succeed. */
        if (lane->wire->failure.status == FERRY_OK)
            ferry_submit_queue_end(&lane->submit_queue, batch->jobs, true);
    }
    return lane->done_batches != before;
}

/* Ops fail only once UCX has let go of their memory. Returns whether it has yet to. */
static bool wind_down(struct ferry_ucx_lane *lane, uint64_t published)
{
    if (lane->grace == 0)
        lane->grace = ferry_deadline(GRACE_NS);
    retire(lane, ferry_expired(lane->grace));
    if (lane->done_batches != lane->sent_batches)
        return true;
    ferry_submit_queue_end(&lane->submit_queue, published, false);
    return false;
}

static bool serve(struct ferry_progress_cb *callback, bool *moved)
{
    struct ferry_ucx_lane *lane = FERRY_CONTAINER_OF(callback, struct ferry_ucx_lane, submit_queue.callback);
    struct ferry_ucx_wire *wire = lane->wire;
    const uint64_t published = ferry_submit_queue_published(&lane->submit_queue);
    *moved |= retire(lane, false);
    if (atomic_load_explicit(&lane->submit_queue.aborted, memory_order_relaxed) &&
        wire->failure.status == FERRY_OK)
        ferry_ucx_wire_cut(wire, ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has exited", wire->peer));
    if (!ferry_ucx_wire_tend(wire))
        return wind_down(lane, published);
    if (lane->letter_bytes > 0 && !ferry_ucx_wire_is_connected(wire))
        return true;
    if (lane->submit_queue.taken != published && lane->sent_batches - lane->done_batches < BATCHES) {
        send_batch(lane, published);
        *moved = true;
    }
    return lane->done_batches != lane->sent_batches;
}

static void end(struct ferry_deferred_call *chore)
{
    struct ferry_ucx_lane *lane = FERRY_CONTAINER_OF(chore, struct ferry_ucx_lane, ending);
    struct ferry_ucx_wire *wire = lane->wire;
    ferry_progress_remove(&lane->worker->thread, &lane->submit_queue.callback);
    if (lane->done_batches != lane->sent_batches) {
        ferry_ucx_wire_cut(wire,
                           ferry_fail(FERRY_ERR_CLOSED, "a connection to rank %d was given up", wire->peer));
        while (wind_down(lane, lane->submit_queue.taken))
            ferry_ucp.worker_progress(lane->worker->handle);
    }
    ferry_ucx_wire_release(wire);
    free(lane);
}

/* ---- The link's thread ---- */

int ferry_ucx_lane_create(struct ferry_ucx_wire *wire, uint32_t letter_bytes,
                          struct ferry_submit_queue **lane)
{
    struct ferry_token first_key;
    const int status = ferry_token_random(&first_key);
    struct ferry_ucx_lane *made =
        status == FERRY_OK ? aligned_alloc(alignof(struct ferry_ucx_lane), sizeof(*made)) : NULL;
    if (!made) {
        ferry_ucx_wire_release(wire);
        return status == FERRY_OK ? ferry_fail_memory("a connection") : status;
    }
    ferry_submit_queue_init(&made->submit_queue, &wire->worker->thread, &wire->failure, serve);
    made->wire = wire;
    made->worker = wire->worker;
    made->letter_bytes = letter_bytes;
    made->first_key = first_key;
    made->sent_batches = made->done_batches = made->grace = 0;
    *lane = &made->submit_queue;
    return FERRY_OK;
}

void ferry_ucx_lane_destroy(struct ferry_submit_queue *lane)
{
    ferry_progress_defer(lane->thread, &((struct ferry_ucx_lane *)lane)->ending, end);
}

int ferry_ucx_lane_prove(struct ferry_submit_queue *lane, struct ferry_ucx_peer_key *key, uint64_t address,
                         const struct ferry_wait_limit *limit)
{
    struct ferry_ucx_wire *wire = ((struct ferry_ucx_lane *)lane)->wire;
    /* A proof that fails takes the wire with it, which others may be using. */
    const int status =
        atomic_load(&wire->is_proved) ? FERRY_OK : ferry_submit_queue_prove(lane, key, address, limit);
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status,
                          "rank %d does not answer over %s; check routes and firewalls, or set FERRY_NIC",
                          wire->peer, wire->worker->context.devices);
    if (status == FERRY_OK)
        atomic_store(&wire->is_proved, true);
    return status;
}
