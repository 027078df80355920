/*
 * A peer's messages that no thread has received yet, and the limit on those from ferry_send(). The sender
 * keeps to the limit, so the receiver never has to refuse one.
 */
#include "core/bootstrap/oob_private.h"

static struct ferry_multimap_key key_of(const struct ferry_header *header)
{
    return (struct ferry_multimap_key){header->type, header->tag};
}

static void count(struct ferry_volume *volume, size_t bytes)
{
    volume->messages++;
    volume->bytes += bytes;
}

static bool has_room(struct ferry_volume sent, struct ferry_volume received, size_t bytes)
{
    return sent.messages - received.messages < FERRY_MAX_UNREAD &&
           sent.bytes - received.bytes + bytes <= FERRY_MAX_UNREAD_BYTES;
}

int ferry_inbox_add(struct ferry_oob_peer *peer, struct ferry_message *message)
{
    if (message->header.type == FERRY_MESSAGE_USER) {
        if (!has_room(peer->arrived, peer->received, message->header.bytes)) {
            ferry_message_destroy(message);
            return ferry_fail(FERRY_ERR_DENIED, "its unread messages are over the limit");
        }
        count(&peer->arrived, message->header.bytes);
    }
    ferry_multimap_append(&peer->inbox, key_of(&message->header), &message->in_inbox);
    return FERRY_OK;
}

struct ferry_message *ferry_inbox_find(struct ferry_oob_peer *peer, const struct ferry_header *wanted)
{
    return (struct ferry_message *)ferry_multimap_first(&peer->inbox, key_of(wanted));
}

struct ferry_message *ferry_inbox_take(struct ferry_oob_peer *peer, const struct ferry_header *wanted)
{
    struct ferry_message *message = ferry_inbox_find(peer, wanted);
    if (!message)
        return NULL;
    ferry_multimap_remove(&peer->inbox, &message->in_inbox);
    if (message->header.type == FERRY_MESSAGE_USER)
        count(&peer->received, message->header.bytes);
    return message;
}

static void destroy(struct ferry_multimap_node *node)
{
    ferry_message_destroy((struct ferry_message *)node);
}

void ferry_inbox_clear(struct ferry_oob_peer *peer)
{
    ferry_multimap_drain(&peer->inbox, destroy);
}

int ferry_inbox_reserve(struct ferry_oob_peer *peer, int rank, size_t bytes)
{
    if (!has_room(peer->reserved, peer->credited, bytes))
        return ferry_fail(
            FERRY_ERR_LIMIT,
            "rank %d has yet to receive %zu messages with %zu bytes from this rank, and at most "
            "%zu messages or %zu GiB may be unread; this one was not sent",
            rank, (size_t)(peer->reserved.messages - peer->credited.messages),
            (size_t)(peer->reserved.bytes - peer->credited.bytes), (size_t)FERRY_MAX_UNREAD,
            (size_t)(FERRY_MAX_UNREAD_BYTES >> 30));
    count(&peer->reserved, bytes);
    return FERRY_OK;
}

void ferry_inbox_cancel(struct ferry_oob_peer *peer, size_t bytes)
{
    peer->reserved.messages--;
    peer->reserved.bytes -= bytes;
}

struct ferry_volume ferry_oob_received(struct ferry_oob *oob, int peer)
{
    pthread_mutex_lock(&oob->lock);
    const struct ferry_volume received = oob->peers[peer].received;
    pthread_mutex_unlock(&oob->lock);
    return received;
}

/* Two threads may have asked at once, so this answer may be the older. */
void ferry_oob_credit(struct ferry_oob *oob, int peer, struct ferry_volume received)
{
    struct ferry_oob_peer *to = &oob->peers[peer];
    pthread_mutex_lock(&oob->lock);
    if (received.messages > to->credited.messages && received.messages <= to->reserved.messages &&
        received.bytes <= to->reserved.bytes)
        to->credited = received;
    pthread_mutex_unlock(&oob->lock);
}
