/*
 * Rounds in which one rank is killed, stopped or cut off at a random moment. TEST_CHAOS_ROUNDS says how many,
 * and TEST_CHAOS_SEED is the seed of the first; each later one has the next.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "test/endings/chaos/chaos.h"
#include "test/network/installed.h"
#include "test/startup/nodes.h"

/* A survivor may be loading UCX when the victim dies, which takes seconds on a busy machine. */
enum { NODES = 2, HANG_MS = 55000, EXIT_MS = 15000 };

static const char *const fault_names[] = {"killed", "stopped", "cut off"};
static const char *const phase_names[] = {"creating",        "sharing", "opening",    "making a coll",
                                          "exchanging data", "failed",  "recovering", "done"};

static struct shared_state *shared;
static bool has_nodes, has_gpu;
static struct {
    int network, mounts;
} nodes[NODES];

static struct totals {
    unsigned faults[FAULTS], phases[FAILED + 1], shrinks;
    uint64_t checked_bytes, slowest_ms;
} totals;

/* ---- Planning ---- */

static unsigned random_below(uint64_t *state, unsigned choices)
{
    return (unsigned)(scramble(*state += 0x9e3779b97f4a7c15) % choices);
}

/* The faults alternate, so that a few rounds have them all. */
static struct plan make_plan(uint64_t seed)
{
    uint64_t state = scramble(seed);
    struct plan plan = {.seed = seed, .fault = (enum fault)(seed % (has_nodes ? FAULTS : CUT))};
    plan.size = 3 + (int)random_below(&state, MOST_RANKS - 2);
    plan.victim = (int)random_below(&state, (unsigned)plan.size);
    plan.phase = random_below(&state, 2) ? EXCHANGING : (enum phase)random_below(&state, EXCHANGING);
    plan.delay_us = random_below(&state, 64000);
    plan.delay_us >>= plan.phase == EXCHANGING ? random_below(&state, 3) : 2 + random_below(&state, 6);
    plan.pauses_first = plan.phase == EXCHANGING && random_below(&state, 4) == 0;
    plan.comes_back = plan.fault != KILL && random_below(&state, 2);
    plan.cut_nodes = 1 + random_below(&state, 3);
    plan.forces_network = has_nodes && random_below(&state, 4) == 0;
    plan.has_shared_buffers = random_below(&state, 2);
    plan.island_size = 1 + (int)random_below(&state, MOST_RANKS);
    plan.fifo_size = 8 << random_below(&state, 8);
    if (has_gpu) {
        plan.has_gpu = plan.forces_network = true;
        plan.has_shared_buffers = false;
        plan.island_size = 1;
    }
    const int victims_node = has_nodes ? (int)random_below(&state, NODES) : 0;
    for (int rank = 0; rank < plan.size && has_nodes; rank++)
        plan.nodes[rank] = rank == plan.victim ? victims_node
                           : plan.fault == CUT ? 1 - victims_node
                                               : (int)random_below(&state, NODES);
    return plan;
}

static void fail_round(const char *what)
{
    const struct plan *plan = &shared->plan;
    for (int rank = 0; rank < plan->size; rank++)
        fprintf(stderr, "rank %d on node %d is %s\n", rank, plan->nodes[rank],
                phase_names[shared->ranks[rank].phase]);
    test_fail(__FILE__, __LINE__,
              "%s with TEST_CHAOS_SEED=%" PRIu64 ": rank %d is %s %u us after it began %s", what, plan->seed,
              plan->victim, fault_names[plan->fault], plan->delay_us, phase_names[plan->phase]);
}

/* ---- Injecting the fault ---- */

/* A node that has a wrong hardware address for the other loses its packets, and is told nothing. */
static void set_cut(bool is_cut)
{
    for (int node = 0; node < NODES; node++) {
        char command[120];
        snprintf(command, sizeof(command), "exec ip neighbour %s 192.0.2.%d dev wire%d %s",
                 is_cut ? "replace" : "delete", NODES - node, node,
                 is_cut ? "lladdr 02:00:00:00:00:01 nud permanent" : "");
        if (shared->plan.cut_nodes >> node & 1)
            CHECK(setns(nodes[node].network, CLONE_NEWNET) == 0 && system(command) == 0);
    }
}

static void inject_fault(pid_t victim)
{
    const struct plan *plan = &shared->plan;
    usleep(plan->delay_us);
    if (plan->pauses_first) {
        CHECK(kill(victim, SIGSTOP) == 0);
        usleep(plan->delay_us);
        CHECK(kill(victim, SIGCONT) == 0);
        usleep(plan->delay_us);
    }
    const enum phase phase = shared->ranks[plan->victim].phase;
    totals.phases[phase < FAILED ? phase : FAILED]++;
    shared->fault_ms = test_now_ms();
    if (plan->fault == CUT)
        set_cut(true);
    else
        CHECK(kill(victim, plan->fault == KILL ? SIGKILL : SIGSTOP) == 0);
}

static void lift_fault(pid_t victim)
{
    if (shared->plan.fault == CUT)
        set_cut(false);
    else if (shared->plan.fault == STOP)
        CHECK(kill(victim, shared->plan.comes_back ? SIGCONT : SIGKILL) == 0);
}

static bool survivors_have_reached(enum phase phase)
{
    for (int rank = 0; rank < shared->plan.size; rank++)
        if (rank != shared->plan.victim && shared->ranks[rank].phase < phase)
            return false;
    return true;
}

/* A victim that stays cut off has to end by itself too. */
static bool is_time_to_lift(void)
{
    const struct plan *plan = &shared->plan;
    if (plan->comes_back)
        return survivors_have_reached(FAILED);
    return survivors_have_reached(DONE) && (plan->fault != CUT || shared->ranks[plan->victim].phase == DONE);
}

/* ---- A round ---- */

static void run_rank(void *argument)
{
    const int rank = *(int *)argument;
    const int node = shared->plan.nodes[rank];
    if (has_nodes)
        CHECK(setns(nodes[node].network, CLONE_NEWNET) == 0 && setns(nodes[node].mounts, CLONE_NEWNS) == 0);
    chaos_rank(shared, rank);
}

/* Returns whether a rank has ended. The victim is not reaped while it may yet be signalled. */
static bool reap(const pid_t *processes, int rank, bool *has_ended)
{
    const struct plan *plan = &shared->plan;
    const bool is_killed = rank == plan->victim && plan->fault != CUT && !plan->comes_back;
    int status = 0;
    if (has_ended[rank] || waitpid(processes[rank], &status, WNOHANG) <= 0)
        return false;
    if (status != 0 && !(is_killed && status == SIGKILL))
        fail_round(WIFSIGNALED(status) ? "a rank has crashed" : "a rank has failed");
    return has_ended[rank] = true;
}

static void record_round(void)
{
    const struct plan *plan = &shared->plan;
    bool has_shrunk = true;
    for (int rank = 0; rank < plan->size; rank++) {
        const struct rank_state *state = &shared->ranks[rank];
        if (rank == plan->victim)
            continue;
        const uint64_t delay_ms = is_noticed_at_once(plan) ? state->failed_ms - shared->fault_ms : 0;
        if (delay_ms > EXIT_MS)
            fail_round("an exit was noticed late");
        totals.slowest_ms = delay_ms > totals.slowest_ms ? delay_ms : totals.slowest_ms;
        has_shrunk &= state->has_shrunk == YES;
    }
    totals.faults[plan->fault]++;
    totals.shrinks += has_shrunk;
    totals.checked_bytes += shared->checked_bytes;
}

static void run_round(uint64_t seed)
{
    const uint64_t hang_ms = test_now_ms() + HANG_MS;
    pid_t processes[MOST_RANKS];
    bool has_ended[MOST_RANKS] = {false};
    shared = test_shared_memory(sizeof(*shared));
    const struct plan plan = shared->plan = make_plan(seed);
    for (int rank = 0; rank < plan.size; rank++)
        processes[rank] = test_fork(run_rank, &rank);
    bool is_lifted = false;
    for (int left = plan.size; left > 0; usleep(shared->fault_ms == 0 ? 200 : 2000)) {
        if (shared->fault_ms == 0 && shared->has_id[BEFORE_FAULT] &&
            shared->ranks[plan.victim].phase >= plan.phase)
            inject_fault(processes[plan.victim]);
        if (shared->fault_ms != 0 && !is_lifted && (is_lifted = is_time_to_lift()))
            lift_fault(processes[plan.victim]);
        for (int rank = 0; rank < plan.size; rank++)
            if (rank != plan.victim || is_lifted || shared->fault_ms == 0)
                left -= reap(processes, rank, has_ended);
        if (test_now_ms() > hang_ms)
            fail_round("a hang");
    }
    record_round();
    munmap(shared, sizeof(*shared));
}

static uint64_t number_in(const char *variable, uint64_t usual)
{
    const char *text = getenv(variable);
    char *end = NULL;
    const uint64_t number = text ? strtoull(text, &end, 10) : usual;
    if (text && (*end || end == text))
        test_fail(__FILE__, __LINE__, "%s is %s, which is not a number", variable, text);
    return number;
}

static void run_rounds(void)
{
    const uint64_t rounds = number_in("TEST_CHAOS_ROUNDS", has_nodes ? 3 : 2);
    const uint64_t seed = number_in("TEST_CHAOS_SEED", 1);
    for (uint64_t round = 0; round < rounds; round++)
        run_round(seed + round);
    printf("# %" PRIu64 " rounds from seed %" PRIu64 ":", rounds, seed);
    for (enum fault fault = 0; fault < FAULTS; fault++)
        printf(" %u %s;", totals.faults[fault], fault_names[fault]);
    printf("\n# the victim was");
    for (enum phase phase = 0; phase <= FAILED; phase++)
        printf(" %s in %u;", phase_names[phase], totals.phases[phase]);
    printf("\n# %u shrinks, and the rest by a new id; %" PRIu64
           " bytes checked; exits noticed within %" PRIu64 " ms\n",
           totals.shrinks, totals.checked_bytes, totals.slowest_ms);
    CHECK(totals.checked_bytes > 0);
}

TEST(chaos_on_one_node)
{
    run_rounds();
}

static void look_for_gpu(void *unused)
{
    int count = 0;
    (void)unused;
    _exit(ferry_gpu_count(&count) == FERRY_ERR_UNSUPPORTED);
}

STRESS;
TEST(chaos_on_a_gpu_over_tcp)
{
    if (test_wait(test_fork(look_for_gpu, NULL)) == 1)
        test_skip("there is no GPU");
    /* Under MPS, a kill can destroy the survivors' contexts too. */
    unsetenv("CUDA_MPS_PIPE_DIRECTORY");
    setenv("FERRY_GPU", "0", 1);
    has_gpu = true;
    run_rounds();
}

static int open_namespace(pid_t process, const char *kind)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/ns/%s", (int)process, kind);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    CHECK(fd >= 0);
    return fd;
}

/* A process on each node sets up its network. The first then runs the rounds, whose ranks join either. */
static void set_up_node(int node)
{
    const pid_t own = getpid();
    pid_t owners[NODES];
    nodes_enter(node);
    job_allgather(&node, &own, owners, sizeof(own));
    for (int i = 0; i < NODES; i++) {
        nodes[i].network = open_namespace(owners[i], "net");
        nodes[i].mounts = open_namespace(owners[i], "mnt");
    }
    job_sync();
    has_nodes = true;
    if (node == 0)
        run_rounds();
}

STRESS;
TEST(chaos_on_two_nodes_over_tcp)
{
    nodes_run(NODES, set_up_node);
}

STRESS;
TEST(chaos_on_two_nodes_over_ucx)
{
    need_ucx();
    setenv("TEST_NETWORK", "ucx", 1);
    setenv("UCX_TLS", "tcp", 1);
    nodes_run(NODES, set_up_node);
}

STRESS;
TEST(chaos_on_two_nodes_over_libfabric)
{
    need_libfabric();
    setenv("TEST_NETWORK", "libfabric", 1);
    nodes_run(NODES, set_up_node);
}
