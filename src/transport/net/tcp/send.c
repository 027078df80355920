/* An endpoint's queue of messages. One system call sends many, each from the memory where it lies. */
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/shortage.h"
#include "transport/net/tcp/ep.h"

/* The second is twice what the windows of 64 links in each direction allow. */
enum { FIRST_CAPACITY = 16, MAX_CAPACITY = 1 << 18 };

/* Limits of one system call, so that the thread soon gets back to reading. */
enum { SEND_PIECES = 512, SEND_BYTES = 1 << 20 };

/* An answer often follows a signal. If the ACK waits for it, the two share a system call and a packet. */
#define ACK_DELAY_NS (4 * FERRY_US)

/* A flush may be waiting for the ACK. So after this many delays in vain, only a few ACKs try another. */
enum { VAIN_DELAYS = 4, ACKS_PER_TRIAL = 16 };

struct ferry_tcp_message {
    struct ferry_tcp_frame frame;
    char *payload;
    struct ferry_am_request *request; /* or NULL */
};

static struct ferry_tcp_message *message_at(const struct ferry_tcp_ep *ep, size_t index)
{
    return &ep->queue[index & (ep->capacity - 1)];
}

static void list_if_ready(struct ferry_tcp_ep *ep)
{
    struct ferry_tcp_ctx *ctx = ferry_tcp_ctx_of(ep);
    if (ep->is_listed || ep->head == ep->tail || ep->is_full || ep->out_fd < 0 || ep->is_hung_up)
        return;
    ep->is_listed = true;
    ep->next_unsent = ctx->unsent;
    ctx->unsent = ep;
}

/* ---- Queueing ---- */

int ferry_tcp_grow_queue(struct ferry_tcp_ep *ep)
{
    const size_t capacity = MAX(2 * ep->capacity, FIRST_CAPACITY);
    if (capacity > MAX_CAPACITY)
        return ferry_fail(FERRY_ERR_REMOTE, "that rank keeps asking for data, and reads none");
    struct ferry_tcp_message *queue = malloc(capacity * sizeof(*queue));
    if (!queue)
        return ferry_fail_memory("a socket's queue");
    for (size_t index = ep->head; index != ep->tail; index++)
        queue[index & (capacity - 1)] = *message_at(ep, index);
    free(ep->queue);
    ep->queue = queue;
    ep->capacity = capacity;
    return FERRY_OK;
}

static void choose_send_time(struct ferry_tcp_ep *ep, bool is_ack)
{
    const bool is_alone = ep->head == ep->tail;
    if (!is_alone && ep->send_ns != 0)
        ep->lone_acks = 0;
    /* A thread that shares its core might not be back in time. */
    if (!is_ack || ep->am.ctx->thread.backoff.config->yields) {
        ep->send_ns = 0;
    } else if (is_alone) {
        const bool waits = ep->lone_acks < VAIN_DELAYS || ep->lone_acks % ACKS_PER_TRIAL == 0;
        ep->send_ns = waits ? ferry_deadline(ACK_DELAY_NS) : 0;
        ep->lone_acks++;
    }
}

int ferry_tcp_send(struct ferry_am_ep *am, const struct ferry_am_header *header,
                   struct ferry_am_segment payload, struct ferry_am_request *request)
{
    struct ferry_tcp_ep *ep = (struct ferry_tcp_ep *)am;
    const int status = am->failure.status == FERRY_OK && ep->tail - ep->head == ep->capacity
                           ? ferry_tcp_grow_queue(ep)
                           : FERRY_OK;
    if (status != FERRY_OK)
        ferry_tcp_fail(ep, status);
    if (am->failure.status != FERRY_OK)
        return ferry_error_raise(&am->failure);
    choose_send_time(ep, header->kind == FERRY_AM_ACK);
    *message_at(ep, ep->tail++) =
        (struct ferry_tcp_message){{*header, payload.bytes}, payload.local, request};
    list_if_ready(ep);
    return request ? FERRY_IN_FLIGHT : FERRY_OK;
}

void ferry_tcp_drop_queue(struct ferry_tcp_ep *ep)
{
    struct ferry_tcp_ep **place = &ferry_tcp_ctx_of(ep)->unsent;
    while (ep->is_listed && *place != ep)
        place = &(*place)->next_unsent;
    if (ep->is_listed)
        *place = ep->next_unsent;
    for (; ep->head != ep->tail; ep->head++)
        if (message_at(ep, ep->head)->request)
            ferry_am_complete(message_at(ep, ep->head)->request, FERRY_OK);
    free(ep->queue);
    ep->queue = NULL;
    ep->capacity = 0;
    ep->is_listed = false;
}

/* ---- Writing ---- */

struct gather {
    struct iovec pieces[SEND_PIECES];
    size_t count, bytes;
    size_t skip; /* bytes that an earlier call has sent */
};

static void add_piece(struct gather *gather, void *data, size_t bytes)
{
    const size_t skipped = MIN(gather->skip, bytes);
    gather->skip -= skipped;
    if (bytes == skipped)
        return;
    gather->pieces[gather->count++] = (struct iovec){(char *)data + skipped, bytes - skipped};
    gather->bytes += bytes - skipped;
}

static int gather_messages(struct ferry_tcp_ep *ep, struct gather *gather)
{
    gather->count = gather->bytes = 0;
    gather->skip = ep->sent;
    for (size_t index = ep->head;
         index != ep->tail && gather->count + 2 <= SEND_PIECES && gather->bytes < SEND_BYTES; index++) {
        struct ferry_tcp_message *message = message_at(ep, index);
        if (!message->request && message->frame.bytes > 0 &&
            !ferry_key_find(&ep->am.ctx->keys, message->frame.header.key, FERRY_KEY_MEMORY))
            return ferry_fail(FERRY_ERR_REMOTE, "that rank is still reading a region that has been released");
        add_piece(gather, &message->frame, sizeof(message->frame));
        add_piece(gather, message->payload, message->frame.bytes);
    }
    return FERRY_OK;
}

static void retire(struct ferry_tcp_ep *ep, size_t bytes)
{
    for (ep->sent += bytes; ep->head != ep->tail; ep->head++) {
        const struct ferry_tcp_message *message = message_at(ep, ep->head);
        if (ep->sent < sizeof(message->frame) + message->frame.bytes)
            return;
        ep->sent -= sizeof(message->frame) + message->frame.bytes;
        if (message->request)
            ferry_am_complete(message->request, FERRY_OK);
    }
}

static void set_full(struct ferry_tcp_ep *ep, bool is_full)
{
    ep->is_full = is_full;
    if (ferry_tcp_ctx_of(ep)->last_read == ep)
        ferry_tcp_note_reader(ferry_tcp_ctx_of(ep), NULL);
    const int status =
        ep->out_fd < 0 ? FERRY_OK
                       : ferry_tcp_watch(ep, EPOLL_CTL_MOD, ep->out_fd, EPOLLIN | (is_full ? EPOLLOUT : 0));
    if (status != FERRY_OK)
        ferry_tcp_fail(ep, status);
}

/* A broken socket may still hold ACKs, so the reader fails the endpoint, once it has come to their end. */
static bool write_once(struct ferry_tcp_ep *ep)
{
    struct gather gather;
    const int status = gather_messages(ep, &gather);
    if (status != FERRY_OK) {
        ferry_tcp_fail(ep, status);
        return true;
    }
    const ssize_t moved = sendmsg(
        ep->out_fd, &(struct msghdr){.msg_iov = gather.pieces, .msg_iovlen = gather.count}, MSG_NOSIGNAL);
    if (moved > 0)
        retire(ep, (size_t)moved);
    if (moved < 0 && (errno == EINTR || ferry_errno_is_shortage()))
        return false;
    if (moved < 0 && (errno == EPIPE || errno == ECONNRESET))
        ep->is_hung_up = true;
    else if (moved < 0 && errno != EAGAIN)
        ferry_tcp_fail_socket(ep, errno);
    else if (moved != (ssize_t)gather.bytes)
        set_full(ep, true);
    return moved > 0;
}

bool ferry_tcp_flush(struct ferry_tcp_ctx *ctx)
{
    bool moved = false;
    struct ferry_tcp_ep *next = ctx->unsent;
    ctx->unsent = NULL;
    for (struct ferry_tcp_ep *ep; (ep = next);) {
        next = ep->next_unsent;
        ep->is_listed = false;
        if (ep->send_ns == 0 || ferry_expired(ep->send_ns))
            moved |= write_once(ep);
        list_if_ready(ep);
    }
    return moved;
}

void ferry_tcp_resume_sending(struct ferry_tcp_ep *ep)
{
    if (ep->is_full && ep->out_fd >= 0)
        set_full(ep, false);
    list_if_ready(ep);
}
