#include "transport/net/verbs/library.h"

#include <errno.h>
#include <sys/resource.h>

#include "base/once.h"
#include "base/status.h"
#include "base/symbol.h"
#include "base/trial_load.h"

struct ferry_ibv ferry_ibv;

static void load_providers(void *library)
{
    __typeof__(ibv_get_device_list) *list = NULL;
    ferry_symbol_find(library, "ibv_get_device_list", &list, &(const char *){NULL});
    if (list)
        list(NULL);
}

FERRY_TRIAL_LOAD(trial, "libibverbs.so.1", load_providers)

static int load(void)
{
    const int status = ferry_trial_load(&trial);
    if (status != FERRY_OK)
        return status;
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "no libibverbs (%s); install rdma-core", dlerror());
    const char *missing = NULL;
#define FIND(name) ferry_symbol_find(library, "ibv_" #name, &ferry_ibv.name, &missing);
    FERRY_IBV_CALLS(FIND)
    ferry_symbol_find(library, "_ibv_query_gid_ex", &ferry_ibv.query_gid, &missing);
    if (missing)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "libibverbs.so.1 has no %s; install rdma-core 32 or later",
                          missing);
    FERRY_IBV_NEWER_CALLS(FIND)
    /* On old kernels a fork would take registered pages from us. The call fails harmlessly if it is too late.
     */
    if (!ferry_ibv.is_fork_initialized || ferry_ibv.is_fork_initialized() == IBV_FORK_DISABLED)
        ferry_ibv.fork_init();
    return FERRY_OK;
}

int ferry_ibv_load(void)
{
    static struct ferry_once once;
    return ferry_once_run(&once, load);
}

int ferry_ibv_fail(const char *device, const char *what, int error)
{
    struct rlimit limit;
    /* A limit of 0 gives EPERM. */
    const bool may_be_limit = (error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
                              limit.rlim_cur != RLIM_INFINITY;
    errno = error;
    const int status = ferry_fail_errno("%s cannot %s", device, what);
    if (!may_be_limit)
        return status;
    return ferry_fail(FERRY_ERR_MEMORY,
                      "%s; locked memory (RLIMIT_MEMLOCK) is limited to %llu bytes: raise it with "
                      "`ulimit -l unlimited`, or a container's `--ulimit memlock=-1`",
                      ferry_last_error(), (unsigned long long)limit.rlim_cur);
}
