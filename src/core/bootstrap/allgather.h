/* Collectives over the control sockets. One thread of a rank makes them at a time. */
#ifndef FERRY_CORE_BOOTSTRAP_ALLGATHER_H
#define FERRY_CORE_BOOTSTRAP_ALLGATHER_H

#include "core/bootstrap/oob.h"

/*
 * An allgather that also agrees on `status`: if any rank passes a failure, with the reason in its last error,
 * all fail. With no bytes it is a barrier. It succeeds on all ranks or on none, or else the ranks have
 * diverged, and no later one succeeds on any.
 */
int ferry_oob_allgather(struct ferry_oob *oob, int status, const void *mine, void *all, size_t bytes);

/* How many of those this rank has begun. */
uint64_t ferry_oob_allgather_count(const struct ferry_oob *oob);

/* Whether an allgather that has failed here may have succeeded on other ranks. */
bool ferry_oob_may_have_diverged(const struct ferry_oob *oob);

/* Call this if a step after an allgather has failed here, unknown to the other ranks. */
void ferry_oob_mark_diverged(struct ferry_oob *oob);

/*
 * For the control thread, when a peer has exited or aborted. On rank 0, it sends out the failure of the first
 * allgather that will lack the peer, so that the others need not wait for rank 0 to enter that call.
 */
void ferry_oob_fail_early(struct ferry_oob *oob, int peer);

/* ---- Within a split, shrink or grow. An earlier abort does not end these calls, but a new one does. ---- */

/*
 * `number` is not 0, and the same on all ranks. Odd and even numbers each rise. Ending with a failure fails
 * the other ranks too, unless this one has aborted: then they take it for gone.
 */
void ferry_oob_begin_split(struct ferry_oob *oob, uint64_t number);
void ferry_oob_end_split(struct ferry_oob *oob, int status);

/* Fails if any rank is known to have gone, or to have ended the present split with a failure. */
int ferry_oob_check_split(struct ferry_oob *oob);

struct ferry_group {
    const int *ranks; /* NULL for all, in order */
    int size, index;  /* `index` is this rank's */
    uint64_t tag;     /* of the group's next allgather */
};

/* As ferry_oob_allgather(), among the group's ranks. */
int ferry_oob_group_allgather(struct ferry_oob *oob, struct ferry_group *group, int status, const void *mine,
                              void *all, size_t bytes);

/* Agrees on `status`, and removes from `ranks` those that have gone or aborted. `group` gets the rest. */
int ferry_oob_find_survivors(struct ferry_oob *oob, int status, int *ranks, int count,
                             struct ferry_group *group);

#endif
