/* Sizes the launch that fills and checks a benchmark's data, and reports wrong bytes. */
#include "bench/common/verifiers.h"

#include <inttypes.h>
#include <sched.h>

enum { MAX_CPU_THREADS = 8 };

unsigned verifiers_cpu_threads(void)
{
    cpu_set_t cores;
    const int count = sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return count < MAX_CPU_THREADS ? (unsigned)count : MAX_CPU_THREADS;
}

struct verifiers verifiers_create(const struct bench *bench, bool on_gpu, unsigned cpu_threads)
{
    const struct shape shape =
        on_gpu ? (struct shape){true, 128, 512} : (struct shape){false, 1, cpu_threads};
    return (struct verifiers){shape, bench_alloc_results(bench, workers_of(shape) * sizeof(uint64_t))};
}

void verifiers_destroy(struct verifiers *verifiers)
{
    ferry_free(verifiers->wrong);
}

void verifiers_require_correct(const struct bench *bench, const struct verifiers *verifiers, const char *what,
                               uint64_t bytes)
{
    uint64_t wrong = 0;
    for (size_t id = 0; id < workers_of(verifiers->shape); id++)
        wrong += verifiers->wrong[id];
    if (wrong > 0)
        bench_fail(bench, "%" PRIu64 " bytes are wrong after %s of %" PRIu64, wrong, what, bytes);
}
