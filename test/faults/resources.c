/* Counts the resources that the library holds. */
#include "test/faults/resources.h"

#include <stdatomic.h>

#include "test/faults/libraries.h"
#include "test/support/check.h"

const char *const resource_names[RESOURCES] = {"heap blocks",     "mapped bytes",  "threads",
                                               "running threads", "UCX objects",   "descriptors",
                                               "CUDA objects",    "verbs objects", "libfabric objects"};

static atomic_long counts_held[RESOURCES];

void resource_add(enum resource resource, long amount)
{
    counts_held[resource] += amount;
}

struct resource_counts resources_count(void)
{
    struct resource_counts counts;
    for (const uint64_t end = test_now_ms() + 10000; counts_held[RUNNING_THREADS] > 0 && test_now_ms() < end;)
        test_sleep_ms(1);
    for (int resource = 0; resource < RESOURCES; resource++)
        counts.of[resource] = counts_held[resource];
    counts.of[DESCRIPTORS] = test_count_descriptors();
    counts.of[CUDA_OBJECTS] = cuda_objects();
    counts.of[VERBS_OBJECTS] = verbs_objects();
    counts.of[LIBFABRIC_OBJECTS] = libfabric_objects();
    return counts;
}
