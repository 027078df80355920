#ifndef FERRY_TEST_UCX_INSTALLED_H
#define FERRY_TEST_UCX_INSTALLED_H

#include <dlfcn.h>

#include "test/startup/job.h"

static inline void try_loading(void *unused)
{
    (void)unused;
    _exit(dlopen("libucp.so.0", RTLD_LAZY) == NULL);
}

/* A child looks, so that the case starts without the library. */
static inline void need_ucx(void)
{
    if (test_wait(test_fork(try_loading, NULL)) == 1)
        test_skip("UCX is not installed");
    unsetenv("UCX_NET_DEVICES");
    unsetenv("UCX_TLS");
}

#endif
