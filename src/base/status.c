#include "base/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

static _Thread_local char last_error[FERRY_REASON_BYTES];

const char *ferry_version(void)
{
    return FERRY_VERSION;
}

const char *ferry_status_name(int status)
{
    static const char *const names[] = {
#define NAME(code) [-(code)] = #code
        NAME(FERRY_OK),          NAME(FERRY_AGAIN),       NAME(FERRY_ERR_ARGUMENT),
        NAME(FERRY_ERR_TIMEOUT), NAME(FERRY_ERR_ABORTED), NAME(FERRY_ERR_PEER_GONE),
        NAME(FERRY_ERR_CLOSED),  NAME(FERRY_ERR_REMOTE),  NAME(FERRY_ERR_TRIGGER),
        NAME(FERRY_ERR_PORT),    NAME(FERRY_ERR_LIMIT),   NAME(FERRY_ERR_UNSUPPORTED),
        NAME(FERRY_ERR_DENIED),  NAME(FERRY_ERR_MEMORY),  NAME(FERRY_ERR_SYSTEM),
        NAME(FERRY_ERR_CUDA),    NAME(FERRY_ERR_STUCK),   NAME(FERRY_ERR_MISMATCH),
#undef NAME
    };
    const int count = (int)(FERRY_COUNT(names));
    return status <= 0 && status > -count ? names[-status] : "not a Ferry status";
}

const char *ferry_last_error(void)
{
    return last_error;
}

static void set_error(const char *format, va_list arguments)
{
    char text[sizeof(last_error)];
    vsnprintf(text, sizeof(text), format, arguments);
    memcpy(last_error, text, strlen(text) + 1);
}

void ferry_set_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_error(format, arguments);
    va_end(arguments);
}

static bool is_limited(unsigned resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

static const char *limit_behind(int error)
{
    if (error == EMFILE)
        return " (raise `ulimit -n`)";
    if (error == EFBIG && is_limited(RLIMIT_FSIZE))
        return " (raise `ulimit -f`)";
    if (error == ENOMEM && is_limited(RLIMIT_AS))
        return " (raise `ulimit -v`)";
    return error == ENOMEM && is_limited(RLIMIT_DATA) ? " (raise `ulimit -d`)" : "";
}

int ferry_set_error_errno(const char *format, ...)
{
    int error = errno;
    char text[128];
    va_list arguments;
    va_start(arguments, format);
    set_error(format, arguments);
    va_end(arguments);
    ferry_set_error("%s: %s%s", last_error, strerror_r(error, text, sizeof(text)), limit_behind(error));
    errno = error;
    return error == ENOMEM ? FERRY_ERR_MEMORY : FERRY_ERR_SYSTEM;
}

void ferry_error_keep(struct ferry_error *error, int status)
{
    if (status == FERRY_OK || error->status != FERRY_OK)
        return;
    error->status = status;
    snprintf(error->reason, sizeof(error->reason), "%s", last_error);
}

int ferry_error_raise(const struct ferry_error *error)
{
    if (error->status != FERRY_OK)
        ferry_set_error("%.*s", (int)sizeof(error->reason), error->reason);
    return error->status;
}
