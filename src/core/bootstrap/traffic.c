/* Sends, receives and requests. deliver() and the await functions are called with the lock held. */
#include <string.h>

#include "core/bootstrap/oob_private.h"

/* A receiver gives the sender this long to connect, and then connects itself, so that it would see an exit.
 */
#define CONNECT_AFTER_NS (100 * FERRY_MS)

static int timed_out(int rank)
{
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank %d did not answer before the deadline (FERRY_TIMEOUT_MS)",
                      rank);
}

static int await_sent(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t number,
                      uint64_t deadline)
{
    const struct ferry_oob_peer *peer = &oob->peers[rank];
    while (peer->sent < number) {
        int status = ferry_oob_check_peer(oob, rank, type, deadline);
        if (status != FERRY_OK)
            return status;
        if (ferry_expired(deadline))
            return timed_out(rank);
        ferry_oob_await_change(oob, type, deadline);
    }
    return FERRY_OK;
}

/* Takes the lock. */
static void begin_wait(struct ferry_oob *oob, struct ferry_oob_wait *wait)
{
    wait->since_ns = wait->since_ns != 0 ? wait->since_ns : ferry_now_ns();
    pthread_mutex_lock(&oob->lock);
    oob->peers[wait->peer].waiters++;
    LIST_INSERT_HEAD(&oob->waits, wait, link);
}

/* Releases the lock, and returns `status`. */
static int end_wait(struct ferry_oob *oob, struct ferry_oob_wait *wait, int status)
{
    LIST_REMOVE(wait, link);
    if (--oob->peers[wait->peer].waiters == 0 && oob->peers[wait->peer].is_being_dropped)
        pthread_cond_broadcast(&oob->changed);
    pthread_mutex_unlock(&oob->lock);
    return status;
}

void ferry_oob_list_waits(struct ferry_oob *oob,
                          void (*visit)(void *context, const struct ferry_oob_wait *wait), void *context)
{
    pthread_mutex_lock(&oob->lock);
    for (const struct ferry_oob_wait *wait = LIST_FIRST(&oob->waits); wait; wait = LIST_NEXT(wait, link))
        if (!wait->is_unlisted)
            visit(context, wait);
    pthread_mutex_unlock(&oob->lock);
}

/* Takes the message. A FERRY_MESSAGE_USER that fails is cancelled, so that sending it again is safe. */
static int deliver(struct ferry_oob *oob, int rank, enum ferry_message_type type,
                   struct ferry_message *message, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const size_t bytes = message->header.bytes;
    int status = ferry_oob_connect(oob, rank, type, deadline);
    if (status == FERRY_OK && type == FERRY_MESSAGE_USER)
        status = ferry_inbox_reserve(peer, rank, bytes);
    if (status != FERRY_OK) {
        ferry_message_destroy(message);
        return status;
    }
    const uint64_t number = ferry_socks_enqueue(oob, rank, message);
    status = await_sent(oob, rank, type, number, deadline);
    if (status != FERRY_OK && type == FERRY_MESSAGE_USER) {
        ferry_inbox_cancel(peer, bytes);
        if (peer->sender)
            ferry_framer_cancel(&peer->sender->framer, number);
    }
    return status;
}

int ferry_oob_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                   uint64_t deadline)
{
    struct ferry_message *message = ferry_message_create(header, data);
    struct ferry_oob_wait wait = {.peer = peer, .type = header.type};
    begin_wait(oob, &wait);
    if (message)
        return end_wait(oob, &wait, deliver(oob, peer, header.type, message, deadline));
    const int status = ferry_oob_connect(oob, peer, header.type, deadline);
    if (status == FERRY_OK)
        ferry_socks_hang_up(oob, peer);
    return end_wait(oob, &wait, status == FERRY_OK ? ferry_fail_memory("a control message") : status);
}

int ferry_oob_try_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                       uint64_t deadline)
{
    struct ferry_message *message = ferry_message_create(header, data);
    struct ferry_oob_wait wait = {.peer = peer, .type = header.type};
    if (!message)
        return ferry_fail_memory("a control message");
    begin_wait(oob, &wait);
    return end_wait(oob, &wait, deliver(oob, peer, header.type, message, deadline));
}

void ferry_oob_post(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data, int fd)
{
    struct ferry_message *message = ferry_message_create(header, data);
    if (message) {
        message->fd = fd;
        message->weight = sizeof(*message) + header.bytes + (fd >= 0 ? FERRY_DESCRIPTOR_WEIGHT : 0);
    } else {
        ferry_close(&fd);
    }
    pthread_mutex_lock(&oob->lock);
    ferry_socks_post(oob, peer, message);
    pthread_mutex_unlock(&oob->lock);
}

void ferry_oob_post_status(struct ferry_oob *oob, int peer, struct ferry_header header,
                           const struct ferry_error *error)
{
    header.code = error->status;
    header.bytes = strlen(error->reason);
    ferry_oob_post(oob, peer, header, error->reason, -1);
}

/* Rank 0 gathers in rank order, and must not keep waiting for one rank when a later one has gone. */
static int check_later_ranks(const struct ferry_oob *oob, int rank, const struct ferry_header *wanted)
{
    int status = FERRY_OK;
    if (wanted->type != FERRY_MESSAGE_COLLECTIVE || oob->config.self.rank != 0 || !oob->has_lost_a_peer)
        return FERRY_OK;
    for (int later = rank + 1; later < oob->config.self.size && status == FERRY_OK; later++)
        if (!ferry_inbox_find(&oob->peers[later], wanted))
            status = ferry_oob_check_peer(oob, later, wanted->type, 0);
    return status;
}

static int await_message(struct ferry_oob *oob, int rank, struct ferry_header *wanted, uint64_t deadline,
                         struct ferry_message **message)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const uint64_t connect_at = ferry_deadline(CONNECT_AFTER_NS);
    const struct ferry_message *found = NULL;
    while (!(found = ferry_inbox_find(peer, wanted))) {
        const bool may_connect =
            !peer->socks && ferry_address_list_count(&peer->addresses) > 0 && connect_at < deadline;
        int status = ferry_oob_check_peer(oob, rank, wanted->type, deadline);
        if (status == FERRY_OK && ferry_expired(deadline))
            status = timed_out(rank);
        if (status == FERRY_OK)
            status = check_later_ranks(oob, rank, wanted);
        if (status == FERRY_OK && may_connect && ferry_expired(connect_at))
            status = ferry_oob_connect(oob, rank, wanted->type, deadline);
        else if (status == FERRY_OK)
            ferry_oob_await_change(oob, wanted->type, may_connect ? connect_at : deadline);
        if (status != FERRY_OK && !ferry_inbox_find(peer, wanted))
            return status;
    }
    const size_t capacity = wanted->bytes;
    wanted->bytes = found->header.bytes;
    if (wanted->bytes > capacity)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the message from rank %d has %zu bytes, and the capacity is %zu", rank,
                          (size_t)wanted->bytes, capacity);
    *message = ferry_inbox_take(peer, wanted);
    return FERRY_OK;
}

int ferry_oob_receive(struct ferry_oob *oob, int peer, struct ferry_header *wanted, uint64_t deadline,
                      struct ferry_message **message)
{
    return ferry_oob_receive_since(oob, peer, wanted, 0, deadline, message);
}

int ferry_oob_receive_since(struct ferry_oob *oob, int peer, struct ferry_header *wanted, uint64_t since_ns,
                            uint64_t deadline, struct ferry_message **message)
{
    struct ferry_oob_wait wait = {.peer = peer, .type = wanted->type, .since_ns = since_ns};
    begin_wait(oob, &wait);
    return end_wait(oob, &wait, await_message(oob, peer, wanted, deadline, message));
}

struct ferry_message *ferry_oob_poll(struct ferry_oob *oob, int peer, const struct ferry_header *wanted)
{
    pthread_mutex_lock(&oob->lock);
    struct ferry_message *message = ferry_inbox_take(&oob->peers[peer], wanted);
    pthread_mutex_unlock(&oob->lock);
    return message;
}

uint64_t ferry_oob_gather_deadline(struct ferry_oob *oob, const struct ferry_header *wanted)
{
    uint64_t first = ferry_now_ns();
    pthread_mutex_lock(&oob->lock);
    for (int rank = 0; rank < oob->config.self.size; rank++) {
        const struct ferry_message *message = ferry_inbox_find(&oob->peers[rank], wanted);
        if (message && message->arrived_ns < first)
            first = message->arrived_ns;
    }
    pthread_mutex_unlock(&oob->lock);
    return ferry_time_add(first, oob->config.timeout_ns);
}

static int unpack_reply(struct ferry_message *reply, const struct ferry_request *request)
{
    const bool is_shorter = request->reply_may_be_shorter && reply->header.bytes < request->reply_bytes;
    const int status =
        ferry_message_unpack(reply, request->reply, is_shorter ? reply->header.bytes : request->reply_bytes);
    if (status == FERRY_OK && request->reply_fd) {
        *request->reply_fd = reply->fd;
        reply->fd = -1;
    }
    return status;
}

int ferry_oob_request(struct ferry_oob *oob, int peer, const struct ferry_request *request, uint64_t deadline)
{
    const uint64_t tag = ++oob->last_request;
    struct ferry_oob_wait wait = {
        .peer = peer, .type = FERRY_MESSAGE_REQUEST, .reply_tag = tag, .is_unlisted = request->is_unlisted};
    struct ferry_header wanted = {FERRY_MESSAGE_REPLY, 0, tag, FERRY_MAX_REPLY};
    struct ferry_message *reply = NULL;
    struct ferry_message *message = ferry_message_create(
        (struct ferry_header){wait.type, request->kind, tag, request->bytes}, request->data);
    if (!message)
        return ferry_fail_memory("a control message");
    begin_wait(oob, &wait);
    int status = deliver(oob, peer, wait.type, message, deadline);
    if (status == FERRY_OK)
        status = await_message(oob, peer, &wanted, deadline, &reply);
    else /* the reply may have come all the same */
        reply = ferry_inbox_take(&oob->peers[peer], &wanted);
    if (end_wait(oob, &wait, status) == FERRY_OK)
        status = unpack_reply(reply, request);
    ferry_message_destroy(reply);
    return status;
}

int ferry_oob_reach(struct ferry_oob *oob, int peer, uint64_t deadline)
{
    struct ferry_oob_wait wait = {.peer = peer, .type = FERRY_MESSAGE_REQUEST};
    begin_wait(oob, &wait);
    return end_wait(oob, &wait, ferry_oob_connect(oob, peer, wait.type, deadline));
}
