#include "test/faults/run.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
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
struct board {
    struct plan plan;
    pthread_barrier_t barrier;
    char notes[2][MOST_RANKS][NOTE_BYTES];
    struct census censuses[MOST_RANKS];
    atomic_bool has_failed, has_lost_a_line, has_failed_to_move;
};

_Thread_local int this_node;

static struct board *board;
static const struct scenario *scenario;
static int victim;
static uint64_t timeout_ms;
static _Thread_local uint64_t step_began_ms;

/* ---- Steps ---- */

/* The two sets of notes take turns, so one barrier is enough. */
void ranks_gather(struct rank *rank, const void *mine, void *all, size_t bytes)
{
    char(*notes)[NOTE_BYTES] = board->notes[rank->meetings++ % 2];
    CHECK(bytes <= NOTE_BYTES);
    memcpy(notes[rank->id], mine, bytes);
    pthread_barrier_wait(&board->barrier);
    for (int other = 0; other < rank->size; other++)
        memcpy((char *)all + (size_t)other * bytes, notes[other], bytes);
}

#define REQUIRE(condition, text, complaint) \
    ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, "%s %s", text, complaint))

void step_begin(void)
{
    ferry_comm_rank(NULL);
    step_began_ms = test_now_ms();
}

static void judge_failure(const struct rank *rank, const char *text, const struct result *results,
                          enum step_kind kind)
{
    const struct fault *fault = &board->plan.fault;
    bool names_cause = false;
    bool fails_on_all = true;
    REQUIRE(board->plan.has_struck, text, "failed before the fault");
    REQUIRE(rank->pass == 0, text, "failed after the fault was over");
    for (const struct result *result = results; result < results + rank->size; result++) {
        fails_on_all &= result->status != FERRY_OK;
        names_cause |= strstr(result->reason, fault->site.cause) || strstr(result->reason, "out of memory");
        board->has_lost_a_line |= result->status == FERRY_ERR_PEER_GONE;
    }
    board->has_failed_to_move |= kind == STEP_MOVES;
    REQUIRE(names_cause || rank->has_failed, text, "failed, and no rank named the cause");
    /* The last word of a vote can be lost with its line. */
    REQUIRE(kind != STEP_TOGETHER || fails_on_all || board->has_lost_a_line, text,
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
        judge_failure(rank, text, results, kind);
        board->has_failed = true;
    }
    rank->has_failed |= has_failed;
}

/* ---- A rank ---- */

static void meet(struct rank *rank)
{
    char nothing[1] = "";
    ranks_gather(rank, nothing, nothing, 0);
}

static void arm(struct rank *rank, bool is_armed)
{
    if (rank->id == victim)
        injector_arm(is_armed);
    meet(rank);
}

static void next_pass(struct rank *rank)
{
    rank->pass++;
    if (rank->id == 0)
        fprintf(stderr, "pass %u begins\n", rank->pass);
    rank->has_failed = false;
}

/* A shortage that is over leaves the communicator as good as before, unless it has cost a line. */
static void try_again(struct rank *rank)
{
    const struct fault *fault = &board->plan.fault;
    meet(rank);
    if (!rank->has_failed || board->has_lost_a_line || board->has_failed_to_move || fault->lasts ||
        fault->site.kind == FAULT_OF_LINE)
        return;
    next_pass(rank);
    scenario->body(rank);
}

static void live(struct rank *rank, bool with_fault)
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
    live(rank, true);
    next_pass(rank);
    live(rank, false);
    if (rank->id == 0 || !scenario->as_threads)
        board->censuses[rank->id] = census_take();
    meet(rank);
    return NULL;
}

/* ---- The processes ---- */

struct process {
    struct rank *ranks;
    int count;
    int transcript;
};

/* The census stands in for the leak check at exit, which is slow. */
static void run_process(void *argument)
{
    const struct process *process = argument;
    pthread_t threads[MOST_RANKS];
    CHECK(dup2(process->transcript, STDOUT_FILENO) >= 0 && dup2(process->transcript, STDERR_FILENO) >= 0);
    alarm((unsigned)(4 * timeout_ms / 1000));
    /* Even a lone rank gets a thread, so that its stacks are the same whoever has forked it. */
    for (int i = 0; i < process->count; i++)
        CHECK_EQUAL(pthread_create(&threads[i], NULL, be_rank, &process->ranks[i]), 0);
    for (int i = 0; i < process->count; i++)
        pthread_join(threads[i], NULL);
    _exit(0);
}

/* The first that fails would leave the others at the barrier. */
static bool await_all(pid_t *children, int count, int transcript)
{
    bool is_sound = true;
    for (int left = count; left > 0; left--) {
        int status = 0;
        const pid_t ended = wait(&status);
        CHECK(ended > 0);
        if (is_sound && WIFSIGNALED(status))
            dprintf(transcript, "a rank ended by a signal: %s\n", strsignal(WTERMSIG(status)));
        is_sound &= status == 0;
        for (int i = 0; i < count; i++) {
            children[i] = children[i] == ended ? 0 : children[i];
            if (!is_sound && children[i] > 0)
                kill(children[i], SIGKILL);
        }
    }
    return is_sound;
}

static bool run_ranks(int transcript)
{
    const int size = scenario->size;
    const int count = scenario->as_threads ? 1 : size;
    struct rank ranks[MOST_RANKS];
    pid_t children[MOST_RANKS];
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    CHECK_EQUAL(pthread_barrier_init(&board->barrier, &shared, (unsigned)size), 0);
    board->plan.has_struck = board->has_failed = board->has_lost_a_line = board->has_failed_to_move = false;
    for (int id = 0; id < size; id++)
        ranks[id] = (struct rank){id, size, (id + 1) % size, (id + size - 1) % size, .comm = NULL};
    for (int i = 0; i < count; i++)
        children[i] = test_fork(run_process, &(struct process){&ranks[i], size / count, transcript});
    return await_all(children, count, transcript);
}

static struct census expected[MOST_RANKS];

static bool check_censuses(int transcript)
{
    bool is_sound = true;
    for (int id = 0; id < (scenario->as_threads ? 1 : scenario->size); id++)
        for (int holding = 0; holding < HOLDINGS; holding++) {
            const long excess = board->censuses[id].of[holding] - expected[id].of[holding];
            if (excess > 0)
                dprintf(transcript, "rank %d has leaked %s: %ld\n", id, holding_names[holding], excess);
            is_sound &= excess <= 0;
        }
    return is_sound;
}

static bool run(void)
{
    char text[4096];
    FILE *transcript = tmpfile();
    CHECK(transcript);
    const bool is_sound =
        run_ranks(fileno(transcript)) && (board->plan.surveys || check_censuses(fileno(transcript)));
    rewind(transcript);
    while (!is_sound && fgets(text, sizeof(text), transcript))
        fprintf(stderr, "    %s", text);
    fclose(transcript);
    return is_sound;
}

const struct plan *trial_survey(const struct scenario *chosen, int chosen_victim)
{
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    timeout_ms = (uint64_t)options.timeout_ms;
    if (!board)
        board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED && chosen->size <= MOST_RANKS);
    scenario = chosen;
    victim = chosen_victim;
    board->plan.surveys = true;
    board->plan.site_count = 0;
    injector_follow(&board->plan);
    CHECK(run());
    memcpy(expected, board->censuses, sizeof(expected));
    board->plan.surveys = false;
    /* Only the records of kernels, which stay loaded, are kept on purpose. */
    for (int id = 0; id < scenario->size; id++) {
        const long *held = expected[id].of;
        CHECK(held[MAPPED_BYTES] == 0 && held[THREADS] == 0 && held[RUNNING_THREADS] == 0 &&
              held[UCX_OBJECTS] == 0 && held[VERBS_OBJECTS] == 0);
        CHECK(held[HEAP_BLOCKS] == 0 || options.gpu != FERRY_NONE);
    }
    return &board->plan;
}

bool trial_run(const struct fault *fault, struct outcome *outcome)
{
    board->plan.fault = *fault;
    const bool is_sound = run();
    *outcome = (struct outcome){board->plan.has_struck, board->has_failed};
    return is_sound;
}
