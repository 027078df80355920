/* Ferry's log, as NCCL_DEBUG and NCCL_DEBUG_FILE ask for it. */
#include "nccl/settings.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ferry/observe.h>

#include "base/descriptor.h"
#include "base/fork.h"
#include "base/output.h"
#include "base/status.h"
#include "base/text.h"
#include "nccl/conf.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *file; /* NCCL_DEBUG_FILE, or NULL */

FERRY_IN_FORKED_CHILD(renew_lock)
{
    pthread_mutex_init(&lock, NULL);
}

struct level {
    const char *name;
    enum ferry_log_level level;
};

/* One of NCCL_DEBUG's values, or NULL. */
static const struct level *asked_level(void)
{
    static const struct level levels[] = {{"VERSION", FERRY_LOG_ERROR},
                                          {"WARN", FERRY_LOG_WARN},
                                          {"INFO", FERRY_LOG_INFO},
                                          {"ABORT", FERRY_LOG_INFO},
                                          {"TRACE", FERRY_LOG_DEBUG}};
    const char *value = ferry_nccl_getenv("NCCL_DEBUG");
    for (size_t i = 0; value && i < FERRY_COUNT(levels); i++)
        if (ferry_text_equal(value, levels[i].name))
            return &levels[i];
    return NULL;
}

enum ferry_log_level ferry_nccl_log_level(void)
{
    const char *own = ferry_nccl_getenv("FERRY_LOG");
    ferry_options options;
    if (own && own[0] && ferry_options_init(&options) == FERRY_OK &&
        ferry_options_set(&options, "FERRY_LOG", own) == FERRY_OK)
        return (enum ferry_log_level)options.log;
    const struct level *asked = asked_level();
    return asked ? asked->level : FERRY_LOG_WARN;
}

static void write_to_file(void *context, enum ferry_log_level level, const char *text)
{
    static const char *const labels[] = {"error", "warning", "info", "debug"};
    (void)context;
    pthread_mutex_lock(&lock);
    ferry_print(file ? file : stderr, "ferry[%d] %s: %s\n", (int)getpid(), labels[level], text);
    pthread_mutex_unlock(&lock);
}

/* %h is the host's name, and %p the process's number. */
static FILE *open_file(const char *pattern)
{
    char path[PATH_MAX] = "";
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof(host) - 1);
    host[strcspn(host, ".")] = '\0';
    for (const char *at = pattern; *at; at++) {
        const bool is_field = at[0] == '%' && at[1] && strchr("hp%", at[1]);
        at += is_field;
        if (is_field && *at == 'h')
            ferry_append(path, sizeof(path), "%s", host);
        else if (is_field && *at == 'p')
            ferry_append(path, sizeof(path), "%d", (int)getpid());
        else
            ferry_append(path, sizeof(path), "%c", *at);
    }
    ferry_descriptors_reserve_standard();
    FILE *opened = fopen(path, "we");
    /* With no buffer, a forked child inherits no part of a line. */
    if (opened)
        setvbuf(opened, NULL, _IONBF, 0);
    else
        ferry_nccl_warn_of("NCCL_DEBUG_FILE", "is ignored: %s",
                           (ferry_set_error_errno("cannot open %s", path), ferry_last_error()));
    return opened;
}

static void read_variables(void)
{
    const int status = ferry_nccl_conf_read(); /* a failure shows again at the start of a communicator */
    const char *pattern = ferry_nccl_getenv("NCCL_DEBUG_FILE");
    ferry_log_set_level(ferry_nccl_log_level());
    FILE *opened = pattern && pattern[0] ? open_file(pattern) : NULL;
    pthread_mutex_lock(&lock);
    const bool had_file = file != NULL;
    if (had_file)
        fclose(file);
    file = opened;
    if (asked_level())
        ferry_print(file ? file : stdout, "NCCL version %d.%d.%d+ferry%s\n", NCCL_VERSION_CODE / 10000,
                    NCCL_VERSION_CODE / 100 % 100, NCCL_VERSION_CODE % 100, ferry_version());
    pthread_mutex_unlock(&lock);
    /* The program shares this Ferry, and may have a callback of its own. */
    if (opened || had_file)
        ferry_log_set_callback(ferry_nccl_log_level(), opened ? write_to_file : NULL, NULL);
    if (status == FERRY_OK)
        ferry_nccl_conf_log();
}

static pthread_once_t once = PTHREAD_ONCE_INIT;

/* The caller may be about to report its last error. */
static void start(void)
{
    struct ferry_error kept = {FERRY_OK, ""};
    ferry_error_keep(&kept, FERRY_ERR_SYSTEM);
    read_variables();
    ferry_error_raise(&kept);
}

void ferry_nccl_start_log(void)
{
    pthread_once(&once, start);
}

static void skip_start(void)
{
}

void ncclResetDebugInit(void)
{
    pthread_once(&once, skip_start);
    read_variables();
}
NCCL_TWIN(ncclResetDebugInit);

extern __typeof__(ncclResetDebugInit) ncclResetDebugInitInternal __attribute__((alias("ncclResetDebugInit")));
