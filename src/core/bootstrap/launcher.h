/* What a launcher's environment variables say about the job. */
#ifndef FERRY_CORE_BOOTSTRAP_LAUNCHER_H
#define FERRY_CORE_BOOTSTRAP_LAUNCHER_H

#include <stdbool.h>

#include "core/bootstrap/pmix.h"

/* Without a launcher, or with a single rank, only the rank and the size are filled in. */
struct ferry_launch {
    int rank, size;
    const char *launcher; /* its name */
    bool uses_tcp;        /* and not a local socket */
    enum ferry_pmix_way pmix;
    const char *secret; /* the launcher's own, or NULL */
    char job[512];      /* the same on all ranks, and different in other jobs; no secret */
    char host[256];     /* of rank 0; empty if the launcher does not say, or need not */
};

/* `has_address`: the user has said where rank 0 listens. This opens no socket and writes no file. */
int ferry_launcher_read(bool has_address, struct ferry_launch *launch);

#endif
