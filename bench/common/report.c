/* Prints a benchmark's table, and collects its JSON records on rank 0. */
#include "bench/common/report.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"
#include "bench/common/progress.h"

enum { FORMAT_VERSION = 1, LINE_BYTES = sizeof(struct record) + 1024, RECORD_TAG = 1 };

static void add_members(char *text, size_t capacity, const char *format, va_list arguments)
{
    ferry_append(text, capacity, "%s", text[0] ? "," : "");
    const size_t used = strlen(text);
    vsnprintf(text + used, capacity - used, format, arguments);
}

void record_config(struct record *record, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_members(record->config, sizeof(record->config), format, arguments);
    va_end(arguments);
}

void record_metrics(struct record *record, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_members(record->metrics, sizeof(record->metrics), format, arguments);
    va_end(arguments);
}

static void check_written(const struct bench *bench, bool written)
{
    if (!written)
        bench_fail(bench, "cannot write the report %s: %s", bench->flags.output_file, strerror(errno));
}

void report_open(struct bench *bench)
{
    if (bench->flags.json && bench->rank == 0) {
        bench->report = fopen(bench->flags.output_file, "ae");
        check_written(bench, bench->report != NULL);
    }
}

static const char *copy_setting(const struct bench *bench)
{
    const int64_t copy = bench->options.copy;
    return copy == FERRY_COPY_KERNEL ? "kernel" : copy == FERRY_COPY_ENGINE ? "engine" : "auto";
}

static void format_line(const struct bench *bench, const char *name, const char *category,
                        const struct record *record, char *line)
{
    char timestamp[32];
    struct tm utc;
    const time_t now = time(NULL);
    strftime(timestamp, sizeof(timestamp), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &utc));
    ferry_append(line, LINE_BYTES,
                 "{\"format_version\":%d,\"test_name\":\"%s\",\"test_category\":\"%s\",\"test_config\":{"
                 "\"transport\":\"%s\",\"producer\":\"%s\",\"fifo_size\":%" PRId64 ",\"hardware\":\"%s\","
                 "\"copy\":\"%s\",\"context\":\"shared\","
                 "\"ranks_on_gpu\":%d,\"ranks_take_turns\":%s,\"ferry_version\":\"%s\",\"path\":\"%s\"%s%s},"
                 "\"metrics\":{%s},"
                 "\"num_processes\":%d,\"process_rank\":%d,\"timestamp\":\"%s\"}\n",
                 FORMAT_VERSION, name, category, bench->transport, bench->on_gpu ? "gpu" : "cpu",
                 bench->options.fifo_size, bench->hardware, copy_setting(bench), bench->self.gpu_ranks,
                 bench->self.takes_turns ? "true" : "false", ferry_version(),
                 record->path ? record->path : "none", record->config[0] ? "," : "", record->config,
                 record->metrics, bench->size, bench->rank, timestamp);
}

static void begin_report(struct bench *bench)
{
    struct stat file;
    const int fd = fileno(bench->report);
    if (!bench->report_begun && fstat(fd, &file) == 0 && S_ISREG(file.st_mode))
        check_written(bench, ftruncate(fd, 0) == 0);
    bench->report_begun = true;
}

void report_write(struct bench *bench, const char *name, const char *category, const struct record *record)
{
    char line[LINE_BYTES] = "";
    if (!bench->flags.json)
        return;
    if (record)
        format_line(bench, name, category, record, line);
    bench_must(bench, ferry_send(bench->comm, 0, RECORD_TAG, line, strlen(line) + 1), "sending a record");
    if (bench->rank != 0)
        return;
    begin_report(bench);
    for (int rank = 0; rank < bench->size; rank++) {
        bench_must(bench, ferry_recv(bench->comm, rank, RECORD_TAG, line, sizeof(line), NULL),
                   "collecting records");
        check_written(bench, fputs(line, bench->report) >= 0);
    }
    check_written(bench, fflush(bench->report) == 0);
}

void report_close(struct bench *bench)
{
    progress_erase();
    if (bench->report)
        check_written(bench, fclose(bench->report) == 0);
    if (bench->report)
        printf("\nWrote %s\n", bench->flags.output_file);
    if (fflush(stdout) != 0 || ferror(stdout))
        bench_fail(bench, "cannot write to standard output");
}

void report_title(const struct bench *bench, const char *title, const char *columns)
{
    if (bench->rank != 0)
        return;
    progress_erase();
    printf("\n%s\n%d rank%s, %s producers, transport %s, FIFO of %" PRId64 ", on %s\n", title, bench->size,
           bench->size > 1 ? "s" : "", bench->on_gpu ? "GPU" : "CPU", bench->transport,
           bench->options.fifo_size, bench->hardware);
    if (bench->options.copy != FERRY_AUTO)
        printf("copies by %s\n", copy_setting(bench));
    if (bench->self.gpu_ranks > 1)
        printf("%d ranks share the GPU, %s\n", bench->self.gpu_ranks,
               bench->self.takes_turns ? "taking turns: without MPS these figures say little"
                                       : "side by side");
    printf("%s\n", columns);
    fflush(stdout);
}

void report_row(const struct bench *bench, const char *format, ...)
{
    char text[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    progress_erase();
    if (bench->flags.verbose)
        printf("%s   (rank %d)\n", text, bench->rank);
    else if (bench->rank == 0)
        printf("%s\n", text);
    fflush(stdout);
}
