/* What the library holds in this process. */
#ifndef FERRY_TEST_FAULTS_RESOURCES_H
#define FERRY_TEST_FAULTS_RESOURCES_H

#include <stdint.h>

enum holding {
    HEAP_BLOCKS,
    MAPPED_BYTES,
    THREADS, /* neither joined nor detached */
    RUNNING_THREADS,
    UCX_OBJECTS,
    DESCRIPTORS,
    CUDA_OBJECTS,
    VERBS_OBJECTS,
    LIBFABRIC_OBJECTS,
    HOLDINGS
};

extern const char *const holding_names[HOLDINGS];

struct census {
    long of[HOLDINGS];
};

void ledger_add(enum holding holding, long amount);

/*
 * Gives detached threads time to end. The last four holdings are not from the ledger: the kernel and the
 * mocks count them.
 */
struct census census_take(void);

#endif
