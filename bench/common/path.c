/* Counts the work that went direct and through the proxy, and names the result. */
#include "bench/common/path.h"

#include <stdlib.h>
#include <string.h>

struct path_counts path_sum(struct path_counts a, struct path_counts b)
{
    return (struct path_counts){a.bytes + b.bytes, a.direct_bytes + b.direct_bytes, a.signals + b.signals,
                                a.direct_signals + b.direct_signals};
}

struct path_counts path_since(struct path_counts now, struct path_counts before)
{
    return (struct path_counts){now.bytes - before.bytes, now.direct_bytes - before.direct_bytes,
                                now.signals - before.signals, now.direct_signals - before.direct_signals};
}

struct path_counts path_count(const struct bench *bench, ferry_channel *const *channels, size_t count)
{
    struct path_counts sum = {0};
    for (size_t i = 0; i < count; i++) {
        ferry_channel_counters read = {0};
        if (channels[i])
            bench_must(bench, ferry_channel_counters_query(channels[i], &read), "reading the counters");
        sum = path_sum(sum, (struct path_counts){read.posted.bytes, read.direct.bytes, read.posted.signals,
                                                 read.direct.signals});
    }
    return sum;
}

struct path_counts path_of_all_ranks(const struct bench *bench, struct path_counts mine)
{
    struct path_counts sum = {0};
    struct path_counts *all = harness_alloc((size_t)bench->size, sizeof(*all));
    bench_must(bench, ferry_allgather(bench->comm, &mine, all, sizeof(mine)), "adding up the counters");
    for (int rank = 0; rank < bench->size; rank++)
        sum = path_sum(sum, all[rank]);
    free(all);
    return sum;
}

const char *path_name(struct path_counts counts)
{
    const uint64_t all = counts.bytes + counts.signals;
    const uint64_t direct = counts.direct_bytes + counts.direct_signals;
    return all == 0 ? "none" : direct == 0 ? "proxy" : direct == all ? "direct" : "mixed";
}

static double direct_share(struct path_counts counts)
{
    if (counts.bytes > 0)
        return (double)counts.direct_bytes / (double)counts.bytes;
    return counts.signals > 0 ? (double)counts.direct_signals / (double)counts.signals : 0;
}

struct path_text path_text(struct path_counts counts)
{
    struct path_text result;
    const char *name = path_name(counts);
    if (strcmp(name, "mixed") == 0)
        snprintf(result.text, sizeof(result.text), "mixed, %.1f%% direct", 100 * direct_share(counts));
    else
        snprintf(result.text, sizeof(result.text), "%s", name);
    return result;
}

void path_record(struct record *record, struct path_counts counts)
{
    record->path = path_name(counts);
    record_metrics(record, "\"direct_share\":%.6f", direct_share(counts));
}

const char *path_of_collectives(const struct bench *bench, ferry_counters before)
{
    return bench_largest(bench, bench_counters_since(bench, before).triggers) > 0 ? "proxy" : "memory";
}
