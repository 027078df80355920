#include "transport/net/verbs/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "base/once.h"
#include "base/status.h"

struct ferry_ibv ferry_ibv;

static int find_symbols(void *library)
{
    static const struct {
        const char *name;
        size_t offset;
        bool required;
    } symbols[] = {
#define SYMBOL(name, symbol, required) {#symbol, offsetof(struct ferry_ibv, name), required},
        FERRY_IBV_CALLS(SYMBOL)
#undef SYMBOL
    };
    for (size_t i = 0; i < sizeof(symbols) / sizeof(symbols[0]); i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address && symbols[i].required)
            return ferry_fail(FERRY_ERR_UNSUPPORTED,
                              "libibverbs.so.1 has no %s; install rdma-core 32 or later", symbols[i].name);
        memcpy((char *)&ferry_ibv + symbols[i].offset, &address, sizeof(address));
    }
    return FERRY_OK;
}

static int load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "no libibverbs (%s); install rdma-core", dlerror());
    int status = find_symbols(library);
    /* On old kernels a fork would take registered pages from us. The call fails harmlessly if it is too late.
     */
    if (status == FERRY_OK &&
        (!ferry_ibv.is_fork_initialized || ferry_ibv.is_fork_initialized() == IBV_FORK_DISABLED))
        ferry_ibv.fork_init();
    return status;
}

int ferry_ibv_load(void)
{
    static struct ferry_once once = FERRY_ONCE_INITIALIZER;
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
