/* libibverbs, loaded at run time. Posting and polling go through the context, so they need no symbol. */
#ifndef FERRY_TRANSPORT_NET_VERBS_LIBRARY_H
#define FERRY_TRANSPORT_NET_VERBS_LIBRARY_H

#include "transport/net/verbs/abi.h"

/* clang-format off */
#define FERRY_IBV_CALLS(X)                                                                         \
    X(get_device_list) X(free_device_list) X(open_device) X(close_device) X(fork_init)             \
    X(query_device) X(query_port) X(query_pkey) X(alloc_pd) X(dealloc_pd) X(reg_mr) X(dereg_mr)    \
    X(create_cq) X(destroy_cq) X(create_qp) X(modify_qp) X(destroy_qp)                             \
    X(get_async_event) X(ack_async_event) X(event_type_str) X(wc_status_str)
/* clang-format on */

/* rdma-core 32 lacks these, so they may be NULL. */
#define FERRY_IBV_NEWER_CALLS(X) X(reg_dmabuf_mr) X(is_fork_initialized)

struct ferry_ibv {
#define FERRY_IBV_FIELD(name) __typeof__(ibv_##name) *(name);
    FERRY_IBV_CALLS(FERRY_IBV_FIELD)
    FERRY_IBV_NEWER_CALLS(FERRY_IBV_FIELD)
#undef FERRY_IBV_FIELD
    __typeof__(_ibv_query_gid_ex) *query_gid;
};

/* Filled in once ferry_ibv_load() has succeeded. */
extern struct ferry_ibv ferry_ibv;

/* After a failure, the next call tries again. */
int ferry_ibv_load(void);

/* Fails with "DEVICE cannot WHAT" and the text of `error`; with the limit, if that may be the cause. */
int ferry_ibv_fail(const char *device, const char *what, int error);

#endif
