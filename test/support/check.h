/*
 * The test runner. A program is a list of cases and speaks TAP. Each case runs in a child process of its own,
 * with a deadline, so a failed check simply ends that process.
 */
#ifndef FERRY_TEST_CHECK_H
#define FERRY_TEST_CHECK_H

#include <stdint.h>
#include <sys/types.h>

#include <ferry/observe.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define TEST_IS_SANITIZED true
#else
#define TEST_IS_SANITIZED false
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

struct test_case {
    const char *name;
    void (*run)(void);
    struct test_case *next;
    bool is_stress;
};

void test_register(struct test_case *test);

/* Followed by the body. */
#define TEST(name)                                                 \
    static void name(void);                                        \
    __attribute__((constructor)) static void register_##name(void) \
    {                                                              \
        static struct test_case test = {#name, name, NULL, false}; \
        test_register(&test);                                      \
    }                                                              \
    static void name(void)

void test_tag_next_as_stress(void);

/* Put it above a case that takes seconds, so that `tools/test fast` leaves it out. */
#define STRESS TEST_STRESS_AT(__LINE__)
#define TEST_STRESS_AT(line) TEST_STRESS_TAG(line)
#define TEST_STRESS_TAG(line)                                 \
    __attribute__((constructor)) static void tag_##line(void) \
    {                                                         \
        test_tag_next_as_stress();                            \
    }                                                         \
    static void tag_##line(void)

/*
 * Runs the cases whose names contain any of `filters`, or all if there are none. Of those, TEST_PATTERN keeps
 * the ones whose names contain it, and TEST_NO_STRESS the quick ones. Returns the exit status.
 */
int test_run_all(int filter_count, char **filters);

__attribute__((noreturn, format(printf, 3, 4))) void test_fail(const char *file, int line, const char *format,
                                                               ...);

/* Call it from the case's own process, before any rank has started. */
__attribute__((noreturn)) void test_skip(const char *why);

/* The same, if TEST_EMULATED says that the program runs under qemu-user. */
void test_skip_if_emulated(const char *why);

void check_equal(const char *file, int line, const char *text, uint64_t got, uint64_t wanted);
void check_status(const char *file, int line, const char *text, int got, int wanted, const char *words);

#define CHECK(condition) ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, "%s", #condition))
#define CHECK_EQUAL(got, wanted) check_equal(__FILE__, __LINE__, #got, (uint64_t)(got), (uint64_t)(wanted))
#define CHECK_STATUS(call, wanted) check_status(__FILE__, __LINE__, #call, call, wanted, NULL)
#define CHECK_OK(call) CHECK_STATUS(call, FERRY_OK)

/* The call fails with that status, and ferry_last_error() contains `words`. */
#define CHECK_FAILS(call, wanted, words) check_status(__FILE__, __LINE__, #call, call, wanted, words)

/* Runs `body` in a child that dies with its parent, and exits with 0 after it. */
pid_t test_fork(void (*body)(void *), void *argument);

/* Its exit code, or minus the signal that ended it. */
int test_wait(pid_t child);

/* Zeroed memory that this process shares with the children that it forks from now on. */
void *test_shared_memory(size_t bytes);

/* Removes a folder and everything in it. */
void test_remove_tree(const char *folder);

/* Callbacks for ferry_comm_create_allgather(): for a single rank, and with a communicator as the context. */
int test_allgather_alone(void *unused, const void *mine, void *all, size_t bytes);
int test_allgather_over_comm(void *comm, const void *mine, void *all, size_t bytes);

void test_sleep_ms(unsigned ms);
uint64_t test_now_ms(void);

/* Counts of this process's resources, for leak checks. */
int test_count_descriptors(void);
int test_count_shared_mappings(void);

/* Waits up to 10 s for there to be at most `most` threads whose names start so. Returns how many there are.
 */
int test_await_threads(const char *prefix, int most);

/* This process's CPU use: the least of a few samples, since what a wake-up costs varies with the load. */
double test_idle_cpu_percent(double good_enough);

#endif
