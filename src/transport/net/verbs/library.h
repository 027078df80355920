/* libibverbs, loaded at run time. Posting and polling go through the context, so they need no symbol. */
#ifndef FERRY_TRANSPORT_NET_VERBS_LIBRARY_H
#define FERRY_TRANSPORT_NET_VERBS_LIBRARY_H

#include <infiniband/verbs.h>

/* Each with its symbol, and whether rdma-core 32 has it. The others may be NULL. */
#define FERRY_IBV_CALLS(X)                          \
    X(get_device_list, ibv_get_device_list, true)   \
    X(free_device_list, ibv_free_device_list, true) \
    X(open_device, ibv_open_device, true)           \
    X(close_device, ibv_close_device, true)         \
    X(query_device, ibv_query_device, true)         \
    X(query_port, ibv_query_port, true)             \
    X(query_gid, _ibv_query_gid_ex, true)           \
    X(query_pkey, ibv_query_pkey, true)             \
    X(alloc_pd, ibv_alloc_pd, true)                 \
    X(dealloc_pd, ibv_dealloc_pd, true)             \
    X(reg_mr, ibv_reg_mr, true)                     \
    X(reg_dmabuf_mr, ibv_reg_dmabuf_mr, false)      \
    X(dereg_mr, ibv_dereg_mr, true)                 \
    X(create_cq, ibv_create_cq, true)               \
    X(destroy_cq, ibv_destroy_cq, true)             \
    X(create_qp, ibv_create_qp, true)               \
    X(modify_qp, ibv_modify_qp, true)               \
    X(destroy_qp, ibv_destroy_qp, true)             \
    X(get_async_event, ibv_get_async_event, true)   \
    X(ack_async_event, ibv_ack_async_event, true)   \
    X(event_type_str, ibv_event_type_str, true)     \
    X(wc_status_str, ibv_wc_status_str, true)       \
    X(fork_init, ibv_fork_init, true)               \
    X(is_fork_initialized, ibv_is_fork_initialized, false)

struct ferry_ibv {
#define FERRY_IBV_FIELD(name, symbol, required) __typeof__(symbol) *(name);
    FERRY_IBV_CALLS(FERRY_IBV_FIELD)
#undef FERRY_IBV_FIELD
};

/* Filled in once ferry_ibv_load() has succeeded. */
extern struct ferry_ibv ferry_ibv;

/* After a failure, the next call tries again. */
int ferry_ibv_load(void);

/* Fails with "DEVICE cannot WHAT" and the text of `error`; with the limit, if that may be the cause. */
int ferry_ibv_fail(const char *device, const char *what, int error);

#endif
