#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include <ferry/observe.h>

#include "base/fork.h"
#include "base/output.h"
#include "base/status.h"

static atomic_int stderr_level = FERRY_LOG_WARN;
static atomic_int callback_level = FERRY_NONE;

static pthread_mutex_t callback_lock = PTHREAD_MUTEX_INITIALIZER;
static ferry_log_fn callback;
static void *callback_context;

/* The thread that held it is not in the child. Taking it before the fork would invert the order of locks. */
FERRY_IN_FORKED_CHILD(renew_lock)
{
    pthread_mutex_init(&callback_lock, NULL);
}

int ferry_log_set_callback(enum ferry_log_level level, ferry_log_fn function, void *context)
{
    if ((unsigned)level > FERRY_LOG_DEBUG)
        return ferry_fail(FERRY_ERR_ARGUMENT, "level is %d; allowed: FERRY_LOG_ERROR to FERRY_LOG_DEBUG",
                          (int)level);
    pthread_mutex_lock(&callback_lock);
    callback = function;
    callback_context = context;
    atomic_store(&callback_level, function ? (int)level : FERRY_NONE);
    pthread_mutex_unlock(&callback_lock);
    return FERRY_OK;
}

void ferry_log_set_level(enum ferry_log_level level)
{
    atomic_store_explicit(&stderr_level, (int)level, memory_order_relaxed);
}

bool ferry_log_is_enabled(enum ferry_log_level level)
{
    const int most = atomic_load(&callback_level);
    return (int)level <=
           (most != FERRY_NONE ? most : atomic_load_explicit(&stderr_level, memory_order_relaxed));
}

static bool call_back(enum ferry_log_level level, const char *text)
{
    if (atomic_load(&callback_level) == FERRY_NONE)
        return false;
    pthread_mutex_lock(&callback_lock);
    if (callback && ferry_log_is_enabled(level))
        callback(callback_context, level, text);
    pthread_mutex_unlock(&callback_lock);
    return true;
}

void ferry_log(enum ferry_log_level level, const char *format, ...)
{
    static const char *const labels[] = {"error", "warning", "info", "debug"};
    if (!ferry_log_is_enabled(level))
        return;
    char text[2 * FERRY_REASON_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    /* One call, so that the lines of several ranks do not mix. */
    if (!call_back(level, text))
        ferry_print(stderr, "ferry[%d] %s: %s\n", (int)getpid(), labels[level], text);
}
