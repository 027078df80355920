/* ferry-bench startup: the CPU time and memory that one more ferry_comm_create() takes on each rank. */
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "bench/common/report.h"

enum { ROUNDS = 5 };

struct cost {
    uint64_t cpu_ns, host_bytes;
};

/* Returns freed pages to the kernel first, so that reused memory counts and temporary memory does not. */
static uint64_t resident_bytes(const struct bench *bench)
{
    char line[128];
    char *rest = NULL;
    malloc_trim(0);
    if (!ferry_read_line("/proc/self/statm", line, sizeof(line)))
        bench_fail(bench, "cannot read /proc/self/statm");
    strtoull(line, &rest, 10);
    return strtoull(rest, NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static struct cost create_one(const struct bench *bench)
{
    ferry_comm *comm = NULL;
    const uint64_t before = resident_bytes(bench);
    bench_must(bench, ferry_barrier(bench->comm), "lining up");
    const uint64_t used_ns = ferry_clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    bench_must(bench, ferry_comm_create(&bench->options, &comm), "creating a communicator");
    const uint64_t cpu_ns = ferry_clock_ns(CLOCK_PROCESS_CPUTIME_ID) - used_ns;
    const uint64_t after = resident_bytes(bench);
    if (ferry_comm_size(comm) != bench->size || ferry_comm_rank(comm) != bench->rank)
        bench_fail(bench, "the launcher's environment describes another job");
    bench_must(bench, ferry_barrier(comm), "using the new communicator");
    bench_must(bench, ferry_comm_destroy(comm), "destroying a communicator");
    return (struct cost){cpu_ns, after > before ? after - before : 0};
}

static uint64_t median(uint64_t *values, size_t count)
{
    return (uint64_t)(bench_percentile_us(values, count, 50) * 1e3 + 0.5);
}

static struct cost median_cost(const struct cost *costs, size_t count)
{
    uint64_t *values = harness_alloc(2 * count, sizeof(*values));
    for (size_t i = 0; i < count; i++) {
        values[i] = costs[i].cpu_ns;
        values[count + i] = costs[i].host_bytes;
    }
    const struct cost middle = {median(values, count), median(values + count, count)};
    free(values);
    return middle;
}

static void show(const struct bench *bench, const char *who, struct cost cost)
{
    if (bench->rank == 0)
        report_row(bench, "%-20s %10.2f %14" PRIu64, who, (double)cost.cpu_ns / 1e6, cost.host_bytes);
}

static void show_ranks(const struct bench *bench, struct cost mine)
{
    struct cost *all = harness_alloc((size_t)bench->size, sizeof(*all));
    bench_must(bench, ferry_allgather(bench->comm, &mine, all, sizeof(mine)), "comparing ranks");
    show(bench, "rank 0", all[0]);
    if (bench->size > 1) {
        show(bench, "rank 1", all[1]);
        show(bench, "median without 0", median_cost(all + 1, (size_t)bench->size - 1));
    }
    free(all);
}

void bench_startup(struct bench *bench)
{
    const size_t rounds = bench->flags.iters > 0 ? bench->flags.iters : ROUNDS;
    struct cost *costs = harness_alloc(rounds, sizeof(*costs));
    struct record record = {.config = ""};
    report_title(bench, "startup: one more communicator, the whole process",
                 "                       CPU (ms)   host (bytes)");
    create_one(bench);
    for (size_t round = 0; round < rounds; round++)
        costs[round] = create_one(bench);
    const struct cost cost = median_cost(costs, rounds);
    free(costs);
    show_ranks(bench, cost);
    record_config(&record, "\"iters\":%zu", rounds);
    record_metrics(&record, "\"cpu_ms\":%.3f,\"host_bytes\":%" PRIu64, (double)cost.cpu_ns / 1e6,
                   cost.host_bytes);
    report_write(bench, "startup", "startup", &record);
}
