/* Failing with a reason, and the log. */
#ifndef FERRY_BASE_STATUS_H
#define FERRY_BASE_STATUS_H

#include <sys/param.h> /* MIN and MAX */

#include <ferry/ferry.h>

#define FERRY_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))

#define FERRY_COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum { FERRY_REASON_BYTES = 400 };

/* Sets this thread's ferry_last_error(), which may be among the arguments. */
__attribute__((cold)) void ferry_set_error(const char *format, ...) FERRY_PRINTF(1);

/* The same, followed by the text of errno. Returns the status that errno stands for. */
int ferry_set_error_errno(const char *format, ...) FERRY_PRINTF(1);

/* Macros, so that the compiler and the analyser see that the result is a failure. */
#define ferry_fail(status, ...) (ferry_set_error(__VA_ARGS__), (status))
#define ferry_fail_errno(...) \
    (ferry_set_error_errno(__VA_ARGS__) == FERRY_ERR_MEMORY ? FERRY_ERR_MEMORY : FERRY_ERR_SYSTEM)
#define ferry_fail_memory(what) ferry_fail(FERRY_ERR_MEMORY, "out of memory for %s", what)
#define ferry_fail_aborted() ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted")
#define ferry_fail_null(name) ferry_fail(FERRY_ERR_ARGUMENT, "%s is NULL", name)

/* A failure that is kept, to be reported later or on another thread. */
struct ferry_error {
    int32_t status;
    char reason[FERRY_REASON_BYTES];
};

/* Keeps `status` with this thread's last error, unless the error already holds a failure. */
void ferry_error_keep(struct ferry_error *error, int status);

/* Returns the kept status, and makes its reason this thread's last error. */
int ferry_error_raise(const struct ferry_error *error);

/* In log.c. The level is the process's: the communicator made last sets it. */
void ferry_log_set_level(enum ferry_log_level level);
bool ferry_log_is_enabled(enum ferry_log_level level);
void ferry_log(enum ferry_log_level level, const char *format, ...) FERRY_PRINTF(2);

#endif
