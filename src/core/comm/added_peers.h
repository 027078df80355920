/*
 * Guests are peers from outside the communicator. Each has an entry among the members and the contacts, after
 * the ranks', so the rest of the core treats it as it does a rank. guests.c adds them, and peer_drop.c drops
 * them.
 */
#ifndef FERRY_CORE_COMM_ADDED_PEERS_H
#define FERRY_CORE_COMM_ADDED_PEERS_H

#include "core/channel/mem_semaphore.h"
#include "core/state/requests.h"

static inline bool ferry_is_guest(const ferry_comm *comm, int peer)
{
    return peer >= comm->size;
}

/* False from the start of a drop until the number is given out again. */
static inline bool ferry_peer_is_present(const ferry_comm *comm, int peer)
{
    return !ferry_is_guest(comm, peer) || comm->contacts[peer].stay == FERRY_STAY_PRESENT;
}

/* For messages: what it means when a peer has gone. */
static inline const char *ferry_peer_fate(const ferry_comm *comm, int peer)
{
    return ferry_is_guest(comm, peer) ? "exited, aborted or dropped this rank" : "exited or aborted";
}

/* The guest that has sealed the data with its secret, or FERRY_NONE. */
int ferry_guest_of_seal(ferry_comm *comm, const void *data, size_t bytes, struct ferry_token seal);

/* Under the proxy's lock: keeps a cell or a tally that a guest may still write to, until its drop. */
void ferry_guest_orphan(ferry_comm *comm, int peer, struct ferry_cell cell, struct ferry_tally *tally);

/* For the end of a communicator, between the channels and the tallies. */
void ferry_guests_free(ferry_comm *comm);

ferry_serve_fn ferry_serve_farewell;

#endif
