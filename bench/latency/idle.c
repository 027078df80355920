/* What a rank costs with nothing to do, and how long its sleeping proxy takes over the next signal. */
#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/text.h"
#include "bench/common/report.h"
#include "bench/latency/ping.h"

#define SAMPLE_NS FERRY_SECOND
#define WAKES 25

/*
 * The pauses outlast the proxy's spinning by this, and differ, so that they end at all points of its sleep.
 */
#define MARGIN_NS (10 * FERRY_MS)
#define STEP_NS (137 * FERRY_US)

static double idle_cpu_percent(uint64_t until_asleep_ns)
{
    ferry_sleep(2 * until_asleep_ns);
    const uint64_t start = ferry_now_ns();
    const uint64_t used = ferry_clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    ferry_sleep(SAMPLE_NS);
    return 100.0 * (double)(ferry_clock_ns(CLOCK_PROCESS_CPUTIME_ID) - used) /
           (double)(ferry_now_ns() - start);
}

static unsigned count_ferry_threads(void)
{
    glob_t paths = {0};
    char name[32];
    unsigned count = 0;
    glob("/proc/self/task/*/comm", 0, NULL, &paths);
    for (size_t i = 0; i < paths.gl_pathc; i++)
        count += ferry_read_line(paths.gl_pathv[i], name, sizeof(name)) && strncmp(name, "ferry-", 6) == 0 &&
                 strcmp(name, "ferry-bench") != 0;
    globfree(&paths);
    return count;
}

/* The median time of a signal after a pause, which follows a put unless `bytes` is 0. */
static double wake_us(struct ping *ping, uint64_t bytes, uint64_t until_asleep_ns, uint64_t wakes)
{
    ping->arguments.bytes = bytes;
    ping->arguments.gap_ns = until_asleep_ns;
    ping->arguments.gap_step_ns = STEP_NS;
    ping_run(ping, wakes);
    return bench_percentile_us(ping->one_way_ns, wakes, 50);
}

/* The same with the communicators in turn, so that another one's proxy thread has to notice each signal. */
static double in_turn_wake_us(struct ping *pings, size_t count, uint64_t until_asleep_ns, uint64_t wakes)
{
    uint64_t *samples_ns = harness_alloc(wakes, sizeof(*samples_ns));
    for (uint64_t i = 0; i < wakes; i++) {
        struct ping *ping = &pings[(i + 1) % count];
        wake_us(ping, 0, until_asleep_ns + i % WAKES * STEP_NS, 1);
        samples_ns[i] = ping->one_way_ns[0];
    }
    const double median = bench_percentile_us(samples_ns, wakes, 50);
    free(samples_ns);
    return median;
}

void bench_idle(struct bench *bench)
{
    const uint64_t until_asleep_ns = (uint64_t)bench->options.spin_us * FERRY_US + MARGIN_NS;
    const uint64_t wakes = bench->flags.iters > 0 ? bench->flags.iters : WAKES;
    const size_t count = bench->flags.communicators;
    struct bench *children = harness_alloc(count, sizeof(*children)); /* the first is unused */
    struct ping *pings = harness_alloc(count, sizeof(*pings));
    struct record record = {.config = ""};
    for (size_t i = count; i-- > 0;) {
        children[i] = *bench;
        if (i > 0)
            bench_must(bench, ferry_comm_split(bench->comm, 0, bench->rank, NULL, &children[i].comm),
                       "splitting the communicator");
        /* To itself, so that the time is one proxy's. The put wakes every thread that the rank has. */
        pings[i] = ping_open(i > 0 ? &children[i] : bench, bench->rank, 8);
        pings[i].arguments.bytes = 8;
        ping_run(&pings[i], 10);
    }
    report_title(bench, "idle: the whole process, then a signal to itself",
                 "% of a core   threads   first signal: median (us)   slowest (us)   first put (us)   "
                 "in turn (us)  path");
    const double cpu_percent = idle_cpu_percent(until_asleep_ns);
    const unsigned threads = count_ferry_threads();
    const double median = wake_us(pings, 0, until_asleep_ns, wakes);
    struct path_counts path = pings->path;
    const double slowest = bench_percentile_us(pings->one_way_ns, wakes, 100);
    const double put = wake_us(pings, 8, until_asleep_ns, wakes);
    path = path_sum(path, pings->path);
    const double in_turn = count > 1 ? in_turn_wake_us(pings, count, until_asleep_ns, wakes) : median;
    record_config(&record, "\"wakes\":%" PRIu64, wakes);
    if (count > 1)
        record_config(&record, "\"communicators\":%zu", count);
    record_metrics(&record,
                   "\"cpu_percent\":%.3f,\"threads\":%u,\"wake_us\":%.1f,\"slowest_wake_us\":%.1f,"
                   "\"put_wake_us\":%.1f,\"in_turn_wake_us\":%.1f",
                   cpu_percent, threads, median, slowest, put, in_turn);
    path_record(&record, path);
    report_row(bench, "%11.2f %9u %27.1f %14.1f %16.1f %14.1f  %s", cpu_percent, threads, median, slowest,
               put, in_turn, path_text(path).text);
    report_write(bench, "idle", "idle", &record);
    for (size_t i = 0; i < count; i++) {
        ping_close(&pings[i]);
        if (i > 0)
            bench_must(bench, ferry_comm_destroy(children[i].comm), "destroying a communicator");
    }
    free(pings);
    free(children);
}
