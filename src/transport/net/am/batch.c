/* A batch: descriptors that are sent together, and complete together. */
#include "transport/net/am/txq.h"

/* Longer ops are cut, so that txqs take turns and none queues much ahead of another's signal. */
enum { BATCH_BYTES = 1 << 20 };

/* A libfabric provider may replace a connection silently, and what was in the old one is lost. */
#define FIRST_RESEND_NS FERRY_SECOND
#define MAX_RESEND_NS (32 * FERRY_SECOND)

/* ---- Requests ---- */

static void fail(struct ferry_am_txq *txq, int status)
{
    ferry_error_keep(&txq->failure,
                     ferry_fail(status, "%s: a transfer with rank %d over %s has failed: %s",
                                txq->ctx->iface->traits.name, txq->rank, txq->ctx->nic, ferry_last_error()));
}

void ferry_am_complete(struct ferry_am_request *request, int status)
{
    request->batch->requests--;
    request->batch->txq->requests--;
    if (status != FERRY_OK)
        fail(request->batch->txq, status);
}

/* Returns whether the back end has taken the call that gave `status`. */
static bool is_posted(struct ferry_am_batch *batch, int status)
{
    if (status < 0 && status != FERRY_AGAIN)
        fail(batch->txq, status);
    batch->requests += status == FERRY_IN_FLIGHT;
    batch->txq->requests += status == FERRY_IN_FLIGHT;
    batch->txq->has_posted |= status >= 0;
    return status >= 0;
}

static bool post_rma(struct ferry_am_batch *batch, const struct ferry_am_rma *rma,
                     struct ferry_am_request *request)
{
    struct ferry_am_txq *txq = batch->txq;
    request->batch = batch;
    return ferry_am_txq_works(txq) && is_posted(batch, txq->ctx->iface->backend->rma(txq->ep, rma, request));
}

static bool post_message(struct ferry_am_batch *batch, const struct ferry_am_header *header,
                         struct ferry_am_segment payload, struct ferry_am_request *request)
{
    struct ferry_am_txq *txq = batch->txq;
    request->batch = batch;
    return ferry_am_txq_works(txq) &&
           is_posted(batch, txq->ctx->iface->backend->send(txq->ep, header, payload, request));
}

/* ---- Filling. Each add_ function takes from the submit queue, and returns the bytes, or 0 for no room. ----
 */

/* What is left of a descriptor after `first` bytes. */
static struct ferry_am_segment rest_of(const struct ferry_net_desc *desc, uint64_t first)
{
    return (struct ferry_am_segment){desc->local + first, desc->local_handle, desc->remote + first,
                                     desc->bytes - first};
}

/* Staging polls a word by a get, which RMA in software could tear. */
static bool is_packed(const struct ferry_am_txq *txq, const struct ferry_net_desc *desc, uint64_t bytes)
{
    if (!txq->params.packs || desc->is_on_gpu || ((const struct ferry_am_rkey *)desc->key)->header.is_on_gpu)
        return false;
    return desc->kind == FERRY_OP_GET ? desc->is_hop && ferry_is_word(desc->remote, desc->bytes)
                                      : desc->pieces || bytes <= FERRY_SMALL_PUT;
}

static uint64_t add_run(struct ferry_am_batch *batch, const struct ferry_net_desc *desc)
{
    struct ferry_submit_queue *queue = &batch->txq->queue;
    const struct ferry_token key = ((const struct ferry_am_rkey *)desc->key)->header.key;
    const ferry_piece *first = desc->pieces + queue->taken_bytes;
    const ferry_piece *piece = first;
    while (piece != desc->pieces + desc->bytes &&
           ferry_pack(&batch->packer, key, desc->remote + piece->to_offset, desc->local + piece->from_offset,
                      piece->bytes, false))
        piece++;
    ferry_submit_queue_take(queue, (uint64_t)(piece - first));
    return (uint64_t)(piece - first);
}

static uint64_t add_packed(struct ferry_am_batch *batch, const struct ferry_net_desc *desc,
                           struct ferry_am_segment rest)
{
    const struct ferry_token key = ((const struct ferry_am_rkey *)desc->key)->header.key;
    if (desc->kind == FERRY_OP_GET) {
        if (batch->word_to)
            return 0;
        batch->word_to = rest.local;
        batch->scratch->header.key = key;
        batch->scratch->header.address = rest.remote;
    } else if (!ferry_pack(&batch->packer, key, rest.remote, rest.local, rest.bytes,
                           desc->kind == FERRY_OP_ADD)) {
        return 0;
    }
    ferry_submit_queue_take(&batch->txq->queue, rest.bytes);
    return rest.bytes;
}

static uint64_t add_message(struct ferry_am_batch *batch, const struct ferry_net_desc *desc,
                            struct ferry_am_segment rest)
{
    const bool gets = desc->kind == FERRY_OP_GET;
    struct ferry_am_header *packed = &batch->scratch->header;
    struct ferry_am_piece *piece = &batch->pieces[batch->piece_count];
    piece->header =
        (struct ferry_am_header){.to = packed->to,
                                 .key = ((const struct ferry_am_rkey *)desc->key)->header.key,
                                 .serial = packed->serial,
                                 .address = rest.remote,
                                 .bytes = (uint32_t)MIN(rest.bytes, batch->txq->params.max_payload),
                                 .kind = gets ? FERRY_AM_GET : FERRY_AM_PUT,
                                 .index = (uint8_t)batch->piece_count++};
    piece->local = rest.local;
    piece->awaits_data = gets;
    batch->awaited_gets += gets;
    packed->count += !gets;
    ferry_submit_queue_take(&batch->txq->queue, piece->header.bytes);
    return piece->header.bytes;
}

static enum ferry_rma_kind rma_kind_of(const struct ferry_net_desc *desc)
{
    return desc->kind == FERRY_OP_GET   ? FERRY_RMA_GET
           : desc->kind == FERRY_OP_ADD ? FERRY_RMA_ADD
                                        : FERRY_RMA_PUT;
}

/* A descriptor's own `value` is not in registered memory, so the back end gets a copy. */
static void gather(struct ferry_am_batch *batch, struct ferry_am_rma *rma, const struct ferry_net_desc *desc,
                   struct ferry_am_segment segment)
{
    if (desc->local == (const char *)&desc->value) {
        uint64_t *word = &batch->scratch->words[batch->piece_count + rma->count];
        *word = desc->value;
        segment.local = (char *)word;
        segment.local_handle = batch->txq->scratch_mr.local_handle;
    }
    rma->segments[rma->count++] = segment;
}

/* One call, for the next descriptor and those like it. Providers tell where memory is by the first segment.
 */
static uint64_t add_rma(struct ferry_am_batch *batch, const struct ferry_net_desc *first,
                        struct ferry_am_segment rest, uint64_t published)
{
    struct ferry_am_txq *txq = batch->txq;
    const uint64_t max_bytes = MIN(BATCH_BYTES, txq->ctx->max_rma_bytes);
    const uint64_t max_count =
        first->is_on_gpu ? 1 : MIN(txq->ctx->max_rma_segments, FERRY_AM_BATCH_PIECES - batch->piece_count);
    struct ferry_am_rma rma = {rma_kind_of(first), first->is_on_gpu, first->key, .count = 0};
    uint64_t total = rest.bytes = MIN(rest.bytes, max_bytes);
    gather(batch, &rma, first, rest);
    for (uint64_t next = txq->queue.taken + 1; next != published && rma.count < max_count; next++) {
        const struct ferry_net_desc *desc = &txq->queue.descs[next % FERRY_SUBMIT_QUEUE_DEPTH];
        if (desc->bytes > max_bytes - total || rma_kind_of(desc) != rma.kind || desc->key != first->key ||
            desc->is_on_gpu || is_packed(txq, desc, desc->bytes))
            break;
        gather(batch, &rma, desc, rest_of(desc, 0));
        total += desc->bytes;
    }
    if (!post_rma(batch, &rma, &batch->pieces[batch->piece_count].request))
        return 0;
    batch->pieces_sent = batch->piece_count += (unsigned)rma.count;
    batch->must_flush |= rma.kind != FERRY_RMA_GET;
    if (rma.kind != FERRY_RMA_GET && rma.rkey->header.is_on_gpu) {
        batch->gpu_rkey = rma.rkey;
        batch->gpu_address = rma.segments[rma.count - 1].remote + rma.segments[rma.count - 1].bytes - 1;
    }
    for (size_t i = 0; i < rma.count; i++)
        ferry_submit_queue_take(&txq->queue, rma.segments[i].bytes);
    return total;
}

/*
 * An ordered back end keeps the order of messages. That leaves two ways for an op to overtake one before its
 * fence. A piece is sent ahead of its batch's PACKED message, and a get takes effect only with its answer.
 */
static bool keeps_order(struct ferry_am_batch *batch, const struct ferry_net_desc *desc, bool packs)
{
    struct ferry_am_txq *txq = batch->txq;
    const bool is_fenced = desc->is_fenced && txq->queue.taken_bytes == 0;
    if (is_fenced && txq->fence_serial > txq->done)
        return false;
    batch->takes_no_pieces |= is_fenced && batch->has_packed_data;
    return packs || !batch->takes_no_pieces;
}

/* On a link to itself, a put too writes memory that the next op may read. */
static void note_order(struct ferry_am_batch *batch, const struct ferry_net_desc *desc, bool packs)
{
    struct ferry_am_txq *txq = batch->txq;
    const bool is_signal = desc->kind == FERRY_OP_SIGNAL || desc->kind == FERRY_OP_SIGNAL_BEHIND;
    batch->has_packed_data |= packs && !is_signal;
    if (!desc->is_hop && (desc->kind == FERRY_OP_GET || (txq->params.loops_back && !is_signal)))
        txq->fence_serial = batch->scratch->header.serial;
}

static uint64_t add_next(struct ferry_am_batch *batch, uint64_t published)
{
    struct ferry_am_txq *txq = batch->txq;
    const struct ferry_net_desc *desc = ferry_submit_queue_next(&txq->queue);
    const struct ferry_am_segment rest = rest_of(desc, txq->queue.taken_bytes);
    const bool packs = is_packed(txq, desc, rest.bytes);
    if (!keeps_order(batch, desc, packs) || (!packs && batch->piece_count == FERRY_AM_BATCH_PIECES))
        return 0;
    const uint64_t bytes = desc->pieces          ? add_run(batch, desc)
                           : packs               ? add_packed(batch, desc, rest)
                           : txq->params.has_rma ? add_rma(batch, desc, rest, published)
                                                 : add_message(batch, desc, rest);
    if (bytes > 0)
        note_order(batch, desc, packs);
    return bytes;
}

bool ferry_am_batch_fill(struct ferry_am_batch *batch, uint64_t serial, uint64_t published)
{
    struct ferry_am_txq *txq = batch->txq;
    struct ferry_am_header *header = &batch->scratch->header;
    uint64_t total = 0;
    *header =
        (struct ferry_am_header){.to = txq->params.passive_ep_key, .serial = serial, .kind = FERRY_AM_PACKED};
    batch->packer = (struct ferry_packer){.data = (char *)(header + 1),
                                          .capacity = txq->ctx->iface->backend->packed_bytes};
    batch->word_to = NULL;
    batch->gpu_rkey = NULL;
    batch->must_flush = batch->has_packed_data = batch->takes_no_pieces = false;
    batch->awaited_gets = batch->requests = batch->piece_count = batch->pieces_sent = 0;
    for (uint64_t bytes = 1; bytes > 0 && total < BATCH_BYTES && txq->queue.taken != published;
         total += bytes)
        bytes = add_next(batch, published);
    /* A link's first batch is its probe, which has to test messages as well as RMA. */
    batch->must_send =
        batch->packer.bytes > 0 || batch->word_to ||
        (txq->params.packs && txq->params.has_rma && (txq->params.wakes_target || serial == 1));
    header->count += batch->must_send;
    batch->awaits_ack = header->count > 0;
    batch->resend_ns = FIRST_RESEND_NS;
    batch->descs = txq->queue.taken;
    return total > 0;
}

/* ---- Completing ---- */

static bool send_piece(struct ferry_am_batch *batch, struct ferry_am_piece *piece)
{
    const struct ferry_am_segment payload = {
        .local = piece->local, .bytes = piece->header.kind == FERRY_AM_GET ? 0 : piece->header.bytes};
    piece->header.count = batch->scratch->header.count;
    return post_message(batch, &piece->header, payload, &piece->request);
}

static void send_packed(struct ferry_am_batch *batch)
{
    const struct ferry_am_segment payload = {batch->packer.data, batch->txq->scratch_mr.local_handle, 0,
                                             batch->packer.bytes};
    batch->must_send = !post_message(batch, &batch->scratch->header, payload, &batch->packed_request);
    batch->sent_ns = ferry_clock_ns(CLOCK_MONOTONIC_COARSE);
}

/* A write to a GPU may complete before its kernels see the bytes, but no read passes it. */
static void flush_gpu(struct ferry_am_batch *batch)
{
    const struct ferry_am_segment byte = {(char *)&batch->scratch->words[FERRY_AM_BATCH_PIECES],
                                          batch->txq->scratch_mr.local_handle, batch->gpu_address, 1};
    if (post_rma(batch, &(struct ferry_am_rma){FERRY_RMA_GET, false, batch->gpu_rkey, 1, {byte}},
                 &batch->flush_request))
        batch->gpu_rkey = NULL;
}

bool ferry_am_batch_progress(struct ferry_am_batch *batch)
{
    while (batch->pieces_sent < batch->piece_count && send_piece(batch, &batch->pieces[batch->pieces_sent]))
        batch->pieces_sent++;
    if (batch->awaits_ack && !batch->must_send && batch->requests == 0 &&
        ferry_am_is_connectionless(batch->txq->ctx) &&
        ferry_clock_ns(CLOCK_MONOTONIC_COARSE) - batch->sent_ns > batch->resend_ns) {
        batch->resend_ns = MIN(2 * batch->resend_ns, MAX_RESEND_NS);
        batch->must_send = true;
    }
    if (batch->must_send)
        send_packed(batch);
    if (batch->must_flush)
        batch->must_flush =
            !post_rma(batch, &(struct ferry_am_rma){.kind = FERRY_RMA_FLUSH}, &batch->flush_request);
    if (batch->gpu_rkey && !batch->must_flush && batch->requests == 0)
        flush_gpu(batch);
    return !batch->awaits_ack && batch->awaited_gets == 0 && batch->requests == 0 && !batch->must_flush &&
           !batch->gpu_rkey;
}

struct ferry_am_piece *ferry_am_batch_find_get(struct ferry_am_batch *batch,
                                               const struct ferry_am_header *reply, size_t bytes)
{
    if (batch->txq->params.has_rma || reply->index >= batch->piece_count)
        return NULL;
    struct ferry_am_piece *get = &batch->pieces[reply->index];
    const bool is_word = ferry_is_word(get->header.address, get->header.bytes);
    return get->awaits_data && bytes == (is_word ? 0 : get->header.bytes) ? get : NULL;
}

static bool receive_data(struct ferry_am_batch *batch, const struct ferry_am_header *reply,
                         const void *payload, size_t bytes)
{
    struct ferry_am_piece *get = ferry_am_batch_find_get(batch, reply, bytes);
    if (!get)
        return false;
    if (bytes == 0 || payload)
        ferry_copy_untorn(get->local, bytes == 0 ? &reply->value : payload, get->header.bytes);
    get->awaits_data = false;
    batch->awaited_gets--;
    return true;
}

bool ferry_am_batch_receive(struct ferry_am_batch *batch, const struct ferry_am_header *reply,
                            const void *payload, size_t bytes)
{
    struct ferry_am_txq *txq = batch->txq;
    if (reply->kind == FERRY_AM_DATA)
        return receive_data(batch, reply, payload, bytes);
    if (reply->kind == FERRY_AM_NAK)
        ferry_error_keep(
            &txq->failure,
            ferry_fail(FERRY_ERR_REMOTE,
                       "%s: rank %d has refused a transfer over %s: the key does not fit its memory",
                       txq->ctx->iface->traits.name, txq->rank, txq->ctx->nic));
    else if (batch->awaits_ack && batch->word_to)
        ferry_copy_untorn(batch->word_to, &reply->value, sizeof(reply->value));
    batch->awaits_ack = batch->must_send = false;
    return true;
}
