/* Getting a socket to a peer of the OOB layer, or the reason why there is none. Both are called under the
 * lock.
 */
#ifndef FERRY_CORE_BOOTSTRAP_CONNECT_H
#define FERRY_CORE_BOOTSTRAP_CONNECT_H

#include "core/bootstrap/oob.h"

/* FERRY_OK while a message of this type can still go to the peer, or come from it. */
int ferry_oob_check_peer(const struct ferry_oob *oob, int rank, enum ferry_message_type type,
                         uint64_t deadline);

/* Dials until there is a socket to send on. It lets go of the lock meanwhile. */
int ferry_oob_connect(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t deadline);

#endif
