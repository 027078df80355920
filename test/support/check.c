/* Implements the test runner and the checks that check.h declares. */
#include "test/support/check.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <glob.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <ferry/device.h>

enum { SKIPPED = 77, REASON_BYTES = 200, DEFAULT_DEADLINE_S = 180 };

static struct test_case *first_case;
static struct test_case **next_case = &first_case;
static char *skip_reason; /* shared with the children */

static bool next_is_stress;

void test_tag_next_as_stress(void)
{
    next_is_stress = true;
}

void test_register(struct test_case *test)
{
    test->is_stress = next_is_stress;
    next_is_stress = false;
    *next_case = test;
    next_case = &test->next;
}

void test_fail(const char *file, int line, const char *format, ...)
{
    char text[1000];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, text);
    _exit(1);
}

void test_skip(const char *why)
{
    snprintf(skip_reason, REASON_BYTES, "%s", why);
    _exit(SKIPPED);
}

void test_skip_if_emulated(const char *why)
{
    if (getenv("TEST_EMULATED"))
        test_skip(why);
}

void check_equal(const char *file, int line, const char *text, uint64_t got, uint64_t wanted)
{
    if (got != wanted)
        test_fail(file, line, "%s is %" PRId64 ", not %" PRId64, text, (int64_t)got, (int64_t)wanted);
}

void check_status(const char *file, int line, const char *text, int got, int wanted, const char *words)
{
    if (got != wanted)
        test_fail(file, line, "%s gave %s, not %s (last error: %s)", text, ferry_status_name(got),
                  ferry_status_name(wanted), ferry_last_error());
    if (words && !strstr(ferry_last_error(), words))
        test_fail(file, line, "%s said \"%s\", which lacks \"%s\"", text, ferry_last_error(), words);
}

void test_sleep_ms(unsigned ms)
{
    for (uint64_t end = test_now_ms() + ms; test_now_ms() <= end;)
        usleep((useconds_t)(ms < 10 ? 1000 : 5000));
}

uint64_t test_now_ms(void)
{
    return ferry_now_ns() / 1000000;
}

static int count_threads(const char *prefix)
{
    glob_t paths;
    int count = 0;
    CHECK(glob("/proc/self/task/*/comm", 0, NULL, &paths) == 0);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(paths.gl_pathv[i], "re");
        if (!file)
            continue; /* it has just ended */
        count += fgets(name, sizeof(name), file) && strncmp(name, prefix, strlen(prefix)) == 0;
        fclose(file);
    }
    globfree(&paths);
    return count;
}

/*
 * qemu-user 7.2 cannot fork beside another thread: the child hangs or aborts in its first pthread_create().
 * Ferry's detached threads need a moment to end after the last communicator.
 */
static void await_other_threads_end(void)
{
    enum { THIS_AND_QEMUS_OWN = 2 };
    for (int attempt = 0; attempt < 1000 && count_threads("") > THIS_AND_QEMUS_OWN; attempt++)
        usleep(2000);
}

pid_t test_fork(void (*body)(void *), void *argument)
{
    const pid_t parent = getpid();
    if (getenv("TEST_EMULATED"))
        await_other_threads_end();
    fflush(NULL);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(getppid() == parent);
    body(argument);
    exit(0); /* not _exit: the sanitizers report from their exit handlers */
}

static int exit_code(int status)
{
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

int test_wait(pid_t child)
{
    int status = 0;
    while (waitpid(child, &status, 0) < 0)
        CHECK(errno == EINTR);
    return exit_code(status);
}

void *test_shared_memory(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about;
    (void)kind;
    (void)place;
    return remove(path);
}

void test_remove_tree(const char *folder)
{
    enum { OPEN_FOLDERS = 16 };
    nftw(folder, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

int test_allgather_alone(void *unused, const void *mine, void *all, size_t bytes)
{
    (void)unused;
    memcpy(all, mine, bytes);
    return 0;
}

int test_allgather_over_comm(void *comm, const void *mine, void *all, size_t bytes)
{
    return ferry_allgather(comm, mine, all, bytes);
}

static void run_case(void *test)
{
    ((struct test_case *)test)->run();
}

static int run_with_deadline(struct test_case *test)
{
    const char *setting = getenv("TEST_DEADLINE_S");
    const uint64_t deadline =
        test_now_ms() + 1000 * (setting ? strtoull(setting, NULL, 10) : DEFAULT_DEADLINE_S);
    const pid_t child = test_fork(run_case, test);
    int status = 0;
    while (waitpid(child, &status, WNOHANG) != child) {
        if (test_now_ms() > deadline) {
            fprintf(stderr, "%s ran past its deadline\n", test->name);
            kill(child, SIGKILL);
            return test_wait(child);
        }
        usleep(2000);
    }
    return exit_code(status);
}

static bool is_chosen(const char *name, int filter_count, char **filters)
{
    for (int i = 0; i < filter_count; i++)
        if (strstr(name, filters[i]))
            return true;
    return filter_count == 0;
}

static bool is_wanted(const struct test_case *test)
{
    const char *pattern = getenv("TEST_PATTERN");
    return (!pattern || strstr(test->name, pattern)) && !(test->is_stress && getenv("TEST_NO_STRESS"));
}

int test_run_all(int filter_count, char **filters)
{
    bool has_chosen = false;
    int number = 0;
    int failures = 0;
    skip_reason = test_shared_memory(REASON_BYTES);
    for (struct test_case *test = first_case; test; test = test->next) {
        if (!is_chosen(test->name, filter_count, filters))
            continue;
        has_chosen = true;
        if (!is_wanted(test))
            continue;
        const uint64_t start = test_now_ms();
        const int code = run_with_deadline(test);
        failures += code != 0 && code != SKIPPED;
        if (code == SKIPPED)
            printf("ok %d - %s # SKIP %s\n", ++number, test->name, skip_reason);
        else
            printf("%s %d - %s\n# exit %d after %" PRIu64 " ms\n", code == 0 ? "ok" : "not ok", ++number,
                   test->name, code, test_now_ms() - start);
    }
    printf("1..%d\n", number);
    return failures > 0 || !has_chosen;
}

int test_count_descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

int test_count_shared_mappings(void)
{
    int count = 0;
    char line[1024];
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    while (fgets(line, sizeof(line), maps))
        count += strstr(line, " rw-s ") != NULL;
    fclose(maps);
    return count;
}

int test_await_threads(const char *prefix, int most)
{
    int count = count_threads(prefix);
    for (int attempt = 0; attempt < 500 && count > most; attempt++) {
        test_sleep_ms(20);
        count = count_threads(prefix);
    }
    return count;
}

double test_idle_cpu_percent(double good_enough)
{
    double least = 100;
    for (int attempt = 0; attempt < 16 && least >= good_enough; attempt++) {
        const uint64_t began_ms = test_now_ms();
        const clock_t used = clock();
        test_sleep_ms(500);
        const double percent =
            1e5 * (double)(clock() - used) / CLOCKS_PER_SEC / (double)(test_now_ms() - began_ms);
        least = percent < least ? percent : least;
    }
    return least;
}
