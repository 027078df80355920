/* Network libraries that end the process as they load. The ones in aborting/ stand in for them. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "test/startup/job.h"

static bool needs_a_library(const char *transport)
{
    return !strcmp(transport, "verbs") || !strcmp(transport, "ucx") || !strcmp(transport, "libfabric");
}

static void fail_at_fork(void)
{
    test_fail(__FILE__, __LINE__, "the application's fork handlers ran");
}

/* Asks twice about each, and then checks that the job works and that no child is left. */
static void check_transports(const char *behaviour, const char *words)
{
    ferry_comm *comm = NULL;
    int asked = 0;
    for (int i = 0; ferry_transport_name(i); i++)
        asked += needs_a_library(ferry_transport_name(i));
    if (asked == 0)
        test_skip("this build has no transport that loads a library");
    setenv("ABORTING_LIBRARY", behaviour, 1);
    CHECK(pthread_atfork(fail_at_fork, NULL, NULL) == 0);
    for (int round = 0; round < 2; round++) {
        CHECK_OK(ferry_comm_create(NULL, &comm));
        for (int i = 0; ferry_transport_name(i); i++)
            if (needs_a_library(ferry_transport_name(i)))
                CHECK_FAILS(ferry_transport_status(comm, ferry_transport_name(i)), FERRY_ERR_UNSUPPORTED,
                            words);
        job_finish(comm, 0);
    }
    CHECK(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
}

TEST(a_library_that_aborts_in_its_constructor_is_passed_over)
{
    check_transports("constructor",
                     "is passed over, since it kills, with signal 6, a process that loads it: last words");
}

TEST(so_is_one_whose_plug_in_aborts)
{
    check_transports("plug-in", "with signal 6");
}

TEST(so_is_one_that_exits)
{
    check_transports("constructor exit", "ends, with status 3, a process that loads it");
}

TEST(the_trial_needs_no_exit_status)
{
    signal(SIGCHLD, SIG_IGN);
    check_transports("constructor", "since it ends a process that loads it: last words");
}

TEST(a_library_that_survives_the_trial_is_loaded)
{
    check_transports("never", "has no ");
}

static bool are_libraries_absent;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
void *dlopen(const char *name, int flags)
{
    void *(*next)(const char *, int) = NULL;
    *(void **)&next = dlsym(RTLD_NEXT, "dlopen");
    return next(are_libraries_absent ? "libabsent.so" : name, flags);
}

/* It grows with each child that has been reaped. */
static long childrens_page_faults(void)
{
    struct rusage usage;
    CHECK(getrusage(RUSAGE_CHILDREN, &usage) == 0);
    return usage.ru_minflt;
}

TEST(a_library_that_is_not_installed_is_tried_only_once)
{
    are_libraries_absent = true;
    check_transports("never", "libabsent.so");
    const long before = childrens_page_faults();
    check_transports("never", "libabsent.so");
    CHECK_EQUAL(childrens_page_faults(), before);
}
