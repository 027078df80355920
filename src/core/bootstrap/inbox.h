/*
 * A peer's messages that no thread has received yet, and the limit on those from ferry_send(). The sender
 * keeps to the limit, so the receiver never has to refuse one. The caller holds the lock.
 */
#ifndef FERRY_CORE_BOOTSTRAP_INBOX_H
#define FERRY_CORE_BOOTSTRAP_INBOX_H

#include "core/bootstrap/oob_private.h"

#define FERRY_MAX_UNREAD ((uint64_t)1 << 20)
#define FERRY_MAX_UNREAD_BYTES ((uint64_t)4 << 30)

/* Takes the message. It fails only if the peer has broken the limit. */
int ferry_inbox_add(struct ferry_oob_peer *peer, struct ferry_message *message);

/* The oldest message of `wanted`'s type and tag, or NULL. The second also removes it. */
struct ferry_message *ferry_inbox_find(struct ferry_oob_peer *peer, const struct ferry_header *wanted);
struct ferry_message *ferry_inbox_take(struct ferry_oob_peer *peer, const struct ferry_header *wanted);

void ferry_inbox_clear(struct ferry_oob_peer *peer);

/* For the sender: takes room in the peer's inbox, and gives it back if the message is not sent. */
int ferry_inbox_reserve(struct ferry_oob_peer *peer, int rank, size_t bytes);
void ferry_inbox_cancel(struct ferry_oob_peer *peer, size_t bytes);

#endif
