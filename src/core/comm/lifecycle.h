/* The topmost part of the core, which puts a communicator together from the others and takes it apart. */
#ifndef FERRY_CORE_COMM_LIFECYCLE_H
#define FERRY_CORE_COMM_LIFECYCLE_H

#include "core/state/comm.h"

struct ferry_lifecycle {
    struct ferry_listeners listeners; /* until the control thread has them */
    struct ferry_address proven;      /* this rank's end of its socket in the rendezvous, if it had one */
    _Atomic uint32_t start_state;     /* see commit.c */
    uint64_t shrinks;                 /* so far */
    atomic_bool is_grow_cancelled;
    pthread_mutex_t aborting;
    _Atomic uint64_t suspended_bytes; /* of GPU memory that the last suspend gave back */

    /* Where added peers find this rank, once it has been exported; under `adding`. */
    struct ferry_address_list exported;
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

/* ---- start.c ---- */

/* The communicator that a split, a shrink or a grow starts from. */
struct ferry_parent {
    const ferry_comm *comm; /* whose CUDA context the child keeps; or NULL */
    /* May be NULL. Agrees among the parent's ranks, at most once, before any rank has started. */
    int (*agree)(void *context, int status);
    void *context;
};

struct ferry_start_params {
    struct ferry_identity self; /* the key is what they have in common already, or zero */
    int (*allgather)(void *context, const void *mine, void *all, size_t bytes); /* returns a ferry_status */
    void *context;
    struct ferry_token abort_key; /* by which ferry_oob_abort_by_key() ends the commit; or zero */
    struct ferry_parent parent;
};

/* ferry_comm_destroy() releases it. */
int ferry_comm_start(const struct ferry_start_params *params, const ferry_options *options,
                     ferry_comm **comm);

/* ferry_comm_create_id(), for a rank that may have a parent. */
int ferry_comm_start_by_id(const ferry_id *id, int rank, int size, struct ferry_parent parent,
                           const ferry_options *options, ferry_comm **comm);

/* The last step, in commit.c. It succeeds on all ranks that stay alive, or on none. */
int ferry_commit(ferry_comm *comm, const struct ferry_start_params *params, int status);

/* ---- split.c ---- */

/* A child's options: `given`, or the parent's if that is NULL. */
int ferry_child_options(const ferry_comm *parent, const ferry_options *given, ferry_options *options);

/* ferry_oob_begin_split() for a call that all of the parent's ranks make, before its first allgather. */
void ferry_begin_child(ferry_comm *parent);

#endif
