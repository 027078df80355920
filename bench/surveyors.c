#include "bench/surveyors.h"

#include <inttypes.h>

struct surveyors surveyors_create(const struct bench *bench)
{
    const struct shape shape =
        bench_data_is_on_gpu(bench) ? (struct shape){true, 128, 512} : (struct shape){false, 1, 1};
    return (struct surveyors){shape, bench_alloc_results(bench, workers_of(shape) * sizeof(uint64_t))};
}

void surveyors_destroy(struct surveyors *surveyors)
{
    ferry_free(surveyors->wrong);
}

void surveyors_judge(const struct bench *bench, const struct surveyors *surveyors, const char *what,
                     uint64_t bytes)
{
    uint64_t wrong = 0;
    for (size_t id = 0; id < workers_of(surveyors->shape); id++)
        wrong += surveyors->wrong[id];
    if (wrong > 0)
        bench_fail(bench, "%" PRIu64 " bytes are wrong after %s of %" PRIu64, wrong, what, bytes);
}
