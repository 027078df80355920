#include "core/bootstrap/framing.h"

#include <assert.h>
#include <linux/sockios.h>
#include <string.h>
#include <sys/ioctl.h>

#include "base/shortage.h"
#include "base/status.h"

#define HEADER_AT offsetof(struct ferry_message, header)

static_assert(offsetof(struct ferry_message, data) == HEADER_AT + sizeof(struct ferry_header),
              "a header and its data are sent as one piece");
static_assert(sizeof(struct ferry_message) + FERRY_MAX_REQUEST < FERRY_EMERGENCY_BLOCK_BYTES,
              "any request fits in the reserve");

static const struct {
    size_t most_bytes;
    bool has_status; /* as its code */
    bool has_descriptor;
    bool outlives_sender; /* it is delivered before a hang-up, unless it only reports a failure */
} types[FERRY_MESSAGE_TYPES] = {
    [FERRY_MESSAGE_USER] = {FERRY_MAX_MESSAGE, true, false, true},
    [FERRY_MESSAGE_COLLECTIVE] = {FERRY_MAX_MESSAGE, true, false, true},
    [FERRY_MESSAGE_REQUEST] = {FERRY_MAX_REQUEST, false, false, false},
    [FERRY_MESSAGE_NOTICE] = {FERRY_MAX_REQUEST, false, false, false},
    [FERRY_MESSAGE_ABORT] = {0, false, false, false},
    [FERRY_MESSAGE_REPLY] = {FERRY_MAX_REPLY, true, true, false},
    [FERRY_MESSAGE_TEAM] = {FERRY_MAX_TEAM_MESSAGE, true, true, true},
    [FERRY_MESSAGE_SPLIT] = {FERRY_MAX_SPLIT, true, false, true},
    [FERRY_MESSAGE_SPLIT_CANCEL] = {0, false, false, false},
};

struct ferry_message *ferry_message_create(struct ferry_header header, const void *data)
{
    struct ferry_message *message = ferry_emergency_alloc(sizeof(*message) + header.bytes + 1);
    if (!message)
        return NULL;
    *message = (struct ferry_message){.fd = -1, .header = header};
    if (data)
        memcpy(message->data, data, header.bytes);
    message->data[header.bytes] = '\0';
    return message;
}

void ferry_message_destroy(struct ferry_message *message)
{
    if (message)
        ferry_close(&message->fd);
    ferry_emergency_free(message);
}

int ferry_message_unpack(const struct ferry_message *message, void *data, size_t bytes)
{
    if (message->header.code != FERRY_OK)
        return ferry_fail(message->header.code, "%s", message->data);
    if (message->header.bytes != bytes)
        return ferry_fail(FERRY_ERR_DENIED, "a message from rank %d is malformed", message->peer);
    if (bytes > 0)
        memcpy(data, message->data, bytes);
    return FERRY_OK;
}

void ferry_message_queue_push(struct ferry_message_queue *queue, struct ferry_message *message)
{
    message->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = message;
    queue->last = message;
}

struct ferry_message *ferry_message_queue_take(struct ferry_message_queue *queue,
                                               struct ferry_message *before)
{
    struct ferry_message **link = before ? &before->next : &queue->first;
    struct ferry_message *message = *link;
    if (message)
        *link = message->next;
    if (message == queue->last)
        queue->last = before;
    return message;
}

void ferry_message_queue_clear(struct ferry_message_queue *queue)
{
    while (queue->first)
        ferry_message_destroy(ferry_message_queue_take(queue, NULL));
}

static char *unmoved_part(struct ferry_message *message, size_t *bytes)
{
    const size_t trailer_bytes = message->header.type == FERRY_MESSAGE_USER;
    *bytes = sizeof(message->header) + message->header.bytes + trailer_bytes - message->moved;
    return (char *)message + HEADER_AT + message->moved;
}

static bool is_cancelled(const struct ferry_message *message)
{
    return message->data[message->header.bytes] != '\0';
}

static bool must_be_delivered(const struct ferry_message *message)
{
    const struct ferry_header *header = &message->header;
    return header->type < FERRY_MESSAGE_TYPES && types[header->type].outlives_sender &&
           header->code == FERRY_OK && !is_cancelled(message);
}

void ferry_framer_flush(struct ferry_framer *framer, uint64_t *sent)
{
    struct ferry_message *message;
    while ((message = framer->outgoing.first)) {
        size_t left = 0;
        const char *part = unmoved_part(message, &left);
        ssize_t moved = ferry_socket_send(framer->fd, part, left, message->fd);
        if (moved == FERRY_AGAIN)
            break;
        if (moved < 0) {
            shutdown(framer->fd, SHUT_WR);
            ferry_message_queue_clear(&framer->outgoing);
            framer->backlog = 0;
            break;
        }
        ferry_close(&message->fd); /* it went with the first byte */
        message->moved += (size_t)moved;
        framer->written += (size_t)moved;
        if ((size_t)moved == left) {
            framer->backlog -= message->weight;
            framer->must_deliver = must_be_delivered(message) ? framer->written : framer->must_deliver;
            *sent = message->number;
            ferry_message_destroy(ferry_message_queue_take(&framer->outgoing, NULL));
        }
    }
}

void ferry_framer_cancel(struct ferry_framer *framer, uint64_t number)
{
    struct ferry_message *before = NULL;
    struct ferry_message *message = framer->outgoing.first;
    for (; message && message->number != number; message = message->next)
        before = message;
    if (message && message->moved > 0)
        message->data[message->header.bytes] = 1;
    else if (message)
        ferry_message_destroy(ferry_message_queue_take(&framer->outgoing, before));
}

/* A local socket has put all that it took into the peer's queue. */
static bool is_local(int fd)
{
    struct ferry_address own = {.length = sizeof(own.room)};
    return getsockname(fd, &own.any, &own.length) == 0 && own.any.sa_family == AF_UNIX;
}

bool ferry_framer_is_delivered(const struct ferry_framer *framer)
{
    int unacknowledged = 0;
    for (const struct ferry_message *message = framer->outgoing.first; message; message = message->next)
        if (must_be_delivered(message))
            return false;
    if (framer->must_deliver == 0 || is_local(framer->fd))
        return true;
    /* TCP counts the end of the stream as a byte. */
    return ioctl(framer->fd, SIOCOUTQ, &unacknowledged) == 0 &&
           (uint64_t)unacknowledged <= framer->written + framer->has_shut_down - framer->must_deliver;
}

bool ferry_framer_linger(struct ferry_framer *framer)
{
    char dropped[16 << 10];
    ferry_framer_flush(framer, &(uint64_t){0});
    /* The peer answers this by closing, which spares the wait for a delayed acknowledgement. */
    if (!framer->outgoing.first && !framer->has_shut_down)
        framer->has_shut_down = shutdown(framer->fd, SHUT_WR) == 0;
    /* A peer that has hung up sends nothing more, so the kernel finishes by itself. */
    return ferry_socket_receive(framer->fd, dropped, sizeof(dropped), NULL) != FERRY_ERR_PEER_GONE &&
           !ferry_framer_is_delivered(framer);
}

static int check_header(const struct ferry_header *header)
{
    if (header->type >= FERRY_MESSAGE_TYPES || (types[header->type].has_status && header->code > FERRY_OK))
        return ferry_fail(FERRY_ERR_DENIED, "a control message is malformed");
    const bool is_reason = types[header->type].has_status && header->code != FERRY_OK;
    const size_t most = is_reason ? FERRY_REASON_BYTES : types[header->type].most_bytes;
    if (header->bytes > most)
        return ferry_fail(FERRY_ERR_DENIED,
                          "a control message of type %u has %zu bytes, over the limit of %zu", header->type,
                          (size_t)header->bytes, most);
    return FERRY_OK;
}

static int read_header(struct ferry_framer *framer)
{
    ssize_t moved = ferry_socket_receive(framer->fd, (char *)&framer->header + framer->header_bytes,
                                         sizeof(framer->header) - framer->header_bytes, &framer->passed_fd);
    if (moved < 0)
        return (int)moved;
    framer->header_bytes += (size_t)moved;
    if (framer->header_bytes < sizeof(framer->header))
        return FERRY_AGAIN;
    const int status = check_header(&framer->header);
    if (status != FERRY_OK)
        return status;
    if (!types[framer->header.type].has_descriptor)
        ferry_close(&framer->passed_fd);
    framer->incoming = ferry_message_create(framer->header, NULL);
    if (!framer->incoming)
        return ferry_fail_memory("a control message");
    framer->incoming->moved = sizeof(framer->header);
    framer->incoming->fd = framer->passed_fd;
    framer->passed_fd = -1;
    framer->header_bytes = 0;
    return FERRY_OK;
}

static int read_message(struct ferry_framer *framer, struct ferry_message **message)
{
    int status = framer->incoming ? FERRY_OK : read_header(framer);
    if (status != FERRY_OK)
        return status;
    size_t left = 0;
    char *part = unmoved_part(framer->incoming, &left);
    ssize_t moved = left > 0 ? ferry_socket_receive(framer->fd, part, left, NULL) : 0;
    if (moved < 0)
        return (int)moved;
    framer->incoming->moved += (size_t)moved;
    if ((size_t)moved < left)
        return FERRY_AGAIN;
    *message = framer->incoming;
    framer->incoming = NULL;
    return FERRY_OK;
}

int ferry_framer_read(struct ferry_framer *framer, struct ferry_message **message)
{
    int status = FERRY_OK;
    while ((status = read_message(framer, message)) == FERRY_OK && is_cancelled(*message))
        ferry_message_destroy(*message);
    return status;
}

void ferry_framer_close(struct ferry_framer *framer)
{
    /* A forked child may hold the descriptor too, and would hide the end from the peer. */
    if (framer->fd >= 0)
        shutdown(framer->fd, SHUT_RDWR);
    ferry_close(&framer->fd);
    ferry_close(&framer->passed_fd);
    ferry_message_queue_clear(&framer->outgoing);
    ferry_message_destroy(framer->incoming);
    framer->incoming = NULL;
}
