/* Set-up steps that succeed on all ranks or on none. */
#include <stdlib.h>

#include "collective/coll.h"

struct contribution {
    int32_t status, holds;
};

/* The reasons are long, so they are gathered only after a failure. */
static int explain(ferry_comm *comm, const struct ferry_error *own, int culprit)
{
    struct ferry_error *all = calloc((size_t)ferry_comm_size(comm), sizeof(*all));
    int status = ferry_allgather(comm, own, all, sizeof(*own));
    if (status == FERRY_OK && all)
        status = ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", culprit, all[culprit].reason);
    else if (!all)
        status = ferry_fail(FERRY_ERR_REMOTE, "rank %d failed, and this one is out of memory for the reason",
                            culprit);
    free(all);
    return status;
}

int ferry_coll_agree_on_flag(ferry_comm *comm, int status, bool *holds)
{
    const int size = ferry_comm_size(comm);
    const struct contribution contribution = {status, *holds};
    struct ferry_error own = {FERRY_OK, ""};
    ferry_error_keep(&own, status);
    /* Without memory the allgather fails, on all ranks. */
    struct contribution *all = calloc((size_t)size, sizeof(*all));
    status = ferry_allgather(comm, &contribution, all, sizeof(contribution));
    for (int rank = 0; all && rank < size && status == FERRY_OK; rank++) {
        *holds &= all[rank].holds != 0;
        if (all[rank].status != FERRY_OK)
            status = explain(comm, &own, rank);
    }
    if (!all)
        status = ferry_fail_memory("collectives");
    free(all);
    return own.status != FERRY_OK ? ferry_error_raise(&own) : status;
}

int ferry_coll_agree(ferry_comm *comm, int status, const void *mine, void *all, size_t bytes)
{
    bool unused = true;
    status = ferry_coll_agree_on_flag(comm, status, &unused);
    return status == FERRY_OK && bytes > 0 ? ferry_allgather(comm, mine, all, bytes) : status;
}
