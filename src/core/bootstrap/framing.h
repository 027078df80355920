/* Frames messages on one control socket, with descriptors and a send queue. Nothing here blocks or locks. */
#ifndef FERRY_CORE_BOOTSTRAP_FRAMING_H
#define FERRY_CORE_BOOTSTRAP_FRAMING_H

#include "core/bootstrap/message.h"

struct ferry_framer {
    int fd;
    struct ferry_message_queue outgoing;
    size_t backlog;        /* the total weight of `outgoing` */
    uint64_t written;      /* bytes so far */
    uint64_t must_deliver; /* how many of those ferry_framer_is_delivered() waits for */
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
 * Takes back a FERRY_MESSAGE_USER that is still queued. If part of it has been sent, the rest must follow,
 * but its last byte then tells the reader to drop it.
 */
void ferry_framer_cancel(struct ferry_framer *framer, uint64_t number);

/*
 * Whether the peer's kernel has all the messages that a call may have reported as sent. Until then a TCP
 * socket must stay open: if the peer sends to a closed one, the kernel resets it and discards the rest.
 */
bool ferry_framer_is_delivered(const struct ferry_framer *framer);

/* Until then, this replaces flush and read, and drops what arrives. Returns false once a close is safe. */
bool ferry_framer_linger(struct ferry_framer *framer);

/* FERRY_OK with a whole message, FERRY_AGAIN, or a failure after which the socket must be closed. */
int ferry_framer_read(struct ferry_framer *framer, struct ferry_message **message);

void ferry_framer_close(struct ferry_framer *framer);

#endif
