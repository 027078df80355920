#include "base/thread.h"

#include <errno.h>
#include <signal.h>
#include <sys/resource.h>

#include "base/status.h"

enum { POLLS_PER_CLOCK_READ = 64, POLLS_PER_YIELD = 8, EAGER_YIELDS = 64 };

/* Even a thread that should have a core of its own offers it now and then, in case it has not. */
#define YIELD_PERIOD_NS (200 * FERRY_US)

/*
 * A wake-up takes a few microseconds on bare metal and up to 30 in a virtual machine. A sleep lasts 60 times
 * what a wake-up costs, within these bounds, so that polling takes a sixtieth of a core.
 */
#define SHORTEST_SLEEP_NS (250 * FERRY_US)
#define LONGEST_SLEEP_NS (5 * FERRY_MS)
enum { SLEEP_PER_COST = 60, SLEEPS_PER_READING = 16, SLEEPS_IN_SAMPLE = 1024 };

/*
 * The default size follows `ulimit -s`, which may be too small to run in or too large to map. It always has
 * room for the program's thread-local variables, which the C library puts on the stack.
 */
static void size_stack(pthread_attr_t *attributes)
{
    enum { OWN_BYTES = 8 << 20, MOST_OF_DEFAULT = 256 << 20 };
    size_t bytes = 0;
    pthread_attr_getstacksize(attributes, &bytes);
    pthread_attr_setstacksize(attributes, OWN_BYTES + MIN(bytes, MOST_OF_DEFAULT));
}

int ferry_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    /* If one of these were blocked, the kernel would end the process without calling its handler. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    pthread_attr_t attributes;
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < FERRY_COUNT(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_attr_init(&attributes);
    size_stack(&attributes);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const int error = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (error != 0) {
        errno = error;
        return ferry_fail_errno("cannot start the thread %s%s", name,
                                error == EAGAIN ? " (see `ulimit -u` and `ulimit -v`)" : "");
    }
    pthread_setname_np(*thread, name);
    return FERRY_OK;
}

static _Thread_local bool must_not_block;

void ferry_thread_forbid_blocking(void)
{
    must_not_block = true;
}

int ferry_thread_may_block(void)
{
    return must_not_block
               ? ferry_fail(FERRY_ERR_ARGUMENT, "this call may block, so a handler must not make it")
               : FERRY_OK;
}

static _Thread_local struct {
    void (*call)(void *context, bool is_waiting);
    void *context;
} peer_wait_observer;

void ferry_thread_observe_peer_waits(void (*observer)(void *context, bool is_waiting), void *context)
{
    peer_wait_observer.call = observer;
    peer_wait_observer.context = context;
}

void ferry_thread_note_peer_wait(bool is_waiting)
{
    if (peer_wait_observer.call)
        peer_wait_observer.call(peer_wait_observer.context, is_waiting);
}

/* A yield that lets another thread run counts as a context switch, which shows that the core is contended. */
static void check_contention(struct ferry_backoff *backoff, long enough)
{
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage) != 0)
        return;
    backoff->eager_yields = usage.ru_nivcsw - backoff->switches >= enough ? EAGER_YIELDS : 0;
    backoff->switches = usage.ru_nivcsw;
}

static enum ferry_idle_step step_by_the_clock(struct ferry_backoff *backoff)
{
    const uint64_t now = ferry_now_ns();
    if (backoff->polls == POLLS_PER_CLOCK_READ)
        backoff->since_ns = backoff->yielded_ns = now;
    backoff->must_sleep = now - backoff->since_ns >= backoff->config->spin_ns;
    if (now - backoff->yielded_ns < YIELD_PERIOD_NS)
        return FERRY_IDLE_SPIN;
    backoff->yielded_ns = now;
    check_contention(backoff, 1);
    return FERRY_IDLE_YIELD;
}

enum ferry_idle_step ferry_backoff_step(struct ferry_backoff *backoff)
{
    if (backoff->must_sleep)
        return FERRY_IDLE_SLEEP;
    if (++backoff->polls % POLLS_PER_CLOCK_READ == 0)
        return step_by_the_clock(backoff);
    if (backoff->polls % POLLS_PER_YIELD != 0 || !(backoff->config->yields || backoff->eager_yields > 0)) {
        ferry_cpu_pause();
        return FERRY_IDLE_SPIN;
    }
    if (backoff->eager_yields > 0 && --backoff->eager_yields == 0)
        check_contention(backoff, EAGER_YIELDS / 8);
    return FERRY_IDLE_YIELD;
}

static void time_sleeps(struct ferry_backoff *backoff)
{
    const uint64_t used_ns = ferry_clock_ns(CLOCK_THREAD_CPUTIME_ID);
    if (backoff->sleeps > 0) {
        backoff->timed_sleeps += SLEEPS_PER_READING;
        backoff->timed_sleeps_ns += used_ns - backoff->used_ns;
    }
    if (backoff->timed_sleeps == SLEEPS_IN_SAMPLE) {
        backoff->timed_sleeps /= 2;
        backoff->timed_sleeps_ns /= 2;
    }
    backoff->used_ns = used_ns;
}

uint64_t ferry_backoff_sleep_ns(struct ferry_backoff *backoff)
{
    if (backoff->config->sleep_ns > 0)
        return backoff->config->sleep_ns;
    if (backoff->sleeps % SLEEPS_PER_READING == 0)
        time_sleeps(backoff);
    backoff->sleeps++;
    const uint64_t fitting =
        backoff->timed_sleeps > 0 ? SLEEP_PER_COST * backoff->timed_sleeps_ns / backoff->timed_sleeps : 0;
    return MIN(MAX(fitting, SHORTEST_SLEEP_NS), LONGEST_SLEEP_NS);
}
