#include "transport/net/ofi/batch.h"

#include <string.h>

/* Longer ops are cut, so that lanes take turns and none queues much ahead of another's signal. */
enum { BATCH_BYTES = 1 << 20 };

/* A provider may make a new connection without a word, and what was in the old one is lost. */
#define FIRST_PATIENCE_NS FERRY_SECOND
#define MOST_PATIENCE_NS (32 * FERRY_SECOND)

/* ---- Requests ---- */

static void fail(struct ferry_ofi_route *route, long code, const char *words)
{
    const struct ferry_ofi_endpoint *endpoint = &route->iface->endpoint;
    const bool says_more = words[0] && strcmp(words, ferry_fi.strerror((int)-code)) != 0;
    ferry_error_keep(&route->failure,
                     ferry_ofi_fail(endpoint->provider, code,
                                    "a transfer with rank %d over %s has failed%s%.150s", route->peer->rank,
                                    endpoint->nic, says_more ? ": " : "", says_more ? words : ""));
}

static void end_request(struct ferry_ofi_request *request, size_t bytes, long code, const char *words)
{
    struct ferry_ofi_batch *batch = ((struct ferry_ofi_transfer *)request)->batch;
    (void)bytes;
    batch->requests--;
    batch->route->requests--;
    if (code != 0)
        fail(batch->route, code, words);
}

static void *prepare(struct ferry_ofi_batch *batch, struct ferry_ofi_transfer *transfer)
{
    transfer->request.end = end_request;
    transfer->batch = batch;
    return &transfer->request;
}

/* Returns whether the provider has taken it. */
static bool is_posted(struct ferry_ofi_batch *batch, long code)
{
    if (code != 0 && code != -FI_EAGAIN)
        fail(batch->route, code, "");
    batch->requests += code == 0;
    batch->route->requests += code == 0;
    return code == 0;
}

/* ---- The parcel ---- */

static bool is_for_parcel(const struct ferry_net_desc *job)
{
    const struct ferry_ofi_peer_key *key = job->key;
    if (job->is_on_gpu || key->is_on_gpu)
        return false;
    if (job->kind != FERRY_OP_GET)
        return job->bytes <= FERRY_SMALL_PUT;
    return job->is_hop && job->bytes == sizeof(uint64_t) && job->remote % sizeof(uint64_t) == 0;
}

/* Returns false if there is no room. */
static bool pack(struct ferry_ofi_batch *batch, const struct ferry_net_desc *job)
{
    const struct ferry_ofi_peer_key *key = job->key;
    if (job->kind != FERRY_OP_GET)
        return ferry_parcel_add(&batch->parcel, key->grant, job->remote, job->local, job->bytes,
                                job->kind == FERRY_OP_ADD);
    if (batch->word_lands_at)
        return false;
    batch->word_lands_at = job->local;
    batch->scratch->message.letter.word = job->remote;
    batch->scratch->message.words_key = key->grant;
    return true;
}

static void send_parcel(struct ferry_ofi_batch *batch)
{
    struct ferry_ofi_route *route = batch->route;
    const struct iovec range = {&batch->scratch->message,
                                offsetof(struct ferry_ofi_message, items) + batch->parcel.bytes};
    const struct fi_msg message = {.msg_iov = &range,
                                   .desc = &route->mr.descriptor,
                                   .iov_count = 1,
                                   .addr = route->peer->handle,
                                   .context = prepare(batch, &batch->mailing)};
    batch->must_send = !is_posted(
        batch, fi_sendmsg(route->iface->endpoint.handle, &message, FI_COMPLETION | FI_INJECT_COMPLETE));
    batch->sent_ns = ferry_clock_ns(CLOCK_MONOTONIC_COARSE);
}

void ferry_ofi_batch_take_answer(struct ferry_ofi_batch *batch, const struct ferry_ofi_letter *answer)
{
    struct ferry_ofi_route *route = batch->route;
    if (answer->serial != batch->serial || !batch->awaits_receipt || route->failure.status != FERRY_OK)
        return;
    batch->awaits_receipt = batch->must_send = false;
    if (answer->kind == FERRY_OFI_REFUSAL)
        ferry_error_keep(
            &route->failure,
            ferry_fail(FERRY_ERR_REMOTE,
                       "provider %s: rank %d has refused a transfer over %s: the key does not fit its memory",
                       route->iface->endpoint.provider, route->peer->rank, route->iface->endpoint.nic));
    else if (batch->word_lands_at)
        ferry_land(batch->word_lands_at, &answer->word, sizeof(answer->word));
}

/* ---- RMA ---- */

/* The pieces of one call: all reads or all writes, and between the same kinds of memory. */
struct gathering {
    size_t count;
    uint64_t bytes;
    struct iovec local[FERRY_OFI_MOST_GATHERED];
    void *descriptors[FERRY_OFI_MOST_GATHERED];
    struct fi_rma_iov remote[FERRY_OFI_MOST_GATHERED];
};

static bool post(struct ferry_ofi_batch *batch, struct gathering *pieces, bool reads,
                 struct ferry_ofi_transfer *transfer)
{
    struct fid_ep *endpoint = batch->route->iface->endpoint.handle;
    const struct fi_msg_rma message = {.msg_iov = pieces->local,
                                       .desc = pieces->descriptors,
                                       .iov_count = pieces->count,
                                       .addr = batch->route->peer->handle,
                                       .rma_iov = pieces->remote,
                                       .rma_iov_count = pieces->count,
                                       .context = prepare(batch, transfer)};
    const uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    return is_posted(batch,
                     reads ? fi_readmsg(endpoint, &message, flags) : fi_writemsg(endpoint, &message, flags));
}

static void gather(struct ferry_ofi_batch *batch, struct gathering *pieces, const struct ferry_net_desc *job,
                   uint64_t first, uint64_t bytes)
{
    const struct ferry_ofi_peer_key *key = job->key;
    const size_t at = pieces->count++;
    uint64_t *word = &batch->scratch->words[batch->count][at];
    const bool is_value = job->local == (const char *)&job->value;
    *word = job->value;
    pieces->local[at] = (struct iovec){is_value ? (char *)word : job->local + first, bytes};
    pieces->descriptors[at] = is_value ? batch->route->mr.descriptor : job->local_handle;
    pieces->remote[at] = (struct fi_rma_iov){job->remote + first - key->origin, bytes, key->key};
    pieces->bytes += bytes;
}

/* Providers look only at the first piece to tell where the memory is. */
static bool can_follow(const struct ferry_net_desc *first, const struct ferry_net_desc *job)
{
    return (job->kind == FERRY_OP_GET) == (first->kind == FERRY_OP_GET) && !is_for_parcel(job) &&
           !first->is_on_gpu && !job->is_on_gpu && job->key == first->key;
}

static size_t least(size_t one, size_t other)
{
    return one < other ? one : other;
}

/* One call, for the next job and those that can go with it. Returns its bytes, or 0 for lack of room. */
static uint64_t transfer(struct ferry_ofi_batch *batch, struct ferry_submit_queue *queue, uint64_t published)
{
    const struct fi_info *info = batch->route->iface->endpoint.info;
    const size_t most_bytes = least(BATCH_BYTES, info->ep_attr->max_msg_size);
    const size_t most =
        least(FERRY_OFI_MOST_GATHERED, least(info->tx_attr->iov_limit, info->tx_attr->rma_iov_limit));
    const struct ferry_net_desc *first = ferry_submit_queue_next(queue);
    struct gathering pieces;
    pieces.count = pieces.bytes = 0;
    gather(batch, &pieces, first, queue->taken_bytes, least(first->bytes - queue->taken_bytes, most_bytes));
    for (uint64_t next = queue->taken + 1; next != published && pieces.count < most; next++) {
        const struct ferry_net_desc *job = &queue->descs[next % FERRY_SUBMIT_QUEUE_DEPTH];
        if (job->bytes > most_bytes - pieces.bytes || !can_follow(first, job))
            break;
        gather(batch, &pieces, job, 0, job->bytes);
    }
    if (!post(batch, &pieces, first->kind == FERRY_OP_GET, &batch->transfers[batch->count]))
        return 0;
    const struct fi_rma_iov *last = &pieces.remote[pieces.count - 1];
    if (first->kind != FERRY_OP_GET && ((const struct ferry_ofi_peer_key *)first->key)->is_on_gpu)
        batch->probe = (struct fi_rma_iov){last->addr + last->len - 1, 1, last->key};
    batch->count++;
    for (size_t i = 0; i < pieces.count; i++)
        ferry_submit_queue_take(queue, pieces.local[i].iov_len);
    return pieces.bytes;
}

/* Delivery to a GPU does not mean that its kernels see the bytes, but no read passes them. */
static void probe_gpu(struct ferry_ofi_batch *batch)
{
    struct gathering piece = {.count = 1,
                              .local = {{batch->scratch->words[FERRY_OFI_TRANSFERS], 1}},
                              .descriptors = {batch->route->mr.descriptor},
                              .remote = {batch->probe}};
    if (post(batch, &piece, true, &batch->mailing))
        batch->probe.len = 0;
}

/* ---- The batch ---- */

bool ferry_ofi_batch_send(struct ferry_ofi_batch *batch, struct ferry_submit_queue *queue, uint64_t published)
{
    struct ferry_ofi_message *message = &batch->scratch->message;
    message->letter = (struct ferry_ofi_letter){.to = batch->route->passive_ep,
                                                .serial = batch->serial & FERRY_OFI_SERIALS,
                                                .kind = FERRY_OFI_PARCEL};
    message->words_key = (struct ferry_token){{0, 0}};
    batch->parcel = (struct ferry_parcel){.data = message->items, .capacity = sizeof(message->items)};
    batch->word_lands_at = NULL;
    batch->probe.len = 0;
    batch->count = batch->requests = 0;
    for (uint64_t total = 0, bytes = 1; bytes > 0 && total < BATCH_BYTES && queue->taken != published;
         total += bytes) {
        const struct ferry_net_desc *job = ferry_submit_queue_next(queue);
        if (!is_for_parcel(job))
            bytes = batch->count < FERRY_OFI_TRANSFERS ? transfer(batch, queue, published) : 0;
        else if ((bytes = pack(batch, job) ? job->bytes : 0) > 0)
            ferry_submit_queue_take(queue, bytes);
    }
    const bool has_items = batch->parcel.bytes > 0 || batch->word_lands_at;
    batch->jobs = queue->taken;
    batch->patience_ns = FIRST_PATIENCE_NS;
    /* A link's first batch is its proof, which has to cover messages too. */
    batch->awaits_receipt = batch->must_send =
        has_items || (batch->count > 0 && (batch->route->wakes_target || batch->serial == 1));
    if (batch->must_send && batch->route->failure.status == FERRY_OK)
        send_parcel(batch);
    return has_items || batch->count > 0;
}

bool ferry_ofi_batch_tend(struct ferry_ofi_batch *batch)
{
    if (batch->awaits_receipt && !batch->must_send && batch->requests == 0 &&
        ferry_clock_ns(CLOCK_MONOTONIC_COARSE) - batch->sent_ns > batch->patience_ns) {
        batch->patience_ns = least(2 * batch->patience_ns, MOST_PATIENCE_NS);
        batch->must_send = true;
    }
    if (batch->must_send)
        send_parcel(batch);
    else if (batch->probe.len > 0 && batch->requests == 0)
        probe_gpu(batch);
    return !batch->awaits_receipt && batch->requests == 0 && batch->probe.len == 0;
}
