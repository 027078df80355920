#include "test/faults/resources.h"

#include <stdatomic.h>

#include "test/faults/libraries.h"
#include "test/support/check.h"

const char *const holding_names[HOLDINGS] = {"heap blocks",     "mapped bytes",  "threads",
                                             "running threads", "UCX objects",   "descriptors",
                                             "CUDA objects",    "verbs objects", "libfabric objects"};

static atomic_long ledger[HOLDINGS];

void ledger_add(enum holding holding, long amount)
{
    ledger[holding] += amount;
}

struct census census_take(void)
{
    struct census census;
    for (const uint64_t end = test_now_ms() + 10000; ledger[RUNNING_THREADS] > 0 && test_now_ms() < end;)
        test_sleep_ms(1);
    for (int holding = 0; holding < HOLDINGS; holding++)
        census.of[holding] = ledger[holding];
    census.of[DESCRIPTORS] = test_count_descriptors();
    census.of[CUDA_OBJECTS] = cuda_objects();
    census.of[VERBS_OBJECTS] = verbs_objects();
    census.of[LIBFABRIC_OBJECTS] = libfabric_objects();
    return census;
}
