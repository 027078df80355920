/* Passes one text from rank 0 to all through the launcher's PMIx server. It loads libpmix at run time. */
#ifndef FERRY_CORE_BOOTSTRAP_PMIX_H
#define FERRY_CORE_BOOTSTRAP_PMIX_H

#include <stdint.h>

enum { FERRY_PMIX_TEXT_BYTES = 512 };

/* A program's MPI_Init() may come after this, and each server has its own conditions for that to work. */
enum ferry_pmix_way {
    FERRY_PMIX_NONE,
    /* Open MPI 5: MPI_Init() fails if PMIx is still initialized, so the session ends at once. */
    FERRY_PMIX_PUBLISH,
    /* Open MPI 4: a second session of a rank gets no job data, so the first lasts until the process exits. */
    FERRY_PMIX_PUBLISH_AND_STAY,
    /*
     * Slurm cannot publish. It may have Open MPI 4's server and Open MPI 5's library, for which neither of
     * the above works. So this is the last resort.
     */
    FERRY_PMIX_FENCE,
};

/* The cure for any trouble with PMIx. */
#define FERRY_WITHOUT_PMIX "FERRY_ADDRESS and FERRY_SECRET, set on all ranks, start the job without PMIx"

/*
 * Collective. Rank 0 fills in `text`, and all get it. A process does this once, and later calls give the
 * first result. FERRY_AGAIN at the deadline, after which another call goes on waiting. FERRY_ERR_UNSUPPORTED
 * if there is no libpmix, or it cannot reach the server.
 */
int ferry_pmix_broadcast(enum ferry_pmix_way way, int rank, char text[FERRY_PMIX_TEXT_BYTES],
                         uint64_t deadline);

#endif
