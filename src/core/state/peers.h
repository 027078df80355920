/*
 * A communicator's peers: its ranks, and after them the added peers, which belong to other communicators. The
 * rest of the core treats both alike.
 */
#ifndef FERRY_CORE_STATE_PEERS_H
#define FERRY_CORE_STATE_PEERS_H

#include "base/address_list.h"
#include "transport/transport.h"

/* What every rank knows of every other. */
struct ferry_peer_info {
    ferry_rank_info info;
    struct ferry_locality locality;
    struct ferry_token process;
    struct ferry_address local_address;
    struct ferry_address_list network_addresses; /* empty in a job on one node */
    uint32_t transports;                         /* a bit for each that works there */
    bool under_mps;
    uint64_t counter_start; /* of its semaphores; all ranks have the same, and an added peer its own */
};

/* The state of an added peer's number. */
enum ferry_added_peer_state {
    FERRY_ADDED_PEER_VACANT,
    FERRY_ADDED_PEER_PRESENT,
    FERRY_ADDED_PEER_LEAVING,
    FERRY_ADDED_PEER_HALF_DROPPED
};

struct ferry_peer {
    pthread_mutex_t setup; /* for one set-up call at a time; held across driver calls and requests */
    atomic_bool has_aborted, has_hung_up;

    /* The control thread's: since and until when this rank, which has aborted, has kept the peer waiting. */
    uint64_t first_deferred_ns, last_deferred_ns;

    /* An added peer's. */
    atomic_int added_state;
    bool has_confirmed_drop;
    struct ferry_token secret; /* under `adding` */
};

bool ferry_is_added_peer(const ferry_comm *comm, int peer);
bool ferry_is_on_this_node(const ferry_comm *comm, int peer);

/* False from the start of a drop until the number is given out again. */
bool ferry_peer_is_present(const ferry_comm *comm, int peer);

/* Returns FERRY_ERR_PEER_GONE, with the reason. */
int ferry_fail_peer_gone(const ferry_comm *comm, int peer);

/* The added peer whose secret gives that MAC for the data, or FERRY_NONE. */
int ferry_added_peer_of_mac(ferry_comm *comm, const void *data, size_t bytes, struct ferry_token mac);

#endif
