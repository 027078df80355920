/* What loading and starting UCX does to a process, and what is said when it cannot be done. */
#include <signal.h>

#include "test/ucx/installed.h"

static const char *in_place_of_ucp;

void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags);

void *__wrap_dlopen(const char *name, int flags)
{
    return __real_dlopen(in_place_of_ucp && name && strstr(name, "libucp") ? in_place_of_ucp : name, flags);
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
    const ferry_channel_options options = {.transport = "ucx"};
    CHECK_FAILS(ferry_channel_open(comm, 0, &options, &channel), FERRY_ERR_UNSUPPORTED, words);
    CHECK_OK(ferry_comm_destroy(comm));
}

static void check_description(const char *words)
{
    char text[400];
    ferry_comm *comm = alone();
    CHECK_OK(ferry_transport_describe(comm, "ucx", text, sizeof(text)));
    if (!strstr(text, words) || strchr(text, ','))
        test_fail(__FILE__, __LINE__, "\"%s\" is not \"%s\"", text, words);
    CHECK_OK(ferry_comm_destroy(comm));
}

static void stay_on_the_node(int rank)
{
    job_finish(job_join(rank), rank);
    CHECK(!dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD));
}

TEST(ucx_is_not_loaded_unless_it_is_chosen)
{
    job_run_processes(2, stay_on_the_node);
}

TEST(a_missing_library_is_named)
{
    in_place_of_ucp = "libucp-missing.so.0";
    check_refusal("cannot load UCX");
}

TEST(a_library_that_lacks_a_call_is_refused)
{
    in_place_of_ucp = "libm.so.6";
    check_refusal("needs UCX 1.13");
}

TEST(a_missing_device_is_named)
{
    need_ucx();
    setenv("FERRY_NIC", "nowhere0", 1);
    capture_begin(STDOUT_FILENO);
    check_refusal("no network device for \"nowhere0\"");
    setenv("UCX_TLS", "self,tcp", 1);
    check_refusal("no network device for \"nowhere0\"");
    CHECK(strcmp(capture_end(), "") == 0);
}

TEST(settings_choose_the_device_and_ucxs_own_wins)
{
    need_ucx();
    check_description(" on lo");
    setenv("FERRY_NIC", "lo,nowhere0", 1);
    check_description(" on lo");
    setenv("FERRY_NIC", "nowhere0", 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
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
    need_ucx();
    setenv("UCX_HANDLE_ERRORS", "bt", 1);
    signal(SIGBUS, on_signal);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    CHECK(sigaltstack(NULL, &stack_before) == 0);

    ferry_comm *comm = alone();
    CHECK_OK(ferry_transport_status(comm, "ucx"));
    for (int number = 1; number < NSIG; number++) {
        struct sigaction after;
        if (sigaction(number, NULL, &after) == 0 && after.sa_handler != before[number].sa_handler)
            test_fail(__FILE__, __LINE__, "signal %d has another handler", number);
    }
    CHECK(sigaltstack(NULL, &stack_after) == 0);
    CHECK(stack_after.ss_sp == stack_before.ss_sp && stack_after.ss_flags == stack_before.ss_flags);
    CHECK_OK(ferry_comm_destroy(comm));
}
