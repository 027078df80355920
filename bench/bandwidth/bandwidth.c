/*
 * ferry-bench bandwidth: the rate of copies between every pair of ranks, and between each rank and all the
 * others.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "bench/bandwidth/transfers.h"
#include "bench/common/path.h"
#include "bench/common/progress.h"

/* Short, as 8 ranks have 208 cells. */
#define TARGET_NS 20000000

enum { GPU_BYTES = 64 << 20, HOST_BYTES = 4 << 20, COLUMN_WIDTH = 10 };

enum metric { METRIC_ALL, METRIC_SUM, METRIC_FIRST, METRIC_COUNT };

struct rates {
    double gb_per_sec[METRIC_COUNT];
    struct path_counts path;
};

static bool goes_to_all(enum bandwidth_pattern pattern)
{
    return pattern == PATTERN_ONE_TO_ALL || pattern == PATTERN_MULTICAST;
}

static bool is_matrix(enum bandwidth_pattern pattern)
{
    return !goes_to_all(pattern) && pattern != PATTERN_ALL_TO_ONE;
}

static int rows_of(const struct bench *bench, enum bandwidth_pattern pattern)
{
    return is_matrix(pattern) ? bench->size : 1;
}

static struct cell cell_at(const struct bench *bench, enum bandwidth_pattern pattern, int row, int column)
{
    if (goes_to_all(pattern))
        return (struct cell){pattern, column, ALL_RANKS, bench->size};
    return (struct cell){pattern, is_matrix(pattern) ? row : ALL_RANKS, column, bench->size};
}

/* Bytes per nanosecond are GB/s. */
static double rate_over(const struct run_transfers_arguments *in, uint64_t took_ns)
{
    return (double)in->bytes * (double)in->iters / (double)(took_ns > 0 ? took_ns : 1);
}

/* The signals only start and stop the copies. */
static struct path_counts count_copies(const struct transfers *transfers)
{
    const struct path_counts all =
        path_count(transfers->bench, transfers->channels, transfers->channel_count);
    return (struct path_counts){.bytes = all.bytes, .direct_bytes = all.direct_bytes};
}

static struct rates measure(struct transfers *transfers)
{
    struct run_transfers_arguments *in = &transfers->arguments;
    const unsigned copies = cell_count(&in->cell);
    const double arrivals_each = (double)cell_arrivals(&in->cell) / copies;
    struct rates rates = {.gb_per_sec = {0}};
    in->others_interfere = false;
    const uint64_t iters = bench_calibrate(transfers->bench, transfers_run, transfers, TARGET_NS);
    const struct path_counts before = count_copies(transfers);
    const uint64_t slowest_ns = transfers_run(transfers, iters);
    rates.gb_per_sec[METRIC_ALL] = copies * arrivals_each * rate_over(in, slowest_ns);
    for (unsigned index = 0; index < copies; index++)
        rates.gb_per_sec[METRIC_SUM] += arrivals_each * rate_over(in, in->results[index].took_ns);
    /* In that run the others may have ended early, and left the first copy the link to itself. */
    in->others_interfere = copies > 1;
    if (in->others_interfere)
        transfers_run(transfers, iters);
    rates.gb_per_sec[METRIC_FIRST] = rate_over(in, in->results[0].took_ns);
    rates.path = path_of_all_ranks(transfers->bench, path_since(count_copies(transfers), before));
    return rates;
}

static void record_rank(struct record *record, const char *key, int rank)
{
    if (rank == ALL_RANKS)
        record_config(record, "\"%s\":null", key);
    else
        record_config(record, "\"%s\":%d", key, rank);
}

/* A cell has one record, from the producer of its first copy. */
static void write_record(const struct transfers *transfers, const struct rates *rates)
{
    const struct run_transfers_arguments *in = &transfers->arguments;
    const bool is_mine = cell_copy_at(&in->cell, 0).producer == transfers->bench->rank;
    struct record record = {.config = ""};
    record_config(&record, "\"pattern\":\"%s\",\"bytes\":%" PRIu64, pattern_names[in->cell.pattern],
                  in->bytes);
    record_rank(&record, "from_rank", in->cell.from);
    record_rank(&record, "to_rank", in->cell.to);
    record_config(&record, "\"copies\":%u,\"iters\":%" PRIu64, cell_arrivals(&in->cell), in->iters);
    if (transfers->team)
        record_config(&record, "\"by\":\"%s\"", transfers_team_transport(transfers));
    record_metrics(&record, "\"gb_per_sec\":%.7g,\"sum_gb_per_sec\":%.7g,\"first_gb_per_sec\":%.7g",
                   rates->gb_per_sec[METRIC_ALL], rates->gb_per_sec[METRIC_SUM],
                   rates->gb_per_sec[METRIC_FIRST]);
    path_record(&record, rates->path);
    report_write(transfers->bench, "bandwidth", "bandwidth", is_mine ? &record : NULL);
}

static void print_heading(const struct transfers *transfers, enum bandwidth_pattern pattern, uint64_t bytes)
{
    const struct bench *bench = transfers->bench;
    const bool fans_out = transfers->team && strcmp(transfers_team_transport(transfers), "fan-out") == 0;
    const size_t capacity = (size_t)(bench->size + 3) * COLUMN_WIDTH;
    char *columns = harness_alloc(capacity, 1);
    char title[80];
    snprintf(title, sizeof(title), "bandwidth: %s%s, %" PRIu64 " bytes, in GB/s", pattern_names[pattern],
             fans_out ? " by fan-out" : "", bytes);
    ferry_append(columns, capacity, "%*s", COLUMN_WIDTH, goes_to_all(pattern) ? "to \\ from" : "from \\ to");
    for (int rank = 0; rank < bench->size; rank++)
        ferry_append(columns, capacity, "%*d", COLUMN_WIDTH, rank);
    ferry_append(columns, capacity, "  path");
    report_title(bench, title, columns);
    free(columns);
}

/* With one copy to a cell the metrics are equal, so one line is enough. */
static void print_row(const struct cell *cell, const struct rates *rates)
{
    char row[16] = "all";
    const char *const labels[METRIC_COUNT] = {row, "sum", "first"};
    if (is_matrix(cell->pattern))
        snprintf(row, sizeof(row), "%d", cell->from);
    struct path_counts path = {0};
    for (int column = 0; column < cell->ranks; column++)
        path = path_sum(path, rates[column].path);
    progress_erase();
    for (int metric = 0; metric < (cell_arrivals(cell) > 1 ? METRIC_COUNT : 1); metric++) {
        printf("%*s", COLUMN_WIDTH, labels[metric]);
        for (int column = 0; column < cell->ranks; column++)
            printf(" %*.3f", COLUMN_WIDTH - 1, rates[column].gb_per_sec[metric]);
        printf("  %s\n", path_name(path));
    }
    fflush(stdout);
}

static void measure_table(struct transfers *transfers, enum bandwidth_pattern pattern, uint64_t bytes)
{
    const struct bench *bench = transfers->bench;
    struct rates *rates = harness_alloc((size_t)bench->size, sizeof(*rates));
    transfers->arguments.bytes = bytes;
    print_heading(transfers, pattern, bytes);
    for (int row = 0; row < rows_of(bench, pattern); row++) {
        for (int column = 0; column < bench->size; column++) {
            transfers->arguments.cell = cell_at(bench, pattern, row, column);
            progress_advance();
            rates[column] = measure(transfers);
            write_record(transfers, &rates[column]);
        }
        if (bench->rank == 0)
            print_row(&transfers->arguments.cell, rates);
    }
    free(rates);
}

static void sweep(struct bench *bench, enum bandwidth_pattern pattern, uint64_t least, uint64_t most)
{
    const struct cell first = cell_at(bench, pattern, 0, 0);
    struct transfers transfers = transfers_open(bench, &first, most);
    for (uint64_t bytes = least; bytes <= most; bytes *= 2)
        measure_table(&transfers, pattern, bytes);
    transfers_close(&transfers);
}

void bench_bandwidth(struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    const enum bandwidth_pattern first = flags->one_pattern ? flags->pattern : PATTERN_WRITE;
    const enum bandwidth_pattern last = flags->one_pattern ? flags->pattern : PATTERN_MULTICAST;
    const uint64_t by_default = bench_data_is_on_gpu(bench) ? GPU_BYTES : HOST_BYTES;
    const uint64_t least = flags->min_bytes > 0 ? flags->min_bytes : by_default;
    const uint64_t most = flags->max_bytes > 0 ? flags->max_bytes : by_default;
    uint64_t rows = 0;
    for (enum bandwidth_pattern pattern = first; pattern <= last; pattern++)
        rows += (uint64_t)rows_of(bench, pattern);
    progress_expect(bench, sizes_in_sweep(least, most) * rows * (uint64_t)bench->size);
    for (enum bandwidth_pattern pattern = first; pattern <= last; pattern++)
        sweep(bench, pattern, least, most);
}
