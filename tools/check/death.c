/*
 * The test of a member's death. Each rank forks a member, and those form a team of their own, so the launcher
 * sees no rank die and a member that loses its CUDA context cannot spoil the report.
 */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ferry/team.h>

#include "harness/launch.h"
#include "tools/check/check.h"
#include "tools/check/team_kernel.h"

/* The driver may clean up after a process some time after its end. */
enum { ACCESSES_AFTER_DEATH = 20, PAUSE_US = 50000 };

/* How many of the member's own deadlines a stage may take. */
enum { STAGE_DEADLINES = 3 };

enum stage { MAKE_ID, JOIN, ACCESS, ACCESS_AFTER_DEATH, LEAVE };

/* From a rank to its member. */
struct order {
    enum stage stage;
    int rank, size;
    ferry_id id;
};

/* And back. */
struct answer {
    char failure[TEXT_BYTES];
    ferry_id id;
    bool has_multicast;
    char reason[400]; /* for not having it */
};

/* ---- The member ---- */

struct member {
    ferry_options options;
    ferry_comm *comm;
    ferry_team *team;
    ferry_team_info info;
    bool on_gpu;
    int *status; /* in host memory that kernels reach */
    uint32_t stamp;
    struct answer answer;
};

static bool must(struct member *self, int status, const char *doing)
{
    if (status != FERRY_OK)
        snprintf(self->answer.failure, TEXT_BYTES, "%s: %s", doing, ferry_last_error());
    return status == FERRY_OK;
}

static void join(struct member *self, const struct order *order)
{
    ferry_rank_info info;
    void *status = NULL;
    if (!must(self, ferry_comm_create_id(&order->id, order->rank, order->size, &self->options, &self->comm),
              "starting") ||
        !must(self, ferry_rank_query(self->comm, order->rank, &info), "starting") ||
        !must(self, ferry_alloc(self->comm, FERRY_MEMORY_HOST, sizeof(int), &status), "allocating") ||
        !must(self,
              ferry_team_create(self->comm, (size_t)order->size * sizeof(ferry_vector), NULL, &self->team),
              "making a team") ||
        !must(self, ferry_team_query(self->team, &self->info), "making a team"))
        return;
    self->status = status;
    self->on_gpu = info.gpu >= 0;
    self->answer.has_multicast = self->info.multicast != NULL;
    snprintf(self->answer.reason, sizeof(self->answer.reason), "%.399s", self->info.reason);
    if (!self->info.is_mapped)
        snprintf(self->answer.failure, TEXT_BYTES, "the ranks cannot map each other's memory: %s",
                 self->answer.reason);
}

/* A kernel that faults ends the process, with CUDA's reason on the standard error. */
static void access_team(struct member *self)
{
    const struct stamp_all_arguments in = {ferry_team_port_of(self->team), ++self->stamp, self->status};
    uint32_t found = 0;
    launch_run(&stamp_all_kernel, (struct shape){self->on_gpu, 1, 1}, &in);
    harness_copy(self->on_gpu, &found, (ferry_vector *)self->info.buffer + self->info.member, sizeof(found));
    if (*self->status != FERRY_OK)
        snprintf(self->answer.failure, TEXT_BYTES, "a kernel call gave %s", ferry_status_name(*self->status));
    else if (found != in.stamp)
        snprintf(self->answer.failure, TEXT_BYTES, "a store to all members did not reach its own buffer");
}

static void access_after_death(struct member *self)
{
    for (int i = 0; i < ACCESSES_AFTER_DEATH && !self->answer.failure[0]; i++) {
        usleep(PAUSE_US);
        access_team(self);
    }
}

__attribute__((noreturn)) static void serve(const ferry_options *options, int socket)
{
    struct member self = {.options = *options};
    struct order order;
    while (recv(socket, &order, sizeof(order), 0) == sizeof(order)) {
        if (order.stage == MAKE_ID)
            must(&self, ferry_id_create(options, &self.answer.id), "making an id");
        else if (order.stage == JOIN)
            join(&self, &order);
        else if (order.stage == ACCESS && self.status)
            access_team(&self);
        else if (order.stage == ACCESS_AFTER_DEATH && self.status)
            access_after_death(&self);
        else if (order.stage == LEAVE)
            must(&self, ferry_comm_destroy(self.comm), "destroying its communicator");
        if (send(socket, &self.answer, sizeof(self.answer), MSG_NOSIGNAL) < 0)
            break;
    }
    _exit(0);
}

struct member_process start_member(const ferry_options *options)
{
    const pid_t parent = getpid();
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return (struct member_process){0, -1, errno};
    const pid_t child = fork();
    const int error = errno;
    close(ends[child == 0 ? 0 : 1]);
    if (child > 0)
        return (struct member_process){child, ends[0], 0};
    if (child < 0) {
        close(ends[0]);
        return (struct member_process){0, -1, error};
    }
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(1);
    serve(options, ends[1]);
}

/* ---- The rank ---- */

struct death_test {
    const struct check *check;
    struct member_process process;
    struct order order;
    struct answer own, *all;
};

/* Returns its wait status. Until this reaps it, its id cannot be another process's. */
static int kill_member(struct member_process *process)
{
    int status = 0;
    if (process->id <= 0)
        return status;
    kill(process->id, SIGKILL);
    while (waitpid(process->id, &status, 0) < 0 && errno == EINTR)
        continue;
    close(process->socket);
    process->id = 0;
    return status;
}

static void give_order(struct death_test *test)
{
    const int64_t deadline_ms = test->check->options.timeout_ms;
    const bool has_limit = deadline_ms > 0 && deadline_ms < INT32_MAX / STAGE_DEADLINES;
    struct pollfd answer = {test->process.socket, POLLIN, 0};
    send(answer.fd, &test->order, sizeof(test->order), MSG_NOSIGNAL); /* its end shows below */
    const bool is_late = poll(&answer, 1, has_limit ? (int)deadline_ms * STAGE_DEADLINES : -1) == 0;
    if (!is_late && recv(answer.fd, &test->own, sizeof(test->own), 0) == sizeof(test->own))
        return;
    const int status = kill_member(&test->process);
    if (is_late)
        snprintf(test->own.failure, TEXT_BYTES, "its process hung, and was killed");
    else if (WIFEXITED(status))
        snprintf(test->own.failure, TEXT_BYTES, "a CUDA call failed; its reason is on the standard error");
    else
        snprintf(test->own.failure, TEXT_BYTES, "its process ended by signal %d", WTERMSIG(status));
}

/* Collective. Returns how many ranks have failed so far. */
static int count_failures(struct death_test *test)
{
    int failures = 0;
    if (ferry_allgather(test->check->control, &test->own, test->all, sizeof(test->own)) != FERRY_OK)
        snprintf(test->all[0].failure, TEXT_BYTES, "waiting for the others: %s", ferry_last_error());
    for (int rank = 0; rank < test->check->size; rank++)
        failures += test->all[rank].failure[0] != '\0';
    return failures;
}

static int run_stage(struct death_test *test, enum stage stage)
{
    test->order.stage = stage;
    if (test->process.id > 0 && (stage != MAKE_ID || test->check->rank == 0))
        give_order(test);
    return count_failures(test);
}

static bool form_team(struct death_test *test)
{
    if (run_stage(test, MAKE_ID) > 0)
        return false;
    test->order.id = test->all[0].id;
    return run_stage(test, JOIN) == 0 && run_stage(test, ACCESS) == 0;
}

static void print_result(const struct death_test *test, bool has_killed, int failures)
{
    const int victim = test->order.size - 1;
    const bool has_multicast = test->all[0].has_multicast;
    if (!has_killed)
        printf("death: FAILED: not tested, because the team did not work even before the kill\n");
    else if (failures > 0)
        printf("death: FAILED: %d of %d survivors did not get past a member's death, %s NVLink multicast\n",
               failures, victim, has_multicast ? "with" : "without");
    else
        printf("death: passed: all %d survivors got past a member's death, %s\n", victim,
               has_multicast ? "with NVLink multicast" : "but NVLink multicast was not used");
    if (has_killed)
        printf("  ranks 0 to %d each started a member of a team, and rank %d killed its own\n", victim,
               victim);
    if (has_killed && !has_multicast)
        printf("  no multicast, because: %s\n", test->all[0].reason);
    for (int rank = 0, shown = 0; rank < test->check->size; rank++)
        if (test->all[rank].failure[0] && shown++ < MOST_FAILURES)
            printf("  the member of rank %d: %s\n", rank, test->all[rank].failure);
    if (has_killed && failures > 0 && has_multicast)
        printf("  On these machines, a job that must survive a rank's death needs FERRY_MULTICAST=no.\n");
}

bool check_death(const struct check *check, struct member_process process)
{
    const int size = check->size < MOST_FOR_ALL_PAIRS ? check->size : MOST_FOR_ALL_PAIRS;
    struct death_test test = {check, process, .order = {.rank = check->rank, .size = size},
                              .all = harness_alloc((size_t)check->size, sizeof(*test.all))};
    int failures = 0;
    if (check->rank >= size)
        kill_member(&test.process);
    else if (process.id == 0)
        snprintf(test.own.failure, TEXT_BYTES, "it cannot be started: %s", strerror(process.error));
    const bool has_team = form_team(&test);
    if (has_team && check->rank == size - 1)
        kill_member(&test.process);
    /* No survivor goes on before the victim has ended. */
    if (has_team && (failures = count_failures(&test)) == 0 &&
        (failures = run_stage(&test, ACCESS_AFTER_DEATH)) == 0)
        failures = run_stage(&test, LEAVE);
    kill_member(&test.process);
    if (check->rank == 0)
        print_result(&test, has_team, failures);
    free(test.all);
    return has_team && failures == 0;
}
