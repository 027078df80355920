/* Counts the resources that the library holds in this process, so that a run can detect leaks. */
#ifndef FERRY_TEST_FAULTS_RESOURCES_H
#define FERRY_TEST_FAULTS_RESOURCES_H

#include <stdint.h>

enum resource {
    HEAP_BLOCKS,
    MAPPED_BYTES,
    THREADS, /* neither joined nor detached */
    RUNNING_THREADS,
    UCX_OBJECTS,
    DESCRIPTORS,
    CUDA_OBJECTS,
    VERBS_OBJECTS,
    LIBFABRIC_OBJECTS,
    RESOURCES
};

extern const char *const resource_names[RESOURCES];

struct resource_counts {
    long of[RESOURCES];
};

void resource_add(enum resource resource, long amount);

/*
 * Gives detached threads time to end first. The last four resources are counted by the kernel and the mocks,
 * and not by resource_add().
 */
struct resource_counts resources_count(void);

#endif
