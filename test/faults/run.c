/* Runs a scenario once, with one fault, and checks the rules that every failure must keep. */
#include "test/faults/run.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "test/faults/scenarios.h"

/* What ferry_last_error() holds before each step. */
#define STALE "comm is NULL"

struct result {
    int status;
    char reason[400];
};

/* Shared by the sweep and the ranks. */
struct shared_state {
    struct plan plan;
    pthread_barrier_t barrier;
    char buffers[2][MOST_RANKS][GATHER_BYTES];
    struct resource_counts resources[MOST_RANKS];
    atomic_bool has_failed, has_lost_a_socket, has_failed_a_transfer;
};

_Thread_local int this_node;

static struct shared_state *shared;
static const struct scenario *scenario;
static int victim;
static uint64_t timeout_ms;
static _Thread_local uint64_t step_began_ms;

/* ---- Steps ---- */

/* The two sets of buffers alternate, so one barrier is enough. */
void ranks_gather(struct rank *rank, const void *mine, void *all, size_t bytes)
{
    char(*buffers)[GATHER_BYTES] = shared->buffers[rank->gathers++ % 2];
    CHECK(bytes <= GATHER_BYTES);
    memcpy(buffers[rank->id], mine, bytes);
    pthread_barrier_wait(&shared->barrier);
    for (int other = 0; other < rank->size; other++)
        memcpy((char *)all + (size_t)other * bytes, buffers[other], bytes);
}

#define REQUIRE(condition, text, problem) \
    ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, "%s %s", text, problem))

void step_begin(void)
{
    ferry_comm_rank(NULL);
    step_began_ms = test_now_ms();
}

static void check_failure(const struct rank *rank, const char *text, const struct result *results,
                          enum step_kind kind)
{
    const struct fault *fault = &shared->plan.fault;
    bool names_cause = false;
    bool fails_on_all = true;
    REQUIRE(shared->plan.was_injected, text, "failed before the fault");
    REQUIRE(rank->pass == 0, text, "failed after the fault was over");
    for (const struct result *result = results; result < results + rank->size; result++) {
        fails_on_all &= result->status != FERRY_OK;
        names_cause |= strstr(result->reason, fault->site.cause) || strstr(result->reason, "out of memory");
        shared->has_lost_a_socket |= result->status == FERRY_ERR_PEER_GONE;
    }
    shared->has_failed_a_transfer |= kind == STEP_TRANSFER;
    REQUIRE(names_cause || rank->has_failed, text, "failed, and no rank named the cause");
    /* The last message of an agreement can be lost with its socket. */
    REQUIRE(kind != STEP_TOGETHER || fails_on_all || shared->has_lost_a_socket, text,
            "failed on only some ranks");
}

void step_end(struct rank *rank, const char *text, int status, enum step_kind kind)
{
    struct result own = {status, ""};
    struct result results[MOST_RANKS];
    bool has_failed = false;
    if (status != FERRY_OK) {
        snprintf(own.reason, sizeof(own.reason), "%s", ferry_last_error());
        fprintf(stderr, "rank %d: %s gave %s: %s\n", rank->id, text, ferry_status_name(status), own.reason);
        REQUIRE(status < FERRY_AGAIN && own.reason[0] && strcmp(own.reason, STALE) != 0, text,
                "gave no reason");
        REQUIRE(status != FERRY_ERR_ARGUMENT, text, "blamed its arguments");
    }
    REQUIRE(status != FERRY_ERR_TIMEOUT && test_now_ms() - step_began_ms < timeout_ms, text,
            "waited for the deadline");
    ranks_gather(rank, &own, results, sizeof(own));
    for (int other = 0; other < rank->size; other++)
        has_failed |= results[other].status != FERRY_OK;
    if (has_failed && rank->id == 0) {
        check_failure(rank, text, results, kind);
        shared->has_failed = true;
    }
    rank->has_failed |= has_failed;
}

/* ---- A rank ---- */

static void sync_ranks(struct rank *rank)
{
    char nothing[1] = "";
    ranks_gather(rank, nothing, nothing, 0);
}

static void arm(struct rank *rank, bool is_armed)
{
    if (rank->id == victim)
        injector_arm(is_armed);
    sync_ranks(rank);
}

static void next_pass(struct rank *rank)
{
    rank->pass++;
    if (rank->id == 0)
        fprintf(stderr, "pass %u begins\n", rank->pass);
    rank->has_failed = false;
}

/* Once the fault is over the communicator must work as before, unless it has lost a socket. */
static void try_again(struct rank *rank)
{
    const struct fault *fault = &shared->plan.fault;
    sync_ranks(rank);
    if (!rank->has_failed || shared->has_lost_a_socket || shared->has_failed_a_transfer || fault->lasts ||
        fault->site.kind == FAULT_OF_SOCKET)
        return;
    next_pass(rank);
    scenario->body(rank);
}

static void run_scenario(struct rank *rank, bool with_fault)
{
    arm(rank, with_fault && scenario->start);
    (scenario->start ? scenario->start : start_from_allgather)(rank);
    if (!rank->has_failed) {
        arm(rank, with_fault);
        scenario->body(rank);
        try_again(rank);
    }
    UNDO(rank, ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

static void *be_rank(void *argument)
{
    struct rank *rank = argument;
    is_victim = rank->id == victim;
    this_node = scenario->on_own_nodes ? rank->id : 0;
    run_scenario(rank, true);
    next_pass(rank);
    run_scenario(rank, false);
    if (rank->id == 0 || !scenario->as_threads)
        shared->resources[rank->id] = resources_count();
    sync_ranks(rank);
    return NULL;
}

/* ---- The processes ---- */

struct process {
    struct rank *ranks;
    int count;
    int output;
};

/* Counting resources replaces the leak check at exit, which is slow. */
static void run_process(void *argument)
{
    const struct process *process = argument;
    pthread_t threads[MOST_RANKS];
    CHECK(dup2(process->output, STDOUT_FILENO) >= 0 && dup2(process->output, STDERR_FILENO) >= 0);
    alarm((unsigned)(4 * timeout_ms / 1000));
    /* Even a lone rank gets a thread, so that its stacks are the same whoever has forked it. */
    for (int i = 0; i < process->count; i++)
        CHECK_EQUAL(pthread_create(&threads[i], NULL, be_rank, &process->ranks[i]), 0);
    for (int i = 0; i < process->count; i++)
        pthread_join(threads[i], NULL);
    _exit(0);
}

/* The first rank to fail would leave the others at the barrier. */
static bool await_all(pid_t *children, int count, int output)
{
    bool passed = true;
    for (int left = count; left > 0; left--) {
        int status = 0;
        const pid_t ended = wait(&status);
        CHECK(ended > 0);
        if (passed && WIFSIGNALED(status))
            dprintf(output, "a rank ended by a signal: %s\n", strsignal(WTERMSIG(status)));
        passed &= status == 0;
        for (int i = 0; i < count; i++) {
            children[i] = children[i] == ended ? 0 : children[i];
            if (!passed && children[i] > 0)
                kill(children[i], SIGKILL);
        }
    }
    return passed;
}

static bool run_ranks(int output)
{
    const int size = scenario->size;
    const int count = scenario->as_threads ? 1 : size;
    struct rank ranks[MOST_RANKS];
    pid_t children[MOST_RANKS];
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    CHECK_EQUAL(pthread_barrier_init(&shared->barrier, &attributes, (unsigned)size), 0);
    shared->plan.was_injected = shared->has_failed = shared->has_lost_a_socket =
        shared->has_failed_a_transfer = false;
    for (int id = 0; id < size; id++)
        ranks[id] = (struct rank){id, size, (id + 1) % size, (id + size - 1) % size, .comm = NULL};
    for (int i = 0; i < count; i++)
        children[i] = test_fork(run_process, &(struct process){&ranks[i], size / count, output});
    return await_all(children, count, output);
}

static struct resource_counts expected[MOST_RANKS];

static bool check_for_leaks(int output)
{
    bool passed = true;
    for (int id = 0; id < (scenario->as_threads ? 1 : scenario->size); id++)
        for (int resource = 0; resource < RESOURCES; resource++) {
            const long excess = shared->resources[id].of[resource] - expected[id].of[resource];
            if (excess > 0)
                dprintf(output, "rank %d has leaked %s: %ld\n", id, resource_names[resource], excess);
            passed &= excess <= 0;
        }
    return passed;
}

static bool run(void)
{
    char text[4096];
    FILE *output = tmpfile();
    CHECK(output);
    const bool passed =
        run_ranks(fileno(output)) && (shared->plan.is_dry_run || check_for_leaks(fileno(output)));
    rewind(output);
    while (!passed && fgets(text, sizeof(text), output))
        fprintf(stderr, "    %s", text);
    fclose(output);
    return passed;
}

const struct plan *run_dry(const struct scenario *chosen, int chosen_victim)
{
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    timeout_ms = (uint64_t)options.timeout_ms;
    if (!shared)
        shared = test_shared_memory(sizeof(*shared));
    CHECK(chosen->size <= MOST_RANKS);
    scenario = chosen;
    victim = chosen_victim;
    shared->plan.is_dry_run = true;
    shared->plan.site_count = 0;
    injector_set_plan(&shared->plan);
    CHECK(run());
    memcpy(expected, shared->resources, sizeof(expected));
    shared->plan.is_dry_run = false;
    /* Only the records of kernels, which stay loaded, are kept on purpose. */
    for (int id = 0; id < scenario->size; id++) {
        const long *held = expected[id].of;
        CHECK(held[MAPPED_BYTES] == 0 && held[THREADS] == 0 && held[RUNNING_THREADS] == 0 &&
              held[UCX_OBJECTS] == 0 && held[VERBS_OBJECTS] == 0);
        CHECK(held[HEAP_BLOCKS] == 0 || options.gpu != FERRY_NONE);
    }
    return &shared->plan;
}

bool run_with_fault(const struct fault *fault, struct run_result *result)
{
    shared->plan.fault = *fault;
    const bool passed = run();
    *result = (struct run_result){shared->plan.was_injected, shared->has_failed};
    return passed;
}
