/*
 * ferry-bench latency: the time from a post until the peer sees it. That is half a ping-pong between ranks 0
 * and 1, or a rank's signal to itself when it runs alone.
 */
#include <inttypes.h>

#include "bench/common/progress.h"
#include "bench/common/report.h"
#include "bench/latency/ping.h"

#define TARGET_NS ((uint64_t)200000000)
#define LONGEST_NS (10 * TARGET_NS)
#define ROUNDS_WITH_GAPS 200

static bool goes_inline(const struct bench *bench, uint64_t bytes)
{
    return bench->flags.channel == CHANNEL_PORT && bench->flags.crew == CREW_THREAD && bytes > 0 &&
           bytes <= 8;
}

static const char *form_of(const struct bench *bench, uint64_t bytes)
{
    if (bench->flags.channel == CHANNEL_PACKETS)
        return "packets";
    return bytes == 0 ? "signal" : goes_inline(bench, bytes) ? "inline" : "put";
}

static void measure(struct bench *bench, struct ping *ping, uint64_t bytes, struct waiters *waiters)
{
    const size_t waiting = waiters ? workers_of(waiters->shape) : 0;
    const uint64_t gaps_ns = ROUNDS_WITH_GAPS * ping->arguments.gap_ns;
    struct record record = {.config = ""};
    progress_advance();
    ping->arguments.bytes = bytes;
    ping->waiters = waiters;
    const uint64_t rounds =
        bench_calibrate(bench, ping_run, ping, TARGET_NS + (gaps_ns < LONGEST_NS ? gaps_ns : LONGEST_NS));
    ping_run(ping, rounds);
    const struct path_counts path = path_of_all_ranks(bench, ping->path);
    const bool on_port = bench->flags.channel == CHANNEL_PORT;
    if (bench->rank == 0) {
        const double p50 = bench_percentile_us(ping->one_way_ns, rounds, 50);
        const double p99 = bench_percentile_us(ping->one_way_ns, rounds, 99);
        record_config(&record,
                      "\"bytes\":%" PRIu64 ",\"inline\":%s,\"gap_us\":%" PRIu64 ",\"rounds\":%" PRIu64, bytes,
                      goes_inline(bench, bytes) ? "true" : "false", bench->flags.gap_us, rounds);
        record_config(&record, "\"channel\":\"%s\",\"threads\":%u", channel_names[bench->flags.channel],
                      ping_threads(ping));
        record_config(&record, "\"waiters\":%zu", waiting);
        if (on_port) {
            record_config(&record, "\"crew\":\"%s\"", crew_names[bench->flags.crew]);
            path_record(&record, path);
        } else {
            record.path = "memory";
        }
        record_metrics(&record, "\"p50_us\":%.3f,\"p99_us\":%.3f", p50, p99);
        char beside[48] = "";
        if (waiters)
            snprintf(beside, sizeof(beside), "   beside %zu waiting threads", waiting);
        report_row(bench, "%10" PRIu64 "  %-7s %10.2f %10.2f %9" PRIu64 "  %s%s", bytes,
                   form_of(bench, bytes), p50, p99, rounds, on_port ? path_text(path).text : record.path,
                   beside);
    }
    report_write(bench, "latency", "latency", bench->rank == 0 ? &record : NULL);
}

void bench_latency(struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    const int peer = bench->size == 1 ? 0 : bench->rank < 2 ? 1 - bench->rank : -1;
    struct ping ping = ping_open(bench, peer, flags->max_bytes);
    const bool has_waiters = flags->waiters > 0;
    struct waiters waiters = has_waiters ? waiters_open(bench, ping.channel) : (struct waiters){0};
    char title[120];
    ping.arguments.gap_ns = flags->gap_us * 1000;
    snprintf(title, sizeof(title), "latency: post to seen, --channel %s%s%s, after a pause of %" PRIu64 " us",
             channel_names[flags->channel], flags->channel == CHANNEL_PORT ? ", --crew " : "",
             flags->channel == CHANNEL_PORT ? crew_names[flags->crew] : "", flags->gap_us);
    report_title(bench, title, "     bytes  as        p50 (us)   p99 (us)    rounds  path");
    progress_expect(bench, (uint64_t)(has_waiters ? 2 : 1) * flags->size_count);
    for (unsigned i = 0; i < flags->size_count; i++) {
        measure(bench, &ping, flags->sizes[i], NULL);
        if (has_waiters)
            measure(bench, &ping, flags->sizes[i], &waiters);
    }
    if (has_waiters)
        waiters_close(&waiters);
    ping_close(&ping);
}
