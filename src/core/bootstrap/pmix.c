/* The calls of PMIx have no deadline, so they run on a thread that can be left behind. */
#include "core/bootstrap/pmix.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/once.h"
#include "base/status.h"
#include "base/symbol.h"
#include "base/thread.h"

#define LIBRARY "libpmix.so.2"
#define KEY "ferry.start"
#define LINGER_NS (200 * FERRY_MS)

/* ---- The binary interface, which the PMIx standard fixes ---- */

enum { PMIX_SUCCESS = 0, PMIX_BOOL = 1, PMIX_STRING = 3, PMIX_GLOBAL = 3 };

struct pmix_proc {
    char nspace[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    union {
        bool flag;
        char *string;
        void *room[3];
    } data;
};

struct pmix_info {
    char key[512];
    uint32_t flags;
    struct pmix_value value;
};

struct pmix_pdata {
    struct pmix_proc proc;
    char key[512];
    struct pmix_value value;
};

static struct {
    int (*init)(struct pmix_proc *self, struct pmix_info *info, size_t count);
    int (*publish)(const struct pmix_info *info, size_t count);
    int (*lookup)(struct pmix_pdata *data, size_t data_count, const struct pmix_info *info, size_t count);
    int (*put)(uint8_t scope, const char *key, struct pmix_value *value);
    int (*commit)(void);
    int (*fence)(const struct pmix_proc *procs, size_t proc_count, const struct pmix_info *info,
                 size_t count);
    int (*get)(const struct pmix_proc *proc, const char *key, const struct pmix_info *info, size_t count,
               struct pmix_value **value);
    int (*get_nb)(const struct pmix_proc *proc, const char *key, const struct pmix_info *info, size_t count,
                  void (*done)(int status, struct pmix_value *value, void *context), void *context);
    int (*finalize)(const struct pmix_info *info, size_t count);
    const char *(*error_string)(int status);
} pmix;

/* The copy that the program has loaded; else Open MPI's own, which a later MPI_Init() expects; else any. */
static void *open_library(void)
{
    const char *folder = getauxval(AT_SECURE) ? NULL : getenv("OMPI_LIBDIR_LOC");
    char path[PATH_MAX];
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    if (!library && folder && snprintf(path, sizeof(path), "%s/" LIBRARY, folder) < (int)sizeof(path))
        library = dlopen(path, RTLD_NOW);
    return library ? library : dlopen(LIBRARY, RTLD_NOW);
}

static int load(void)
{
    const char *missing = NULL;
    void *library = open_library();
    if (!library)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%.200s", dlerror());
    ferry_symbol_find(library, "PMIx_Init", &pmix.init, &missing);
    ferry_symbol_find(library, "PMIx_Publish", &pmix.publish, &missing);
    ferry_symbol_find(library, "PMIx_Lookup", &pmix.lookup, &missing);
    ferry_symbol_find(library, "PMIx_Put", &pmix.put, &missing);
    ferry_symbol_find(library, "PMIx_Commit", &pmix.commit, &missing);
    ferry_symbol_find(library, "PMIx_Fence", &pmix.fence, &missing);
    ferry_symbol_find(library, "PMIx_Get", &pmix.get, &missing);
    ferry_symbol_find(library, "PMIx_Get_nb", &pmix.get_nb, &missing);
    ferry_symbol_find(library, "PMIx_Finalize", &pmix.finalize, &missing);
    ferry_symbol_find(library, "PMIx_Error_string", &pmix.error_string, &missing);
    return missing ? ferry_fail(FERRY_ERR_UNSUPPORTED, LIBRARY " lacks %s", missing) : FERRY_OK;
}

/* ---- The thread ---- */

/* While it runs, the fields after `state` are the thread's. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t finished;
    enum { IDLE, RUNNING, FINISHED } state;
    enum ferry_pmix_way way;
    int rank;
    char text[FERRY_PMIX_TEXT_BYTES];
    struct ferry_error error;
} broadcast = {.lock = PTHREAD_MUTEX_INITIALIZER};

FERRY_IN_FORKED_CHILD(forget_pmix_thread)
{
    pthread_mutex_init(&broadcast.lock, NULL);
    if (broadcast.state == RUNNING)
        broadcast.state = IDLE;
}

static int check(int result, const char *call)
{
    return result == PMIX_SUCCESS ? FERRY_OK
                                  : ferry_fail(FERRY_ERR_SYSTEM, "%s failed with %s; " FERRY_WITHOUT_PMIX,
                                               call, pmix.error_string(result));
}

/* Frees the value's text. */
static void take_text(const struct pmix_value *value)
{
    char *text = value->type == PMIX_STRING ? value->data.string : NULL;
    snprintf(broadcast.text, sizeof(broadcast.text), "%s", text ? text : "");
    free(text);
}

/* Other ranks may find what an earlier program of the same job has published, so rank 0 keeps that too. */
static int publish_or_look_up(const struct pmix_proc *self)
{
    const struct pmix_info wait = {"pmix.wait", 0, {PMIX_BOOL, {.flag = true}}};
    struct pmix_info own = {.value = {PMIX_STRING, {.string = broadcast.text}}};
    struct pmix_pdata found = {.key = ""};
    snprintf(own.key, sizeof(own.key), KEY ".%s", self->nspace);
    memcpy(found.key, own.key, sizeof(own.key));
    const int result = self->rank == 0 ? pmix.lookup(&found, 1, NULL, 0) : pmix.lookup(&found, 1, &wait, 1);
    if (result == PMIX_SUCCESS)
        take_text(&found.value);
    else if (self->rank == 0)
        return check(pmix.publish(&own, 1), "PMIx_Publish");
    return check(result, "PMIx_Lookup");
}

static int put_and_fence(struct pmix_proc proc)
{
    const struct pmix_info collect = {"pmix.collect", 0, {PMIX_BOOL, {.flag = true}}};
    struct pmix_value own = {PMIX_STRING, {.string = broadcast.text}};
    struct pmix_value *found = NULL;
    int status = proc.rank == 0 ? check(pmix.put(PMIX_GLOBAL, KEY, &own), "PMIx_Put") : FERRY_OK;
    if (status == FERRY_OK)
        status = check(pmix.commit(), "PMIx_Commit");
    if (status == FERRY_OK)
        status = check(pmix.fence(NULL, 0, &collect, 1), "PMIx_Fence");
    if (status != FERRY_OK || proc.rank == 0)
        return status;
    proc.rank = 0;
    status = check(pmix.get(&proc, KEY, NULL, 0, &found), "PMIx_Get");
    if (status == FERRY_OK)
        take_text(found);
    free(found);
    return status;
}

static int exchange(const struct pmix_proc *self)
{
    if (self->rank != (uint32_t)broadcast.rank)
        return ferry_fail(
            FERRY_ERR_ARGUMENT,
            "this is rank %d by the launcher's variables, and rank %u by PMIx; " FERRY_WITHOUT_PMIX,
            broadcast.rank, self->rank);
    return broadcast.way == FERRY_PMIX_FENCE ? put_and_fence(*self) : publish_or_look_up(self);
}

/* A launcher takes an exit within a session for a failure. A forked child must not end the session. */
static pid_t session_owner;

static void end_session(void)
{
    if (getpid() == session_owner)
        pmix.finalize(NULL, 0);
}

/*
 * The server of PMIx 5.0 acknowledges a finalize before it records it. If the socket closes in between, it
 * counts the rank out of all later fences, and the program's MPI_Init() hangs. libpmix joins its progress
 * thread between the acknowledgement and the close, so a destructor on that thread can give the server time.
 */
static void linger(void *unused)
{
    (void)unused;
    ferry_sleep(LINGER_NS);
}

static void on_progress_thread(int status, struct pmix_value *value, void *context)
{
    static pthread_key_t key;
    (void)status, (void)value, (void)context;
    if (pthread_key_create(&key, linger) == 0)
        pthread_setspecific(key, &key);
}

static void *run(void *unused)
{
    struct pmix_proc self = {"", 0};
    const int result = pmix.init(&self, NULL, 0);
    if (result == PMIX_SUCCESS) {
        if (broadcast.way != FERRY_PMIX_PUBLISH_AND_STAY)
            pmix.get_nb(&self, "pmix.lrank", NULL, 0, on_progress_thread, NULL); /* any key will do */
        ferry_error_keep(&broadcast.error, exchange(&self));
        session_owner = getpid();
        if (broadcast.way != FERRY_PMIX_PUBLISH_AND_STAY || atexit(end_session) != 0)
            end_session();
    } else {
        ferry_error_keep(&broadcast.error, ferry_fail(FERRY_ERR_UNSUPPORTED, "PMIx_Init failed with %s",
                                                      pmix.error_string(result)));
    }
    pthread_mutex_lock(&broadcast.lock);
    broadcast.state = FINISHED;
    pthread_cond_broadcast(&broadcast.finished);
    pthread_mutex_unlock(&broadcast.lock);
    return unused;
}

/* ---- The caller, with the lock ---- */

static int start(enum ferry_pmix_way way, int rank, const char *text)
{
    pthread_t thread;
    ferry_cond_init(&broadcast.finished);
    broadcast.way = way;
    broadcast.rank = rank;
    snprintf(broadcast.text, sizeof(broadcast.text), "%s", text);
    const int status = ferry_thread_start(&thread, "ferry-pmix", run, NULL);
    if (status == FERRY_OK) {
        pthread_detach(thread);
        broadcast.state = RUNNING;
    }
    return status;
}

static int await_result(uint64_t deadline)
{
    while (broadcast.state == RUNNING && ferry_cond_wait(&broadcast.finished, &broadcast.lock, deadline))
        continue;
    return broadcast.state == FINISHED ? ferry_error_raise(&broadcast.error) : FERRY_AGAIN;
}

int ferry_pmix_broadcast(enum ferry_pmix_way way, int rank, char text[FERRY_PMIX_TEXT_BYTES],
                         uint64_t deadline)
{
    static struct ferry_once once;
    int status = ferry_once_run(&once, load);
    if (status != FERRY_OK)
        return status;
    pthread_mutex_lock(&broadcast.lock);
    if (broadcast.state == IDLE)
        status = start(way, rank, text);
    if (status == FERRY_OK)
        status = await_result(deadline);
    if (status == FERRY_OK)
        memcpy(text, broadcast.text, sizeof(broadcast.text));
    pthread_mutex_unlock(&broadcast.lock);
    return status;
}
