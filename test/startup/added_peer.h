/*
 * Helpers for the tests of added peers: ranks of different communicators that are connected with
 * ferry_peer_add().
 */
#ifndef FERRY_TEST_STARTUP_ADDED_PEER_H
#define FERRY_TEST_STARTUP_ADDED_PEER_H

#include "test/startup/job.h"

enum { SIDE_BYTES = 8192 };

/* One of two peers that have added each other. Each has a region, and has imported the other's. */
struct side {
    ferry_comm *comm;
    int peer;
    bool is_staged; /* its memory cannot be mapped */
    unsigned char *memory;
    ferry_region *own, *theirs;
    ferry_channel *channel;
    ferry_port port;
};

/* A communicator of one rank. */
ferry_comm *comm_alone(void);

ferry_address_blob address_of(ferry_comm *comm);
int add_peer(ferry_comm *comm, ferry_address_blob blob);

/* In a job of two, each with a communicator of its own. */
ferry_address_blob swap_addresses(ferry_comm *comm, int rank);

struct side side_create(ferry_comm *comm, bool is_staged);
void side_destroy(struct side *side);

/*
 * The steps of connecting. None waits for the peer's program, provided that it has taken the previous step.
 */
void side_send_region(struct side *side, int peer);
void side_connect(struct side *side);
void side_put(struct side *side, unsigned char fill);
void side_check(struct side *side, unsigned char fill);

/* All four, for a side whose peer does the same meanwhile. */
void side_exchange(struct side *side, int peer, unsigned char fill);

/* Drops the peer, and releases what was imported from it. */
void side_drop(struct side *side);

#endif
