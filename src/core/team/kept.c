/*
 * Bindings that outlive their communicator, because a member that it gave up on may still use them. A thread
 * gives them back once the members have let go, and the process's exit waits for that too.
 */
#include <stdlib.h>

#include "base/fork.h"
#include "base/thread.h"
#include "core/bootstrap/holds.h"
#include "core/team/team.h"

struct kept_binding {
    uint64_t object;
    struct ferry_binding binding;
};

struct ferry_kept_bindings {
    int gpu;
    struct ferry_holders holders;
    LIST_ENTRY(ferry_kept_bindings) link;
    uint64_t bytes;
    size_t count;
    struct kept_binding at[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ferry_kept_bindings) waiting; /* under the lock */
static bool is_exiting;                          /* under the lock */
static atomic_uint releasing;                    /* threads that are calling the driver */

FERRY_IN_FORKED_CHILD(forget_bindings)
{
    pthread_mutex_init(&lock, NULL);
    LIST_INIT(&waiting);
    releasing = 0;
}

/* ---- The process's exit ---- */

/* It runs before CUDA's own handlers, beside which no thread may call the driver. */
static void stop_releasing(void)
{
    const uint64_t deadline = ferry_deadline(FERRY_AFTER_ABORT_NS);
    if (!ferry_lock_at_exit(&lock, deadline))
        return;
    is_exiting = true;
    pthread_mutex_unlock(&lock);
    while (releasing > 0 && !ferry_expired(deadline))
        ferry_sleep(FERRY_MS);
}

static void install_exit_handler(void)
{
    atexit(stop_releasing);
}

/* It runs after the destructor that ends this process's own holds, for which the members may be waiting. */
__attribute__((destructor(200))) static void await_members_at_exit(void)
{
    bool is_safe = true;
    if (!ferry_lock_at_exit(&lock, ferry_deadline(FERRY_AFTER_ABORT_NS)))
        return;
    for (const struct ferry_kept_bindings *kept = LIST_FIRST(&waiting); kept; kept = LIST_NEXT(kept, link))
        is_safe &= ferry_holders_await(&kept->holders, ferry_holds_exit_deadline(kept->holders.timeout_ns));
    pthread_mutex_unlock(&lock);
    if (!is_safe)
        ferry_holds_warn_of_exit();
}

/* ---- Giving them back ---- */

static bool is_last_in_object(const struct ferry_kept_bindings *kept, size_t index)
{
    for (size_t i = index + 1; i < kept->count; i++)
        if (kept->at[i].object == kept->at[index].object)
            return false;
    return true;
}

static void *release_when_safe(void *argument)
{
    struct ferry_kept_bindings *kept = argument;
    ferry_holders_await(&kept->holders, FERRY_FOREVER);
    pthread_mutex_lock(&lock);
    LIST_REMOVE(kept, link);
    const bool releases = !is_exiting;
    releasing++;
    pthread_mutex_unlock(&lock);
    ferry_holders_close(&kept->holders);
    for (size_t i = 0; i < kept->count && releases; i++) {
        ferry_gpu_multicast_unbind(kept->gpu, kept->at[i].object, &kept->at[i].binding);
        if (is_last_in_object(kept, i))
            ferry_gpu_release_handle(kept->gpu, kept->at[i].object);
    }
    free(kept);
    releasing--;
    return NULL;
}

/* ---- Keeping them ---- */

void ferry_team_keep_bindings(ferry_team *team, uint64_t object)
{
    const struct ferry_team_multicast *multicast = &team->multicast;
    struct ferry_teams *teams = team->comm->teams;
    const bool is_first = !teams->kept;
    const size_t count = (is_first ? 0 : teams->kept->count) + multicast->bound;
    struct ferry_kept_bindings *kept = realloc(teams->kept, sizeof(*kept) + count * sizeof(kept->at[0]));
    if (!kept) {
        teams->must_leak_bindings = true;
        return;
    }
    if (is_first)
        *kept = (struct ferry_kept_bindings){.gpu = team->comm->gpu};
    for (size_t i = 0; i < multicast->bound; i++) {
        struct ferry_binding binding = multicast->bindings[i];
        binding.offset += multicast->offset;
        kept->at[kept->count++] = (struct kept_binding){object, binding};
        kept->bytes += binding.bytes;
    }
    teams->kept = kept;
}

void ferry_teams_hand_over_bindings(ferry_comm *comm)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct ferry_kept_bindings *kept = comm->teams->kept;
    pthread_t thread;
    if (!kept && !comm->teams->must_leak_bindings)
        return;
    /* With a binding missing from the list, releasing its object could unbind it. */
    if (!kept || comm->teams->must_leak_bindings ||
        ferry_oob_take_holders(comm->oob, &kept->holders) != FERRY_OK) {
        ferry_log(FERRY_LOG_WARN,
                  "out of memory, so a team stays bound for multicast until this process exits");
        free(kept);
        return;
    }
    const uint64_t bytes = kept->bytes;
    ferry_log(FERRY_LOG_INFO,
              "%zu bytes stay bound for multicast until the other members have destroyed their teams",
              (size_t)bytes);
    pthread_once(&once, install_exit_handler);
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&waiting, kept, link);
    pthread_mutex_unlock(&lock);
    if (ferry_thread_start(&thread, "ferry-unbind", release_when_safe, kept) == FERRY_OK)
        pthread_detach(thread);
    else
        ferry_log(FERRY_LOG_WARN, "%zu bytes stay bound for multicast until this process exits: %s",
                  (size_t)bytes, ferry_last_error());
}
