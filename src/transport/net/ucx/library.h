/* libucp, loaded at run time. Only what 1.13 has is used, and later releases keep that. */
#ifndef FERRY_TRANSPORT_NET_UCX_LIBRARY_H
#define FERRY_TRANSPORT_NET_UCX_LIBRARY_H

#include <ucp/api/ucp.h>

#include "base/status.h"

/* clang-format off */
#define FERRY_UCP_CALLS(X)                                                                             \
    X(get_version) X(config_read) X(config_modify) X(config_print) X(config_release)                   \
    X(init_version) X(cleanup) X(context_query) X(context_print_info)                                  \
    X(worker_create) X(worker_destroy) X(worker_query) X(worker_release_address) X(worker_progress)    \
    X(worker_get_efd) X(worker_arm) X(ep_create) X(ep_close_nbx) X(ep_flush_nbx)                       \
    X(mem_map) X(mem_unmap) X(rkey_pack) X(rkey_buffer_release) X(ep_rkey_unpack) X(rkey_destroy)      \
    X(put_nbx) X(get_nbx) X(atomic_op_nbx) X(request_check_status) X(request_free)                     \
    X(am_send_nbx) X(worker_set_am_recv_handler)
/* clang-format on */

struct ferry_ucp {
#define FERRY_UCP_MEMBER(name) __typeof__(ucp_##name) *(name);
    FERRY_UCP_CALLS(FERRY_UCP_MEMBER)
#undef FERRY_UCP_MEMBER
    unsigned major, minor, patch;
};

extern struct ferry_ucp ferry_ucp;

/* It is never unloaded: UCX patches the C library. */
int ferry_ucx_load(void);

/* Whether the loaded release is 1.`minor` or later. */
static inline bool ferry_ucx_is_at_least(unsigned minor)
{
    return ferry_ucp.major > 1 || ferry_ucp.minor >= minor;
}

/* From now on, UCX's warnings on this thread go to Ferry's log and into failures, and not to stdout. */
void ferry_ucx_capture_log(void);

/* ": " and UCX's first recent warning on this thread, or "". Each is returned only once. */
const char *ferry_ucx_warning(void);

/* Sets the last error: these words, and then UCX's. */
void ferry_ucx_set_error(ucs_status_t status, const char *format, ...) FERRY_PRINTF(2);

#define ferry_ucx_fail(status, ...)            \
    (ferry_ucx_set_error(status, __VA_ARGS__), \
     (status) == UCS_ERR_NO_MEMORY ? FERRY_ERR_MEMORY : FERRY_ERR_SYSTEM)

#endif
