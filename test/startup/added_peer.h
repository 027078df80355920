/* What the cases about peers from outside a communicator share. */
#ifndef FERRY_TEST_STARTUP_ADDED_PEER_H
#define FERRY_TEST_STARTUP_ADDED_PEER_H

#include "test/startup/job.h"

enum { SIDE_BYTES = 8192 };

/* One of two that have added each other. Each has a region, and has imported the other's. */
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

/* The steps of meeting. None waits for the peer's program, once that has taken the step before. */
void side_offer(struct side *side, int peer);
void side_connect(struct side *side);
void side_put(struct side *side, unsigned char stamp);
void side_check(struct side *side, unsigned char stamp);

/* All four, for a side whose peer does the same meanwhile. */
void side_exchange(struct side *side, int peer, unsigned char stamp);

/* Drops the peer, and releases what was imported from it. */
void side_drop(struct side *side);

#endif
