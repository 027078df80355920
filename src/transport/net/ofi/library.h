/* libfabric, loaded at run time. It exports only the first steps; the rest is in its objects' tables. */
#ifndef FERRY_TRANSPORT_NET_OFI_LIBRARY_H
#define FERRY_TRANSPORT_NET_OFI_LIBRARY_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <signal.h>

#include "base/status.h"

#define FERRY_OFI_CALLS(X) X(version) X(getinfo) X(freeinfo) X(dupinfo) X(fabric) X(strerror)

struct ferry_ofi_library {
#define FERRY_OFI_MEMBER(name) __typeof__(fi_##name) *(name);
    FERRY_OFI_CALLS(FERRY_OFI_MEMBER)
#undef FERRY_OFI_MEMBER
    uint32_t api; /* that Ferry asks for; later ones only extend the structs of 1.17 */
};

extern struct ferry_ofi_library ferry_fi;

/* It is never unloaded. */
int ferry_ofi_load(void);

/* Some providers install signal handlers as they load or open an endpoint. Signals are the application's. */
struct ferry_ofi_handlers {
    struct sigaction actions[NSIG];
};

void ferry_ofi_save_handlers(struct ferry_ofi_handlers *handlers);
void ferry_ofi_restore_handlers(const struct ferry_ofi_handlers *handlers);

/* Sets the last error: the provider, these words, and then libfabric's for `code`, which is negative. */
#define ferry_ofi_set_error(provider, code, ...) \
    (ferry_set_error(__VA_ARGS__),               \
     ferry_set_error("provider %s: %s: %s", provider, ferry_last_error(), ferry_fi.strerror((int)-(code))))

#define ferry_ofi_fail(provider, code, ...)            \
    (ferry_ofi_set_error(provider, code, __VA_ARGS__), \
     (code) == -FI_ENOMEM ? FERRY_ERR_MEMORY : FERRY_ERR_SYSTEM)

#endif
