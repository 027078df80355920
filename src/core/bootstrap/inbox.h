/*
 * The messages that have come from a peer and wait for a caller, and the limit on the application's own. The
 * sender keeps to that limit, so the receiver never has to refuse one. All of it is under the OOB layer's
 * lock.
 */
#ifndef FERRY_CORE_BOOTSTRAP_INBOX_H
#define FERRY_CORE_BOOTSTRAP_INBOX_H

#include "core/bootstrap/oob.h"

/* Takes the message. It fails only if the peer has broken the limit. */
int ferry_inbox_add(struct ferry_oob_peer *peer, struct ferry_message *message);

/* The oldest message of `wanted`'s type and tag, or NULL. Take gives it to the caller. */
struct ferry_message *ferry_inbox_find(struct ferry_oob_peer *peer, const struct ferry_header *wanted);
struct ferry_message *ferry_inbox_take(struct ferry_oob_peer *peer, const struct ferry_header *wanted);

void ferry_inbox_clear(struct ferry_oob_peer *peer);

/* The sender's side: takes room in the peer's inbox. Cancel gives it back if the message is not sent. */
int ferry_inbox_reserve(struct ferry_oob_peer *peer, int rank, size_t bytes);
void ferry_inbox_cancel(struct ferry_oob_peer *peer, size_t bytes);

#endif
