/* Making a communicator from an allgather. */
#ifndef FERRY_CORE_COMM_START_H
#define FERRY_CORE_COMM_START_H

#include "core/comm/lifecycle.h"

struct ferry_start_params {
    struct ferry_identity self; /* the key is what they have in common already, or zero */
    int (*allgather)(void *context, const void *mine, void *all, size_t bytes); /* returns a ferry_status */
    void *context;
    struct ferry_token abort_key; /* by which ferry_oob_abort_by_key() ends the commit; or zero */
    /* May be NULL. Agrees with more ranks than these, at most once, before any of these has started. */
    int (*agree)(void *context, int status);
    const ferry_comm *parent; /* of a split or a shrink, whose CUDA context it keeps; or NULL */
};

/* ferry_comm_destroy() releases it. */
int ferry_comm_start(const struct ferry_start_params *params, const ferry_options *options,
                     ferry_comm **comm);

/* The last step, in commit.c. It succeeds on all ranks that stay alive, or on none. */
int ferry_commit(ferry_comm *comm, const struct ferry_start_params *params, int status);

#endif
