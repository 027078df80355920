/* Set-up steps that succeed on all ranks or on none. */
#include "base/agree.h"

#include <stdlib.h>

#include "collective/coll.h"

static int gather(void *comm, const void *mine, void *all, size_t bytes)
{
    return ferry_allgather(comm, mine, all, bytes);
}

int ferry_coll_agree_on_flag(ferry_comm *comm, int status, bool *holds)
{
    const int size = ferry_comm_size(comm);
    struct record {
        int32_t status, holds;
    } mine = {.holds = *holds};
    struct ferry_error own = {FERRY_OK, ""};
    ferry_error_keep(&own, status);
    /* If this is NULL, the allgather fails on all ranks. */
    void *all = calloc((size_t)size, sizeof(struct ferry_error));
    ferry_error_keep(&own, all ? FERRY_OK : ferry_fail_memory("collectives"));
    status = ferry_agree(gather, comm, size, &own, &mine.status, all, sizeof(mine));
    for (int rank = 0; all && rank < size && status == FERRY_OK; rank++)
        *holds &= ((const struct record *)all)[rank].holds != 0;
    free(all);
    return status;
}

int ferry_coll_agree(ferry_comm *comm, int status, const void *mine, void *all, size_t bytes)
{
    status = ferry_coll_agree_on_flag(comm, status, &(bool){true});
    return status == FERRY_OK && bytes > 0 ? ferry_allgather(comm, mine, all, bytes) : status;
}
