/*
 * A benchmark's output: table rows for people, and JSON records for programs. docs/benchmarks.md describes
 * the records.
 */
#ifndef FERRY_BENCH_COMMON_REPORT_H
#define FERRY_BENCH_COMMON_REPORT_H

#include "bench/common/bench.h"

/* The members of a record's two objects, as JSON text. All zeros is an empty record. */
struct record {
    char config[512 + 6 * MAX_GROUPS];
    char metrics[12288];
    const char *path; /* that the work took; NULL if Ferry moved nothing */
};

/* These take printf's arguments, and add one or more members: "\"bytes\":%d". */
__attribute__((format(printf, 2, 3))) void record_config(struct record *record, const char *format, ...);
__attribute__((format(printf, 2, 3))) void record_metrics(struct record *record, const char *format, ...);

/* Before the first measurement, so that a bad path costs no time. An old report stays until then. */
void report_open(struct bench *bench);

/* Collective: every rank's record goes into the report. A rank with nothing to say passes NULL. */
void report_write(struct bench *bench, const char *name, const char *category, const struct record *record);
void report_close(struct bench *bench);

/* Rank 0 prints what is measured and on what, then the heading of the columns. */
void report_title(const struct bench *bench, const char *title, const char *columns);

/* Rank 0 prints it; with --verbose, every rank does. */
__attribute__((format(printf, 2, 3))) void report_row(const struct bench *bench, const char *format, ...);

#endif
