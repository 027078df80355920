/* What loading and starting UCX or libfabric does to a process, and what the error says when that fails. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "test/network/installed.h"
#include "test/support/forks.h"

static const char *substitute;

void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags);

void *__wrap_dlopen(const char *name, int flags)
{
    return __real_dlopen(
        substitute && name && strstr(name, is_over_ucx() ? "libucp" : "libfabric") ? substitute : name,
        flags);
}

static ferry_comm *alone(void)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create(NULL, &comm));
    return comm;
}

static void check_refusal(const char *words)
{
    ferry_comm *comm = alone();
    ferry_channel *channel = NULL;
    const ferry_channel_options options = {.transport = network()};
    CHECK_FAILS(ferry_channel_open(comm, 0, &options, &channel), FERRY_ERR_UNSUPPORTED, words);
    CHECK_OK(ferry_comm_destroy(comm));
}

static void check_description(const char *words)
{
    char text[400];
    ferry_comm *comm = alone();
    CHECK_OK(ferry_transport_describe(comm, network(), text, sizeof(text)));
    if (!strstr(text, words) || strstr(text, "nowhere"))
        test_fail(__FILE__, __LINE__, "\"%s\" is not \"%s\"", text, words);
    CHECK_OK(ferry_comm_destroy(comm));
}

static void stay_on_the_node(int rank)
{
    job_finish(job_join(rank), rank);
    CHECK(!dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD));
    CHECK(!dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD));
}

TEST(no_library_is_loaded_unless_it_is_chosen)
{
    job_run_processes(2, stay_on_the_node);
}

TEST(a_missing_library_is_named)
{
    substitute = "libmissing.so.0";
    check_refusal(is_over_ucx() ? "cannot load UCX" : "cannot load libfabric");
}

TEST(a_library_that_lacks_a_call_is_refused)
{
    substitute = "libm.so.6";
    check_refusal(is_over_ucx() ? "needs UCX 1.13" : "needs 1.17");
}

TEST(a_missing_device_is_named)
{
    const char *words =
        is_over_ucx() ? "no network device for \"nowhere0\"" : "provider tcp has no NIC \"nowhere0\"";
    need_network();
    setenv("FERRY_NIC", "nowhere0", 1);
    capture_begin(STDOUT_FILENO);
    check_refusal(words);
    setenv("UCX_TLS", "self,tcp", 1);
    check_refusal(words);
    CHECK(strcmp(capture_end(), "") == 0);
}

TEST(settings_choose_the_device_and_the_librarys_own_work)
{
    need_network();
    check_description(" on lo");
    setenv("FERRY_NIC", "lo,nowhere0", 1);
    check_description(" on lo");
    setenv("FERRY_NIC", is_over_ucx() ? "nowhere0" : "", 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("FI_TCP_IFACE", "lo", 1);
    check_description(" on lo");
}

static void on_signal(int number)
{
    (void)number;
}

TEST(no_signal_handler_is_left_behind)
{
    struct sigaction before[NSIG] = {{.sa_flags = 0}};
    stack_t stack_before, stack_after;
    need_network();
    setenv("UCX_HANDLE_ERRORS", "bt", 1);
    setenv("FI_PROVIDER", "shm", 1); /* which installs some */
    signal(SIGBUS, on_signal);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    CHECK(sigaltstack(NULL, &stack_before) == 0);

    ferry_comm *comm = alone();
    CHECK_OK(ferry_transport_status(comm, network()));
    for (int number = 1; number < NSIG; number++) {
        struct sigaction after;
        if (sigaction(number, NULL, &after) == 0 && after.sa_handler != before[number].sa_handler)
            test_fail(__FILE__, __LINE__, "signal %d has another handler", number);
    }
    CHECK(sigaltstack(NULL, &stack_after) == 0);
    CHECK(stack_after.ss_sp == stack_before.ss_sp && stack_after.ss_flags == stack_before.ss_flags);
    CHECK_OK(ferry_comm_destroy(comm));
}

static atomic_bool has_stopped;

static void *start_network(void *comm)
{
    CHECK_OK(ferry_transport_status(comm, network()));
    CHECK_OK(ferry_comm_destroy(comm));
    has_stopped = true;
    return NULL;
}

static void start_network_in_child(void *unused)
{
    (void)unused;
    alarm(60);
    ferry_comm *comm = alone();
    const int status = ferry_transport_status(comm, network());
    if (status != FERRY_OK)
        CHECK_FAILS(status, FERRY_ERR_UNSUPPORTED, "forked");
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_child_that_is_forked_while_the_library_starts_or_stops_does_not_hang)
{
    pthread_t thread;
    pid_t children[12];
    size_t count = 0;
    skip_forks_if_sanitized();
    need_network();
    ferry_comm *comm = alone();
    CHECK(pthread_create(&thread, NULL, start_network, comm) == 0);
    do {
        usleep(300);
        children[count++] = test_fork(start_network_in_child, NULL);
    } while (!has_stopped && count < COUNT_OF(children));
    while (count > 0)
        CHECK_EQUAL(test_wait(children[--count]), 0);
    pthread_join(thread, NULL);
}
