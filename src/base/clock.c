#include "base/clock.h"

#include <sched.h>
#include <unistd.h>

#include <ferry/detail/await.h>
#include <ferry/interrupt.h>

static struct timespec to_timespec(uint64_t ns)
{
    return (struct timespec){.tv_sec = (time_t)(ns / FERRY_SECOND), .tv_nsec = (long)(ns % FERRY_SECOND)};
}

uint64_t ferry_clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * FERRY_SECOND + (uint64_t)now.tv_nsec;
}

uint64_t ferry_host_now_ns(void)
{
    return ferry_clock_ns(CLOCK_MONOTONIC);
}

/*
 * A yield to a thread that computes costs that thread's whole time slice, where the scheduler would let a
 * sleeper back in much sooner. So after a slow yield a thread sleeps instead, for a span that grows while
 * slow yields keep coming. A sleep takes tens of microseconds, so a rare one must not start a long span.
 */
#define SLOW_YIELD_NS FERRY_MS
#define LONGEST_SPAN_NS (256 * FERRY_MS)
enum { QUICK_YIELDS_TO_FORGET = 1000 };

static _Thread_local struct contention {
    uint64_t span_ns, until_ns, quick_yields;
} contention;

static _Thread_local long cores;
static _Thread_local bool may_sleep;

void ferry_back_off_allow_sleeps(int ranks_on_node)
{
    if (cores == 0)
        cores = sysconf(_SC_NPROCESSORS_ONLN);
    may_sleep = ranks_on_node <= cores;
}

static void yield_or_sleep(void)
{
    const uint64_t before_ns = ferry_now_ns();
    if (before_ns < contention.until_ns) {
        ferry_sleep(FERRY_US);
        return;
    }
    sched_yield();
    const uint64_t after_ns = ferry_now_ns();
    if (after_ns - before_ns >= SLOW_YIELD_NS) {
        uint64_t span_ns = contention.span_ns == 0 ? SLOW_YIELD_NS : 4 * contention.span_ns;
        span_ns = span_ns < LONGEST_SPAN_NS ? span_ns : LONGEST_SPAN_NS;
        contention = (struct contention){span_ns, after_ns + span_ns, 0};
    } else if (++contention.quick_yields == QUICK_YIELDS_TO_FORGET) {
        contention.span_ns = 0;
    }
}

/* A waiting CPU thread spins for a few microseconds, then yields its core to the proxy, and then sleeps. */
void ferry_back_off(uint64_t spins)
{
    if (spins < FERRY_SPINNING_POLLS)
        ferry_cpu_pause();
    else if (spins < 50000 && may_sleep)
        yield_or_sleep();
    else if (spins < 50000)
        sched_yield();
    else
        ferry_sleep(50 * FERRY_US);
}

#define INTERRUPT_PERIOD_NS (20 * FERRY_MS)

static _Thread_local struct interrupt {
    ferry_interrupt_fn function;
    void *context;
    uint64_t due_ns; /* 0 until a wait has looked */
} interrupt;

void ferry_interrupt_set_callback(ferry_interrupt_fn function, void *context)
{
    interrupt = (struct interrupt){function, context, 0};
}

static bool is_interrupt_due(void)
{
    const uint64_t due_ns = interrupt.due_ns;
    if (!interrupt.function || !ferry_expired(due_ns))
        return false;
    interrupt.due_ns = ferry_deadline(INTERRUPT_PERIOD_NS);
    return due_ns != 0;
}

void ferry_host_relax(uint64_t spins)
{
    ferry_back_off(spins);
    if (spins >= FERRY_SPINNING_POLLS && is_interrupt_due())
        interrupt.function(interrupt.context);
}

uint64_t ferry_time_add(uint64_t time_ns, uint64_t span_ns)
{
    return span_ns > FERRY_FOREVER - time_ns ? FERRY_FOREVER : time_ns + span_ns;
}

uint64_t ferry_deadline(uint64_t timeout_ns)
{
    return ferry_time_add(ferry_now_ns(), timeout_ns);
}

bool ferry_expired(uint64_t deadline)
{
    return ferry_now_ns() >= deadline;
}

bool ferry_predates_abort(uint64_t deadline)
{
    return deadline > ferry_deadline(FERRY_AFTER_ABORT_NS);
}

int ferry_ms_until(uint64_t deadline)
{
    uint64_t now = ferry_now_ns();
    if (now >= deadline)
        return 0;
    uint64_t ms = (deadline - now) / FERRY_MS + 1;
    return ms < 60000 ? (int)ms : 60000;
}

void ferry_sleep(uint64_t span_ns)
{
    struct timespec span = to_timespec(span_ns);
    nanosleep(&span, NULL);
}

void ferry_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool ferry_cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline)
{
    struct timespec until = to_timespec(deadline);
    return pthread_cond_timedwait(cond, mutex, &until) == 0 && !ferry_expired(deadline);
}

void ferry_cond_wait_interruptibly(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline)
{
    ferry_cond_wait(cond, mutex,
                    interrupt.function && interrupt.due_ns < deadline ? interrupt.due_ns : deadline);
    if (is_interrupt_due()) {
        pthread_mutex_unlock(mutex);
        interrupt.function(interrupt.context);
        pthread_mutex_lock(mutex);
    }
}
