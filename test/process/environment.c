/* Ferry neither changes nor depends on the program's locale, working directory, umask and signal handlers. */
#include <fcntl.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "test/process/support.h"

static void compile_locale(void *unused)
{
    (void)unused;
    execlp("localedef", "localedef", "-i", "tr_TR", "-f", "ISO-8859-9", "./tr_TR", NULL);
    _exit(1);
}

static void *wait_for_signal(void *port)
{
    CHECK_OK(ferry_wait(port, 1));
    return NULL;
}

static void check_hang_report(ferry_comm *comm)
{
    ferry_channel *channel = NULL;
    pthread_t thread;
    CHECK_OK(ferry_channel_open(comm, 0, NULL, &channel));
    ferry_port port = ferry_channel_port(channel);
    CHECK(pthread_create(&thread, NULL, wait_for_signal, &port) == 0);
    for (bool has_wait = false; !has_wait; test_sleep_ms(20)) {
        char *report = NULL;
        CHECK_OK(ferry_hang_report(comm, &report));
        const char *wait = strstr(report, "has waited ");
        has_wait = wait != NULL;
        CHECK(!wait || wait[strspn(wait, "has waited 0123456789")] == '.');
        free(report);
    }
    CHECK_OK(ferry_signal(&port));
    pthread_join(thread, NULL);
}

/* Turkish has a decimal comma, and its "I" is not the capital of "i". */
TEST(a_locale_changes_no_setting_report_or_trace)
{
    ferry_options options;
    ferry_comm *comm = NULL;
    const char *folder = enter_new_folder();
    setenv("LOCPATH", folder, 1);
    if (test_wait(test_fork(compile_locale, NULL)) != 0) {
        rmdir(folder);
        test_skip("the sources of locales are not installed");
    }
    CHECK(setlocale(LC_ALL, "tr_TR") && strcmp(localeconv()->decimal_point, ",") == 0);
    CHECK_OK(ferry_options_init(&options));
    CHECK_OK(ferry_options_set(&options, "ferry_fifo_size", "1KIB"));
    CHECK_OK(ferry_options_set(&options, "FERRY_COPY", "ENGINE"));
    CHECK_OK(ferry_options_set(&options, "FERRY_TRACE", "trace"));
    CHECK_EQUAL(options.fifo_size, 1024);
    CHECK_OK(ferry_comm_create(&options, &comm));
    CHECK_FAILS(ferry_transport_status(comm, "CUDA_IPC"), FERRY_ERR_UNSUPPORTED, "GPU");
    check_hang_report(comm);
    job_finish(comm, 0);
    const char *time = strstr(read_only_file("trace-*.json"), "\"ts\":");
    CHECK(time && time[strspn(time, "\"ts:0123456789")] == '.');
}

TEST(a_relative_trace_path_is_resolved_when_the_job_starts)
{
    enter_new_folder();
    setenv("FERRY_TRACE", "trace", 1);
    ferry_comm *comm = comm_alone();
    CHECK(mkdir("elsewhere", 0700) == 0 && chdir("elsewhere") == 0);
    job_finish(comm, 0);
    CHECK(strstr(read_only_file("../trace-*.json"), "ferry_send"));
}

static void start_and_finish(int rank)
{
    job_finish(job_join(rank), rank);
}

TEST(a_job_needs_nothing_that_a_umask_forbids)
{
    umask(0777);
    job_run_processes(2, start_and_finish);
    CHECK_EQUAL(umask(0), 0777);
}

static char *guarded_page;

static void unguard(int number)
{
    (void)number;
    mprotect(guarded_page, 1, PROT_READ | PROT_WRITE);
}

static int touch_guarded_page(void *context, ferry_channel *channel, const ferry_payload *payload,
                              ferry_ticket ticket)
{
    (void)context;
    (void)channel;
    (void)payload;
    (void)ticket;
    *guarded_page = 1;
    return FERRY_OK;
}

/* Garbage collectors and crash reporters depend on it. */
TEST(a_fault_on_ferrys_thread_reaches_the_applications_handler)
{
    ferry_channel *channel = NULL;
    ferry_handler handler;
    guarded_page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = unguard}, NULL) == 0);
    ferry_comm *comm = comm_alone();
    CHECK_OK(ferry_handler_add(comm, touch_guarded_page, NULL, &handler));
    CHECK_OK(ferry_channel_open(comm, 0, NULL, &channel));
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(ferry_call(&port, handler, &(ferry_payload){{0}}, &(ferry_ticket){0}));
    CHECK_OK(ferry_flush(&port));
    CHECK_EQUAL(*guarded_page, 1);
    job_finish(comm, 0);
}

/* So a setenv() on another thread can race only with a start. */
TEST(a_job_on_one_node_reads_no_variable_after_its_start)
{
    char **const variables = environ;
    ferry_comm *comm = comm_alone();
    ferry_comm *child = NULL;
    environ = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK_OK(ferry_comm_split(comm, 0, 0, NULL, &child));
    job_finish(child, 0);
    job_finish(comm, 0);
    environ = variables;
}
