/* Checks for the installed UCX and libfabric. A case that needs one is skipped without it. */
#ifndef FERRY_TEST_NETWORK_INSTALLED_H
#define FERRY_TEST_NETWORK_INSTALLED_H

#include <dlfcn.h>

#include "test/startup/job.h"

static inline void try_loading(void *library)
{
    _exit(dlopen(library, RTLD_LAZY) == NULL);
}

/* A child process tries to load it, so that the case starts without the library. */
static inline void need_ucx(void)
{
    if (test_wait(test_fork(try_loading, "libucp.so.0")) == 1)
        test_skip("UCX is not installed");
    unsetenv("UCX_NET_DEVICES");
    unsetenv("UCX_TLS");
}

static inline void need_libfabric(void)
{
    if (test_wait(test_fork(try_loading, "libfabric.so.1")) == 1)
        test_skip("libfabric is not installed");
    setenv("FI_PROVIDER", "tcp", 1);
    unsetenv("FI_TCP_IFACE");
}

/* The transport that is under test, for cases that hold for all. */
static inline const char *network(void)
{
    const char *name = getenv("TEST_NETWORK");
    return name ? name : "tcp";
}

static inline bool is_over_ucx(void)
{
    return strcmp(network(), "ucx") == 0;
}

static inline bool is_over_libfabric(void)
{
    return strcmp(network(), "libfabric") == 0;
}

/* What a channel between nodes has to name to get it. */
static inline const char *network_choice(void)
{
    return is_over_ucx() || is_over_libfabric() ? network() : "auto";
}

static inline void need_network(void)
{
    if (is_over_ucx())
        need_ucx();
    if (is_over_libfabric())
        need_libfabric();
}

#endif
