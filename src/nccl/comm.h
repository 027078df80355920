/* An ncclComm_t: a communicator of Ferry's and one ferry_coll. */
#ifndef FERRY_NCCL_COMM_H
#define FERRY_NCCL_COMM_H

#include <pthread.h>
#include <stdatomic.h>

#include <ferry/collective.h>

#include "nccl/result.h"

/* Each state is a bit, so that a call can say which states it accepts. */
enum ferry_nccl_state {
    FERRY_NCCL_GONE = 0,     /* destroyed or aborted, though Ferry's parts may still be there */
    FERRY_NCCL_STARTING = 1, /* or it has failed to */
    FERRY_NCCL_READY = 2,
    FERRY_NCCL_REVOKED = 4,
    FERRY_NCCL_FINALIZED = 8,
    FERRY_NCCL_CONNECTED = FERRY_NCCL_READY | FERRY_NCCL_REVOKED, /* it has its coll */
    FERRY_NCCL_EVEN_SUSPENDED = 16, /* no state: a call that accepts only READY refuses a suspended one */
    FERRY_NCCL_STARTED = FERRY_NCCL_READY | FERRY_NCCL_REVOKED | FERRY_NCCL_FINALIZED,
    FERRY_NCCL_ANY_STATE = FERRY_NCCL_STARTING | FERRY_NCCL_STARTED,
};

/* One from ncclRedOpCreatePreMulSum(). */
struct ferry_nccl_operator {
    ncclRedOp_t handle;
    ncclDataType_t datatype;
    uint64_t factor;
    const void *factor_at; /* where the factor lies instead; or NULL */
};

/* A registered buffer. Only a window has a region, and only a symmetric one a team. */
struct ferry_nccl_buffer {
    ncclWindow_t handle; /* a number that is never used again, as an address would be */
    char *base;
    ferry_region *region;
    ferry_team *team;
    struct ferry_nccl_buffer *next;
    _Atomic unsigned users; /* see ferry_nccl_window_take() */
    bool is_pending;        /* the window is still being made */
    bool is_deregistered;   /* during a finalize, which has yet to end the window */
    bool is_ending;         /* the communicator's end has started a job for it */

    /* A window's, by rank. */
    struct ferry_nccl_window_part {
        uint64_t bytes;
        bool is_symmetric;
        char *_Atomic mapped; /* here, on first use */
    } parts[];
};

/* The port channel that carries one kind of signal to and from a peer. */
struct ferry_nccl_signal {
    int context, index;
    ferry_channel *channel;
    struct ferry_nccl_signal *next;
};

/* How many of each the one-sided calls may name. */
struct ferry_nccl_signal_limits {
    int contexts, indexes;
};

/* The large part of a communicator, which is freed at its end. */
struct ferry_nccl_details {
    ferry_id id;
    bool is_grown;    /* it is made by ncclCommGrow() */
    bool has_grow_id; /* from ncclCommGetUniqueId(), and not yet used */
    ferry_id grow_id;
    ferry_comm *growing_parent; /* while the ferry_comm_grow() that makes this one is under way */
    struct ferry_error failure;
    struct ferry_nccl_signal_limits signal_limits;
    struct ferry_nccl_signal **signals; /* a list for each rank; NULL until the first one-sided call */
};

/*
 * Never freed and never reused, so that a stale handle, or a call that races with an abort, finds its state
 * and not another communicator.
 */
struct ncclComm {
    uint64_t magic;
    unsigned forks; /* the fork count of the process that made it */
    _Atomic unsigned state;
    _Atomic unsigned callers;     /* that hold it */
    _Atomic unsigned jobs;        /* async jobs that have not finished */
    atomic_bool has_failed;       /* in a job that nobody waited for */
    atomic_bool is_suspended;     /* or is about to be */
    atomic_bool needed_lost_rank; /* a call was refused because a rank had gone */

    /* Constant from the time that it is ready. */
    int rank, size, gpu;
    int context; /* on that GPU, as device/ numbers it */
    bool is_blocking;
    ferry_coll *coll;

    /* For its one calling thread at a time. */
    struct ferry_nccl_operator *operators;
    unsigned operator_count;
    _Atomic uint64_t splits, shrinks; /* apart, since not all ranks take part in a shrink */

    /* Under the lock. */
    struct ferry_nccl_details *details; /* NULL once the communicator is retired */
    uint64_t hash;                      /* the same in all its ranks */
    ferry_comm *ferry;
    bool is_aborted;         /* or revoked */
    bool may_retry;          /* its failure is only that of a suspend or a resume */
    bool in_rendezvous;      /* with the other ranks, by its id */
    struct ncclComm *parent; /* while a split, shrink or grow is making this one */
    struct ferry_nccl_buffer *buffers;
    struct ncclComm *next;
};

/* Guards all communicators and async jobs. No collective takes it. */
extern pthread_mutex_t ferry_nccl_lock;

/* The new communicator is FERRY_NCCL_STARTING. NULL without memory. */
ncclComm_t ferry_nccl_comm_new(uint64_t hash, int gpu, bool is_blocking);

/* Under the lock, once Ferry's parts have gone. */
void ferry_nccl_comm_retire(ncclComm_t comm);

/* Under the lock. Whether this process has another of its ranks that has not been ended. */
bool ferry_nccl_comm_has_local_peer(ncclComm_t comm);

/* Under the lock. The link to the buffer with that handle, which is NULL if there is none. */
struct ferry_nccl_buffer **ferry_nccl_comm_find_buffer(ncclComm_t comm, ncclWindow_t handle);

/* The communicator that has a buffer with that handle, or NULL. */
ncclComm_t ferry_nccl_comm_of_buffer(ncclWindow_t handle);

/* `name` is that of the caller's argument. */
int ferry_nccl_check_rank(ncclComm_t comm, const char *name, int rank);

/* Refuses one that is in none of `states`. Its parts stay until ferry_nccl_comm_release(). */
int ferry_nccl_comm_hold(ncclComm_t comm, unsigned states);
void ferry_nccl_comm_release(ncclComm_t comm);

#define ferry_nccl_fail_suspended() \
    ferry_fail_usage("the communicator is suspended: first call ncclCommResume")

/* Call it once the state refuses new callers. */
void ferry_nccl_comm_await_callers(ncclComm_t comm);

/* Under the lock. Aborts Ferry's communicator, now or as soon as it has been made. */
void ferry_nccl_comm_interrupt(ncclComm_t comm);

/* Ends the calls of one that is ready, and refuses later ones. */
void ferry_nccl_comm_revoke(ncclComm_t comm);

/* Interrupts the communicator. A start fails, here and on the ranks that have joined. */
void ferry_nccl_comm_cancel(ncclComm_t comm);

/* ---- grow.c ---- */

/* Aborts an id from ncclCommGetUniqueId() that no grow has used, which fails the ranks that wait with it. */
void ferry_nccl_drop_grow_id(ncclComm_t comm);

/* ---- memory.c ---- */

/*
 * Starts an unordered job to end each window that is left. Other ranks may have deregistered any of them, and
 * wait for that before they end anything else.
 */
void ferry_nccl_end_windows(ncclComm_t comm);

/* The caller holds the communicator. The window stays until the caller takes 1 from its `users`. */
int ferry_nccl_window_take(ncclComm_t comm, ncclWindow_t handle, struct ferry_nccl_buffer **window);

/* Finds a window that has all the `bytes` at `data`. */
bool ferry_nccl_window_around(ncclComm_t comm, const void *data, size_t bytes, ferry_ref *ref,
                              uint64_t *offset);

/* ---- topology.c ---- */

/* NCCL's LSA team: consecutive ranks that map each other's memory. All these teams have one size. */
ncclTeam_t ferry_nccl_lsa_team(ncclComm_t comm);

/* Whether the LSA team is the whole island, and so all that a multicast address reaches. */
bool ferry_nccl_lsa_has_multicast(ncclComm_t comm);

/* ---- monitor.c ---- */

/* Cannot fail for lack of a thread, since `ferry` keeps the pool running. */
int ferry_nccl_monitor_start(ncclComm_t comm, ferry_comm *ferry, ferry_coll *coll);

/* Once the calls have ended, and before the coll goes. There need not be one. */
void ferry_nccl_monitor_stop(ncclComm_t comm);

/* From now on no call holds its stream. */
void ferry_nccl_monitors_exit(void);

#endif
