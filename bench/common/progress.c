/* Draws the progress line, if standard output is a terminal. */
#include "bench/common/progress.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAR_WIDTH = 20 };

static struct {
    uint64_t expected; /* 0 if nothing is to be drawn */
    uint64_t begun, start_ns;
    bool is_drawn;
} progress;

static bool parent_writes_to_terminal(void)
{
    char link[40];
    char target[40] = "";
    char own[40] = "";
    snprintf(link, sizeof(link), "/proc/%d/fd/1", (int)getppid());
    if (readlink(link, target, sizeof(target) - 1) < 0 ||
        readlink("/proc/self/fd/1", own, sizeof(own) - 1) < 0)
        return false;
    /* A wrapper, such as a shell script, shares this rank's output, and says nothing about the launcher's. */
    return strcmp(target, own) != 0 &&
           (strstr(target, "/dev/pts/") == target || strstr(target, "/dev/tty") == target);
}

static bool is_watched(void)
{
    const char *terminal = getenv("TERM");
    if (!isatty(STDOUT_FILENO) || !terminal || strcmp(terminal, "dumb") == 0)
        return false;
    /* Open MPI gives each rank a terminal, even when its own output goes to a file. */
    return !getenv("OMPI_COMM_WORLD_SIZE") || parent_writes_to_terminal();
}

void progress_expect(const struct bench *bench, uint64_t measurements)
{
    const enum progress_choice choice = bench->flags.progress;
    /* With --verbose the other ranks print too, into the middle of the line. */
    const bool is_wanted =
        choice == PROGRESS_AUTO ? !bench->flags.verbose && is_watched() : choice == PROGRESS_ALWAYS;
    progress.expected = is_wanted && bench->rank == 0 ? measurements : 0;
    progress.start_ns = ferry_now_ns();
}

void progress_advance(void)
{
    char bar[BAR_WIDTH + 1] = "";
    if (progress.begun >= progress.expected)
        return;
    memset(bar, '#', BAR_WIDTH * progress.begun++ / progress.expected);
    printf("\033[K[%-*s] %" PRIu64 " of %" PRIu64 ", %" PRIu64 " s\r", BAR_WIDTH, bar, progress.begun,
           progress.expected, (ferry_now_ns() - progress.start_ns) / 1000000000);
    fflush(stdout);
    progress.is_drawn = true;
}

void progress_erase(void)
{
    if (progress.is_drawn)
        fputs("\033[K", stdout);
    progress.is_drawn = false;
}

uint64_t sizes_in_sweep(uint64_t least, uint64_t most)
{
    uint64_t sizes = 0;
    for (uint64_t bytes = least; bytes <= most; bytes = bytes > 0 ? 2 * bytes : 8)
        sizes++;
    return sizes;
}
