/*
 * A rank holds a peer while it may use memory that the peer's exit would take away, which is so for
 * multicast. Holds are mutual. A peer that has left the communicator can still wait for their end.
 */
#ifndef FERRY_CORE_BOOTSTRAP_HOLDS_H
#define FERRY_CORE_BOOTSTRAP_HOLDS_H

#include "core/bootstrap/oob.h"

/* They are counted. The two ranks must already have exchanged messages. */
void ferry_oob_hold(struct ferry_oob *oob, int peer);
void ferry_oob_release_hold(struct ferry_oob *oob, int peer);

/* The peers that may still hold a rank which has left. */
struct ferry_holders {
    int *fds;
    size_t count;
    uint64_t timeout_ns; /* the communicator's */
};

/* After ferry_oob_close(). It ends this rank's remaining holds, and gives the peers that they were on. */
int ferry_oob_take_holders(struct ferry_oob *oob, struct ferry_holders *holders);

/* Returns whether all have released their holds or exited. */
bool ferry_holders_await(const struct ferry_holders *holders, uint64_t deadline);
void ferry_holders_close(struct ferry_holders *holders);

/* ---- For the exiting thread ---- */

/* It never blocks on the lock, since exit() may have been called by a signal handler. */
bool ferry_lock_at_exit(pthread_mutex_t *lock, uint64_t deadline);

/* The end of the wait for holders, counted from the first call, and the warning for reaching it. */
uint64_t ferry_holds_exit_deadline(uint64_t timeout_ns);
void ferry_holds_warn_of_exit(void);

#endif
