#include "transport/net/ucx/library.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucs/debug/log_def.h>

#include "base/clock.h"
#include "base/once.h"
#include "base/symbol.h"
#include "base/trial_load.h"

struct ferry_ucp ferry_ucp;

static __typeof__(ucs_status_string) *status_string;

static _Thread_local struct {
    bool is_captured;
    uint64_t fresh_until;
    char text[200];
} warning;

/* UCX warns when told to leave out a transport that it lacks, and of TCP's settings where it uses no TCP. */
static bool is_about_our_defaults(const char *text)
{
    return (strstr(text, "'cuda") && strstr(text, " not available")) ||
           (strstr(text, "invalid configuration") && strstr(text, "CONN_NB"));
}

static ucs_log_func_rc_t log_handler(const char *file, unsigned line, const char *function,
                                     ucs_log_level_t level, const ucs_log_component_config_t *component,
                                     const char *format, va_list arguments)
{
    char text[FERRY_REASON_BYTES];
    (void)file;
    (void)line;
    (void)function;
    (void)component;
    if (!warning.is_captured || (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN))
        return UCS_LOG_FUNC_RC_CONTINUE;
    vsnprintf(text, sizeof(text), format, arguments);
    if (is_about_our_defaults(text))
        return UCS_LOG_FUNC_RC_STOP;
    ferry_log(FERRY_LOG_WARN, "UCX says: %s", text);
    if (ferry_expired(warning.fresh_until)) {
        snprintf(warning.text, sizeof(warning.text), ": %.190s", text);
        warning.fresh_until = ferry_deadline(FERRY_SECOND);
    }
    return UCS_LOG_FUNC_RC_STOP;
}

void ferry_ucx_capture_log(void)
{
    warning.is_captured = true;
}

const char *ferry_ucx_warning(void)
{
    const bool is_fresh = !ferry_expired(warning.fresh_until);
    warning.fresh_until = 0;
    return is_fresh ? warning.text : "";
}

void ferry_ucx_set_error(ucs_status_t status, const char *format, ...)
{
    char what[FERRY_REASON_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof(what), format, arguments);
    va_end(arguments);
    ferry_set_error("%s: %s%s", what, status_string(status), ferry_ucx_warning());
}

/* As it loads, UCX takes the signals of faults, SIGHUP and the thread's signal stack. None is Ferry's. */
static void *open_without_handlers(void)
{
    void (*give_back)(void) = NULL;
    const char *missing = NULL;
    stack_t stack;
    const bool is_the_applications = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD) != NULL;
    sigaltstack(NULL, &stack);
    void *library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
    if (!library || is_the_applications)
        return library;
    ferry_symbol_find(library, "ucs_debug_disable_signals", &give_back, &missing);
    if (give_back)
        give_back();
    sigaltstack(&stack, NULL);
    return library;
}

/* Its arguments are those of uct_query_components(), whose header Ferry has no other use for. */
static void load_modules(void *library)
{
    ucs_status_t (*query)(void **components, unsigned *count) = NULL;
    ferry_symbol_find(library, "uct_query_components", &query, &(const char *){NULL});
    if (query)
        query(&(void *){NULL}, &(unsigned){0});
}

/* UCX 1.13 aborts as it loads if the host's name has 64 characters. */
FERRY_TRIAL_LOAD(trial, "libucp.so.0", load_modules)

static int load(void)
{
    __typeof__(ucs_log_push_handler) *push_handler = NULL;
    const char *missing = NULL;
    const int status = ferry_trial_load(&trial);
    if (status != FERRY_OK)
        return status;
    void *library = open_without_handlers();
    if (!library)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "cannot load UCX (%s); install it, or set LD_LIBRARY_PATH",
                          dlerror());
#define FIND(name) ferry_symbol_find(library, "ucp_" #name, &ferry_ucp.name, &missing);
    FERRY_UCP_CALLS(FIND)
    ferry_symbol_find(library, "ucs_status_string", &status_string, &missing);
    if (missing)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "libucp.so.0 has no %s; Ferry needs UCX 1.13 or later",
                          missing);
    ferry_ucp.get_version(&ferry_ucp.major, &ferry_ucp.minor, &ferry_ucp.patch);
    if (!ferry_ucx_is_at_least(13))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this is UCX %u.%u; Ferry needs 1.13 or later",
                          ferry_ucp.major, ferry_ucp.minor);
    ferry_symbol_find(library, "ucs_log_push_handler", &push_handler, &missing);
    if (push_handler)
        push_handler(log_handler);
    return FERRY_OK;
}

int ferry_ucx_load(void)
{
    static struct ferry_once once;
    return ferry_once_run(&once, load);
}
