/* The messages that go over control sockets. framing.c implements this. */
#ifndef FERRY_CORE_BOOTSTRAP_MESSAGE_H
#define FERRY_CORE_BOOTSTRAP_MESSAGE_H

#include "base/handshake.h"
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
    FERRY_MESSAGE_SPLIT_CANCEL, /* the sender has given up the split whose number is the tag */
    FERRY_MESSAGE_TYPES,
};

struct ferry_header {
    uint32_t type;
    int32_t code; /* a request's kind; else a status, and if that is a failure the data is its reason */
    uint64_t tag;
    uint64_t bytes;
};

struct ferry_message {
    struct ferry_multimap_node in_inbox; /* first, so that a cast gives the message */
    struct ferry_message *next;
    uint64_t number; /* counts the messages to its peer */
    uint64_t arrived_ns;
    size_t moved;  /* bytes of the header and the data that have been sent or received */
    size_t weight; /* what it adds to a framer's `backlog` */
    int peer;
    int fd; /* owned, or -1 */
    struct ferry_header header;
    char data[]; /* with a zero after it, which FERRY_MESSAGE_USER sends too: see ferry_framer_cancel() */
};

/* NULL when out of memory. `data` may be NULL, to be filled in later. */
struct ferry_message *ferry_message_create(struct ferry_header header, const void *data);
void ferry_message_destroy(struct ferry_message *message);

/* Returns the failure that the message reports, or copies out its data, which must have exactly `bytes`. */
int ferry_message_unpack(const struct ferry_message *message, void *data, size_t bytes);

struct ferry_message_queue {
    struct ferry_message *first, *last;
};

void ferry_message_queue_push(struct ferry_message_queue *queue, struct ferry_message *message);

/* Takes out the message after `before`, or the first if that is NULL. */
struct ferry_message *ferry_message_queue_take(struct ferry_message_queue *queue,
                                               struct ferry_message *before);
void ferry_message_queue_clear(struct ferry_message_queue *queue);

#endif
