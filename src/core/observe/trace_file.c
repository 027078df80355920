/*
 * The Trace Event Format, with one event on each line. A rank is a process there, and its tracks are threads.
 * Each writer replaces the file's last line, so the file is whole JSON between any two of them.
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio_ext.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/observe/trace.h"

#define MARK "{\"otherData\":{\"ferry_trace_format\":"
#define HEAD MARK "1,\"communicator\":\"%016" PRIx64 "\"},\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n"
#define TAIL "{\"ph\":\"M\",\"pid\":1,\"name\":\"process_sort_index\",\"args\":{\"sort_index\":0}}]}\n"

/* A rank that is stopped while it writes must not hold up the others for ever. */
#define LOCK_TIMEOUT_NS (60 * FERRY_SECOND)

/* Tracks are numbered clear of the threads' own ids. */
enum { THREAD_TRACKS = 1 << 26, PEER_TRACKS = 1 << 27, CHANNEL_TRACKS = 1 << 28 };

enum { LONGEST_LINE = 1024, NAMED_TRACKS = 4096 };

/* ---- Opening ---- */

/* On a file system without locks, the ranks need files of their own. */
static int lock(int fd, const char *path)
{
    const uint64_t deadline = ferry_deadline(LOCK_TIMEOUT_NS);
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    while (fcntl(fd, F_OFD_SETLK, &whole) != 0) {
        if (errno != EAGAIN && errno != EACCES && errno != EINTR)
            return ferry_fail_errno("cannot lock %s", path);
        if (ferry_expired(deadline))
            return ferry_fail(FERRY_ERR_TIMEOUT, "another process has kept %s locked for a minute", path);
        ferry_sleep(2 * FERRY_MS);
    }
    return FERRY_OK;
}

/* The bytes up to the last whole event. A writer that was killed has left part of a line after it. */
static int find_end(int fd, const char *path, off_t size, off_t *kept)
{
    char text[LONGEST_LINE];
    const off_t from = size > LONGEST_LINE ? size - LONGEST_LINE : 0;
    ssize_t end = pread(fd, text, (size_t)(size - from), from);
    if (end < 0)
        return ferry_fail_errno("cannot read %s", path);
    while (end > 1 && !(text[end - 1] == '\n' && (text[end - 2] == ',' || text[end - 2] == '[')))
        end--;
    *kept = end > 1 ? from + end : -1;
    return FERRY_OK;
}

static int keep_events(int fd, const char *path, const char *head, off_t *kept)
{
    char found[LONGEST_LINE] = "";
    struct stat about;
    if (fstat(fd, &about) != 0 || (S_ISREG(about.st_mode) && pread(fd, found, sizeof(found) - 1, 0) < 0))
        return ferry_fail_errno("cannot read %s", path);
    *kept = 0;
    const int status =
        strncmp(found, head, strlen(head)) == 0 ? find_end(fd, path, about.st_size, kept) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    if (!S_ISREG(about.st_mode) || *kept < 0 ||
        (about.st_size > 0 && strncmp(found, MARK, strlen(MARK)) != 0))
        return ferry_fail(FERRY_ERR_ARGUMENT, "%s exists, and is not a trace of Ferry's", path);
    return ftruncate(fd, *kept) == 0 ? FERRY_OK : ferry_fail_errno("cannot write %s", path);
}

int ferry_trace_file_open(const char *path, uint64_t communicator, FILE **file)
{
    char head[LONGEST_LINE];
    off_t kept = 0;
    snprintf(head, sizeof(head), HEAD, communicator);
    int fd = FERRY_NEW_DESCRIPTOR(open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    /* A child's exit would flush its copy of our buffer into the file. */
    if (fd >= 0)
        fd = FERRY_CLOSE_ON_FORK(fd);
    int status = fd >= 0 ? lock(fd, path) : ferry_fail_errno("cannot open %s", path);
    if (status == FERRY_OK)
        status = keep_events(fd, path, head, &kept);
    if (status == FERRY_OK && !(*file = fdopen(fd, "a")))
        status = ferry_fail_errno("cannot write %s", path);
    if (status != FERRY_OK)
        ferry_close(&fd);
    else if (kept == 0)
        fputs(head, *file);
    return status;
}

/* ---- Events ---- */

struct writer {
    FILE *file;
    const struct ferry_trace *trace;
    int process;
    uint32_t named[NAMED_TRACKS]; /* lately */
};

/* A name may have been cut in the middle of a character, or be in any encoding. */
static void write_text(FILE *file, const char *text)
{
    for (; *text; text++) {
        const unsigned char byte = (unsigned char)*text;
        if (byte == '"' || byte == '\\')
            fputc('\\', file);
        fputc(byte >= ' ' && byte <= '~' ? byte : '?', file);
    }
}

static void name_track(const struct writer *writer, const char *what, uint32_t track, const char *name)
{
    fprintf(writer->file, "{\"ph\":\"M\",\"pid\":%d,\"tid\":%u,\"name\":\"%s_name\",\"args\":{\"name\":\"",
            writer->process, track, what);
    write_text(writer->file, name);
    fputs("\"}},\n", writer->file);
}

/* Up to its arguments. Times are in microseconds, and written as integers so that no locale has a say. */
static void begin_span(const struct writer *writer, uint32_t track, const char *name, uint64_t begin_ns,
                       uint64_t end_ns)
{
    const uint64_t begin = ferry_timeline_place(&writer->trace->timeline, begin_ns);
    const uint64_t end = ferry_timeline_place(&writer->trace->timeline, end_ns);
    const uint64_t span = end > begin ? end - begin : 0;
    fprintf(writer->file,
            "{\"ph\":\"X\",\"pid\":%d,\"tid\":%u,\"ts\":%" PRIu64 ".%03u,\"dur\":%" PRIu64
            ".%03u,\"name\":\"",
            writer->process, track, begin / FERRY_US, (unsigned)(begin % FERRY_US), span / FERRY_US,
            (unsigned)(span % FERRY_US));
    write_text(writer->file, name);
    fputc('"', writer->file);
}

static bool needs_name(struct writer *writer, uint32_t track)
{
    uint32_t *named = &writer->named[(track + track / PEER_TRACKS * NAMED_TRACKS / 2) % NAMED_TRACKS];
    const bool is_new = *named != track;
    *named = track;
    return is_new;
}

static void write_quick_signals(struct writer *writer, const struct ferry_event *event)
{
    for (const struct ferry_quick_signal *signal = event->quick; signal < event->quick + FERRY_QUICK_SIGNALS;
         signal++) {
        char name[64];
        if (signal->count == 0)
            continue;
        if (needs_name(writer, PEER_TRACKS + signal->peer)) {
            snprintf(name, sizeof(name), "bare signals to rank %u", signal->peer);
            name_track(writer, "thread", PEER_TRACKS + signal->peer, name);
        }
        begin_span(writer, PEER_TRACKS + signal->peer, "signal", event->begin_ns, event->begin_ns);
        fprintf(writer->file, ",\"args\":{\"tag\":%u,\"signals\":%u}},\n", signal->tag, signal->count);
    }
}

static void write_progress(struct writer *writer, const struct ferry_event *event)
{
    if (needs_name(writer, CHANNEL_TRACKS + event->channel)) {
        char name[64];
        snprintf(name, sizeof(name), "to rank %u, tag %u", event->peer, event->tag);
        name_track(writer, "thread", CHANNEL_TRACKS + event->channel, name);
    }
    begin_span(writer, CHANNEL_TRACKS + event->channel,
               event->bytes > 0   ? (event->count > 0 ? "transfer and signal" : "transfer")
               : event->count > 0 ? "signal"
                                  : "flush",
               event->begin_ns, event->end_ns);
    fprintf(writer->file, ",\"args\":{\"bytes\":%" PRIu64 ",\"signals\":%u,\"tickets\":%u}},\n", event->bytes,
            event->count, event->tickets);
}

static void write_batch(const struct writer *writer, uint32_t thread, const struct ferry_event *event)
{
    begin_span(writer, THREAD_TRACKS + thread, event->tag ? "batch from kernels" : "batch from the host",
               event->begin_ns, event->end_ns);
    fprintf(writer->file, ",\"args\":{\"triggers\":%u}},\n", event->count);
}

static void write_thread(struct writer *writer, uint32_t thread)
{
    const struct ferry_event_ring *events = &writer->trace->threads[thread];
    char name[32];
    snprintf(name, sizeof(name), "proxy %u", thread);
    name_track(writer, "thread", THREAD_TRACKS + thread, name);
    for (uint64_t number = ferry_event_ring_oldest(events); number < events->written; number++) {
        const struct ferry_event *event = ferry_event_ring_at(events, number, sizeof(*event));
        if (number > 0 && number == ferry_event_ring_oldest(events)) {
            begin_span(writer, THREAD_TRACKS + thread, "earlier events are lost", event->begin_ns,
                       event->begin_ns);
            fprintf(writer->file, ",\"args\":{\"events\":%" PRIu64 "}},\n", number);
        }
        if (event->is_quick)
            write_quick_signals(writer, event);
        else if (event->channel != 0)
            write_progress(writer, event);
        else
            write_batch(writer, thread, event);
    }
}

/* After a failed write, cuts the file back so that it is whole JSON with the events that have fitted. */
static void end_early(FILE *file, const char *path)
{
    struct stat about;
    off_t kept = -1;
    if (fstat(fileno(file), &about) != 0)
        return;
    const off_t room = about.st_size - (off_t)strlen(TAIL);
    if (room > 0 && find_end(fileno(file), path, room, &kept) != FERRY_OK)
        return;
    __fpurge(file);
    if (ftruncate(fileno(file), MAX(kept, 0)) == 0 && kept > 0)
        fputs(TAIL, file);
    fflush(file);
}

int ferry_trace_file_finish(FILE *file, const char *path, const struct ferry_trace *trace)
{
    struct writer writer = {.file = file, .trace = trace, .process = trace->rank + 1};
    const bool has_clock = trace->timeline.first.at_ns != 0 || trace->timeline.last.at_ns != 0;
    char name[128];
    snprintf(name, sizeof(name), "rank %d on %.63s%s", trace->rank, trace->host,
             has_clock ? "" : ", by its own clock");
    name_track(&writer, "process", 0, name);
    for (uint32_t thread = 0; thread < FERRY_MAX_PROXY_THREADS && trace->threads[thread].records; thread++)
        write_thread(&writer, thread);
    for (uint64_t number = ferry_event_ring_oldest(&trace->ranges); number < trace->ranges.written;
         number++) {
        const struct ferry_range_record *range = ferry_event_ring_at(&trace->ranges, number, sizeof(*range));
        begin_span(&writer, (uint32_t)range->thread, range->name, range->begin_ns, range->end_ns);
        fputs("},\n", file);
    }
    fputs(TAIL, file);
    const bool is_whole = fflush(file) == 0 && !ferror(file);
    struct ferry_error error = {FERRY_OK, ""};
    if (!is_whole) {
        ferry_error_keep(&error, ferry_fail_errno("cannot write %s", path));
        end_early(file, path);
    }
    /* A child that is forked around the open or the close would keep the lock. */
    fcntl(fileno(file), F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK, .l_whence = SEEK_SET});
    ferry_descriptor_keep_on_fork(fileno(file));
    if (fclose(file) != 0)
        ferry_error_keep(&error, ferry_fail_errno("cannot write %s", path));
    return ferry_error_raise(&error);
}
