#include "base/fork.h"

#include <stdatomic.h>

#include "base/clock.h"

/* A fork holds it, so that no section begins meanwhile. */
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint sections;
static _Thread_local unsigned own_sections;

void ferry_forks_block(void)
{
    pthread_mutex_lock(&gate);
    sections++;
    own_sections++;
    pthread_mutex_unlock(&gate);
}

void ferry_forks_unblock(void)
{
    own_sections--;
    sections--;
}

/* A library that forks within a section does not wait, since it may be what the others are waiting for. */
static void await_sections(void)
{
    pthread_mutex_lock(&gate);
    const uint64_t deadline = ferry_deadline(FERRY_FORK_WAIT_S * FERRY_SECOND);
    while (own_sections == 0 && sections > 0 && !ferry_expired(deadline))
        ferry_sleep(FERRY_MS);
}

static void open_gate(void)
{
    pthread_mutex_unlock(&gate);
}

static void open_gate_in_child(void)
{
    sections = own_sections;
    open_gate();
}

/* It waits before the other handlers take their locks, which a section may need. */
__attribute__((constructor(FERRY_AT_FORK_PRIORITY + 1))) static void at_fork(void)
{
    pthread_atfork(await_sections, open_gate, open_gate_in_child);
}
