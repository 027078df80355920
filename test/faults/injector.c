/* Identifies each call of the library by its stack, and decides whether it fails. */
#include "test/faults/injector.h"

#include <execinfo.h>
#include <pthread.h>
#include <string.h>

#include "test/support/check.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
extern const char __executable_start[], etext[];

_Thread_local bool is_victim;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct plan *plan;
static atomic_bool armed;
static atomic_uint occurrences;
static _Thread_local struct call_site *last_site;

void injector_set_plan(struct plan *shared_plan)
{
    void *frame = NULL;
    plan = shared_plan;
    backtrace(&frame, 1); /* loads the unwinder once for all ranks */
}

void injector_arm(bool is_armed)
{
    armed = is_armed;
}

bool injector_is_in_program(const void *address)
{
    return (uintptr_t)address >= (uintptr_t)__executable_start && (uintptr_t)address < (uintptr_t)etext;
}

static void trace(const void *caller, uint32_t *frames)
{
    void *stack[2 * MOST_FRAMES];
    const int depth = backtrace(stack, 2 * MOST_FRAMES);
    int at = 0;
    while (at < depth && stack[at] != caller)
        at++;
    for (int kept = 0; at < depth && kept < MOST_FRAMES; at++)
        if (injector_is_in_program(stack[at]))
            frames[kept++] = (uint32_t)((uintptr_t)stack[at] - (uintptr_t)__executable_start);
}

static bool is_same(const struct call_site *one, const struct call_site *other)
{
    return memcmp(one->frames, other->frames, sizeof(one->frames)) == 0 &&
           strcmp(one->call, other->call) == 0;
}

static void list(const struct call_site *site)
{
    pthread_mutex_lock(&lock);
    last_site = plan->sites;
    while (last_site < plan->sites + plan->site_count && !is_same(last_site, site))
        last_site++;
    if (last_site == plan->sites + plan->site_count) {
        CHECK(plan->site_count++ < MOST_SITES);
        *last_site = *site;
    }
    last_site->count++;
    pthread_mutex_unlock(&lock);
}

bool injector_should_fail(const char *call, enum fault_kind kind, const char *cause, const void *caller)
{
    if (!is_victim || !armed)
        return false;
    const struct fault *fault = &plan->fault;
    if (plan->was_injected)
        return fault->lasts && kind == FAULT_OF_HEAP;
    if (!plan->is_dry_run && strcmp(call, fault->site.call) != 0)
        return false;
    struct call_site site = {.call = call, .cause = cause, .kind = kind};
    trace(caller, site.frames);
    if (plan->is_dry_run)
        list(&site);
    if (plan->is_dry_run || !is_same(&site, &fault->site) || occurrences++ != fault->occurrence)
        return false;
    plan->was_injected = true;
    return true;
}

void injector_skip_last_site(void)
{
    pthread_mutex_lock(&lock);
    if (last_site && armed)
        last_site->is_skipped = true;
    pthread_mutex_unlock(&lock);
}
