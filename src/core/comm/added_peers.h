/*
 * Added peers are peers from outside the communicator. Each has an entry among the members and the peer
 * states, after the ranks', so the rest of the core treats it as it does a rank. added_peers.c adds them, and
 * peer_drop.c drops them.
 */
#ifndef FERRY_CORE_COMM_ADDED_PEERS_H
#define FERRY_CORE_COMM_ADDED_PEERS_H

#include "core/channel/mem_semaphore.h"
#include "core/state/requests.h"

static inline bool ferry_is_added_peer(const ferry_comm *comm, int peer)
{
    return peer >= comm->size;
}

/* False from the start of a drop until the number is given out again. */
static inline bool ferry_peer_is_present(const ferry_comm *comm, int peer)
{
    return !ferry_is_added_peer(comm, peer) || comm->peers[peer].added_state == FERRY_ADDED_PEER_PRESENT;
}

/* For messages: what it means when a peer has gone. */
static inline const char *ferry_peer_gone_text(const ferry_comm *comm, int peer)
{
    return ferry_is_added_peer(comm, peer) ? "exited, aborted or dropped this rank" : "exited or aborted";
}

/* The added peer that has sealed the data with its secret, or FERRY_NONE. */
int ferry_added_peer_of_mac(ferry_comm *comm, const void *data, size_t bytes, struct ferry_token mac);

/* Under the proxy's lock: keeps a sync slot or a tally that an added peer may still write to, until its drop.
 */
void ferry_added_peer_quarantine(ferry_comm *comm, int peer, struct ferry_sync_slot slot,
                                 struct ferry_tally *tally);

/* For the end of a communicator, between the channels and the tallies. */
void ferry_added_peers_free(ferry_comm *comm);

ferry_serve_fn ferry_serve_drop;

#endif
