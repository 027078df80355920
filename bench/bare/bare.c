/* ferry-bench bare: baselines for Ferry's copies, with no Ferry in the path. Only rank 0 works. */
#include "bench/bare/bare.h"

#include <inttypes.h>

#include "bench/common/progress.h"
#include "bench/common/report.h"

enum { DEFAULT_BYTES = 64 << 20 };

static const struct bare_copy_set copy_sets[] = {
    {"memcpy", 1, {{MEMORY_PAGEABLE, MEMORY_PAGEABLE}}},
    {"gpu_to_gpu", 1, {{MEMORY_PLAIN, MEMORY_PLAIN}}},
    {"gpu_to_host", 1, {{MEMORY_PLAIN, MEMORY_PINNED}}},
    {"host_to_gpu", 1, {{MEMORY_PINNED, MEMORY_PLAIN}}},
    {"both_ways", 2, {{MEMORY_PLAIN, MEMORY_PINNED}, {MEMORY_PINNED, MEMORY_PLAIN}}},
};

/* The other ranks wait row by row, so that a long sweep does not outlast their timeout. */
static void end_row(struct bench *bench, const struct record *record)
{
    report_write(bench, "bare", "bare", record);
    bench_must(bench, ferry_barrier(bench->comm), "ending a row");
}

static void copy_row(struct bench *bench, const struct bare_copy_set *copy_set, uint64_t bytes)
{
    const bool works = bench->rank == 0 && (bench->self.gpu >= 0 || !bare_needs_gpu(copy_set));
    struct record record = {.config = ""};
    progress_advance();
    if (works) {
        const double rate = bare_copies_gb_per_sec(bench, copy_set, bytes);
        record_config(&record, "\"kind\":\"%s\",\"bytes\":%" PRIu64, copy_set->name, bytes);
        record_metrics(&record, "\"gb_per_sec\":%.7g", rate);
        report_row(bench, "%10" PRIu64 "  %-13s %10.2f", bytes, copy_set->name, rate);
    }
    end_row(bench, works ? &record : NULL);
}

static void flag_row(struct bench *bench)
{
    const bool works = bench->rank == 0 && bench->on_gpu;
    struct record record = {.config = ""};
    if (works) {
        const struct bare_times times = bare_flag_times(bench);
        record_config(&record, "\"kind\":\"copy_and_flag\",\"bytes\":%d", BARE_FLAG_BYTES);
        record_metrics(&record, "\"p50_us\":%.3f,\"p99_us\":%.3f", times.p50_us, times.p99_us);
        report_row(bench, "%10d  %-24s %10.2f %10.2f", BARE_FLAG_BYTES, "copy_and_flag", times.p50_us,
                   times.p99_us);
    }
    end_row(bench, works ? &record : NULL);
}

void bench_bare(struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    const uint64_t least = flags->min_bytes > 0 ? flags->min_bytes : DEFAULT_BYTES;
    const uint64_t most = flags->max_bytes > 0 ? flags->max_bytes : DEFAULT_BYTES;
    const size_t copy_set_count = sizeof(copy_sets) / sizeof(copy_sets[0]);
    snprintf(bench->transport, sizeof(bench->transport), "none");
    report_title(bench, "bare: copies with no Ferry in the path",
                 "     bytes  kind                GB/s   p50 (us)   p99 (us)");
    progress_expect(bench, sizes_in_sweep(least, most) * copy_set_count);
    for (uint64_t bytes = least; bytes <= most; bytes *= 2)
        for (size_t i = 0; i < copy_set_count; i++)
            copy_row(bench, &copy_sets[i], bytes);
    flag_row(bench);
}
