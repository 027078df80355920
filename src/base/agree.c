#include "base/agree.h"

int ferry_fail_remote(int rank, int status, const char *reason)
{
    return ferry_fail(status == FERRY_ERR_TIMEOUT ? status : FERRY_ERR_REMOTE, "rank %d failed: %.*s", rank,
                      FERRY_REASON_BYTES - 1, reason);
}

static int32_t status_in(const void *all, size_t bytes, int rank)
{
    return *(const int32_t *)((const char *)all + (size_t)rank * bytes);
}

int ferry_agree(ferry_allgather_fn allgather, void *context, int size, const struct ferry_error *own,
                int32_t *mine, void *all, size_t bytes)
{
    const struct ferry_error *errors = all;
    *mine = own->status;
    int status = allgather(context, mine, all, bytes);
    for (int rank = 0; rank < size && status == FERRY_OK; rank++)
        if (status_in(all, bytes, rank) == FERRY_AGREE_NO_MEMORY)
            status = ferry_fail_remote(rank, FERRY_ERR_MEMORY, "out of memory");
    for (int rank = 0; rank < size && status == FERRY_OK; rank++) {
        const int theirs = status_in(all, bytes, rank);
        if (theirs == FERRY_OK)
            continue;
        /* Reasons are long, so they are gathered only after a failure. */
        status = allgather(context, own, all, sizeof(*own));
        status =
            ferry_fail_remote(rank, theirs, status == FERRY_OK ? errors[rank].reason : ferry_last_error());
    }
    return own->status != FERRY_OK ? ferry_error_raise(own) : status;
}
