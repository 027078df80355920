/* A forked child can start jobs of its own, and cannot disturb its parent's. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <ferry/collective.h>
#include <ferry/memory.h>
#include <ferry/team.h>

#include "test/process/support.h"
#include "test/support/forks.h"

enum { PAGE = 4096 };

/* ---- While other threads are inside Ferry ---- */

static atomic_bool stops;
static ferry_comm *shared_comm;

static void use_memory(void)
{
    void *memory = NULL;
    ferry_region *region = NULL;
    CHECK_OK(ferry_alloc(shared_comm, FERRY_MEMORY_HOST, PAGE, &memory));
    CHECK_OK(ferry_region_register(shared_comm, memory, PAGE, &region));
    CHECK_OK(ferry_region_release(region));
    CHECK_OK(ferry_free(memory));
}

/* These three are under a lock for most of their time. */
static void free_what_is_not_ours(void)
{
    CHECK_STATUS(ferry_free(&stops), FERRY_ERR_ARGUMENT);
}

static void look_for_gpus(void)
{
    int count = 0;
    ferry_gpu_count(&count);
}

static void set_callback(void)
{
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_ERROR, NULL, NULL));
}

static void use_ids(void)
{
    ferry_id id;
    CHECK_OK(ferry_id_create(NULL, &id));
    for (int i = 0; i < 1000; i++)
        CHECK_OK(ferry_id_abort(&id));
}

static void (*const activities[])(void) = {
    use_memory, free_what_is_not_ours, look_for_gpus, set_callback, use_ids, run_alone};

static void do_everything(void)
{
    shared_comm = comm_alone();
    for (size_t i = 0; i < COUNT_OF(activities); i++)
        activities[i]();
    CHECK_OK(ferry_comm_destroy(shared_comm));
}

STRESS;
TEST(a_child_starts_a_job_whatever_its_parents_threads_were_doing)
{
    skip_forks_if_sanitized();
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    shared_comm = comm_alone();
    fork_during_each(activities, COUNT_OF(activities), do_everything);
    CHECK_OK(ferry_comm_destroy(shared_comm));
}

/* ---- The parent's objects ---- */

static struct {
    ferry_comm *comm;
    ferry_channel *channel, *memory_channel;
    ferry_region *region;
    ferry_team *team;
    ferry_coll *coll;
    ferry_port port;
    ferry_memory_port memory_port;
    uint64_t *words;
} parent;

#define CHECK_REFUSED(call) CHECK_FAILS(call, FERRY_ERR_ARGUMENT, "forked child")

static void try_host_calls(void)
{
    char text[64];
    char *report = NULL;
    void *memory = NULL;
    ferry_comm *comm = NULL;
    ferry_coll *coll = NULL;
    ferry_channel *channel = NULL;
    ferry_region *region = NULL;
    CHECK_REFUSED(ferry_comm_status(parent.comm));
    CHECK_REFUSED(ferry_barrier(parent.comm));
    CHECK_REFUSED(ferry_send(parent.comm, 0, 0, "", 1));
    CHECK_REFUSED(ferry_recv(parent.comm, 0, 0, text, 1, NULL));
    CHECK_REFUSED(ferry_comm_split(parent.comm, 0, 0, NULL, &comm));
    CHECK_REFUSED(ferry_comm_shrink(parent.comm, NULL, 0, NULL, &comm));
    CHECK_REFUSED(ferry_alloc(parent.comm, FERRY_MEMORY_HOST, 1, &memory));
    CHECK_REFUSED(ferry_region_register(parent.comm, text, 1, &region));
    CHECK_REFUSED(ferry_region_query(parent.region, parent.channel, NULL, NULL));
    CHECK_REFUSED(ferry_region_unmap(parent.region, 0));
    CHECK_REFUSED(ferry_channel_open(parent.comm, 0, NULL, &channel));
    CHECK_REFUSED(ferry_channel_status(parent.channel));
    CHECK_REFUSED(ferry_ticket_complete(parent.channel, (ferry_ticket){0}, FERRY_OK));
    CHECK_REFUSED(ferry_counters_query(parent.comm, &(ferry_counters){0}));
    CHECK_REFUSED(ferry_channel_counters_query(parent.channel, &(ferry_channel_counters){0}));
    CHECK_REFUSED(ferry_hang_report(parent.comm, &report));
    CHECK_REFUSED(ferry_trace_write(parent.comm, "/dev/null"));
    CHECK_REFUSED(ferry_transport_status(parent.comm, "shm"));
    CHECK_REFUSED(ferry_provider_query(parent.comm, "shm", 0, &(ferry_provider_info){.status = 0}));
    CHECK_REFUSED(ferry_team_channel_open(parent.team, NULL, &channel));
    CHECK_REFUSED(ferry_team_status(parent.team));
    CHECK_REFUSED(ferry_coll_create(parent.comm, NULL, &coll));
    CHECK_REFUSED(ferry_coll_barrier(parent.coll, NULL));
    CHECK_REFUSED(ferry_coll_send(parent.coll, 0, text, 1, NULL));
    CHECK_REFUSED(ferry_proxy_stop(parent.comm));
}

static void try_ports(void)
{
    const ferry_ref ref = ferry_region_ref(parent.region);
    CHECK_STATUS(ferry_put_inline(&parent.port, ref, 0, 99, 8), FERRY_ERR_PORT);
    CHECK_STATUS(ferry_signal(&parent.port), FERRY_ERR_PORT);
    CHECK_STATUS(ferry_flush(&parent.port), FERRY_ERR_PORT);
    CHECK_STATUS(ferry_wait(&parent.port, 1), FERRY_ERR_PORT);
    CHECK_STATUS(ferry_poll(&parent.port, 1), FERRY_ERR_PORT);
    CHECK_STATUS(ferry_memory_wait(&parent.memory_port, 1), FERRY_ERR_PORT);
}

/* As the destructors of a program's own objects would. */
static void clean_up(void)
{
    CHECK_REFUSED(ferry_channel_close(parent.channel));
    CHECK_REFUSED(ferry_region_release(parent.region));
    CHECK_REFUSED(ferry_coll_destroy(parent.coll));
    CHECK_REFUSED(ferry_coll_wait(parent.coll));
    CHECK_REFUSED(ferry_team_destroy(parent.team));
    CHECK_REFUSED(ferry_comm_abort(parent.comm));
    CHECK_REFUSED(ferry_comm_destroy(parent.comm));
    CHECK_OK(ferry_free(parent.words));
}

static void misuse_and_exit(void *unused)
{
    (void)unused;
    alarm(CHILD_DEADLINE_S);
    try_host_calls();
    try_ports();
    atexit(clean_up);
}

static void fork_a_misusing_child(int rank)
{
    parent.comm = job_join(rank);
    CHECK_OK(ferry_alloc(parent.comm, FERRY_MEMORY_HOST, PAGE, (void **)&parent.words));
    CHECK_OK(ferry_region_share(parent.comm, parent.words, PAGE, &parent.region));
    CHECK_OK(ferry_team_create(parent.comm, PAGE, NULL, &parent.team));
    CHECK_OK(ferry_coll_create(parent.comm, NULL, &parent.coll));
    CHECK_OK(ferry_channel_open(parent.comm, 1 - rank, NULL, &parent.channel));
    CHECK_OK(ferry_memory_channel_open(parent.comm, 1 - rank, NULL, NULL, &parent.memory_channel));
    parent.port = ferry_channel_port(parent.channel);
    parent.memory_port = ferry_memory_channel_port(parent.memory_channel);
    CHECK_OK(ferry_signal(&parent.port));
    CHECK_OK(ferry_flush(&parent.port));
    CHECK_OK(ferry_memory_signal(&parent.memory_port));
    CHECK_OK(ferry_barrier(parent.comm));

    CHECK_EQUAL(test_wait(test_fork(misuse_and_exit, NULL)), 0);

    CHECK_OK(ferry_flush(&parent.port));
    CHECK_OK(ferry_barrier(parent.comm));
    CHECK_OK(ferry_poll(&parent.port, 1));
    CHECK_STATUS(ferry_poll(&parent.port, 1), FERRY_AGAIN);
    CHECK_OK(ferry_memory_wait(&parent.memory_port, 1));
    CHECK_EQUAL(parent.words[0], 0);
    CHECK_OK(ferry_coll_barrier(parent.coll, NULL));
    CHECK_OK(ferry_coll_destroy(parent.coll));
    job_finish(parent.comm, rank);
}

TEST(a_childs_use_of_its_parents_communicator_is_refused)
{
    skip_forks_if_sanitized();
    job_run_processes(2, fork_a_misusing_child);
}

static void share_inherited_memory(void *memory)
{
    ferry_comm *comm = comm_alone();
    ferry_region *region = NULL;
    ferry_view view;
    CHECK_OK(ferry_region_share(comm, memory, PAGE, &region));
    CHECK_OK(ferry_region_map(region, 0, FERRY_SIDE_HOST, &view));
    CHECK_EQUAL(*(const int *)view.base, 7);
    CHECK_OK(ferry_region_unmap(region, 0));
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_OK(ferry_free(memory));
}

/* libibverbs marks registered pages like this on kernels before 5.12. */
TEST(host_memory_from_before_the_fork_works_in_the_childs_job)
{
    void *memory = NULL;
    CHECK_OK(ferry_alloc_on(FERRY_NONE, FERRY_MEMORY_HOST, PAGE, &memory));
    *(int *)memory = 7;
    CHECK(madvise(memory, PAGE, MADV_DONTFORK) == 0);
    CHECK_EQUAL(test_wait(test_fork(share_inherited_memory, memory)), 0);
    CHECK_OK(ferry_free(memory));
}

/* ---- Sockets ---- */

static int count_sockets(void)
{
    int count = 0;
    struct stat about;
    for (int fd = 0; fd < 1024; fd++)
        count += fstat(fd, &about) == 0 && S_ISSOCK(about.st_mode);
    return count;
}

static int own_sockets;

static void check_for_sockets(void *unused)
{
    (void)unused;
    CHECK_EQUAL(count_sockets(), own_sockets);
    _exit(0);
}

static void *fork_until_stopped(void *unused)
{
    while (!stops)
        CHECK_EQUAL(test_wait(test_fork(check_for_sockets, unused)), 0);
    return NULL;
}

static void start_among_forks(int rank)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, fork_until_stopped, NULL) == 0);
    for (int i = 0; i < 5; i++)
        job_finish(job_join(rank), rank);
    stops = true;
    pthread_join(thread, NULL);
}

/* With one node, no socket of the C library's is open even for a moment. */
TEST(a_child_holds_no_socket_at_any_stage_of_a_job)
{
    skip_forks_if_sanitized();
    own_sockets = count_sockets();
    job_run_processes(3, start_among_forks);
}

static void start_as_rank_0(void *id)
{
    ferry_comm *comm = NULL;
    CHECK_EQUAL(count_sockets(), own_sockets);
    CHECK_FAILS(ferry_comm_create_id(id, 0, 1, NULL, &comm), FERRY_ERR_ARGUMENT, "ferry_id_create_anywhere");
}

TEST(an_id_stays_with_the_process_that_made_it)
{
    ferry_id id;
    ferry_comm *comm = NULL;
    own_sockets = count_sockets();
    CHECK_OK(ferry_id_create(NULL, &id));
    CHECK_EQUAL(test_wait(test_fork(start_as_rank_0, &id)), 0);
    CHECK_OK(ferry_comm_create_id(&id, 0, 1, NULL, &comm));
    job_finish(comm, 0);
}

/* ---- Traces ---- */

/* Not test_fork(), which would flush the buffers first. */
static void *fork_and_exit_until_stopped(void *unused)
{
    while (!stops) {
        const pid_t child = fork();
        if (child == 0)
            exit(0);
        CHECK_EQUAL(test_wait(child), 0);
    }
    return unused;
}

TEST(a_childs_exit_adds_nothing_to_a_trace_that_is_being_written)
{
    enum { WRITES = 10, RANGES = 2000 };
    pthread_t thread;
    skip_forks_if_sanitized();
    enter_new_folder();
    ferry_comm *comm = comm_alone();
    CHECK_OK(ferry_observe(comm, FERRY_OBSERVE_TRACE));
    CHECK(pthread_create(&thread, NULL, fork_and_exit_until_stopped, NULL) == 0);
    for (int i = 0; i < WRITES; i++) {
        for (int j = 0; j < RANGES; j++) {
            const ferry_range range = ferry_range_begin(comm, "counted");
            ferry_range_end(&range);
        }
        CHECK_OK(ferry_trace_write(comm, "trace.json"));
    }
    stops = true;
    pthread_join(thread, NULL);
    CHECK_EQUAL(occurrences(read_only_file("trace.json"), "\"counted\""), WRITES * RANGES);
    CHECK_OK(ferry_comm_destroy(comm));
}
