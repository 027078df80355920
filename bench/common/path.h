/* Finds out from Ferry's counters which path a run's work took. */
#ifndef FERRY_BENCH_COMMON_PATH_H
#define FERRY_BENCH_COMMON_PATH_H

#include "bench/common/report.h"

/* What port channels have been given, and the part of it that went direct. */
struct path_counts {
    uint64_t bytes, direct_bytes, signals, direct_signals;
};

struct path_text {
    char text[32];
};

/* Not collective. A channel may be NULL. */
struct path_counts path_count(const struct bench *bench, ferry_channel *const *channels, size_t count);
struct path_counts path_since(struct path_counts now, struct path_counts before);
struct path_counts path_sum(struct path_counts a, struct path_counts b);

/* Collective. */
struct path_counts path_of_all_ranks(const struct bench *bench, struct path_counts mine);

/* "direct", "proxy", "mixed", or "none" if there was no work. */
const char *path_name(struct path_counts counts);

/* The name, and for "mixed" how much went direct. */
struct path_text path_text(struct path_counts counts);

void path_record(struct record *record, struct path_counts counts);

/* Collective. The path of the collectives since `before`: "proxy" if any rank posted, or else "memory". */
const char *path_of_collectives(const struct bench *bench, ferry_counters before);

#endif
