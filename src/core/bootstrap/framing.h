/* Messages on one control socket: framing, descriptors and a send queue. Nothing here blocks or locks. */
#ifndef FERRY_CORE_BOOTSTRAP_FRAMING_H
#define FERRY_CORE_BOOTSTRAP_FRAMING_H

#include "base/multimap.h"
#include "base/socket.h"

/* The most bytes in a message, by its type. docs/security.md has them too. */
#define FERRY_MAX_MESSAGE ((size_t)1 << 30) /* the application's own, and allgathers */
#define FERRY_MAX_SPLIT ((size_t)32 << 20)
#define FERRY_MAX_TEAM_MESSAGE ((size_t)128 << 10)
#define FERRY_MAX_REPLY ((size_t)64 << 10)
#define FERRY_MAX_REQUEST ((size_t)16 << 10)

enum ferry_message_type {
    FERRY_MESSAGE_USER,
    FERRY_MESSAGE_COLLECTIVE,
    FERRY_MESSAGE_REQUEST,
    FERRY_MESSAGE_NOTICE, /* a request that wants no reply */
    FERRY_MESSAGE_ABORT,  /* the sender will only clean up from now on */
    FERRY_MESSAGE_REPLY,
    FERRY_MESSAGE_TEAM,
    FERRY_MESSAGE_SPLIT,        /* of a split or a shrink, which may follow an abort */
    FERRY_MESSAGE_SPLIT_CANCEL, /* from the split whose number is the tag */
    FERRY_MESSAGE_TYPES,
};

struct ferry_header {
    uint32_t type;
    int32_t code; /* a request's kind; else a status, and if that is a failure the data is its reason */
    uint64_t tag;
    uint64_t bytes;
};

struct ferry_message {
    struct ferry_multimap_node in_inbox; /* first, so that it leads back to the message */
    struct ferry_message *next;
    uint64_t number; /* among those to its peer */
    uint64_t arrived_ns;
    size_t moved;  /* of the header and the data */
    size_t weight; /* what it adds to a wire's `backlog` */
    int peer;
    int fd; /* owned, or -1 */
    struct ferry_header header;
    char data[]; /* with a zero after it, which FERRY_MESSAGE_USER sends too: see ferry_framer_cancel() */
};

struct ferry_message_queue {
    struct ferry_message *first, *last;
};

/* NULL when out of memory. `data` may be NULL, to be filled in later. */
struct ferry_message *ferry_message_create(struct ferry_header header, const void *data);
void ferry_message_destroy(struct ferry_message *message);

void ferry_message_queue_push(struct ferry_message_queue *queue, struct ferry_message *message);

/* Takes out the message after `before`, or the first if that is NULL. */
struct ferry_message *ferry_message_queue_take(struct ferry_message_queue *queue,
                                               struct ferry_message *before);
void ferry_message_queue_clear(struct ferry_message_queue *queue);

struct ferry_framer {
    int fd;
    struct ferry_message_queue outgoing;
    size_t backlog; /* the weight of those */
    uint64_t written,
        must_deliver; /* bytes so far, and how many of them ferry_framer_is_delivered() is about */
    bool has_shut_down;
    struct ferry_header header;
    size_t header_bytes;
    int passed_fd;
    struct ferry_message *incoming;
};

static inline struct ferry_framer ferry_framer_on(int fd)
{
    return (struct ferry_framer){.fd = fd, .passed_fd = -1};
}

/*
 * Sends what the socket will take, and leaves the number of the last message that this finishes in `sent`. A
 * broken socket drops the queue, and shows when it is next read.
 */
void ferry_framer_flush(struct ferry_framer *framer, uint64_t *sent);

/*
 * Takes back a FERRY_MESSAGE_USER that is still queued. If part of it has gone, the rest must follow, but its
 * last byte then tells the reader to drop it.
 */
void ferry_framer_cancel(struct ferry_framer *framer, uint64_t number);

/*
 * Whether the peer's kernel has all the messages that a call may have reported as sent. Until then a TCP
 * socket must stay open: if the peer sends to a closed one, the kernel resets it and discards the rest.
 */
bool ferry_framer_is_delivered(const struct ferry_framer *framer);

/* In place of flushing and reading, until then. It drops what arrives. Returns false once it may be closed.
 */
bool ferry_framer_linger(struct ferry_framer *framer);

/* FERRY_OK with a whole message, FERRY_AGAIN, or the failure that ends the wire, such as too long a one. */
int ferry_framer_read(struct ferry_framer *framer, struct ferry_message **message);

void ferry_framer_close(struct ferry_framer *framer);

#endif
