/* The topmost part of the core, which puts a communicator together from the others and takes it apart. */
#ifndef FERRY_CORE_COMM_LIFECYCLE_H
#define FERRY_CORE_COMM_LIFECYCLE_H

#include "core/state/comm.h"

struct ferry_lifecycle {
    int listeners[2];             /* until the control thread has them */
    _Atomic uint32_t start_state; /* see commit.c */
    uint64_t shrinks;             /* so far */
    pthread_mutex_t aborting;

    /* A listener that was opened for added peers; under `adding`. */
    struct ferry_address address;
    char nic[32];
};

/* A communicator with all its parts, of which nothing runs yet; or NULL. ferry_comm_free() releases it. */
ferry_comm *ferry_comm_allocate(int rank, int size);

/*
 * Frees a communicator in any state of construction. It tells no peer beforehand. If a network library has
 * hung, it fails, and leaves what that may still use to the end of the process. It also fails, but frees
 * all, if messages are still under way at the deadline.
 */
int ferry_comm_free(ferry_comm *comm, uint64_t deadline);

/* The control thread's callback for a peer's exit or abort. */
void ferry_comm_lose_peer(void *context, int peer, bool has_hung_up);

ferry_serve_fn ferry_serve_commit, ferry_serve_drop, ferry_serve_received;

#endif
