/* Agreeing on a status over an allgather that carries only data, such as the caller's or the public one. */
#ifndef FERRY_BASE_AGREE_H
#define FERRY_BASE_AGREE_H

#include "base/status.h"

/* What a rank's failure becomes on the others. A timeout stays one, so that all ranks may try again. */
int ferry_fail_remote(int rank, int status, const char *reason);

/* A record's status that says: this rank has no memory for ferry_agree(), and joins only one allgather. */
enum { FERRY_AGREE_NO_MEMORY = INT32_MIN };

/*
 * Gathers records that begin with an int32_t, which it sets to `own`'s status. If any rank has failed, all
 * do. `all` needs room for a struct ferry_error of each rank too. `allgather` returns a ferry_status.
 */
int ferry_agree(ferry_allgather_fn allgather, void *context, int size, const struct ferry_error *own,
                int32_t *mine, void *all, size_t bytes);

#endif
