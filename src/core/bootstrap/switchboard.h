/* The mesh's control thread. Only the mesh's own files use this. */
#ifndef FERRY_CORE_BOOTSTRAP_SWITCHBOARD_H
#define FERRY_CORE_BOOTSTRAP_SWITCHBOARD_H

#include "core/bootstrap/mesh.h"

int ferry_switchboard_start(struct ferry_mesh *mesh);

/* The rest is called with the lock held. */

int ferry_switchboard_watch_listener(struct ferry_mesh *mesh, int *listener);

/* Takes `fd`, a socket whose handshake is over. */
int ferry_switchboard_adopt(struct ferry_mesh *mesh, int fd, int peer);

/* A message to or from the peer is lost for want of memory. A hang-up keeps either from waiting for it. */
void ferry_switchboard_give_up(struct ferry_mesh *mesh, int rank);

/* The peer has a sender. Returns the message's number on that line. */
uint64_t ferry_switchboard_enqueue(struct ferry_mesh *mesh, int rank, struct ferry_message *message);

/* Both do nothing if there is no line to the peer yet; a later line gets them by itself. */
void ferry_switchboard_send_abort(struct ferry_mesh *mesh, int rank);
void ferry_switchboard_send_withdrawal(struct ferry_mesh *mesh, int rank);

#endif
