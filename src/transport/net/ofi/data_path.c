/* Messages, RMA and their completions. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "transport/net/ofi/ctx.h"

enum { COMPLETIONS_AT_ONCE = 64, CQ_POLLS_PER_EQ_POLL = 1024, MAX_WARNINGS = 4 };

/* A provider's connections do not all show on its descriptor, so a sleeping thread polls now and then. */
#define BUSY_SLEEP_NS FERRY_MS
#define IDLE_SLEEP_NS (100 * FERRY_MS)

static_assert(sizeof(struct fi_context2) <= offsetof(struct ferry_am_request, batch),
              "a request serves as the provider's context");

/* Logs the first few failures that no link can be blamed for. */
static void warn(struct ferry_ofi_endpoint *endpoint, long code, const char *what)
{
    if (code == 0 || code == -FI_EAGAIN || endpoint->warnings == MAX_WARNINGS)
        return;
    endpoint->warnings++;
    ferry_log(FERRY_LOG_INFO, "provider %s: %s on %s has failed: %s", endpoint->provider, what, endpoint->nic,
              ferry_fi.strerror((int)labs(code)));
}

/* `detail` has the provider's own words for a failure, or is empty. */
static int status_of(long code, const char *detail)
{
    if (code == 0 || code == -FI_EAGAIN)
        return code == 0 ? FERRY_IN_FLIGHT : FERRY_AGAIN;
    const char *text = ferry_fi.strerror((int)-code);
    const bool says_more = detail[0] && strcmp(detail, text) != 0;
    return ferry_fail(code == -FI_ENOMEM ? FERRY_ERR_MEMORY : FERRY_ERR_SYSTEM, "%.150s%s%s",
                      says_more ? detail : "", says_more ? ": " : "", text);
}

/* ---- Buffers ---- */

static bool is_rx(const struct ferry_ofi_ctx *ofi, const struct ferry_ofi_buf *buf)
{
    return buf < ofi->bufs + FERRY_OFI_RX_BUFS;
}

static void release_buf(struct ferry_ofi_ctx *ofi, struct ferry_ofi_buf *buf)
{
    struct ferry_ofi_buf **list = is_rx(ofi, buf) ? &ofi->unposted_rx : &ofi->unposted_tx;
    buf->next = *list;
    *list = buf;
}

/* Returns 0, or libfabric's code for a receive that the next call tries again. */
static long post_receives(struct ferry_ofi_ctx *ofi)
{
    for (struct ferry_ofi_buf *buf; (buf = ofi->unposted_rx); ofi->unposted_rx = buf->next) {
        const long code = fi_recv(ofi->endpoint.handle, buf->data, FERRY_OFI_MESSAGE_BYTES,
                                  ofi->buf_mr.descriptor, FI_ADDR_UNSPEC, &buf->context);
        if (code != 0)
            return code;
    }
    return 0;
}

int ferry_ofi_create_bufs(struct ferry_ofi_ctx *ofi)
{
    struct ferry_ofi_endpoint *endpoint = &ofi->endpoint;
    const size_t max_bytes = endpoint->info->ep_attr->max_msg_size;
    const size_t bytes = (size_t)FERRY_OFI_RX_BUFS * FERRY_OFI_MESSAGE_BYTES +
                         FERRY_OFI_TX_BUFS * sizeof(struct ferry_am_header);
    if (max_bytes < FERRY_OFI_MESSAGE_BYTES)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "provider %s sends at most %zu bytes; Ferry needs %d",
                          endpoint->provider, max_bytes, FERRY_OFI_MESSAGE_BYTES);
    char *data = ofi->buf_memory = malloc(bytes);
    const int status =
        data ? ferry_ofi_register(endpoint, data, bytes, FI_SEND | FI_RECV, FERRY_NONE, &ofi->buf_mr)
             : ferry_fail_memory("libfabric's buffers");
    if (status != FERRY_OK)
        return status;
    ofi->unposted_rx = ofi->unposted_tx = NULL;
    for (struct ferry_ofi_buf *buf = ofi->bufs; buf < ofi->bufs + FERRY_OFI_RX_BUFS + FERRY_OFI_TX_BUFS;
         buf++) {
        buf->data = data;
        data += is_rx(ofi, buf) ? FERRY_OFI_MESSAGE_BYTES : sizeof(struct ferry_am_header);
        release_buf(ofi, buf);
    }
    const long code = post_receives(ofi);
    return code == 0 || code == -FI_EAGAIN
               ? FERRY_OK
               : ferry_ofi_fail(endpoint->provider, code, "fi_recv on %s", endpoint->nic);
}

/* ---- Posting ---- */

static long send_message(const struct ferry_am_ep *ep, struct iovec message, void *descriptor, void *context)
{
    const struct fi_msg send = {.msg_iov = &message,
                                .desc = &descriptor,
                                .iov_count = 1,
                                .addr = ((const struct ferry_ofi_ep *)ep)->handle,
                                .context = context};
    return fi_sendmsg(((struct ferry_ofi_ctx *)ep->ctx)->endpoint.handle, &send,
                      FI_COMPLETION | FI_INJECT_COMPLETE);
}

/* With FI_HMEM, some providers inject nothing. */
static long send_header(const struct ferry_am_ep *ep, const struct ferry_am_header *header)
{
    struct ferry_ofi_ctx *ofi = (struct ferry_ofi_ctx *)ep->ctx;
    struct ferry_ofi_buf *buf = ofi->unposted_tx;
    if (ofi->endpoint.info->tx_attr->inject_size >= sizeof(*header))
        return fi_inject(ofi->endpoint.handle, header, sizeof(*header),
                         ((const struct ferry_ofi_ep *)ep)->handle);
    if (!buf)
        return -FI_EAGAIN;
    memcpy(buf->data, header, sizeof(*header));
    const long code =
        send_message(ep, (struct iovec){buf->data, sizeof(*header)}, ofi->buf_mr.descriptor, buf);
    if (code == 0)
        ofi->unposted_tx = buf->next;
    return code;
}

/* Beside RMA, only a PACKED message has a payload, so a message is one range. */
int ferry_ofi_send(struct ferry_am_ep *ep, const struct ferry_am_header *header,
                   struct ferry_am_segment payload, struct ferry_am_request *request)
{
    const struct iovec message = {(void *)header, sizeof(*header) + payload.bytes};
    if (request)
        return status_of(send_message(ep, message, payload.local_handle, request), "");
    const long code = send_header(ep, header);
    warn(&((struct ferry_ofi_ctx *)ep->ctx)->endpoint, code, "a message");
    return code == -FI_EAGAIN ? FERRY_AGAIN : FERRY_OK;
}

/* Each write completes on delivery, so a flush has nothing to do. */
int ferry_ofi_rma(struct ferry_am_ep *ep, const struct ferry_am_rma *rma, struct ferry_am_request *request)
{
    struct fid_ep *handle = ((struct ferry_ofi_ctx *)ep->ctx)->endpoint.handle;
    struct iovec local[FERRY_AM_MAX_SEGMENTS];
    void *descriptors[FERRY_AM_MAX_SEGMENTS];
    struct fi_rma_iov remote[FERRY_AM_MAX_SEGMENTS];
    struct ferry_ofi_rkey rkey;
    if (rma->kind == FERRY_RMA_FLUSH)
        return FERRY_OK;
    memcpy(&rkey, rma->rkey->packed, sizeof(rkey));
    for (size_t i = 0; i < rma->count; i++) {
        const struct ferry_am_segment *segment = &rma->segments[i];
        local[i] = (struct iovec){segment->local, segment->bytes};
        descriptors[i] = segment->local_handle;
        remote[i] = (struct fi_rma_iov){segment->remote - rkey.origin, segment->bytes, rkey.key};
    }
    const struct fi_msg_rma message = {.msg_iov = local,
                                       .desc = descriptors,
                                       .iov_count = rma->count,
                                       .addr = ((struct ferry_ofi_ep *)ep)->handle,
                                       .rma_iov = remote,
                                       .rma_iov_count = rma->count,
                                       .context = request};
    const uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    return status_of(rma->kind == FERRY_RMA_GET ? fi_readmsg(handle, &message, flags)
                                                : fi_writemsg(handle, &message, flags),
                     "");
}

/* ---- Completions ---- */

/* The context is a buffer or a request; an injected message has none. A lost message is sent again. */
static void complete(struct ferry_ofi_ctx *ofi, void *context, size_t bytes, long code, const char *detail)
{
    const bool is_buf = context && (uintptr_t)context - (uintptr_t)ofi->bufs < sizeof(ofi->bufs);
    const size_t header_bytes = MIN(bytes, sizeof(struct ferry_am_header));
    struct ferry_ofi_buf *buf = context;
    if (context && !is_buf)
        ferry_am_complete(context, code == 0 ? FERRY_OK : status_of(code, detail));
    else if (!is_buf || !is_rx(ofi, buf))
        warn(&ofi->endpoint, code, "a message");
    else if (code == 0)
        ferry_am_receive(&ofi->am, buf->data, bytes <= FERRY_OFI_MESSAGE_BYTES ? header_bytes : 0,
                         buf->data + header_bytes, bytes - header_bytes);
    if (is_buf)
        release_buf(ofi, buf);
}

static bool read_failure(struct ferry_ofi_ctx *ofi)
{
    union {
        struct fi_cq_err_entry entry;
        char room[FERRY_OFI_ROOM_TO_GROW];
    } failure = {.room = ""};
    const struct fi_cq_err_entry *entry = &failure.entry;
    char text[FERRY_REASON_BYTES] = "";
    if (fi_cq_readerr(ofi->endpoint.cq, &failure.entry, 0) <= 0)
        return false;
    const char *detail = entry->prov_errno == 0 ? NULL
                                                : fi_cq_strerror(ofi->endpoint.cq, entry->prov_errno,
                                                                 entry->err_data, text, sizeof(text));
    /* Providers differ in the sign. */
    const long code = -labs(entry->err);
    complete(ofi, entry->op_context, 0, code == 0 || code == -FI_EAGAIN ? -FI_EOTHER : code,
             detail ? detail : "");
    return true;
}

/* EFA reports the failures of peers' operations as ordinary events. The peer's own operation fails too. */
static void poll_eq(struct ferry_ofi_endpoint *endpoint)
{
    for (ssize_t bytes = 1; bytes > 0;) {
        union {
            struct fi_eq_err_entry entry;
            char room[FERRY_OFI_ROOM_TO_GROW];
        } failure = {.room = ""};
        uint32_t event = 0;
        bytes = fi_eq_read(endpoint->eq, &event, &failure, sizeof(failure), 0);
        if (bytes == -FI_EAVAIL)
            bytes = fi_eq_readerr(endpoint->eq, &failure.entry, 0);
        if (bytes > 0)
            warn(endpoint, failure.entry.err, "a peer's operation");
    }
}

bool ferry_ofi_progress(struct ferry_progress_thread *thread)
{
    struct ferry_ofi_ctx *ofi = (struct ferry_ofi_ctx *)thread;
    struct ferry_ofi_endpoint *endpoint = &ofi->endpoint;
    struct fi_cq_msg_entry entries[COMPLETIONS_AT_ONCE];
    if (!endpoint->handle)
        return false;
    const ssize_t count = fi_cq_read(endpoint->cq, entries, COMPLETIONS_AT_ONCE);
    for (ssize_t i = 0; i < count; i++)
        complete(ofi, entries[i].op_context, entries[i].len, 0, "");
    if (count < 0 && count != -FI_EAVAIL)
        warn(endpoint, count, "fi_cq_read");
    const bool moved = count == -FI_EAVAIL ? read_failure(ofi) : count > 0;
    if (endpoint->eq && ++endpoint->polls % CQ_POLLS_PER_EQ_POLL == 0)
        poll_eq(endpoint);
    warn(endpoint, post_receives(ofi), "fi_recv");
    return moved;
}

uint64_t ferry_ofi_arm(struct ferry_progress_thread *thread)
{
    const struct ferry_ofi_endpoint *endpoint = &((struct ferry_ofi_ctx *)thread)->endpoint;
    thread->events = endpoint->handle ? endpoint->events : -1;
    if (!endpoint->handle)
        return IDLE_SLEEP_NS;
    const int code = thread->events < 0
                         ? -FI_ENOSYS
                         : fi_trywait(endpoint->fabric, &(struct fid *){&endpoint->cq->fid}, 1);
    if (code == 0)
        return thread->busy ? BUSY_SLEEP_NS : IDLE_SLEEP_NS;
    thread->events = -1;
    return code == -FI_EAGAIN ? 0 : ferry_backoff_sleep_ns(&thread->backoff);
}
