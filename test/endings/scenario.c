/* Runs a scenario's ranks, kills or stops the victim, and checks that the survivors recover. */
#include "test/endings/scenario.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_RANKS = 8, PART_BYTES = 8192, SETTLE_MS = 60, MESSAGE = 4096 };

struct scenario scenario;

struct test_barrier {
    atomic_int arrivals;
};

/* Shared by the ranks and the case's process. */
static struct shared_state {
    struct test_barrier of_all, of_survivors;
    atomic_int ready, returned;
    atomic_bool is_victim_stopped;
    _Atomic uint64_t killed_ns;
    ferry_id id;
    char parts[MOST_RANKS][PART_BYTES];
} * shared;

static void (*rank_body)(struct rank *);

static int survivor_count(void)
{
    return scenario.size - (scenario.fault != NO_FAULT);
}

static bool is_victim(int id)
{
    return scenario.fault != NO_FAULT && id == scenario.victim;
}

static void barrier_wait(struct test_barrier *state, int count)
{
    const int goal = (state->arrivals++ / count + 1) * count;
    while (state->arrivals < goal)
        usleep(500);
}

void survivors_barrier(void)
{
    barrier_wait(&shared->of_survivors, survivor_count());
}

int scenario_allgather(void *rank, const void *mine, void *all, size_t bytes)
{
    CHECK(bytes <= PART_BYTES);
    memcpy(shared->parts[((struct rank *)rank)->id], mine, bytes);
    barrier_wait(&shared->of_all, scenario.size);
    for (int id = 0; id < scenario.size; id++)
        memcpy((char *)all + (size_t)id * bytes, shared->parts[id], bytes);
    barrier_wait(&shared->of_all, scenario.size);
    return 0;
}

int next_survivor(const struct rank *rank)
{
    return is_victim(rank->peer) ? (rank->peer + 1) % scenario.size : rank->peer;
}

enum ferry_side producers_side(void)
{
    return suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
}

/* ---- The victim's fault ---- */

static bool is_due(void)
{
    return (scenario.fault == KILLED ? shared->ready : shared->returned) == survivor_count();
}

bool inject_fault(struct rank *rank)
{
    return inject_fault_with_coll(rank, NULL);
}

bool inject_fault_with_coll(struct rank *rank, ferry_coll *coll)
{
    barrier_wait(&shared->of_all, scenario.size);
    if (!is_victim(rank->id)) {
        while (scenario.fault != NO_FAULT && !shared->is_victim_stopped)
            usleep(500);
        return false;
    }
    if (suite.processes)
        raise(SIGSTOP);
    shared->is_victim_stopped = true;
    while (shared->killed_ns == 0)
        usleep(500);
    CHECK_OK(ferry_comm_abort(rank->comm));
    CHECK(ferry_coll_destroy(coll) != FERRY_ERR_TIMEOUT);
    ferry_comm_destroy(rank->comm);
    rank->comm = NULL;
    return true;
}

void survivor_is_ready(void)
{
    shared->ready++;
}

uint64_t killed_at_ns(void)
{
    while (shared->killed_ns == 0)
        usleep(500);
    return shared->killed_ns;
}

/* ---- Checks ---- */

void check_names_victim(const char *what)
{
    char before_space[16], before_comma[16];
    snprintf(before_space, sizeof(before_space), "rank %d ", scenario.victim);
    snprintf(before_comma, sizeof(before_comma), "rank %d,", scenario.victim);
    if (!strstr(ferry_last_error(), before_space) && !strstr(ferry_last_error(), before_comma))
        test_fail(__FILE__, __LINE__, "%s said \"%s\", and not rank %d", what, ferry_last_error(),
                  scenario.victim);
}

void check_delay(const struct rank *rank, const char *what, uint64_t from_ns, uint64_t to_ns,
                 uint64_t most_ms)
{
    const double ms = (double)(int64_t)(to_ns - from_ns) / 1e6;
    printf("# rank %d: %s after %.1f ms\n", rank->id, what, ms);
    fflush(stdout);
    CHECK(ms >= 0);
    CHECK(ms <= (double)most_ms * (suite.is_slow_machine ? 5 : 1));
}

/* ---- Starting again ---- */

static void pass_data_round(ferry_comm *comm, int id)
{
    const int size = survivor_count();
    const int before = (id + size - 1) % size;
    const struct rank rank = {comm, id, size, (id + 1) % size, 1};
    CHECK_EQUAL(ferry_comm_rank(comm), id);
    CHECK_EQUAL(ferry_comm_size(comm), size);
    const struct buffer data = share_data(&rank, 2 * MESSAGE);
    ferry_channel *out = open_to(&rank, rank.peer);
    ferry_channel *in = before == rank.peer ? out : open_to(&rank, before);
    fill(data.base, MESSAGE, 1 + (uint64_t)id);
    CHECK_OK(take_step(&rank, out, (struct step){PUT_SIGNAL, data.ref, data.ref, MESSAGE, .bytes = MESSAGE},
                       NULL));
    CHECK_OK(take_step(&rank, in, (struct step){WAIT, .value = 1}, NULL));
    CHECK(holds(data.base + MESSAGE, MESSAGE, 1 + (uint64_t)before, 0));
    barrier(&rank);
    CHECK_OK(ferry_comm_destroy(comm));
}

static ferry_comm *join(int id, int size, const ferry_options *options, struct test_barrier *state)
{
    ferry_comm *comm = NULL;
    if (id == 0)
        CHECK_OK(ferry_id_create(options, &shared->id));
    barrier_wait(state, size);
    CHECK_OK(ferry_comm_create_id(&shared->id, id, size, options, &comm));
    return comm;
}

/* A peer that is only stopped may yet write, and the destroy says so. */
static void destroy_after_abort(struct rank *rank)
{
    const uint64_t began_ns = ferry_now_ns();
    CHECK_STATUS(ferry_comm_destroy(rank->comm), scenario.fault == STOPPED ? FERRY_ERR_TIMEOUT : FERRY_OK);
    check_delay(rank, "the destroy returned", began_ns, ferry_now_ns(), 2000 + MARGIN_MS);
    rank->comm = NULL;
}

void check_recovery(struct rank *rank)
{
    const ferry_options options = suite_options();
    const int id = rank->id - (scenario.fault != NO_FAULT && rank->id > scenario.victim);
    const bool must_exclude = scenario.fault == STOPPED || (scenario.fault == KILLED && !suite.processes);
    ferry_comm *comm = NULL;
    survivors_barrier();
    if (rank->comm) {
        CHECK_OK(ferry_comm_abort(rank->comm));
        CHECK_OK(ferry_comm_shrink(rank->comm, &scenario.victim, must_exclude, &options, &comm));
        destroy_after_abort(rank);
        pass_data_round(comm, id);
    }
    pass_data_round(join(id, survivor_count(), &options, &shared->of_survivors), id);
}

/* ---- Running them ---- */

static void run_rank(void *argument)
{
    struct rank *rank = argument;
    if (!scenario.starts_by_itself)
        rank->comm = join(rank->id, scenario.size, &scenario.options, &shared->of_all);
    rank_body(rank);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    free_allocations();
    shared->returned += !is_victim(rank->id);
}

static void *run_thread(void *rank)
{
    run_rank(rank);
    return NULL;
}

static void run_threads(struct rank *ranks)
{
    pthread_t threads[MOST_RANKS] = {0};
    for (int id = 0; id < scenario.size; id++)
        CHECK(pthread_create(&threads[id], NULL, run_thread, &ranks[id]) == 0);
    while (scenario.fault != NO_FAULT && !is_due())
        usleep(500);
    test_sleep_ms(SETTLE_MS);
    shared->killed_ns = ferry_now_ns();
    for (int id = 0; id < scenario.size; id++)
        CHECK(pthread_join(threads[id], NULL) == 0);
}

/* The first rank to fail ends the case, and the others with it. */
static void run_processes(struct rank *ranks)
{
    pid_t victim = 0;
    for (int id = 0; id < scenario.size; id++) {
        const pid_t process = test_fork(run_rank, &ranks[id]);
        victim = is_victim(id) ? process : victim;
    }
    for (int left = scenario.size; left > 0; usleep(500)) {
        int status = 0;
        if (victim != 0 && shared->is_victim_stopped && shared->killed_ns == 0 && is_due()) {
            test_sleep_ms(scenario.fault == KILLED ? SETTLE_MS : 0);
            shared->killed_ns = ferry_now_ns();
            CHECK(kill(victim, SIGKILL) == 0);
        }
        const pid_t process = waitpid(-1, &status, WNOHANG | WUNTRACED);
        if (process > 0 && WIFSTOPPED(status)) {
            shared->is_victim_stopped |= process == victim;
        } else if (process > 0) {
            CHECK_EQUAL(status, process == victim ? SIGKILL : 0);
            left--;
        }
    }
}

void scenario_run(void (*body)(struct rank *))
{
    struct rank ranks[MOST_RANKS];
    CHECK(scenario.size <= MOST_RANKS);
    if (scenario.fault == STOPPED && !suite.processes)
        test_skip("a thread cannot be stopped");
    shared = test_shared_memory(sizeof(*shared));
    rank_body = body;
    for (int id = 0; id < scenario.size; id++)
        ranks[id] = (struct rank){.id = id, .size = scenario.size, .peer = (id + 1) % scenario.size};
    (suite.processes ? run_processes : run_threads)(ranks);
    munmap(shared, sizeof(*shared));
}
