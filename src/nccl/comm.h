/* An ncclComm_t: a communicator of Ferry's and one ferry_coll. */
#ifndef FERRY_NCCL_COMM_H
#define FERRY_NCCL_COMM_H

#include <pthread.h>
#include <stdatomic.h>

#include <ferry/collective.h>

#include "nccl/result.h"

/* Each is a bit, so that a call can say in which it works. */
enum ferry_nccl_state {
    FERRY_NCCL_GONE = 0,     /* destroyed or aborted, though Ferry's parts may still be there */
    FERRY_NCCL_STARTING = 1, /* or it has failed to */
    FERRY_NCCL_READY = 2,
    FERRY_NCCL_REVOKED = 4,
    FERRY_NCCL_FINALIZED = 8,
    FERRY_NCCL_STARTED = FERRY_NCCL_READY | FERRY_NCCL_REVOKED | FERRY_NCCL_FINALIZED,
    FERRY_NCCL_ANY_STATE = FERRY_NCCL_STARTING | FERRY_NCCL_STARTED,
};

/* One from ncclRedOpCreatePreMulSum(). */
struct ferry_nccl_operator {
    ncclRedOp_t handle;
    ncclDataType_t datatype;
    uint64_t factor;
    const void *factor_at; /* in place of that; or NULL */
};

/* A registered buffer. Only a window has a team. */
struct ferry_nccl_buffer {
    ncclWindow_t handle; /* a number that is never used again, as an address would be */
    ferry_team *team;
    bool is_pending;      /* the team is still being made */
    bool is_deregistered; /* during a finalize, which has yet to end the team */
    struct ferry_nccl_buffer *next;
};

/* The bulky part of a communicator, which goes at its end. */
struct ferry_nccl_details {
    ferry_id id;
    struct ferry_error failure;
};

/*
 * Never freed and never reused, so that a stale handle, or a call that races with an abort, finds its state
 * and not another communicator.
 */
struct ncclComm {
    uint64_t magic;
    unsigned forks; /* that had led to the process which made it */
    _Atomic unsigned state;
    _Atomic unsigned callers;     /* that hold it */
    _Atomic unsigned errands;     /* that have not finished */
    atomic_bool has_failed;       /* in one that nobody waited for */
    atomic_bool needed_lost_rank; /* in a call that was refused for that */

    /* Constant from the time that it is ready. */
    int rank, size, gpu;
    bool is_blocking;
    ferry_coll *coll;

    /* For its one calling thread at a time. */
    struct ferry_nccl_operator *operators;
    unsigned operator_count;
    _Atomic uint64_t splits, shrinks; /* apart, since not all ranks take part in a shrink */

    /* Under the lock. */
    struct ferry_nccl_details *details; /* NULL once it has been given back */
    uint64_t family;                    /* the same in all its ranks */
    ferry_comm *ferry;
    bool is_aborted;         /* or revoked */
    bool is_meeting;         /* the other ranks, by its id */
    struct ncclComm *parent; /* while it meets them by a split or shrink of that */
    struct ferry_nccl_buffer *buffers;
    struct ncclComm *next;
};

/* For all communicators and errands. No collective takes it. */
extern pthread_mutex_t ferry_nccl_lock;

/* It is FERRY_NCCL_STARTING. NULL without memory. */
ncclComm_t ferry_nccl_comm_take(uint64_t family, int gpu, bool is_blocking);

/* Under the lock, once Ferry's parts have gone. */
void ferry_nccl_comm_give_back(ncclComm_t comm);

/* Under the lock. Whether this process has another of its ranks, which has yet to be ended. */
bool ferry_nccl_comm_has_sibling(ncclComm_t comm);

/* Refuses one that is in none of `states`. Its parts stay until ferry_nccl_comm_release(). */
int ferry_nccl_comm_hold(ncclComm_t comm, unsigned states);
void ferry_nccl_comm_release(ncclComm_t comm);

/* Once its state keeps new callers from its parts. */
void ferry_nccl_comm_await_callers(ncclComm_t comm);

/* Under the lock. If Ferry's communicator is still to come, whoever makes it sees to that. */
void ferry_nccl_comm_interrupt(ncclComm_t comm);

/* Ends the calls of one that is ready, and refuses later ones. */
void ferry_nccl_comm_revoke(ncclComm_t comm);

/* Interrupts it. A start fails, here and on the ranks that have come. */
void ferry_nccl_comm_call_off(ncclComm_t comm);

#endif
