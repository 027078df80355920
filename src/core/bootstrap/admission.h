/* Accepts callers and finds out who they are. The control thread calls this, with the OOB layer's lock held.
 */
#ifndef FERRY_CORE_BOOTSTRAP_ADMISSION_H
#define FERRY_CORE_BOOTSTRAP_ADMISSION_H

#include "core/bootstrap/oob.h"

/* Returns false if the process is out of descriptors or memory. */
bool ferry_admission_accept(struct ferry_oob *oob, int listener);

/* Goes on with the handshake of a socket that has no peer yet. Unless it returns OK or AGAIN, drop the
 * socket. */
int ferry_admission_continue(struct ferry_oob *oob, struct ferry_sock *sock);

#endif
