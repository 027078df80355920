/*
 * Under a resource limit, a call either works or fails with an error that names the limit. None raises a
 * signal.
 */
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>

#include "test/process/support.h"

#define MIB ((size_t)1 << 20)

static void set_limit(unsigned resource, rlim_t value)
{
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    CHECK(setrlimit(resource, &limit) == 0);
}

static void allocate_past_the_limit(int rank)
{
    void *memory = NULL;
    set_limit(RLIMIT_FSIZE, 4 * MIB);
    ferry_comm *comm = job_join(rank);
    CHECK_FAILS(ferry_alloc(comm, FERRY_MEMORY_HOST, 5 * MIB, &memory), FERRY_ERR_SYSTEM, "ulimit -f");
    CHECK_OK(ferry_alloc(comm, FERRY_MEMORY_HOST, 4 * MIB, &memory));
    CHECK_OK(ferry_free(memory));
    job_finish(comm, rank);
}

TEST(shared_memory_past_the_file_size_limit_is_refused)
{
    job_run_processes(2, allocate_past_the_limit);
}

static void start_with_one_rank_limited(int rank)
{
    ferry_comm *comm = NULL;
    if (rank == 1)
        set_limit(RLIMIT_FSIZE, 0);
    const int status = ferry_comm_create_allgather(job_allgather, &rank, rank, job_size, NULL, &comm);
    set_limit(RLIMIT_FSIZE, RLIM_INFINITY);
    CHECK_FAILS(status, rank == 1 ? FERRY_ERR_SYSTEM : FERRY_ERR_REMOTE, "ulimit -f");
}

TEST(a_start_with_no_room_for_a_fifo_names_the_limit_on_every_rank)
{
    job_run_processes(2, start_with_one_rank_limited);
}

TEST(a_trace_past_the_file_size_limit_keeps_what_has_fitted)
{
    enter_new_folder();
    ferry_comm *comm = comm_alone();
    CHECK_OK(ferry_observe(comm, FERRY_OBSERVE_TRACE));
    for (int i = 0; i < 1000; i++) {
        const ferry_range range = ferry_range_begin(comm, "counted");
        ferry_range_end(&range);
    }
    set_limit(RLIMIT_FSIZE, 10000);
    const int status = ferry_trace_write(comm, "trace.json");
    set_limit(RLIMIT_FSIZE, RLIM_INFINITY);
    CHECK_FAILS(status, FERRY_ERR_SYSTEM, "ulimit -f");
    const char *text = read_only_file("trace.json");
    CHECK(occurrences(text, "\"counted\"") > 50);
    CHECK_EQUAL(occurrences(text, "{"), occurrences(text, "}"));
    CHECK(strcmp(text + strlen(text) - 3, "]}\n") == 0);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_signal_that_was_pending_stays_pending)
{
    void *memory = NULL;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGXFSZ);
    CHECK(pthread_sigmask(SIG_BLOCK, &signals, NULL) == 0 && raise(SIGXFSZ) == 0);
    CHECK_OK(ferry_alloc_on(FERRY_NONE, FERRY_MEMORY_HOST, 1, &memory));
    CHECK(sigpending(&signals) == 0 && sigismember(&signals, SIGXFSZ));
    CHECK_OK(ferry_free(memory));
}

TEST(memory_past_the_address_space_limit_is_refused)
{
    void *memory = NULL;
    if (TEST_IS_SANITIZED)
        test_skip("the sanitizers reserve terabytes");
    set_limit(RLIMIT_AS, 2048 * MIB);
    ferry_comm *comm = comm_alone();
    CHECK_FAILS(ferry_alloc(comm, FERRY_MEMORY_HOST, 2048 * MIB, &memory), FERRY_ERR_MEMORY, "ulimit -v");
    job_finish(comm, 0);
}

static int use_stack(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    volatile char bytes[MIB];
    (void)context;
    (void)channel;
    (void)payload;
    (void)ticket;
    for (size_t i = sizeof(bytes); i > 0; i -= 1024)
        bytes[i - 1] = 0;
    return bytes[1023];
}

/* `ulimit -s` sets this default as the program starts. */
static void run_with_default_stack(size_t bytes)
{
    pthread_attr_t attributes;
    ferry_channel *channel = NULL;
    ferry_handler handler;
    CHECK(pthread_attr_init(&attributes) == 0 && pthread_attr_setstacksize(&attributes, bytes) == 0);
    CHECK(pthread_setattr_default_np(&attributes) == 0);
    ferry_comm *comm = comm_alone();
    CHECK_OK(ferry_handler_add(comm, use_stack, NULL, &handler));
    CHECK_OK(ferry_channel_open(comm, 0, NULL, &channel));
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(ferry_call(&port, handler, &(ferry_payload){{0}}, &(ferry_ticket){0}));
    CHECK_OK(ferry_flush(&port));
    job_finish(comm, 0);
}

TEST(a_small_stack_limit_does_not_shrink_ferrys_stacks)
{
    run_with_default_stack(256 << 10);
}

TEST(threads_start_with_a_stack_limit_too_large_to_map)
{
    run_with_default_stack(MIB << 27);
}
